"""Lay constants out as the C kernels read them; csrc/qopt.h describes the layouts."""

from typing import NamedTuple

import numpy as np

from qopt.kernels._arrays import INT32, INT64, Array, DType
from qopt.kernels._multiplier import Multiplier, Rounding

_CACHE_LINE = 64


class PackedMultiplier(NamedTuple):
    rule: str
    estimate: str | None
    per_channel: bool
    large: bool
    float32: Array  # rows: ratio, nudge
    float64: Array
    integers: Array  # rows: multiplier, shift, mantissa, limit, left, right


def pack_multiplier(
    multiplier: Multiplier,
    spare: int,
    bounds: tuple[int, int] = (-(2**31), 2**31),
    largest_sum: int = 2**31,
) -> PackedMultiplier:
    """Every array gets `spare` more elements, for a last panel to read.

    Results saturate at `bounds`, which are counted from the zero point.
    """
    value, shift, rounding = multiplier.value, multiplier.shift, multiplier.rounding
    count, rule, reach = len(multiplier), rounding.value, max(map(abs, bounds))
    integers = np.zeros((6, count + spare), INT32)
    float32, float64 = np.zeros((2, count + spare), np.float32), np.zeros(count + spare)
    float64[:count] = multiplier.ratio
    with np.errstate(over="ignore"):
        float32[0] = float64
    large, estimate = float64.max() >= 1, None
    if value.dtype.kind == "i" and (float64[:count] == 1).all():
        rule = "saturate"
    elif value.dtype.kind == "i":
        integers[:, :count] = value, shift, *_normalized(value, shift, rounding)
        large = integers[4].any()
        if rounding == Rounding.DOUBLE:
            float32[1, :count] = (shift > 31) * 2.0 ** (30 - shift)
        if rounding == Rounding.HALF_UP and (limit := _short_limit(value, shift, reach)).all():
            rule, large = "short_half_up", largest_sum > limit.min()
            integers[3, :count] = limit
        elif reach < 256:
            estimate = "signed" if float32[1].any() and bounds[0] < 0 else "plain"
    return PackedMultiplier(rule, estimate, count > 1, bool(large), float32, float64, integers)


def _short_limit(value: Array, shift: Array, reach: int) -> Array:
    """The largest accumulator whose rounded product fits int32, or 0 if it does not saturate."""
    shift = np.minimum(shift, 31)
    limit = (2**31 - 1 - (1 << shift >> 1)) // np.maximum(value, 1)
    return np.where((limit * value) >> shift > reach, limit, 0)


def _normalized(value: Array, shift: Array, rounding: Rounding) -> tuple[Array, ...]:
    """mantissa, limit, left and right, for int32 accumulators."""
    least_right = 1 if rounding == Rounding.HALF_UP else 0
    # Where the second rounding begins is part of DOUBLE's result, so that shift must stay.
    spare_bits = 31 - np.frexp(value)[1].astype(INT64)
    if rounding == Rounding.DOUBLE:
        spare_bits = np.minimum(spare_bits, np.maximum(31 - shift, 0))
    mantissa, right = value << spare_bits, shift + spare_bits - 31
    # From a ratio of 2^18 on, all but 0 saturates. Below 2^-32, all rounds to 0.
    left = np.clip(least_right - right, 0, 20) * (value > 0)
    mantissa = np.where(right > 31 + least_right, 0, mantissa)
    limit = (2**31 - 1) >> left
    return mantissa, limit, left, np.clip(right, least_right, 31 + least_right)


def aligned_zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def pad_to_multiple(array: Array, axis: int, multiple: int) -> Array:
    missing = -array.shape[axis] % multiple
    if not missing:
        return array
    zeros = np.zeros((*array.shape[:axis], missing, *array.shape[axis:][1:]), array.dtype)
    return np.concatenate([array, zeros], axis)


def pack_panels(weights: Array, bias: Array, panel: int, depth: int, wide: bool) -> Array:
    """From (matrices, outputs, terms) and (matrices, outputs) to one row of int32 per matrix.

    `depth` divides the terms. A bias that is not `wide` wraps into int32, as the sums do.
    """
    weights, bias = pad_to_multiple(weights, 1, panel), pad_to_multiple(bias, 1, panel)
    matrices, outputs, terms = weights.shape
    panels, steps = outputs // panel, terms // depth
    packed = aligned_zeros((matrices, panels, 2 + steps, panel), INT32)
    header = packed[:, :, :2].reshape(matrices, panels, 2 * panel)
    (header.view(INT64) if wide else header[..., :panel])[...] = bias.reshape(matrices, -1, panel)
    words = np.ascontiguousarray(weights, np.int8 if depth == 4 else np.int16).view(INT32)
    packed[:, :, 2:] = words.reshape(matrices, panels, panel, steps).swapaxes(2, 3)
    return packed.reshape(matrices, -1)
