"""Quantizers, tables, arithmetic on two tensors, and Softmax."""

import math

import numpy as np

from qopt.graph.core import Array
from qopt.graph.protos import numpy_dtype
from qopt.sim.layers.lowering import Lowering
from qopt.sim.layers.movement import reshape
from qopt.sim.network import Layer, is_elementwise
from qopt.sim.program import order_of


def quantize(lowering: Lowering, layer: Layer) -> str:
    lowering.define_plain(layer.output, lowering.plain(layer.inputs[0]))
    return "quantize"


def adopt(lowering: Lowering, layer: Layer) -> str:
    stated, held = layer.output.params, lowering.profile.held_params(layer.output)
    assert stated is not None
    codes = lowering.plain(layer.inputs[0])
    lowering.define_table(layer.output, codes, lowering.recoding(stated, held), held)
    return "quantize"


def rescale(lowering: Lowering, layer: Layer) -> str:
    lowering.define_moved(layer.output, lowering.codes(layer.inputs[0]))
    return "table"


def function(lowering: Lowering, layer: Layer) -> str:
    x, nodes = layer.inputs[0], lowering.function(layer, layer.nodes[-1].results[0])
    # As many axes as the tensor has, for the constants to broadcast against.
    shape = (*[1] * (len(layer.output.shape) - 1), -1)

    def evaluate(reals: Array) -> Array:
        with np.errstate(over="ignore"):
            given = [
                reals.astype(numpy_dtype(value.dtype)).reshape(shape) for value in layer.inputs
            ]
        return np.ravel(nodes(*given)[0])

    entries, y = lowering.profile.function(layer, lowering.codes(x).params, evaluate)
    lowering.define_function(layer.output, x, entries, y)
    return "table"


def arithmetic(lowering: Lowering, layer: Layer) -> str:
    values, steps = layer.nodes[0].reads, lowering.steps
    a, b = operands = [lowering.codes(value) for value in values]
    tensor, profile = lowering.coded_result(layer), lowering.profile
    build, y = (profile.multiply if layer.kind == "Mul" else profile.add)(layer, a.params, b.params)
    kernel = build(None)

    # On one tensor and single numbers, as in x * Sigmoid(x), the kernel only fills a table.
    tables = {value: lowering.as_table(value) for value in layer.inputs}
    root, first = tables[layer.inputs[0]]
    if is_elementwise(layer.nodes[0]) and all(r is root for r, _ in tables.values()):
        given = [
            tables[value][1] if value in tables else operand.view.reshape(1)
            for value, operand in zip(values, operands, strict=True)
        ]
        entries = np.empty(len(first), y.dtype)
        kernel(*given, out=entries, threads=1)
        lowering.define_table(tensor, root, entries, y)
        return "integer"

    views = [x.view[(None,) * (len(tensor.shape) - x.view.ndim) + (...,)] for x in operands]
    variable = [view for view, value in zip(views, values, strict=True) if value in tables]
    order = order_of(max(variable, key=lambda view: view.size))
    out = steps.new(tensor.shape, y.dtype, order)
    inputs = [steps.arranged(view, order) for view in views]
    steps.emit(kernel, inputs, out.transpose(order), with_table=build)
    lowering.define(tensor, out, y, bounded=True)
    return "integer"


def softmax(lowering: Lowering, layer: Layer) -> str:
    (view, x), tensor = lowering.codes(layer.inputs[0]), lowering.coded_result(layer)
    axis, steps = layer.operands["axis"], lowering.steps
    if layer.operands["flatten"]:
        view = reshape(steps, view, (*view.shape[:axis], math.prod(view.shape[axis:])))
    kernel, y = lowering.profile.softmax(layer, x, view.shape[axis])
    out = steps.map(kernel, view, y.dtype, [*(a for a in order_of(view) if a != axis), axis])
    lowering.define(tensor, reshape(steps, out, tensor.shape), y)
    return "integer"
