"""Seeded random models: one operator with random attributes, or a rule's example with changes."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qopt.rulelang.examples import example_model

UNARY = ("Relu", "Sigmoid", "Neg", "Abs", "Tanh", "Softsign", "Identity", "Softplus")


class Sketch:
    """A model under construction. Settings go in as attributes or inputs, as its opset wants."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.opset = self.pick([9, 10, 11, 12, 13, 13, 17, 18, 18, 19, 21, 23])
        self.graph = onnx.GraphProto(name="sketch")
        self.count = 0

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def ints(self, low, high, count):
        return self.random.integers(low, high + 1, count).tolist()

    def int(self, low, high):
        return self.ints(low, high, 1)[0]

    def chance(self, share=0.5):
        return self.random.random() < share

    def shape(self, low=1, high=5):
        return [self.pick([1, 1, 2, 3, 4, 5]) for _ in range(self.int(low, high))]

    def axis(self, rank):
        return self.int(-rank if self.opset >= 11 else 0, rank - 1)

    def axes(self, rank):
        chosen = self.random.permutation(rank)[: self.int(1, rank)].tolist()
        return [axis - rank * (self.opset >= 11 and self.chance()) for axis in chosen]

    def name(self):
        self.count += 1
        return f"t{self.count}"

    def input(self, shape):
        self.graph.input.append(helper.make_tensor_value_info(self.name(), 1, shape))
        return self.graph.input[-1].name

    def constant(self, values, dtype=np.float32):
        self.graph.initializer.append(numpy_helper.from_array(np.array(values, dtype), self.name()))
        return self.graph.initializer[-1].name

    def weight(self, shape):
        return self.constant(self.random.standard_normal(shape))

    def operand(self, shape):
        return self.weight(shape) if self.chance() else self.input(shape)

    def node(self, op, *inputs, outputs=1, **settings):
        schema, inputs = onnx.defs.get_schema(op, self.opset), list(inputs)
        for formal in schema.inputs[len(inputs) :]:
            given = settings.pop(formal.name, None)
            dtype = np.float32 if formal.name in ("scales", "roi") else np.array(given).dtype
            dtype = np.float32 if dtype == np.float64 else dtype
            inputs.append("" if given is None else self.constant(given, dtype))
        while not inputs[-1]:
            inputs.pop()
        known = {k: v for k, v in settings.items() if k in schema.attributes and v is not None}
        names = [self.name() for _ in range(outputs)]
        self.graph.node.append(helper.make_node(op, inputs, names, **known))
        return names if outputs > 1 else names[0]

    def model(self, results):
        for name in results if isinstance(results, list) else [results]:
            self.graph.output.add(name=name)
        imports = [helper.make_opsetid("", self.opset)]
        return helper.make_model(self.graph, opset_imports=imports, ir_version=8)


def _window(s, sizes, most_stride=4):
    rank = s.pick([1, 2, 2, 2, 2, 3])
    kernel = [s.pick(sizes if rank < 3 else [1, 2, 3]) for _ in range(rank)]
    strides = s.ints(1, most_stride, rank)
    if s.chance():
        kernel, strides = kernel[:1] * rank, [s.pick([1, 2, strides[0], kernel[0]])] * rank
    settings = {"kernel_shape": kernel, "strides": strides}
    if s.chance(0.25):
        settings["dilations"] = s.ints(1, 3, rank)
    if s.chance(0.6):
        settings["pads"] = [s.int(0, k - 1) for k in kernel * 2]
    elif s.chance(0.4):
        settings["auto_pad"] = s.pick(["SAME_UPPER", "SAME_LOWER", "VALID"])
    spans = zip(kernel, settings.get("dilations", [1] * rank), strict=True)
    slack = s.pick([0, 3, 9])
    return [(k - 1) * d + 1 + s.int(0, slack) for k, d in spans], settings


def pool(s):
    size, settings = _window(s, [1, 2, 3, 4, 5, 6, 7, 9])
    x = s.input([s.pick([1, 1, 2]), s.int(1, 3), *size])
    flags = {"ceil_mode": s.int(0, 1), "count_include_pad": s.int(0, 1)}
    return s.node(s.pick(["MaxPool", "AveragePool"]), x, **settings, **flags)


