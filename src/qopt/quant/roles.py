"""What the graph tells of a float tensor: data, an index, a function of another."""

import onnx

from qopt.graph.core import Graph, Node, Value
from qopt.graph.cost import RESHAPES
from qopt.graph.dims import product
from qopt.graph.operands import read
from qopt.quant.layers import FLOAT, Layer

ARITHMETIC = ("Add", "Sub", "Mul", "Div")
ELEMENTWISE = frozenset(
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu "  # noqa: SIM905
    "HardSigmoid HardSwish LeakyRelu Log Max Min Mish Neg Pow PRelu Reciprocal Relu Round Selu "
    "Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu".split()
) | set(ARITHMETIC)
MOVES = RESHAPES | {
    *("DepthToSpace", "Expand", "Gather", "GatherElements", "GlobalMaxPool", "Identity", "MaxPool"),
    *("Pad", "ReduceMax", "ReduceMin", "Resize", "Slice", "SpaceToDepth", "Split", "Tile"),
    "Transpose",
}
_INDEX_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
_COUNTING_TYPES = (onnx.TensorProto.BOOL, *_INDEX_TYPES)
_REARRANGES = MOVES | {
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
    operands = read(node, graph.opset) if node.kind in MOVES else None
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


def _fed_indices(graph: Graph, nodes: list[Node]) -> set[Value]:
    """The float inputs that serve only to be cast to integers."""
    used_as_data = set(graph.outputs)
    for node in reversed(nodes):
        casts = node.kind == "Cast" and node.results[0].dtype in _INDEX_TYPES
        passes = node.kind in _REARRANGES | ELEMENTWISE and used_as_data.isdisjoint(node.results)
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
        if counted and not looks_up and node.kind in _REARRANGES | ELEMENTWISE | {"ReduceSum"}:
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
