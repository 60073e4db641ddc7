"""Quantize small models by hand, in the styles of several tools, and run them in onnxruntime."""

from dataclasses import dataclass, field

import numpy as np
import onnx
import oracle
from onnx import helper, numpy_helper
from oracle import onnxruntime

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
OPERANDS = ("Add", "Sub", "Mul", "Concat")


@dataclass
class Quantized:
    model: onnx.ModelProto
    source: onnx.ModelProto
    feeds: dict
    codings: dict = field(default_factory=dict)  # name: dtype, scale, zero point
    constants: dict = field(default_factory=dict)  # name: codes, scales, zero point


def with_outputs(model, names):
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.output[:]
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return copy


def from_range(values, dtype, symmetric=False):
    info = np.iinfo(dtype)
    low, high = min(float(values.min()), 0), max(float(values.max()), 1e-3)
    if symmetric:
        return dtype, np.float32(max(-low, high) / info.max), 0
    scale = np.float32((high - low) / (info.max - info.min))
    return dtype, scale, round(info.min - low / float(scale))


def quantize(
    text,
    dtype=np.uint8,
    *,
    symmetric=False,
    bare=(),
    types=(),
    codings=(),
    same=(),
    weight_type=np.int8,
    per_channel=True,
    style="onnxruntime",
    seed=0,
):
    """A pair follows every float tensor but the `bare` ones. `same` maps a tensor to its model.

    The style "nncf" leaves biases in float, "aimet" quantizes float weights in the graph, and
    "contrib" has onnxruntime's own quantizers in an older opset.
    """
    source = oracle.model(text, opset=17 if style == "contrib" else 21, seed=seed)
    source.ir_version = 10
    floats = {t.name: numpy_helper.to_array(t) for t in source.graph.initializer}
    feeds = oracle.feeds_for(source, seed)
    names = [name for node in source.graph.node for name in node.output]
    values = feeds | dict(zip(names, oracle.run(with_outputs(source, names), feeds), strict=True))
    # Wider than the calibration, so that some values saturate.
    wider = {
        k: np.asarray(1.2 * v if v.dtype.kind == "f" else v, v.dtype) for k, v in feeds.items()
    }
    result = Quantized(with_outputs(source, []), source, wider)
    graph, domain = result.model.graph, "com.microsoft" * (style == "contrib")
    result.model.opset_import.add(domain="com.microsoft", version=1)
    graph.output.extend(source.graph.output)
    del graph.node[:]
    reads, outputs = {}, {output.name for output in graph.output}

    def constant(name, array):
        graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def emit(op, name, given, made, **attributes):
        inputs = [given, f"{name}/scale", f"{name}/zero"]
        graph.node.append(helper.make_node(op, inputs, [made], domain=domain, **attributes))

    def pair(name, raw):
        if name in bare or values[name].dtype != np.float32:
            return
        coding = from_range(values[name], dict(types).get(name, dtype), symmetric)
        coding = result.codings[dict(same)[name]] if name in same else coding
        kind, scale, zero = result.codings[name] = dict(codings).get(name, coding)
        constant(f"{name}/scale", np.float32(scale)), constant(f"{name}/zero", kind(zero))
        reads[name] = name if raw != name else f"{name}/real"
        emit("QuantizeLinear", name, raw, f"{name}/codes")
        emit("DequantizeLinear", name, f"{name}/codes", reads[name])

    def stored(name, kind, scale, zero, axis=None):
        sizes = [-1 if a == axis else 1 for a in range(floats[name].ndim)]
        steps = np.rint(floats[name] / np.reshape(scale, sizes).astype(np.float64)) + zero
        codes = np.clip(steps, np.iinfo(kind).min, np.iinfo(kind).max).astype(kind)
        result.constants[name] = codes, scale, zero
        constant(f"{name}/scale", scale), constant(f"{name}/zero", np.full(scale.shape, zero, kind))
        attributes = {} if axis is None else {"axis": axis}
        if style == "aimet" and kind != np.int32:
            emit("QuantizeLinear", name, name, f"{name}/codes", **attributes)
        else:
            constant(f"{name}/codes", codes)
        reads[name] = f"{name}/real"
        emit("DequantizeLinear", name, f"{name}/codes", reads[name], **attributes)

    def weights(node):
        x, w, *bias = node.input
        turned = any(a.name == "transB" and a.i for a in node.attribute)
        axis = (0 if node.op_type == "Conv" or turned else 1) if per_channel else None
        others = tuple(a for a in range(floats[w].ndim) if a != axis)
        info = np.iinfo(weight_type)
        zero = (info.min + info.max + 1) // 2
        scale = np.float32(np.abs(floats[w]).max(axis=others) / (info.max - zero))
        stored(w, weight_type, scale, zero, axis)
        if bias and style != "nncf" and x in result.codings:
            steps = np.float32(result.codings[x][1]) * scale
            steps = np.resize(steps, floats[bias[0]].size) if per_channel else steps
            stored(bias[0], np.int32, steps, 0, 0 if per_channel else None)

    for name in feeds:
        pair(name, name)
    for node in source.graph.node:
        if node.op_type in PRODUCTS and node.input[1] in floats and node.input[1] not in bare:
            weights(node)
        for name in node.input if node.op_type in OPERANDS else ():
            if name in floats and name not in (*bare, *reads) and floats[name].dtype == np.float32:
                stored(name, *from_range(floats[name], dtype, symmetric))
        copy = graph.node.add()
        copy.CopyFrom(node)
        copy.input[:] = [reads.get(name, name) for name in node.input]
        renamed = {n for n in outputs if n not in bare and values[n].dtype == np.float32}
        copy.output[:] = raws = [f"{n}/raw" if n in renamed else n for n in node.output]
        for name, raw in zip(node.output, raws, strict=True):
            pair(name, raw)
    return result