def conv(s):
    size, settings = _window(s, [1, 1, 2, 3, 3, 4, 5, 6, 7, 8, 9, 13])
    group, inner, outer = s.pick([(1, 2, 3), (1, 1, 1), (3, 1, 1), (2, 2, 1), (2, 1, 2)])
    if "pads" in settings and s.chance(0.3):
        size = [max(1, n - p) for n, p in zip(size, settings["pads"], strict=False)]
    x = s.input([s.pick([1, 1, 2]), group * inner, *size])
    w = s.weight([group * outer, inner, *settings["kernel_shape"]])
    bias = [s.weight([group * outer])] * s.int(0, 1)
    return s.node("Conv", x, w, *bias, group=group, **settings)


def conv_transpose(s):
    size, settings = _window(s, [1, 2, 3, 4, 5, 8])
    while len(size) > 2:
        size, settings = _window(s, [1, 2, 3, 4, 5, 8])
    group = s.int(1, 2)
    x = s.input([1, group * 2, *s.ints(2, 5, len(size))])
    w = s.weight([group * 2, 3, *settings["kernel_shape"]])
    if s.chance() and "auto_pad" not in settings:
        settings["output_padding"] = [s.int(0, step - 1) for step in settings["strides"]]
    bias = [s.weight([group * 3])] * s.int(0, 1)
    return s.node("ConvTranspose", x, w, *bias, group=group, **settings)


