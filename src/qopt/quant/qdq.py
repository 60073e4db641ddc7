"""Write a plan into a copy of the float graph, as QuantizeLinear and DequantizeLinear nodes."""

import onnx

from qopt.graph.core import DEQUANTIZE, QUANTIZE, Array, Graph, Node, Value
from qopt.graph.splice import redirect
from qopt.quant.encoding import Encoding
from qopt.quant.layers import FLOAT, set_constant, set_input
from qopt.quant.opset import copy_for_pairs
from qopt.quant.plan import Coded, Plan


def quantized_graph(plan: Plan) -> Graph:
    graph = copy_for_pairs(plan.sites.graph, any(bits > 8 for bits in plan.bits.values()))
    values = graph.values()
    for (node, index), constant in plan.constants(plan.sites.nodes):
        if node.results[0].name in values and (copy := values[node.results[0].name].producer):
            if isinstance(constant, Coded):
                _store(graph, copy, index, constant)
            else:
                set_constant(graph, copy, index, constant)
    on_chip = {value.name for node in plan.sites.unit_of for value in node.results}
    # Tensors that share a scale share its constants, which is how importers see that they do.
    parameters: dict[object, list[Value]] = {}
    for value, encoding in plan.encodings.items():
        if value.name in values:
            site = plan.sites.of[value]
            if site not in parameters:
                parameters[site] = _parameters(graph, site.name, *encoding.parameters)
            _pair(graph, values[value.name], encoding, parameters[site], on_chip)
    graph.journal.clear()
    return graph


def _parameters(graph: Graph, near: str, scale: Array, zero_point: Array) -> list[Value]:
    return [
        Value.of(graph.fresh_name(near, "scale"), scale),
        Value.of(graph.fresh_name(near, "zero_point"), zero_point),
    ]


def _add(
    graph: Graph,
    op: str,
    inputs: list[Value],
    result: Value,
    order: tuple[int, ...],
    axis: int | None = None,
) -> None:
    attributes = (
        () if axis is None else (onnx.helper.make_attribute("axis", axis).SerializeToString(),)
    )
    graph.add(
        Node(
            op, tuple(inputs), (result,), attributes, graph.fresh_name(result.name, op), order=order
        )
    )


def _store(graph: Graph, node: Node, index: int, coded: Coded) -> None:
    old = node.inputs[index] if index < len(node.inputs) else None
    near = old.name if old else graph.fresh_name(node.label, "bias") + "__"
    codes = Value.of(graph.fresh_name(near, "codes"), coded.codes)
    real = Value(graph.fresh_name(near, "dequantized"), FLOAT, coded.codes.shape)
    inputs = [codes, *_parameters(graph, near, coded.scales, coded.zero_points)]
    _add(graph, DEQUANTIZE, inputs, real, (node.order[0] - 1, 1 << 62, index), coded.axis)
    set_input(graph, node, index, real)


def _pair(
    graph: Graph, value: Value, encoding: Encoding, parameters: list[Value], on_chip: set[str]
) -> None:
    """The tensor keeps its name before the pair; an output keeps it after."""
    codes = Value(graph.fresh_name(value.name, "codes"), encoding.onnx_type, value.shape)
    producer = value.producer
    order = graph.order_near(producer), graph.order_near(producer)
    if value.is_output and producer and value.name in on_chip:
        before, after = Value(graph.fresh_name(value.name, "float"), FLOAT, value.shape), value
        graph.assign(producer, outputs=tuple(before if v is value else v for v in producer.outputs))
    else:
        before, after = (
            value,
            Value(graph.fresh_name(value.name, "dequantized"), FLOAT, value.shape),
        )
        if readers := [node for node in graph.readers(value) if value in node.inputs]:
            redirect(graph, value, after, readers)
    _add(graph, QUANTIZE, [before, *parameters], codes, order[0])
    _add(graph, DEQUANTIZE, [codes, *parameters], after, order[1])
