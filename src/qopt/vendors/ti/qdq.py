"""Put a quantizer's choices back into a float graph, in the QDQ form that TIDL is known to read.

Scales and zero points are initializers, weights are integers behind a DequantizeLinear, and a
tensor keeps its name before its pair.
"""

import numpy as np
import onnx

from qopt.graph.core import DEQUANTIZE, QUANTIZE, Array, Graph, Node, Value
from qopt.graph.extract import extract
from qopt.graph.splice import redirect
from qopt.sim.coding import Coding
from qopt.sim.constants import Quantized
from qopt.vendors.common.choices import Choices, scale_axes


def with_pairs(source: Graph, choices: Choices) -> Graph:
    graph = extract(source, [], source.outputs)
    values = graph.values()
    graph.inputs = tuple(values.get(value.name, value) for value in source.inputs)
    for value, constant in choices.constants.items():
        if value.name in values:
            _store(graph, values[value.name], constant)
    for value, coding in choices.codings.items():
        if value.name in values and not (value.is_input and value.is_output):
            _pair(graph, values[value.name], coding)
    return graph


def _add(graph: Graph, op: str, inputs: list[Value], result: Value, axes: list[int]) -> None:
    attributes = tuple(onnx.helper.make_attribute("axis", a).SerializeToString() for a in axes)
    name, order = graph.fresh_name(result.name, op), graph.order_near(inputs[0].producer)
    graph.add(Node(op, tuple(inputs), (result,), attributes, name, order=order))


def _constants(graph: Graph, near: str, **arrays: Array) -> list[Value]:
    return [Value.of(graph.fresh_name(near, word), array) for word, array in arrays.items()]


def _store(graph: Graph, value: Value, constant: Quantized) -> None:
    axes, codes = scale_axes(constant), constant.codes
    shape = [codes.shape[axis] for axis in axes]
    scale, zero = (np.resize(part, shape) for part in (constant.scale, constant.zero_point))
    inputs = _constants(graph, value.name, codes=codes, scale=scale, zero=zero.astype(codes.dtype))
    value.const = None
    _add(graph, DEQUANTIZE, inputs, value, axes)


def _pair(graph: Graph, value: Value, coding: Coding) -> None:
    scale, zero = np.array(coding.scale, np.float32), np.array(coding.zero_point, coding.dtype)
    parameters = _constants(graph, value.name, scale=scale, zero=zero)
    codes = Value(graph.fresh_name(value.name, "codes"), parameters[1].dtype, value.shape)
    other = Value(graph.fresh_name(value.name, "float"), value.dtype, value.shape)
    before, after = (other, value) if value.is_output else (value, other)
    if not value.is_output:
        redirect(graph, value, after)
    elif producer := value.producer:
        graph.assign(producer, outputs=tuple(other if v is value else v for v in producer.outputs))
    _add(graph, QUANTIZE, [before, *parameters], codes, [])
    _add(graph, DEQUANTIZE, [codes, *parameters], after, [])
