"""Turn a QDQ graph into the float graph under it, with its weights left on their grid."""

import re
from dataclasses import replace

from qopt.errors import QoptError
from qopt.graph.build import Builder
from qopt.graph.core import DEQUANTIZE, QUANTIZE, Graph, Node, Value
from qopt.graph.origin import Origin
from qopt.graph.protos import dtype_name
from qopt.graph.splice import remove_dead, splice
from qopt.graph.traits import clamp_bounds, moves_data
from qopt.qgraph.graph import QuantizedGraph
from qopt.qgraph.params import QuantParams
from qopt.qgraph.reader import read_qdq

_INTEGER_OPERATORS = re.compile(r"QLinear|QGemm|QAttention|DynamicQuantize|.*(Integer|NBits)")
_NEVER_NEGATIVE = ("Abs", "Exp", "HardSigmoid", "Relu", "Sigmoid", "Softmax", "Softplus", "Sqrt")
_MEANS = ("AveragePool", "GlobalAveragePool", "ReduceMean", "Resize")
_KEEP_THE_SIGN = ("Add", "Concat", "Mul", *_MEANS)
_BOUNDED = ("Clip", "Cos", "HardSigmoid", "Sigmoid", "Sin", "Softmax", "Tanh")
_AS_QDQ = "quantize the float model with `qopt quantize`, or statically in the QDQ format"


def unquantize(graph: Graph) -> tuple[QuantizedGraph, list[str]]:
    """In place, and without conversions: a tensor has the width in which it is made."""
    for node in graph.ordered():
        if _INTEGER_OPERATORS.match(node.op):
            raise QoptError(f"{node!r} computes on integers, and cannot be exported", _AS_QDQ)
    quantized, notes = read_qdq(graph), []
    remove_dead(graph, graph)
    for value in graph.inputs:
        value.is_input = value.const is None
    graph.inputs, graph.defaults = tuple(value for value in graph.inputs if value.is_input), {}
    conversions = set(filter(quantized.converts, graph))
    if graph.info.quantization is None and (count := _restore_clamps(quantized)):
        notes.append(f"Relu or Clip nodes stand in for the quantizers that clamp ({count})")
    for node in graph.ordered():
        if quantized.takes_codes(node):
            _spell_out(graph, node, quantized.params[node.results[0]])
        elif quantized.gives_codes(node):
            codes = node.results[0]
            for reader in graph.readers(codes):
                raise QoptError(f"{reader!r} reads the integers of {node!r} as its own", _AS_QDQ)
            notes.append(f"output {codes.name!r} was {dtype_name(codes.dtype)}, and is now float")
            codes.dtype = node.reads[0].dtype
            quantized.bypass(node, node.reads[0])
        elif node in conversions:
            quantized.bypass(node, node.reads[0])
        elif node.kind in (QUANTIZE, DEQUANTIZE):
            raise QoptError(f"{node!r} has no one constant scale on 8 or 16 bits", _AS_QDQ)
    values = set(graph.values().values())
    quantized.params = {v: params for v, params in quantized.params.items() if v in values}
    quantized.constants = {v: codes for v, codes in quantized.constants.items() if v in values}
    graph.journal.clear()
    return quantized, notes


def _origin(node: Node) -> Origin:
    return Origin(("export",), (node.label,))


def _restore_clamps(quantized: QuantizedGraph) -> int:
    """onnxruntime's quantizer deletes each Relu and Clip whose work the range does.

    Such a range starts at 0 or has a whole width. A clamp to it changes nothing in the
    quantized model, so one too many does no harm.
    """
    graph, params, nodes = quantized.graph, quantized.params, quantized.graph.ordered()
    from_zero = {value for value in params if params[value].span[0] == 0}
    never_negative = set(from_zero)
    for node in nodes:
        known = _is_never_negative(graph, node, never_negative)
        never_negative.update(node.results if known else ())
        for value in (v for v in node.results if v in params and _is_computed(quantized, v)):
            low, high = params[value].span
            width = high - low
            clips = abs(width - round(width)) < 1e-6 * width and node.kind not in _BOUNDED
            if clips and low <= 0 < high:
                _clamp(graph, node, value, "Clip", min=low, max=round(width) + low)
            elif value in from_zero and not known:
                _clamp(graph, node, value, "Relu")
    return len(graph) - len(nodes)


def _is_computed(quantized: QuantizedGraph, value: Value) -> bool:
    """Whether the tensor can hold more than an input or an earlier quantizer gave it."""
    graph, params = quantized.graph, quantized.params[value]
    while (node := value.producer) and (moves_data(graph, node) or node.kind == "Cast"):
        if (value := node.reads[0]) in quantized.params:
            return quantized.params[value] != params
    return node is not None and node.kind not in (QUANTIZE, DEQUANTIZE)


def _is_never_negative(graph: Graph, node: Node, known: set[Value]) -> bool:
    if bounds := clamp_bounds(graph, node):
        return bounds[0] >= 0
    if moves_data(graph, node):
        return node.reads[0] in known
    data = node.reads[:1] if node.kind in _MEANS else node.reads
    return node.kind in _NEVER_NEGATIVE or (node.kind in _KEEP_THE_SIGN and known.issuperset(data))


def _clamp(graph: Graph, producer: Node, value: Value, kind: str, **bounds: float) -> None:
    """The tensor keeps its name, which was that of the deleted node's result."""
    before = Value(graph.fresh_name(value.name, "unclamped"), value.dtype, value.shape)
    graph.assign(producer, outputs=tuple(before if v is value else v for v in producer.outputs))
    builder = Builder(graph, value.name)
    builder.one(kind, before, **bounds)
    (node,) = builder.nodes
    order, origin = graph.order_near(producer), _origin(producer)
    graph.add(replace(node, outputs=(value,), order=order, origin=origin))


def _spell_out(graph: Graph, node: Node, params: QuantParams) -> None:
    """For integers that come from outside."""
    builder = Builder(graph, node.results[0].name)
    steps = builder.one("Cast", node.reads[0], to="float32")
    if params.zero_point:
        steps = builder.one("Add", steps, -float(params.zero_point))
    real = builder.one("Mul", steps, params.scale)
    splice(graph, node, {node.results[0]: real}, builder.nodes, _origin(node))
