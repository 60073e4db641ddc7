"""Read a graph in ONNX's QDQ form, whichever tool wrote it."""

import math

from qopt.errors import QoptError
from qopt.graph.core import DEQUANTIZE, QUANTIZE, Graph, Node, Value
from qopt.graph.protos import FLOATS, dtype_name, numpy_dtype
from qopt.graph.quantized import dequantizer
from qopt.graph.splice import set_input
from qopt.qgraph.folding import fold_constants
from qopt.qgraph.graph import QuantizedGraph
from qopt.qgraph.params import CODE_TYPES, QuantParams


def read_qdq(graph: Graph) -> QuantizedGraph:
    """In place: the graph loses its pairs, and all that follows from constants is folded."""
    quantized = QuantizedGraph(graph)
    declared = {value: value.shape for value in graph.values().values()}
    fold_constants(quantized)
    for value, shape in declared.items():
        value.shape = shape if value.shape is None else value.shape
    stated = {node: params for node in graph.ordered() if (params := _stated_params(node))}
    for node, params in stated.items():
        if node in graph and node.kind == DEQUANTIZE:
            quantized.params[node.results[0]] = params
        elif node in graph and node.reads[0].dtype in FLOATS:
            _remove_pair(quantized, node, stated)
    graph.journal.clear()
    return quantized


def _stated_params(node: Node) -> QuantParams | None:
    """What a quantizer or dequantizer says, if that is one scale on 8 or 16 bits."""
    if node.kind not in (QUANTIZE, DEQUANTIZE):
        return None
    codes = node.results[0] if node.kind == QUANTIZE else node.reads[0]
    numbers = [v.const.item() for v in node.reads[1:] if v.const is not None and v.const.size == 1]
    if dtype_name(codes.dtype) not in map(str, CODE_TYPES) or len(numbers) < len(node.reads) - 1:
        return None
    scale, *zero = numbers
    if not 0 < scale < math.inf:
        raise QoptError(
            f"{node!r} has the scale {scale}",
            "quantize the model again: its calibration met NaN, infinity or a constant tensor",
        )
    return QuantParams(numpy_dtype(codes.dtype), scale, int(zero[0]) if zero else 0)


def _remove_pair(
    quantized: QuantizedGraph, quantizer: Node, stated: dict[Node, QuantParams]
) -> None:
    """The quantizer stays if anything but its dequantizers reads its integers."""
    graph, params = quantized.graph, stated[quantizer]
    source, codes = quantizer.reads[0], quantizer.results[0]
    if quantized.params.get(source) != params:
        readers = (node for node in graph.readers(source) if node.kind not in ("Shape", "Size"))
        shared = source.is_output or any(stated.get(node) != params for node in readers)
        if shared or source in quantized.params or dequantizer(source):
            name = graph.fresh_name(codes.name, "real") if graph.keeps_name(codes) else codes.name
            if name == codes.name:
                codes.name = graph.fresh_name(name, "codes")
            rounded, order = Value(name, source.dtype, source.shape), quantizer.order
            graph.add(Node("Identity", (source,), (rounded,), name=quantizer.name, order=order))
            set_input(graph, quantizer, 0, rounded)
        quantized.params[quantizer.reads[0]] = params
    for node in graph.readers(codes):
        undoes = node.kind == DEQUANTIZE and stated.get(node) == params
        if undoes and node.results[0].dtype == source.dtype:
            quantized.bypass(node, quantizer.reads[0])
    if quantizer in graph:
        quantized.params[codes] = params
    else:
        quantized.aliases[codes.name] = quantizer.reads[0].name