def reduction(s):
    shape = s.shape(1, 6)
    op = "Reduce" + s.pick(["Mean", "Sum", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp"])
    axes = s.axes(len(shape)) if s.chance(0.9) else None
    return s.node(op, s.input(shape), axes=axes, keepdims=s.int(0, 1))


def along_axis(s):
    shape = s.shape(1, 6)
    x, axis = s.input(shape), s.axis(len(shape))
    op = s.pick(["Softmax", "LogSoftmax", "ArgMax", "ArgMin", "TopK", "Concat", "Gather", "Split"])
    if op == "TopK":
        k = s.int(1, shape[axis])
        return s.node(op, x, outputs=2, axis=axis, k=k, K=[k], largest=s.int(0, 1))
    if op == "Concat":
        return s.node(op, x, s.operand(shape), x, axis=axis)
    if op == "Gather":
        indices = s.random.integers(-shape[axis] * (s.opset >= 11), shape[axis], s.shape(0, 2))
        return s.node(op, x, s.constant(indices, np.int64), axis=axis)
    if op == "Split":
        sizes = [shape[axis], 1, shape[axis] - 1 or 1]
        shape[axis] = sum(sizes)
        return s.node(op, s.input(shape), outputs=3, axis=axis, split=sizes)[::2]
    return s.node(op, x, axis=axis, keepdims=s.int(0, 1), select_last_index=s.int(0, 1))


def slicing(s):
    shape = [n + s.int(0, 6) for n in s.shape(1, 5)]
    axes = s.axes(len(shape))[:3]
    steps = [s.pick([1, 1, 2, 2, 3, -1, -2]) if s.opset > 9 else 1 for _ in axes]
    bounds = []
    for axis, step in zip(axes, steps, strict=True):
        size = shape[axis]
        low, high = sorted(s.ints(0, size - 1, 2))
        start, end = (low, high + 1) if step > 0 else (high, low - 1 - size)
        far = 2**63 - 1 if step > 0 else -(2**63)
        bounds.append((start - size * s.int(0, 1), s.pick([end, end, far])))
    starts, ends = map(list, zip(*bounds, strict=True))
    return s.node("Slice", s.input(shape), starts=starts, ends=ends, axes=axes, steps=steps)


def padding(s):
    shape = [n + 2 for n in s.shape(1, 5)]
    mode = s.pick(["constant", "constant", "reflect", "edge"])
    pads = [s.pick([0, 0, 1, 2, -1 if mode == "constant" else 0]) for _ in shape * 2]
    fill = s.pick([0.0, 0.0, 1.5])
    return s.node("Pad", s.input(shape), pads=pads, mode=mode, value=fill, constant_value=fill)


def resize(s):
    s.opset = max(s.opset, 10)
    shape = [1, 2, *s.ints(2, 9, s.pick([1, 2, 2, 2]))]
    scales = [1, 1] + [s.pick([1, 2, 2, 3, 4, 1.5, 0.5, 0.7]) for _ in shape[2:]]
    by_size = s.opset >= 13 and s.chance()
    origins = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]
    return s.node(
        "Resize",
        s.input(shape),
        roi=[] if s.opset in (11, 12) else None,
        scales=None if by_size else scales,
        sizes=[max(1, int(n * f)) for n, f in zip(shape, scales, strict=True)] if by_size else None,
        mode=s.pick(["nearest", "linear", "cubic" if s.opset > 10 else "linear"]),
        coordinate_transformation_mode=s.pick(origins),
        nearest_mode=s.pick(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
    )


def _broadcastable(s, shape):
    return [n if s.chance(0.6) else 1 for n in shape][s.int(0, len(shape)) * s.chance() :]


def arithmetic(s):
    shape = s.shape(1, 6)
    a, b = s.input(_broadcastable(s, shape)), s.operand(_broadcastable(s, shape))
    op = s.pick(["Add", "Sub", "Mul", "Div", "Max", "Min", "Mean", "Sum", "Where", "Clip"])
    if op == "Clip":
        low = s.pick([-2.0, -0.5, 0.0, 0.25])
        return s.node(op, a, min=s.pick([low, None]), max=s.pick([low + 0.5, None]))
    inputs = [a, b] if s.chance() else [b, a]
    if op == "Where":
        return s.node(
            op, s.constant(s.random.random(_broadcastable(s, shape)) < 0.5, bool), *inputs
        )
    return s.node(op, *inputs, *[a] * (op in ("Max", "Min", "Mean", "Sum") and s.chance()))


def product(s):
    rows, inner, columns = s.ints(1, 4, 3)
    if s.chance(0.4):
        flips = s.ints(0, 1, 2)
        a = s.input([rows, inner][:: 1 - 2 * flips[0]])
        b = s.operand([inner, columns][:: 1 - 2 * flips[1]])
        c = s.operand(_broadcastable(s, [rows, columns]))
        factors = {"alpha": s.pick([1.0, 0.5]), "beta": s.pick([1.0, 0.0, 2.0])}
        return s.node("Gemm", a, b, c, transA=flips[0], transB=flips[1], **factors)
    batch = s.shape(0, 4)
    a = s.input([*_broadcastable(s, batch), rows, inner] if s.chance(0.9) else [inner])
    b = s.operand([*_broadcastable(s, batch), inner, columns] if s.chance(0.9) else [inner])
    return s.node("Add", s.node("MatMul", a, b), s.weight(s.pick([[], [columns], [1, columns]])))


def einsum(s):
    s.opset = max(s.opset, 12)
    sizes = dict(zip("abcde", s.ints(1, 4, 5), strict=True))
    terms = ["".join(s.random.permutation(list(sizes))[: s.int(1, 4)]) for _ in range(s.int(1, 3))]
    result = "".join(s.random.permutation(sorted(set("".join(terms))))[: s.int(1, 4)])
    inputs = [s.input([sizes[letter] for letter in term]) for term in terms]
    return s.node("Einsum", *inputs, equation=f"{','.join(terms)}->{result}")


def movement(s):
    """A chain that only rearranges, with functions of one element in between."""
    shape = s.shape(2, 5)
    x = s.input(shape)
    for _ in range(s.int(2, 6)):
        step = s.pick(["Transpose", "Transpose", "Reshape", "Reshape", "Unary", "Mul", "Expand"])
        if step == "Transpose":
            perm = s.random.permutation(len(shape)).tolist()
            x, shape = s.node(step, x, perm=perm), [shape[axis] for axis in perm]
        elif step == "Reshape":
            factors = [f for n in shape for f in ([2, n // 2] if n > 2 and n % 2 == 0 else [n])]
            factors = s.random.permutation(factors).tolist() if s.chance(0.3) else factors
            cuts = [0, *sorted(s.ints(0, len(factors), s.int(0, 5))), len(factors)]
            shape = [int(np.prod(factors[a:b])) for a, b in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
            x = s.node(step, x, shape=shape)
        elif step == "Expand":
            shape = [s.pick([1, 3]) if n == 1 else n for n in shape]
            x = s.node(step, x, shape=shape)
        elif step == "Mul":
            x = s.node(s.pick(["Mul", "Add"]), x, s.weight(_broadcastable(s, shape)))
        else:
            x = s.node(s.pick(UNARY), x)
    return s.node("Relu", x)


def affine(s):
    """Layers with scales, shifts and padding around them, and sometimes a second reader."""
    x, results = s.input([s.int(1, 2), 4, 6, 6]), []
    for _ in range(s.int(2, 6)):
        step = s.pick(["Conv", "Conv", "ConvTranspose", "Norm", "Pad", "Scale", "Scale", "Scale"])
        if step.startswith("Conv"):
            group, k = s.pick([1, 2, 4]), s.pick([1, 3])
            w, bias = s.weight([4, 4 // group, k, k]), [s.weight([4])] * s.int(0, 1)
            x = s.node(step, x, w, *bias, group=group, pads=[k // 2 * s.int(0, 1)] * 4)
        elif step == "Norm":
            variance = s.constant(s.random.random(4) + 0.1)
            x = s.node("BatchNormalization", x, *[s.weight([4]) for _ in range(3)], variance)
        elif step == "Pad":
            x = s.node(step, x, pads=[0, 0, *s.ints(0, 1, 2), 0, 0, *s.ints(0, 1, 2)])
        else:
            c = s.weight(s.pick([[], [1], [4, 1, 1], [1, 4, 1, 1]]))
            op = s.pick(["Add", "Sub", "Mul", "Div"])
            x = s.node(op, x, c) if op == "Div" or s.chance(0.7) else s.node(op, c, x)
        results += [x] * s.chance(0.15)
    return list(dict.fromkeys([*results, x]))


FAMILIES = [
    *(pool, conv, conv_transpose, reduction, along_axis, slicing, padding),
    *(resize, arithmetic, product, einsum, movement, affine),
]


def random_model(family, seed):
    sketch = Sketch(seed)
    return sketch.model(family(sketch))


def varied_example(rule, example, seed):
    """The example with other weights and, mostly, one change that its rule must notice."""
    s, model = Sketch(seed), example_model(rule, example)
    graph = model.graph
    for tensor in graph.initializer:
        values = numpy_helper.to_array(tensor)
        if values.dtype.kind == "f" and values.size > 4 and np.isfinite(values).all():
            values = values * s.random.uniform(0.5, 1.5, values.shape).astype(values.dtype)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for _ in range(seed and s.int(1, 2)):
        s.pick(CHANGES)(s, graph)
    return model


def _expose_inner(s, graph):
    name = s.pick([name for node in graph.node for name in node.output])
    if name not in [output.name for output in graph.output]:
        graph.output.add(name=name)


def _add_reader(s, graph):
    name = s.pick([name for node in graph.node for name in node.output])
    graph.node.append(
        helper.make_node(s.pick(UNARY), [name], [graph.output.add(name=s.name() + "_").name])
    )


def _change_dimension(s, graph):
    old, new = s.int(1, 9), s.pick([1, 2, 5, 7, "N"])
    dims = [dim for info in graph.input for dim in info.type.tensor_type.shape.dim]
    for dim in [dim for dim in dims if dim.dim_value == old] or dims[:1]:
        setattr(dim, "dim_param" if new == "N" else "dim_value", new)


def _change_attribute(s, graph):
    attributes = [a for node in graph.node for a in node.attribute if a.name != "to"]
    if attributes:
        attribute = s.pick(attributes)
        if attribute.name == "perm":
            attribute.ints[:] = s.random.permutation(attribute.ints).tolist()
        elif attribute.ints:
            at = s.int(0, len(attribute.ints) - 1)
            attribute.ints[at] = max(
                attribute.ints[at] + s.pick([-1, 1, 2]), int(attribute.name != "pads")
            )
        elif attribute.type == attribute.INT:
            attribute.i = (
                s.pick([0, 1, -1, 2])
                if attribute.name == "axis"
                else s.int(1, 2) % (2 + (attribute.i > 1))
            )
        elif attribute.type == attribute.FLOAT:
            attribute.f *= 1.5


def _change_constant(s, graph):
    if graph.initializer:
        tensor = s.pick(graph.initializer)
        values = numpy_helper.to_array(tensor).copy()
        if values.dtype.kind == "f" and s.chance():
            values = values.reshape((1,) * s.int(0, 4) + values.shape + (1,) * s.int(0, 1))
        elif values.size and values.dtype.kind in "fi":
            values.flat[s.int(0, values.size - 1)] += s.pick([1, -1, 2])
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def _swap_inputs(s, graph):
    node = s.pick(graph.node)
    if len(node.input) == 2:
        node.input.reverse()


CHANGES = [
    _expose_inner,
    _add_reader,
    _change_dimension,
    _change_attribute,
    _change_constant,
    _swap_inputs,
]
