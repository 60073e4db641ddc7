"""Copy the part of a graph that lies between some tensors. Weights are shared."""

from collections.abc import Sequence
from dataclasses import replace

import onnx

from qopt.graph.core import Graph, Node, Value


def extract(graph: Graph, starts: Sequence[Value], ends: Sequence[Value]) -> Graph:
    """What computes `ends` from `starts`, and from the graph's inputs where those do not do."""
    given = set(starts)
    reached: set[Value] = set(ends)
    nodes: list[Node] = []
    for node in reversed(graph.ordered()):
        if any(value in reached and value not in given for value in node.results):
            reached.update(node.reads)
            nodes.append(node)
    inputs = [value for value in dict.fromkeys((*graph.inputs, *starts)) if value in reached]

    header = onnx.ModelProto()
    header.CopyFrom(graph.header)
    part = Graph(header, graph.opset)
    part.names = set(graph.names)
    copies: dict[Value, Value] = {}

    def copy(value: Value) -> Value:
        if value not in copies:
            copies[value] = replace(value, producer=None, is_input=False, is_output=False)
        return copies[value]

    def result(value: Value) -> Value:
        if value not in given:
            return copy(value)
        # A node with several results may be needed for one while another is now fed.
        return Value(part.fresh_name(value.name, "unused"), value.dtype, value.shape)

    for index, node in enumerate(reversed(nodes)):
        part.add(
            replace(
                node,
                inputs=tuple(value and copy(value) for value in node.inputs),
                outputs=tuple(value and result(value) for value in node.outputs),
                captures=tuple(map(copy, node.captures)),
                order=(index,),
                memo={},
            )
        )
    part.inputs, part.outputs = tuple(map(copy, inputs)), tuple(map(copy, ends))
    for value in part.inputs:
        value.is_input, value.known = True, None
    for value in part.outputs:
        value.is_output = True
    part.defaults = {v.name: graph.defaults[v.name] for v in inputs if v.name in graph.defaults}
    part.journal.clear()
    return part


def copy_of(source: Graph) -> Graph:
    """With all its inputs, used or not. Weights are shared."""
    graph = extract(source, [], source.outputs)
    values = graph.values()
    graph.inputs = tuple(values.get(value.name) or replace(value) for value in source.inputs)
    graph.defaults = dict(source.defaults)
    return graph
