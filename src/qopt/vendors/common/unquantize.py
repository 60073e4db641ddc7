"""Turn a QDQ graph into the float graph under it, with its weights left on their grid."""

import re

import onnx

from qopt.errors import QoptError
from qopt.graph.build import Builder
from qopt.graph.core import Graph, Node, Value
from qopt.graph.operands import read
from qopt.graph.origin import Origin
from qopt.graph.protos import dtype_name
from qopt.graph.splice import redirect, remove_dead, splice
from qopt.graph.traits import moves_data
from qopt.qgraph.graph import QuantizedGraph
from qopt.qgraph.params import QuantParams
from qopt.sim.constants import DEQUANTIZERS, QUANTIZERS, Constants
from qopt.vendors.common.choices import Choices, is_activation

_INTEGER_OPERATORS = re.compile(r"QLinear|QGemm|QAttention|DynamicQuantize|.*(Integer|NBits)")
_NEVER_NEGATIVE = ("Abs", "Exp", "HardSigmoid", "Relu", "Sigmoid", "Softmax", "Softplus", "Sqrt")
_KEEP_THE_SIGN = (
    "Add",
    "AveragePool",
    "Concat",
    "GlobalAveragePool",
    "Mul",
    "ReduceMean",
    "Resize",
)
_BOUNDED = ("Clip", "Cos", "HardSigmoid", "Sigmoid", "Sin", "Softmax", "Tanh")
_AS_QDQ = "quantize the float model with `qopt quantize`, or statically in the QDQ format"


def unquantize(graph: Graph) -> tuple[QuantizedGraph, list[str]]:
    """In place. Also folds all that follows from constants and shapes."""
    for node in graph.ordered():
        if _INTEGER_OPERATORS.match(node.op):
            raise QoptError(f"{node!r} computes on integers, and cannot be exported", _AS_QDQ)
    constants, choices = _fold(graph), Choices()
    choices.constants = {v: q for v, q in constants.quantized.items() if v in graph.topology}
    codings = {}
    for node in (node for node in graph.ordered() if node.kind in QUANTIZERS + DEQUANTIZERS):
        if (coding := constants.coding_of(node)) is None:
            raise QoptError(f"{node!r} has no one constant scale on 8 or 16 bits", _AS_QDQ)
        codings[node] = coding
    quantizers = [node for node in codings if node.kind in QUANTIZERS]
    notes = []
    is_foreign = graph.info.quantization is None
    if is_foreign and (count := _restore_clamps(graph, {q: codings[q] for q in quantizers})):
        notes.append(f"Relu or Clip nodes stand in for the quantizers that clamp ({count})")
    for node in codings:
        if node in graph and node.kind in QUANTIZERS:
            notes += _remove_pair(graph, node, codings, choices)
        elif node in graph:
            _spell_out(graph, node, codings[node], choices)
    graph.journal.clear()
    return QuantizedGraph(graph, choices.codings, choices.constants), notes


def _origin(node: Node) -> Origin:
    return Origin(("export",), (node.label,))


def _fold(graph: Graph) -> Constants:
    declared = {value: value.shape for value in graph.values().values()}
    constants = Constants(graph)
    for value in constants.quantized:
        value.const = constants.real(value)
    for value, shape in declared.items():
        value.shape = shape if value.shape is None else value.shape
        value.is_input = value.is_input and value.const is None
    for node in set(graph).difference(constants.variable_nodes):
        graph.remove(node)
    remove_dead(graph, graph)
    graph.inputs, graph.defaults = tuple(value for value in graph.inputs if value.is_input), {}
    return constants


