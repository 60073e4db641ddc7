"""See the float graph under a model's QuantizeLinear and DequantizeLinear pairs."""

import onnx

from qopt.graph.core import DEQUANTIZE, QUANTIZE, Graph, Node, Value

WIDE_CODES = (onnx.TensorProto.INT16, onnx.TensorProto.UINT16)
WIDE_OPSET = 21  # the first in which pairs may have those


def dequantizer(value: Value) -> Node | None:
    node = value.producer
    return node if node is not None and node.kind == DEQUANTIZE else None


def quantizer(graph: Graph, value: Value) -> Node | None:
    """The QuantizeLinear that is the tensor's only reader."""
    node = graph.sole_reader(value)
    return node if node is not None and node.kind == QUANTIZE else None


def under_pairs(value: Value) -> Value:
    """The tensor before the pairs that `value` comes out of."""
    while (node := value.producer) is not None and node.kind == DEQUANTIZE:
        first = node.reads[0].producer
        if first is None or first.kind != QUANTIZE:
            break
        value = first.reads[0]
    return value


def readers_past_pairs(graph: Graph, value: Value) -> list[Node]:
    readers = []
    for reader in graph.readers(value):
        ends = graph.consumers(reader) if reader.kind == QUANTIZE else []
        if ends and all(end.kind == DEQUANTIZE for end in ends):
            readers += [r for end in ends for r in readers_past_pairs(graph, end.results[0])]
        else:
            readers.append(reader)
    return readers


def leaves_graph(graph: Graph, value: Value) -> bool:
    """Whether the tensor is a graph output, as it is or through a pair."""
    return value.is_output or any(
        leaves_graph(graph, reader.results[0])
        for reader in graph.readers(value)
        if reader.kind in (QUANTIZE, DEQUANTIZE)
    )


def integer_type(graph: Graph, value: Value) -> int:
    """The type in which a quantized tensor is held; 0 for one that is not quantized."""
    if node := dequantizer(value):
        return node.reads[0].dtype
    node = quantizer(graph, value)
    return node.results[0].dtype if node else 0
