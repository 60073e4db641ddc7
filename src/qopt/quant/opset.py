"""Give a graph the opset that its QuantizeLinear and DequantizeLinear nodes will need."""

from qopt.errors import QoptError
from qopt.graph.core import Graph
from qopt.graph.extract import copy_of
from qopt.graph.opsets import raise_to_opset
from qopt.graph.quantized import WIDE_OPSET
from qopt.graph.spelling import Unbuildable

_PER_CHANNEL_OPSET = 13


def copy_for_pairs(source: Graph, wide: bool) -> Graph:
    graph, opset = copy_of(source), WIDE_OPSET if wide else _PER_CHANNEL_OPSET
    try:
        raise_to_opset(graph, opset)
    except Unbuildable as problem:
        raise QoptError(
            f"the quantized model needs opset {opset}, and {problem}",
            f"export the model with opset {opset}",
        ) from None
    return graph
