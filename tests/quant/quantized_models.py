"""Small models and data, and a reading of QDQ files that owes nothing to qopt's graph."""

from typing import NamedTuple

import numpy as np
import onnx
from oracle import feeds_for, model, session

import qopt

NETWORK = """(float[1,3,12,12] x) => (float[1,10] y)
    <float[16,3,3,3] w1, float[16] b1, float[16,1,3,3] w2, float[16] b2, float[16,16,1,1] w3,
     float[16] b3, float[10,16] w4, float[10] b4> {
    c1 = Conv<pads=[1,1,1,1]>(x, w1, b1)  r1 = Relu(c1)
    c2 = Conv<pads=[1,1,1,1], group=16>(r1, w2, b2)  r2 = Relu(c2)
    c3 = Conv(r2, w3, b3)  sum = Add(c3, r1)  top = MaxPool<kernel_shape=[2,2], strides=[2,2]>(sum)
    mean = GlobalAveragePool(top)  flat = Flatten(mean)  y = Gemm<transB=1>(flat, w4, b4) }"""


def constants(proto):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}


def scaled(proto, **factors):
    """With some constants multiplied, along their first axis where the factor is a row."""
    for tensor in proto.graph.initializer:
        if tensor.name in factors:
            array = (onnx.numpy_helper.to_array(tensor).T * factors[tensor.name]).T
            tensor.CopyFrom(onnx.numpy_helper.from_array(array.astype(np.float32), tensor.name))
    return proto


def network(opset=18):
    return scaled(model(NETWORK, opset), w1=0.2, w2=0.3, w3=0.25, w4=0.25)


def data(proto, count=24, start=0):
    return [feeds_for(proto, seed) for seed in range(start, start + count)]


def smooth_data(count, start=0):
    """For `network`: like photographs, with channels and neighbours that resemble each other."""
    found = []
    for seed in range(start, start + count):
        random = np.random.default_rng(seed)
        coarse = random.normal(size=(1, 1, 3, 3)) + 0.3 * random.normal(size=(1, 3, 3, 3))
        x = np.kron(coarse, np.ones((4, 4))) + 0.05 * random.normal(size=(1, 3, 12, 12))
        found.append({"x": x.astype(np.float32)})
    return found


def quantized(proto, target="rvc4", feeds=None, **options):
    feeds = data(proto) if feeds is None else feeds
    result = qopt.quantize(proto, feeds, target, verify=False, **options)
    onnx.checker.check_model(result.model, full_check=True)
    return result


def sqnr(original, result, feeds, output=0, part=...):
    runs = session(original), session(result)
    right, found = (np.array([s.run(None, feed)[output][part] for feed in feeds]) for s in runs)
    noise = np.sum(np.square(found - right, dtype=np.float64))
    return 10 * np.log10(np.sum(np.square(right, dtype=np.float64)) / max(noise, 1e-30))


class Coding(NamedTuple):
    scale: np.ndarray
    zero: np.ndarray
    codes: np.ndarray | None = None

    @property
    def dtype(self):
        return self.zero.dtype.name

    @property
    def is_symmetric(self):
        """Whether zero is the first or the middle code."""
        return bool(np.isin(self.zero, (0, 128 if self.dtype == "uint8" else 0)).all())

    @property
    def steps(self):
        return self.codes.astype(int) - int(self.zero.flat[0])

    @property
    def range(self):
        limits = np.iinfo(self.zero.dtype)
        return tuple(float((end - int(self.zero)) * self.scale) for end in (limits.min, limits.max))


def stages(proto):
    """Each tensor's pairs, several where its width is converted, by its name in the float model."""
    known, outputs = constants(proto), {info.name for info in proto.graph.output}
    after = {n.input[0]: n.output[0] for n in proto.graph.node if n.op_type == "DequantizeLinear"}
    first, found, names = {}, {}, {}
    for node in proto.graph.node:
        if node.op_type == "QuantizeLinear":
            source, result = first.get(node.input[0], node.input[0]), after[node.output[0]]
            first[result] = source
            found.setdefault(source, []).append(Coding(*(known[name] for name in node.input[1:])))
            if result in outputs:
                names[source] = result
    return {names.get(source, source): codings for source, codings in found.items()}


def activations(proto):
    """The coarsest coding that each tensor passes."""
    return {name: max(found, key=lambda c: c.scale) for name, found in stages(proto).items()}


def operand(proto, op, index, nth=0):
    """The stored constant that is this input of the nth node of a kind."""
    known = constants(proto)
    name = [node for node in proto.graph.node if node.op_type == op][nth].input[index]
    (source,) = (node for node in proto.graph.node if name in node.output)
    codes, scale, zero = (known[name] for name in source.input)
    return Coding(scale, zero, codes)
