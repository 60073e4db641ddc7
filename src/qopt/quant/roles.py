"""What the graph tells of a float tensor: data, a mask, an index, a function of another."""

import numpy as np
import onnx

from qopt.graph.core import Array, Graph, Node, Value
from qopt.graph.cost import RESHAPES
from qopt.graph.dims import product
from qopt.graph.operands import read
from qopt.quant.layers import FLOAT, Layer

MASKED = -5e3  # masks use -10,000 and below
_BELOW_ALL_DATA = -1e8
ARITHMETIC = ("Add", "Sub", "Mul", "Div")
ELEMENTWISE = frozenset(
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu "  # noqa: SIM905
    "HardSigmoid HardSwish LeakyRelu Log Max Min Mish Neg Pow PRelu Reciprocal Relu Round Selu "
    "Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu".split()
) | set(ARITHMETIC)
_MOVES = RESHAPES | {
    *("DepthToSpace", "Expand", "Gather", "GatherElements", "GlobalMaxPool", "Identity", "MaxPool"),
    *("Pad", "ReduceMax", "ReduceMin", "Resize", "Slice", "SpaceToDepth", "Split", "Tile"),
    "Transpose",
}
_INDEX_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
_COUNTING_TYPES = (onnx.TensorProto.BOOL, *_INDEX_TYPES)
_PASSES_MASKS = _MOVES | {
    *ARITHMETIC,
    "Cast",
    "Concat",
    "Max",
    "Min",
    "Neg",
    "Sum",
    "Trilu",
    "Where",
}


def is_activation(value: Value) -> bool:
    return value.dtype == FLOAT and value.const is None


def variables(node: Node) -> list[Value]:
    return [value for value in node.reads if is_activation(value)]


def moves(graph: Graph, node: Node) -> bool:
    """Whether each element of the results is one of the first input's, or zero."""
    operands = read(node, graph.opset) if node.kind in _MOVES else None
    if operands is None or not is_activation(node.reads[0]):
        return False
    values = operands.values
    if node.kind == "Resize":
        return bool(values["mode"] == "nearest" and not values["extrapolation_value"])
    return not values.get("constant_value")


def functions(nodes: list[Node]) -> dict[Value, Value]:
    """The tensors that are elementwise functions of one other, each with that one."""
    roots: dict[Value, Value] = {}
    for node in (node for node in nodes if node.kind in ELEMENTWISE):
        inputs = [value for value in node.reads if value.const is None or value.const.size != 1]
        found = {roots.get(value, value) for value in inputs}
        if len(found) == 1 and all(map(is_activation, inputs)):
            roots[node.results[0]] = found.pop()
    return roots


def holds_mask(value: Value, limit: float = MASKED) -> bool:
    constant: Array | None = value.const
    return constant is not None and value.dtype == FLOAT and bool(np.any(constant <= limit))


def _weights_in_softmax(nodes: list[Node]) -> dict[Value, float]:
    """The tensors on their way to a Softmax, each with the least factor that it meets there."""
    weights: dict[Value, float] = {}
    for node in reversed(nodes):
        after = [weights[v] for v in node.results if v in weights and node.kind in _PASSES_MASKS]
        if node.kind in ("Softmax", "LogSoftmax"):
            after = [1.0]
        for value in variables(node) if after else ():
            weights[value] = min(weights.get(value, np.inf), min(after) * _factor(node))
    return weights


def _factor(node: Node) -> float:
    for index, value in enumerate(node.reads if node.kind in ("Mul", "Div") else ()):
        if value.const is not None and value.const.size and 0 < value.const.min() < np.inf:
            if node.kind == "Mul":
                return float(value.const.min())
            return 1 / float(value.const.max()) if index else 1.0
    return 1.0


def _applies_mask(node: Node, counted: set[Value]) -> bool:
    """Away from a Softmax, a number such as -32,768 may also be the offset of real data."""
    selects = node.kind == "Where" or not counted.isdisjoint(node.reads)
    return any(holds_mask(value, MASKED if selects else _BELOW_ALL_DATA) for value in node.reads)


