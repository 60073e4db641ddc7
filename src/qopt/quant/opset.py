"""Give a graph the opset that its QuantizeLinear and DequantizeLinear nodes will need."""

from qopt.errors import QoptError
from qopt.graph.build import Builder
from qopt.graph.core import Graph
from qopt.graph.extract import copy_of
from qopt.graph.operands import read
from qopt.graph.opsets import move_to_opset
from qopt.graph.origin import Origin
from qopt.graph.quantized import WIDE_OPSET
from qopt.graph.schemas import SOFTMAXES
from qopt.graph.spelling import Unbuildable
from qopt.graph.splice import splice

_PER_CHANNEL_OPSET = 13
_IR_VERSIONS = {_PER_CHANNEL_OPSET: 7, WIDE_OPSET: 10}


def copy_for_pairs(source: Graph, wide: bool) -> Graph:
    graph, opset = copy_of(source), WIDE_OPSET if wide else _PER_CHANNEL_OPSET
    try:
        if graph.opset < opset:
            move_to_opset(graph, opset)
    except Unbuildable as problem:
        raise QoptError(
            f"the quantized model needs opset {opset}, and {problem}",
            f"export the model with opset {opset}",
        ) from None
    graph.header.ir_version = max(graph.header.ir_version, _IR_VERSIONS[opset])
    return graph


def unflatten_softmaxes(graph: Graph) -> None:
    """Before opset 13 a Softmax spans several axes, which later opsets cannot say in one node."""
    for node in graph.ordered():
        operands = read(node, graph.opset) if node.kind in SOFTMAXES else None
        if operands and operands.values["flatten"]:
            build, x = Builder(graph, node.label), node.reads[0]
            rows = build.one(
                node.kind, build.one("Flatten", x, axis=operands.values["axis"]), axis=1
            )
            shape = list(x.shape or ()) if x.is_fixed else build.one("Shape", x)
            origin = Origin(("raise_opset",), (node.label,))
            splice(
                graph,
                node,
                {node.results[0]: build.one("Reshape", rows, shape=shape)},
                build.nodes,
                origin,
            )
    graph.journal.clear()
