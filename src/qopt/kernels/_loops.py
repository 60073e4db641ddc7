"""The arithmetic, stated plainly for numba. The C kernels must give the same bits.

Integers arrive as int64 or int32 whatever their type, so each loop compiles once.
Images are (batch, height, width, channels), and already padded.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

from qopt.kernels._arrays import Array

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _compiled(function: _Function) -> _Function:
    return cast(_Function, numba.njit(nogil=True, error_model="numpy")(function))


# Beyond this a result saturates any output, so it need not be exact.
FAR = 2**61


@_compiled
def to_integer(whole: float) -> int:
    """NaN counts as far below."""
    return np.int64(min(whole, FAR)) if whole > -FAR else -FAR  # type: ignore[return-value]


@_compiled
def round_away(real: float) -> float:
    whole: float = np.trunc(real)
    return whole + np.sign(real) if abs(real - whole) >= 0.5 else whole


@_compiled
def product_half_up(a: int, multiplier: int, shift: int) -> int:
    """floor(a * multiplier / 2^shift + 1/2). The product has 94 bits, so it is kept in halves."""
    low = (a & 0xFFFFFFFF) * multiplier
    high = (a >> 32) * multiplier + (low >> 32)
    low &= 0xFFFFFFFF
    if shift > 32:
        return ((high >> (shift - 33)) + 1) >> 1
    limit = FAR >> (32 - shift)
    high = min(max(high, -limit), limit)
    return (high << (32 - shift)) + ((low + (1 << shift >> 1)) >> shift)


@_compiled
def float32_rule(a: int, multiplier: float, shift: int, zero_point: int) -> int:
    return to_integer(np.rint(np.float32(a) * np.float32(multiplier))) + zero_point


@_compiled
def float32_offset_rule(a: int, multiplier: float, shift: int, zero_point: int) -> int:
    return to_integer(np.rint(np.float32(a) * np.float32(multiplier) + np.float32(zero_point)))


@_compiled
def float64_rule(a: int, multiplier: float, shift: int, zero_point: int) -> int:
    return to_integer(round_away(np.float64(a) * multiplier)) + zero_point


@_compiled
def half_up_rule(a: int, multiplier: int, shift: int, zero_point: int) -> int:
    return product_half_up(a, multiplier, shift) + zero_point


@_compiled
def double_rule(a: int, multiplier: int, shift: int, zero_point: int) -> int:
    first = min(shift, 31)
    second = shift - first
    high = product_half_up(a, multiplier, first)
    magnitude = (abs(high) + (1 << second >> 1)) >> second
    return (magnitude if high >= 0 else -magnitude) + zero_point


@_compiled
def scale(
    rule: Callable[..., int], sums: Array, multipliers: Array, shifts: Array, zero_point: int
) -> Array:
    """All three are vectors of one length."""
    scaled = np.empty_like(sums)
    for i in range(len(sums)):
        scaled[i] = rule(sums[i], multipliers[i], shifts[i], zero_point)
    return scaled


@_compiled
def convolve(
    x: Array, weights: Array, stride: tuple[int, ...], dilation: tuple[int, ...], sums: Array
) -> None:
    """Add to `sums`. Both operands have their zero points taken off."""
    outputs, kernel_height, kernel_width, inputs = weights.shape
    outputs_per_group = outputs // (x.shape[3] // inputs)
    for image, row, column, output in np.ndindex(sums.shape):
        first = output // outputs_per_group * inputs
        total = 0
        for i in range(kernel_height):
            for j in range(kernel_width):
                pixel = x[
                    image, row * stride[0] + i * dilation[0], column * stride[1] + j * dilation[1]
                ]
                codes, taps = pixel[first : first + inputs], weights[output, i, j]
                for channel in range(inputs):
                    total += np.int64(codes[channel]) * taps[channel]
        sums[image, row, column, output] += total


@_compiled
def window_maxima(
    x: Array, kernel: tuple[int, ...], stride: tuple[int, ...], dilation: tuple[int, ...], y: Array
) -> None:
    """`y` starts as the lowest code, which the padding holds too."""
    for image, row, column, channel in np.ndindex(y.shape):
        for i, j in np.ndindex(kernel):
            code = x[
                image,
                row * stride[0] + i * dilation[0],
                column * stride[1] + j * dilation[1],
                channel,
            ]
            y[image, row, column, channel] = max(y[image, row, column, channel], code)


@_compiled
def window_sums(x: Array, kernel: tuple[int, ...], stride: tuple[int, ...], sums: Array) -> None:
    """Add to `sums` in its own type, row by row: float32 sums depend on the order."""
    for image, row, column, channel in np.ndindex(sums.shape):
        for i, j in np.ndindex(kernel):
            tap = x[image, row * stride[0] + i, column * stride[1] + j, channel]
            sums[image, row, column, channel] += tap


@_compiled
def round_even(reals: Array) -> Array:
    whole = np.empty(len(reals), np.int64)
    for i in range(len(reals)):
        whole[i] = to_integer(np.rint(reals[i]))
    return whole


@_compiled
def fused_multiply_add(codes: Array, factor: float, addends: Array) -> Array:
    """float32(code * factor + addend), rounded once.

    The product is exact in float64, but the sum may not be. If it is inexact it is moved to
    its odd neighbour, which cannot be a float32 tie, so the second rounding changes nothing.
    """
    sums = np.empty(len(codes), np.float64)
    bits = sums.view(np.int64)
    for i in range(len(codes)):
        product, addend = codes[i] * factor, np.float64(addends[i])
        sums[i] = product + addend
        part = sums[i] - product
        lost = (product - (sums[i] - part)) + (addend - part)
        if lost != 0 and bits[i] % 2 == 0:
            bits[i] += 1 if (lost > 0) == (sums[i] > 0) else -1
    return sums.astype(np.float32)


@_compiled
def softmax(rows: Array, exponentials: Array, levels: float) -> Array:
    codes = np.empty_like(rows)
    for row in range(len(rows)):
        largest = rows[row].max()
        total = np.float32(0)
        for code in rows[row]:
            total += exponentials[largest - code]
        for i, code in enumerate(rows[row]):
            codes[row, i] = to_integer(np.rint(exponentials[largest - code] * levels / total))
    return codes