def masks(nodes: list[Node], counted: set[Value]) -> tuple[set[Value], dict[Value, float]]:
    """The masks of attentions, and all tensors in which a huge negative number means "masked".

    Each of the latter has the factor by which it is multiplied before its Softmax.
    """
    before_softmax = _weights_in_softmax(nodes)
    scores: set[Value] = set()
    pure: set[Value] = set()
    maskable = dict(before_softmax)
    for node in nodes:
        inputs = variables(node)
        if node.kind not in _PASSES_MASKS or not scores.isdisjoint(inputs):
            scores.update(node.results if inputs else ())
            if node.kind == "Add" and node.results[0] in before_softmax:
                pure.update(value for value in inputs if value not in scores)
        inherits = any(value in maskable for value in inputs)
        if node.kind in _PASSES_MASKS and (inherits or _applies_mask(node, counted)):
            maskable.update((value, before_softmax.get(value, 1.0)) for value in node.results)
    for node in reversed(nodes):
        if not pure.isdisjoint(node.results):
            pure.update(variables(node))
    return pure, maskable


def _fed_indices(graph: Graph, nodes: list[Node]) -> set[Value]:
    """The float inputs that serve only to be cast to integers."""
    used_as_data = set(graph.outputs)
    for node in reversed(nodes):
        casts = node.kind == "Cast" and node.results[0].dtype in _INDEX_TYPES
        passes = node.kind in _PASSES_MASKS | ELEMENTWISE and used_as_data.isdisjoint(node.results)
        if not casts and not passes:
            used_as_data.update(node.reads)
    return set(graph.inputs) - used_as_data


def counts(graph: Graph, nodes: list[Node]) -> set[Value]:
    """Float tensors that hold only indices, sizes or truth values, and what is made of those."""
    found = _fed_indices(graph, nodes)
    for node in nodes:
        inputs = [value for value in node.reads if value.const is None]
        looks_up = node.kind.startswith("Gather") and node.reads[0].const is not None
        counted = all(value in found or value.dtype in _COUNTING_TYPES for value in inputs)
        if counted and not looks_up and node.kind in _PASSES_MASKS | ELEMENTWISE | {"ReduceSum"}:
            found.update(node.results)
    return found


def channel_axes(graph: Graph, nodes: list[Node], layers: list[Layer]) -> dict[Value, int]:
    """The axis along which a tensor's statistics are kept. A tensor without one is one channel."""
    axes = {layer.x: layer.axis for layer in layers}
    axes |= {value: layer.axis for layer in layers for value in (layer.y, layer.node.results[0])}
    for node in nodes:
        for result in (value for value in node.results if value not in axes and value.shape):
            inherited = (carried_axis(graph, node, v, axes[v]) for v in node.reads if v in axes)
            if (axis := next((a for a in inherited if a is not None), None)) is not None:
                axes[result] = axis
    return {v: axis for v, axis in axes.items() if v.shape and isinstance(v.shape[axis], int)}


def carried_axis(graph: Graph, node: Node, source: Value, axis: int) -> int | None:
    """The axis of the node's result that takes the place of this one."""
    old, new = source.shape, node.results[0].shape
    operands = read(node, graph.opset)
    if old is None or new is None or operands is None:
        return None
    if node.kind == "Transpose":
        return int(operands.values["perm"].index(axis))
    if node.kind in RESHAPES:
        after = product(old[axis + 1 :])
        places = (
            i for i, size in enumerate(new) if (size, product(new[i + 1 :])) == (old[axis], after)
        )
        return next(places, None)
    if node.kind.startswith("Reduce") and len(new) < len(old):
        gone = operands.values["axes"]
        kept = isinstance(gone, list) and axis not in gone
        return axis - sum(other < axis for other in gone) if kept else None
    return axis if len(new) == len(old) and node.kind not in ("MatMul", "Einsum") else None
