"""Write a plan into a copy of the float graph, as QuantizeLinear and DequantizeLinear nodes.

8-bit codes are always stored as uint8, with a zero point of 128 for a symmetric range. On x86
without VNNI onnxruntime saturates a product of uint8 and int8, and its optimizer trips over int8 at
opset 21.
"""

from functools import cache

import numpy as np
import onnx

from qopt.graph.core import DEQUANTIZE, QUANTIZE, Array, Graph, Node, Value
from qopt.graph.splice import redirect
from qopt.quant.encoding import Encoding
from qopt.quant.layers import FLOAT, set_constant, set_input
from qopt.quant.opset import copy_for_pairs
from qopt.quant.plan import Coded, Plan
from qopt.quant.sites import Site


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
    @cache
    def parameters(site: Site, encoding: Encoding) -> list[Value]:
        return _parameters(graph, site.name, *encoding.parameters)

    made_wide, read_wide = _conversions(plan, values)
    for value, encoding in plan.encodings.items():
        if value.name not in values:
            continue
        site, tensor = plan.sites.of[value], values[value.name]
        stages = [*made_wide.get(value, ()), encoding]
        after = _quantize(graph, tensor, [parameters(site, own) for own in stages], on_chip)
        if value in read_wide:
            wide, readers = read_wide[value]
            widened = Value(graph.fresh_name(value.name, "widened"), FLOAT, after.shape)
            redirect(graph, after, widened, readers)
            _pair(graph, after, widened, parameters(site, wide), value.name)
    graph.journal.clear()
    return graph


def _conversions(
    plan: Plan, copies: dict[str, Value]
) -> tuple[dict[Value, list[Encoding]], dict[Value, tuple[Encoding, list[Node]]]]:
    """The 8-bit tensors that are first written in 16 bits, and those that some nodes read so."""
    made: dict[Value, list[Encoding]] = {}
    read: dict[Value, tuple[Encoding, list[Node]]] = {}
    for unit in plan.sites.units:
        for value, wide in plan.conversions(unit).items():
            if value in unit.results:
                made[value] = [wide]
                continue
            results = (node.results[0].name for node in unit.nodes if value in node.inputs)
            for name in filter(copies.__contains__, results):
                if reader := copies[name].producer:
                    read.setdefault(value, (wide, []))[1].append(reader)
    return made, read


def _unsigned(codes: Array) -> Array:
    return np.asarray(codes.astype(np.int16) + 128, np.uint8) if codes.dtype == np.int8 else codes


def _parameters(graph: Graph, near: str, scale: Array, zero_point: Array) -> list[Value]:
    return [
        Value.of(graph.fresh_name(near, "scale"), scale),
        Value.of(graph.fresh_name(near, "zero_point"), _unsigned(zero_point)),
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
    codes = Value.of(graph.fresh_name(near, "codes"), _unsigned(coded.codes))
    real = Value(graph.fresh_name(near, "dequantized"), FLOAT, coded.codes.shape)
    inputs = [codes, *_parameters(graph, near, coded.scales, coded.zero_points)]
    _add(graph, DEQUANTIZE, inputs, real, (node.order[0] - 1, 1 << 62, index), coded.axis)
    set_input(graph, node, index, real)


def _quantize(graph: Graph, value: Value, stages: list[list[Value]], on_chip: set[str]) -> Value:
    """A pair for each stage. The tensor keeps its name before them; an output keeps it after."""
    producer = value.producer
    if value.is_output and producer and value.name in on_chip:
        before, after = Value(graph.fresh_name(value.name, "float"), FLOAT, value.shape), value
        graph.assign(producer, outputs=tuple(before if v is value else v for v in producer.outputs))
    else:
        before = value
        after = Value(graph.fresh_name(value.name, "dequantized"), FLOAT, value.shape)
        if readers := [node for node in graph.readers(value) if value in node.inputs]:
            redirect(graph, value, after, readers)
    for parameters in stages[:-1]:
        between = Value(graph.fresh_name(value.name, "wide"), FLOAT, value.shape)
        _pair(graph, before, between, parameters, value.name)
        before = between
    _pair(graph, before, after, stages[-1], value.name)
    return after


def _pair(graph: Graph, before: Value, after: Value, parameters: list[Value], near: str) -> None:
    codes = Value(graph.fresh_name(near, "codes"), parameters[1].dtype, before.shape)
    _add(graph, QUANTIZE, [before, *parameters], codes, graph.order_near(before.producer))
    _add(graph, DEQUANTIZE, [codes, *parameters], after, graph.order_near(before.producer))
