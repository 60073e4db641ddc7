"""Find the float tensors that hold indices, sizes or truth values. Rounding would change those."""

import onnx

from qopt.graph.core import Graph, Node, Value
from qopt.graph.protos import INDEX_TYPES
from qopt.graph.traits import ELEMENTWISE, JOINS, MOVES
from qopt.qgraph.weighted import weighted_layer

_COUNTING_TYPES = (onnx.TensorProto.BOOL, *INDEX_TYPES)
_PASSES_INDICES = MOVES | JOINS | ELEMENTWISE | {"Cast", "Sum", "Trilu", "Where"}


def index_tensors(graph: Graph) -> set[Value]:
    """With what is made of them, but for the tensors that a layer with weights reads."""
    nodes = graph.ordered()
    found = _fed_indices(graph, nodes)
    for node in nodes:
        inputs = [value for value in node.reads if value.const is None]
        looks_up = node.kind.startswith("Gather") and node.reads[0].const is not None
        counted = all(value in found or value.dtype in _COUNTING_TYPES for value in inputs)
        if counted and not looks_up and node.kind in _PASSES_INDICES | {"ReduceSum"}:
            found.update(node.results)
    return found - {layer.x for node in nodes if (layer := weighted_layer(graph, node))}


def _fed_indices(graph: Graph, nodes: list[Node]) -> set[Value]:
    """The float inputs that serve only to be cast to integers."""
    used_as_data = set(graph.outputs)
    for node in reversed(nodes):
        casts = node.kind == "Cast" and node.results[0].dtype in INDEX_TYPES
        passes = node.kind in _PASSES_INDICES and used_as_data.isdisjoint(node.results)
        if not casts and not passes:
            used_as_data.update(node.reads)
    return set(graph.inputs) - used_as_data
