"""Write a quantized graph in ONNX's QDQ form.

Scales and zero points are initializers, and weights are integers behind a DequantizeLinear. A
tensor keeps its name before its pair, and a graph output keeps it after.
"""

from functools import cache

import numpy as np
import onnx

from qopt.graph.core import DEQUANTIZE, QUANTIZE, Array, Graph, Node, Value
from qopt.graph.extract import copy_of
from qopt.graph.protos import FLOATS
from qopt.graph.splice import redirect
from qopt.graph.traits import moves_data
from qopt.qgraph.graph import QuantizedGraph
from qopt.qgraph.params import QuantizedArray, QuantParams


def write_qdq(quantized: QuantizedGraph, signed: bool = False) -> Graph:
    """8-bit codes are stored as uint8, or with `signed` the symmetric ones as int8.

    uint8 is the form that runs anywhere. On x86 without VNNI onnxruntime saturates a product of
    uint8 and int8, and its optimizer trips over int8 at opset 21.
    """
    graph = copy_of(quantized.graph)
    copies = graph.values()
    for value, constant in quantized.constants.items():
        if value.name in copies:
            _write_constant(graph, copies[value.name], constant if signed else constant.unsigned())

    # Tensors that share a scale share its constants, which is how importers see that they do.
    @cache
    def operands(near: str, params: QuantParams) -> list[Value]:
        if params.bits == 8:
            is_symmetric = params.with_sign(True).zero_point == 0
            params = params.with_sign(signed and (is_symmetric or params.signed))
        scale, zero_point = params.arrays
        return _constants(graph, near, scale=scale, zero_point=zero_point)

    for value, params in quantized.params.items():
        if value.name in copies and value.dtype in FLOATS:
            near, producer = _first_with_scale(quantized, value).name, value.producer
            is_identity = producer is not None and producer.kind == "Identity"
            source = quantized.params.get(producer.reads[0]) if producer and is_identity else None
            _write_pair(
                graph, copies[value.name], operands(near, params), source not in (None, params)
            )
    graph.journal.clear()
    return graph


def _first_with_scale(quantized: QuantizedGraph, value: Value) -> Value:
    params = quantized.params
    while (node := value.producer) and moves_data(quantized.graph, node):
        if params.get(node.reads[0]) != params[value]:
            break
        value = node.reads[0]
    return value


def _constants(graph: Graph, near: str, **arrays: Array) -> list[Value]:
    return [Value.of(graph.fresh_name(near, word), array) for word, array in arrays.items()]


def _add(graph: Graph, op: str, inputs: list[Value], result: Value, axes: list[int]) -> None:
    attributes = tuple(onnx.helper.make_attribute("axis", a).SerializeToString() for a in axes)
    name, order = graph.fresh_name(result.name, op), graph.order_near(inputs[0].producer)
    graph.add(Node(op, tuple(inputs), (result,), attributes, name, order=order))


def _write_constant(graph: Graph, value: Value, constant: QuantizedArray) -> None:
    axes, codes = constant.axes, constant.codes
    shape = [codes.shape[axis] for axis in axes]
    scale, zero = (np.resize(part, shape) for part in (constant.scale, constant.zero_point))
    arrays = {"codes": codes, "scale": scale, "zero_point": zero.astype(codes.dtype)}
    value.const = None
    _add(graph, DEQUANTIZE, _constants(graph, value.name, **arrays), value, axes)


def _write_pair(graph: Graph, value: Value, operands: list[Value], converts: bool) -> None:
    """A conversion needs no node of its own: its pair follows that of its source."""
    producer = value.producer
    if producer and converts:
        before, after = producer.reads[0], value
        graph.remove(producer)
    elif producer and value.is_output:
        before = Value(graph.fresh_name(value.name, "float"), value.dtype, value.shape)
        after = value
        graph.assign(producer, outputs=tuple(before if v is value else v for v in producer.outputs))
    else:
        before = value
        after = Value(graph.fresh_name(value.name, "dequantized"), value.dtype, value.shape)
        if readers := [node for node in graph.readers(value) if value in node.inputs]:
            redirect(graph, value, after, readers)
    codes = Value(graph.fresh_name(value.name, "codes"), operands[1].dtype, value.shape)
    _add(graph, QUANTIZE, [before, *operands], codes, [])
    _add(graph, DEQUANTIZE, [codes, *operands], after, [])
