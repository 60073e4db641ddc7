"""Convolutions and matrix products."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qopt import kernels
from qopt.graph.core import Array, Value
from qopt.graph.protos import numpy_dtype
from qopt.qgraph.params import CODE_TYPES, QuantizedArray, QuantParams
from qopt.sim.layers.geometry import as_stored, image, image_order, padding, pair, planar
from qopt.sim.layers.lowering import Exact, Lowering
from qopt.sim.layers.movement import padded
from qopt.sim.network import Layer, constant, fixed_shape
from qopt.sim.profiles.base import NoIntegerForm, Store, Weights, accumulator_bits, then
from qopt.sim.program import CHANNELS_LAST, Order, order_of

Build = Callable[..., Any]  # takes `output`, and gives an operator of the kernels


def convolution(lowering: Lowering, layer: Layer) -> str:
    view, x = lowering.codes(layer.nodes[0].reads[0])
    stored = image(lowering.steps, view)
    weights = _weights(lowering, layer, lambda w: planar(w).transpose(CHANNELS_LAST))
    window = {"stride": pair(layer.operands["strides"]), "padding": padding(layer)}
    return _convolve(lowering, layer, stored, x, weights, window)


def transposed_convolution(lowering: Lowering, layer: Layer) -> str:
    """A convolution with the kernel turned round, over the input spread out with zeros."""
    (view, x), operands = lowering.codes(layer.nodes[0].reads[0]), layer.operands
    view, pads = planar(view), padding(layer)

    def outputs_first(w: Array) -> Array:
        grouped = planar(w)[:, :, ::-1, ::-1].reshape(operands["group"], -1, *planar(w).shape[1:])
        turned = grouped.transpose(0, 2, 3, 4, 1)
        return turned.reshape(-1, *turned.shape[2:])

    weights = _weights(lowering, layer, outputs_first)
    shape, places, kept = list(view.shape[:2]), [slice(None)] * 2, [slice(None)] * 2
    for axis, new in enumerate(pair(layer.output.shape[2:])):
        stride, old = pair(operands["strides"])[axis], view.shape[2 + axis]
        reach = (weights.codes.shape[1 + axis] - 1) * pair(operands["dilations"])[axis]
        end = reach + (old - 1) * stride + 1
        places.append(slice(reach, end, stride))
        kept.append(slice(pads[axis], pads[axis] + new + reach))
        shape.append(max(end, kept[-1].stop))
    spread = padded(lowering.steps, view, shape, places, x.zero_point, CHANNELS_LAST)
    return _convolve(lowering, layer, image(lowering.steps, spread[tuple(kept)]), x, weights, {})


def _convolve(
    lowering: Lowering,
    layer: Layer,
    stored: Array,
    x: QuantParams,
    weights: Weights,
    window: dict[str, Any],
) -> str:
    window |= {"dilation": pair(layer.operands["dilations"]), "groups": layer.operands["group"]}
    build, store = _with_weights(
        lowering, layer, partial(kernels.Convolution, **window), x, weights
    )
    order = image_order(len(layer.output.shape))
    return _emit(lowering, layer, build, [stored], store, order, as_stored)


def matrix_product(lowering: Lowering, layer: Layer) -> str:
    (left, right, *_), operands = layer.nodes[0].reads, layer.operands
    view, x = lowering.codes(left)
    view = view.T if operands.get("transA") else view
    if right.const is None or len(fixed_shape(right)) != 2:
        return _variable_product(lowering, layer, view, x)
    weights = _weights(lowering, layer, lambda w: w if operands.get("transB") else w.T)

    def operator(codes: Array, bias: Array, **rest: Any) -> kernels.MatMul:
        return kernels.MatMul(codes.T, bias, **rest)

    build, store = _with_weights(lowering, layer, operator, x, weights)
    order = [*(axis for axis in order_of(view) if axis != view.ndim - 1), view.ndim - 1]
    inputs = [lowering.steps.arranged(view, order)]
    return _emit(lowering, layer, build, inputs, store, order, lambda out: out.transpose(order))


def _variable_product(lowering: Lowering, layer: Layer, left: Array, a: QuantParams) -> str:
    right, b = lowering.codes(layer.nodes[0].reads[1])
    right = right.T if layer.operands.get("transB") else right
    plain = len(layer.nodes) == 1 and len(layer.nodes[0].reads) == 2
    if not plain or layer.operands.get("alpha", 1) != 1 or min(left.ndim, right.ndim) < 2:
        raise NoIntegerForm("a product of two tensors takes matrices, and no bias or factor")
    build = partial(
        kernels.VariableMatMul,
        left.shape[-1],
        dtypes=(a.dtype, b.dtype),
        zero_points=(a.zero_point, b.zero_point),
    )
    store: Store | _FloatStore
    if layer.output.params is None:
        store = _FloatStore(np.array([a.scale * b.scale], np.float32), accumulator_bits(a, b))
    else:
        store = lowering.profile.variable_product(layer, a, b)
    inputs = [lowering.steps.arranged(view, whole=True) for view in (left, right)]
    order = range(len(layer.output.shape))
    return _emit(lowering, layer, build, inputs, store, order, lambda out: out)


def _weights(lowering: Lowering, layer: Layer, outputs_first: Callable[[Array], Array]) -> Weights:
    quantized = lowering.network.constants.get(layer.nodes[0].reads[1])
    if quantized is None or quantized.codes.dtype not in CODE_TYPES:
        raise NoIntegerForm("its weights are not constants of 8 or 16 bits")
    codes, vectors = outputs_first(quantized.codes), []
    for part in (quantized.scale, quantized.zero_point):
        spread = outputs_first(np.broadcast_to(part, quantized.codes.shape))
        firsts = spread[(slice(None),) + (slice(1),) * (spread.ndim - 1)]
        if part.size > 1 and (spread != firsts).any():
            raise NoIntegerForm("its weights have several scales within one output channel")
        vectors.append(firsts.flatten())
    if (gain := layer.operands.get("alpha", 1.0)) <= 0:
        raise NoIntegerForm("its alpha is not positive")
    return Weights(codes, vectors[0], vectors[1], _bias(lowering, layer, len(codes)), gain)


def _bias(lowering: Lowering, layer: Layer, outputs: int) -> QuantizedArray | Array:
    constants, (node, *adds) = lowering.network.constants, layer.nodes
    given: list[Value] = node.reads[2:] or [
        v for add in adds for v in add.reads if v.const is not None
    ]
    if not given:
        return np.zeros(outputs, np.float32)
    if given[0].const is None or any(size > 1 for size in fixed_shape(given[0])[:-1]):
        raise NoIntegerForm("its bias is not one constant for each output channel")

    def vector(array: Array) -> Array:
        return np.broadcast_to(array.ravel(), outputs)

    beta = np.float32(layer.operands.get("beta", 1))
    if (bias := constants.get(given[0])) is not None:
        return QuantizedArray(
            vector(bias.codes), vector(bias.scale * beta), vector(bias.zero_point)
        )
    return vector(constant(given[0]).astype(np.float32) * beta)


class _FloatStore(NamedTuple):
    """For sums that no quantizer follows."""

    steps: Array
    accumulator_bits: int


def _with_weights(
    lowering: Lowering, layer: Layer, operator: Build, x: QuantParams, weights: Weights
) -> tuple[partial[Any], Store | _FloatStore]:
    store: Store | _FloatStore
    if layer.output.params is None:
        steps = np.float32(weights.gain) * np.float32(x.scale) * weights.scale
        store = _FloatStore(steps, accumulator_bits(x, weights.codes))
        codes, zero = weights.codes, weights.zero_point
        bias = weights.bias_in(steps, layer, store.accumulator_bits)
    else:
        codes, zero, bias, store = lowering.profile.product(layer, x, weights)
    zeros = {"zero_point": x.zero_point, "weight_zero_point": zero}
    return partial(operator, codes, bias=bias, dtype=x.dtype, **zeros), store


def _emit(
    lowering: Lowering,
    layer: Layer,
    build: partial[Any],
    inputs: Sequence[Array],
    store: Store | _FloatStore,
    order: Order,
    stored: Callable[[Array], Array],
) -> str:
    """`stored` turns a result that lies in `order` into the view that the kernel writes."""
    steps, tensor, bits = lowering.steps, layer.output, store.accumulator_bits
    output = store.requantize if isinstance(store, Store) else None
    kernel = build(output=output)
    exact, wraps = build, 8 * kernel.accumulator_dtype.itemsize > bits
    if wraps:
        layer.note(f"some inputs could overflow its {bits}-bit accumulator, which then wraps")
        build = partial(build, wraps=True)
        kernel = build(output=output)

    def summed(operator: Any) -> Array:
        view = steps.new(tensor.shape, operator.accumulator_dtype, order)
        steps.emit(operator, inputs, stored(view))
        return view

    if wraps or tensor in lowering.watched or output is None:
        sums = summed(kernel if output is None and not wraps else exact(output=None))
        lowering.exact[tensor] = Exact(sums, partial(_unrounded, store, order[-1]), bits)

    if not isinstance(store, Store):
        layer.note("no quantizer follows with a single scale, so its integer sums become floats")
        sums = summed(kernel) if wraps else sums
        reals = steps.map(partial(_scale, store.steps), sums, np.float32, order)
        lowering.define_plain(tensor, lowering.cast(reals, numpy_dtype(tensor.value.dtype)))
        return "sums"
    out, requantize = steps.new(tensor.shape, store.params.dtype, order), store.requantize
    steps.emit(kernel, inputs, stored(out), with_table=lambda t: build(output=then(requantize, t)))
    lowering.define(tensor, out, store.params, bounded=True)
    return "integer"


def _scale(steps: Array, sums: Array, *, out: Array, threads: int) -> None:
    np.multiply(sums, steps, out=out, dtype=np.float32, casting="unsafe")


def _unrounded(store: Store | _FloatStore, channels: int, sums: Array) -> Array:
    if isinstance(store, Store):
        y, output = store.params, store.requantize
        slope = output.multiplier.ratio * (y.scale / 2**store.dropped_bits)
        offset = y.real(output.zero_point)
    else:
        slope, offset = store.steps, 0.0
    reals: Array = np.multiply(
        np.moveaxis(sums, channels, -1), slope, dtype=np.float32, casting="unsafe"
    )
    reals += np.float32(offset)
    return np.moveaxis(reals, -1, channels)
