"""Follow each tensor's axis of channels through the graph."""

from qopt.graph.core import Graph, Node, Value
from qopt.graph.dims import product
from qopt.graph.operands import read
from qopt.graph.traits import RESHAPES
from qopt.qgraph.weighted import WeightedLayer


def channel_axes(graph: Graph, nodes: list[Node], layers: list[WeightedLayer]) -> dict[Value, int]:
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