def fused_run(model, feeds):
    """onnxruntime with its integer operators, and without its saturating product on AVX2."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip((o.name for o in session.get_outputs()), session.run(None, feeds), strict=True))


def float_run(model, feeds):
    """Every node as ONNX defines it."""
    names = [output.name for output in model.graph.output]
    return dict(zip(names, oracle.run(model, feeds), strict=True))


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, name, strict=True)


def forms(simulator):
    return {layer.name: layer.form for layer in simulator.layers}


NETWORK = """(float[2,3,20,20] x) => (float[2,5] y, float[2,40,10,10] joined)
<float[24,3,3,3] w1, float[24] b1, float[24,1,3,3] w2, float[24] b2, float[24,24,1,1] w3,
 float[16,12,1,1] w4, float[5,40] w5, float[5] b5, float[4] up = {1, 1, 2, 2}>
{
  stem = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w1, b1)
  gate = Sigmoid(stem)
  swish = Mul(stem, gate)
  depthwise = Conv<group = 24, pads = [1, 1, 1, 1]>(swish, w2, b2)
  active = Relu(depthwise)
  mixed = Conv(active, w3)
  residual = Add(mixed, swish)
  squeezed = GlobalAveragePool(residual)
  excited = Mul(residual, squeezed)
  left, right = Split<axis = 1, num_outputs = 2>(excited)
  pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(left)
  small = Conv(pooled, w4)
  large = Resize<mode = "nearest">(small, , up)
  smooth = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(right)
  joined = Concat<axis = 1>(large, smooth, right)
  mean = GlobalAveragePool(joined)
  flat = Flatten(mean)
  y = Gemm<transB = 1>(flat, w5, b5)
}"""
NETWORK_LAYOUT = {
    "bare": ["depthwise"],
    "same": {
        "left": "excited",
        "right": "excited",
        "pooled": "left",
        "large": "small",
        "flat": "mean",
    },
}
