"""Keep a model's float16 inputs and outputs around a graph that computes in float32."""

from collections.abc import Mapping

import onnx

from qopt.graph.core import Graph, Node, Value
from qopt.graph.cost import macs
from qopt.graph.origin import Origin
from qopt.graph.protos import FLOATS
from qopt.graph.splice import redirect, splice

_FLOAT = onnx.TensorProto.FLOAT


def has_other_floats(graph: Graph) -> bool:
    """Whether it is fed, or has layers that compute, in a float type other than float32."""
    results = (node.results[0] for node in graph if macs(node))
    return any(v.dtype in FLOATS and v.dtype != _FLOAT for v in (*graph.inputs, *results))


def other_float_ports(graph: Graph) -> dict[str, int]:
    """The inputs and outputs that are floats but not float32, with their types."""
    ports = (*graph.inputs, *graph.outputs)
    return {v.name: v.dtype for v in ports if v.dtype in FLOATS and v.dtype != _FLOAT}


def restore_ports(graph: Graph, types: Mapping[str, int]) -> None:
    """Give these inputs and outputs their types back, each through a Cast."""
    for value in dict.fromkeys((*graph.inputs, *graph.outputs)):
        if value.name not in types or value.const is not None:
            continue
        inner = Value(graph.fresh_name(value.name, "float32"), _FLOAT, value.shape)
        redirect(graph, value, inner)
        producer = value.producer
        if producer:
            graph.assign(
                producer, outputs=tuple(inner if v is value else v for v in producer.outputs)
            )
        graph.assign(value, dtype=types[value.name])
        source, result = (inner, value) if producer else (value, inner)
        to = onnx.helper.make_attribute("to", result.dtype).SerializeToString()
        name, order = graph.fresh_name(value.name, "Cast"), graph.order_near(producer)
        graph.add(Node("Cast", (source,), (result,), (to,), name, order=order))
    graph.journal.clear()


def strip_port_casts(graph: Graph) -> None:
    """In a graph that is all float32 again, remove the Casts of `restore_ports`."""
    for node in graph.ordered():
        if node.kind == "Cast" and node.reads[0].dtype == node.results[0].dtype == _FLOAT:
            splice(graph, node, {node.results[0]: node.reads[0]}, [], Origin(("export",), ()))
    graph.journal.clear()
