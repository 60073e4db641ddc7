"""Give a graph the outputs that one of TI's programs needs."""

from collections.abc import Sequence

from qopt.graph.build import Builder
from qopt.graph.core import Value


def end_with(builder: Builder, outputs: Sequence[Value]) -> None:
    """Add the builder's nodes to its graph. TIDL tells nodes apart by name, so each gets one."""
    graph = builder.graph
    last = max(graph, key=lambda node: node.order, default=None)
    for node in builder.nodes:
        node.name = graph.fresh_name(node.results[0].name, f"{node.op}_node")
        node.order = graph.order_near(last)
        graph.add(node)
    for value in graph.outputs:
        value.is_output = False
    graph.outputs = tuple(outputs)
    for value in outputs:
        value.is_output = True
    graph.journal.clear()
