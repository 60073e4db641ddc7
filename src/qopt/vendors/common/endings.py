"""Give a graph the last nodes and the outputs that a vendor's program needs."""

from collections.abc import Sequence

from qopt.graph.build import Builder
from qopt.graph.core import Graph, Node, Value


def add_nodes(builder: Builder, near: Node | None) -> None:
    """The vendors' tools tell nodes apart by name, so each gets one."""
    graph = builder.graph
    for node in builder.nodes:
        node.name = graph.fresh_name(node.results[0].name, f"{node.op}_node")
        node.order = graph.order_near(near)
        graph.add(node)


def set_outputs(graph: Graph, outputs: Sequence[Value]) -> None:
    for value in graph.outputs:
        value.is_output = False
    graph.outputs = tuple(outputs)
    for value in outputs:
        value.is_output = True
    graph.journal.clear()


def end_with(builder: Builder, outputs: Sequence[Value]) -> None:
    add_nodes(builder, max(builder.graph, key=lambda node: node.order, default=None))
    set_outputs(builder.graph, outputs)
