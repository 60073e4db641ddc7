"""Put one more operator behind a layer. The layer's old result is then the new node's."""

from qopt.graph.build import Builder
from qopt.graph.core import Array, Graph, Node, Value
from qopt.graph.origin import Origin
from qopt.qgraph.weighted import WeightedLayer


def append_to_layer(
    graph: Graph, layer: WeightedLayer, op: str, by_channel: Array, names: tuple[str, str]
) -> Node:
    """`names` are the endings for the layer's new result, and for the new node."""
    result, last = layer.y, layer.adder or layer.node
    inner = Value(graph.fresh_name(result.name, names[0]), result.dtype, result.shape)
    graph.assign(last, outputs=(inner,))
    shape = (-1, *[1] * (len(result.shape or ()) - layer.axis - 1))
    node = Builder(graph, result.name).node(op, [inner, by_channel.reshape(shape)], {})
    node.change(outputs=(result,))
    node.name, node.order = graph.fresh_name(result.name, names[1]), graph.order_near(last)
    node.origin = Origin(("quantize",), (last.label,))
    graph.add(node)
    return node