def _restore_clamps(graph: Graph, quantizers: dict[Node, QuantParams]) -> int:
    """onnxruntime's quantizer deletes each Relu and Clip whose work the range does.

    Such a range starts at 0 or has a whole width. A clamp to it changes nothing in the
    quantized model, so one too many does no harm.
    """
    never_negative, count = set[Value](), 0
    for node in graph.ordered():
        if node not in quantizers:
            if _is_never_negative(graph, node, never_negative):
                never_negative.update(node.results)
            continue
        source, (low, high) = node.reads[0], quantizers[node].span
        if low == 0:
            never_negative.update(node.results)
        if not _is_computed(graph, source):
            continue
        assert source.producer is not None
        width = high - low
        clips = abs(width - round(width)) < 1e-6 * width and source.producer.kind not in _BOUNDED
        if clips and low <= 0 < high:
            _clamp(graph, node, "Clip", min=low, max=round(width) + low)
        elif low == 0 and source not in never_negative:
            _clamp(graph, node, "Relu")
        count += node.reads[0] is not source
    return count


def _is_computed(graph: Graph, value: Value) -> bool:
    """Whether the tensor can hold more than an input or an earlier quantizer gave it."""
    while (node := value.producer) and (moves_data(graph, node) or node.kind == "Cast"):
        value = node.reads[0]
    return node is not None


def _is_never_negative(graph: Graph, node: Node, known: set[Value]) -> bool:
    if node.kind == "Clip":
        operands = read(node, graph.opset)
        low = operands.values["min"] if operands else None
        return isinstance(low, int | float) and low >= 0
    if node.kind in DEQUANTIZERS or moves_data(graph, node):
        return node.reads[0] in known
    data = node.reads[:1] if node.kind in ("ReduceMean", "Resize") else node.reads
    return node.kind in _NEVER_NEGATIVE or (node.kind in _KEEP_THE_SIGN and known.issuperset(data))


def _clamp(graph: Graph, quantizer: Node, kind: str, **bounds: float) -> None:
    source = quantizer.reads[0]
    builder, alone = Builder(graph, source.name), graph.readers(source) == [quantizer]
    clamped = builder.one(kind, source, **bounds)
    if alone and not graph.keeps_name(source):  # the name was the deleted node's result's
        source.name, clamped.name = graph.fresh_name(source.name, "unclamped"), source.name
    redirect(graph, source, clamped, [quantizer])
    (node,) = builder.nodes
    node.order, node.origin = graph.order_near(source.producer), _origin(quantizer)
    graph.add(node)


def _remove_pair(
    graph: Graph, quantizer: Node, codings: dict[Node, QuantParams], choices: Choices
) -> list[str]:
    coding, codes = codings[quantizer], quantizer.results[0]
    readers = graph.readers(codes)
    for reader in readers:
        if reader.kind not in DEQUANTIZERS or codings[reader] != coding:
            raise QoptError(f"{reader!r} reads the integers of {quantizer!r} as its own", _AS_QDQ)
    notes = []
    if codes.is_output:
        notes = [f"output {codes.name!r} was {dtype_name(codes.dtype)}, and is now float"]
        codes.dtype = quantizer.reads[0].dtype
    for node in readers + [quantizer] * codes.is_output:
        source, after = quantizer.reads[0], node.results[0]
        # Of two pairs in a row the first says how the tensor is made.
        kept = choices.codings.pop(source, coding)
        splice(graph, node, {after: source}, [], _origin(node))
        for value in (source, after):
            if value.producer or value.is_input:
                choices.codings[value] = kept
    return notes


def _spell_out(graph: Graph, dequantizer: Node, coding: QuantParams, choices: Choices) -> None:
    """For integers that come from outside."""
    result = dequantizer.results[0]
    builder = Builder(graph, result.name)
    real = builder.one("Cast", dequantizer.reads[0], to=dtype_name(onnx.TensorProto.FLOAT))
    if coding.zero_point:
        real = builder.one("Add", real, -float(coding.zero_point))
    splice(
        graph,
        dequantizer,
        {result: builder.one("Mul", real, coding.scale)},
        builder.nodes,
        _origin(dequantizer),
    )
    if is_activation(result):
        choices.codings[result] = coding
