"""The formulas of docs/arithmetic.md in unbounded integers and fractions. It imports no qopt."""

import math
from fractions import Fraction

import numpy as np

HALF = Fraction(1, 2)


def up(value):
    return math.floor(value + HALF)


def away(value):
    return up(value) if value >= 0 else -up(-value)


def to_float(value, bits=24):
    """The nearest number with `bits` significant bits, ties to even. No underflow or overflow."""
    value = Fraction(value)
    if not value:
        return value
    exponent = abs(value.numerator).bit_length() - value.denominator.bit_length()
    exponent += abs(value) >= Fraction(2) ** exponent
    unit = Fraction(2) ** (exponent - bits)
    return round(value / unit) * unit


def scale(rule, a, value, shift=0, zero=0):
    if rule == "half_up":
        return ((2 * a * value + 2**shift) >> (shift + 1)) + zero
    if rule == "double":
        exponent = 31 - shift
        high = ((a << max(exponent, 0)) * value + 2**30) >> 31
        return away(Fraction(high, 2 ** max(-exponent, 0))) + zero
    if rule == "float64":
        return away(to_float(to_float(a, 53) * Fraction(value), 53)) + zero
    product = to_float(to_float(a) * Fraction(value))
    return round(to_float(product + zero)) if rule == "float32_offset" else round(product) + zero


def saturate(values, dtype):
    info = np.iinfo(dtype)
    return np.clip(np.asarray(values, object), int(info.min), int(info.max)).astype(dtype)


def each(function, *arrays):
    """`function` on Python numbers, broadcast."""
    return np.frompyfunc(function, len(arrays), 1)(*(np.asarray(a).astype(object) for a in arrays))


def requantize(sums, rule, value, shift, dtype, zero=0):
    return saturate(each(lambda *v: scale(rule, *v, zero), sums, value, shift), dtype)


def windows(x, kernel, stride=(1, 1), dilation=(1, 1), padding=(0, 0, 0, 0), fill=0):
    """(batch, rows, columns, channels, kernel height, kernel width)."""
    top, left, bottom, right = padding
    x = np.pad(x, [(0, 0), (top, bottom), (left, right), (0, 0)], constant_values=fill)
    extent = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    view = np.lib.stride_tricks.sliding_window_view(x, extent, axis=(1, 2))
    return view[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]


def convolve(x, weights, bias=0, zero_point=0, weight_zero_point=0, groups=1, **window):
    """int64 is exact here: 2^30 products of 17-bit numbers would still fit."""
    weights = weights.astype(np.int64) - np.reshape(weight_zero_point, (-1, 1, 1, 1))
    taps = windows(x.astype(np.int64) - zero_point, weights.shape[1:3], **window)
    pairs = zip(np.split(taps, groups, axis=3), np.split(weights, groups), strict=True)
    sums = [np.tensordot(part, w, axes=([4, 5, 3], [1, 2, 3])) for part, w in pairs]
    return np.concatenate(sums, axis=3) + bias
