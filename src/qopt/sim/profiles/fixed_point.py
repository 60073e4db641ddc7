"""The 8-bit softmax of LiteRT's reference kernels, in gemmlowp's 32-bit fixed point.

Numbers are held in int64. Qn stands for n integer bits, and so 31 - n bits of fraction.
"""

import math
from typing import Any

import numpy as np

from qopt import kernels
from qopt.graph.core import Array

_BLOCK = 1 << 16  # elements whose int64 steps stay in the cache
_ONE = 2**31 - 1  # in Q0


def _fixed(real: float, integer_bits: int = 0) -> int:
    return round(math.ldexp(real, 31 - integer_bits))


def _times(a: Any, b: Any) -> Any:
    return (a * b + 2**30) >> 31


def _halved(a: Any, times: Any) -> Any:
    """Ties away from zero."""
    return (a + (1 << times >> 1) - (a < 0)) >> times


def _exp(a: Array) -> Array:
    """Q5 to Q0, for a <= 0: a series within each quarter, times a constant for each higher bit."""
    within = (a & (2**24 - 1)) - 2**24
    x = (within << 5) + 2**28  # about -1/8
    x2 = _times(x, x)
    series = _halved(_times(_halved(_times(x2, x2), 2) + _times(x2, x), _fixed(1 / 3)) + x2, 1)
    result = _fixed(math.exp(-1 / 8)) + _times(_fixed(math.exp(-1 / 8)), x + series)
    for power in range(-2, 5):
        scaled = _times(result, _fixed(math.exp(-(2.0**power))))
        result = np.where((within - a) >> (26 + power) & 1, scaled, result)
    return np.where(a == 0, _ONE, result)


def _reciprocal(a: Array) -> Array:
    """1 / (1 + a) in Q0, by three of Newton's steps."""
    half = (a + _ONE + 1) >> 1
    x = _fixed(48 / 17, 2) + _times(half, _fixed(-32 / 17, 2))
    for _ in range(3):
        x = x + (_times(x, 2**29 - _times(half, x)) << 2)
    result: Array = np.minimum(x << 1, _ONE)
    return result


class Softmax:
    """Along the last axis, to int8 steps of 1/256 from -128, which then go through `table`."""

    def __init__(self, scale: float, table: kernels.Table) -> None:
        fraction, shift = math.frexp(min(scale * 2**26, _ONE))
        below = -np.arange(256)
        counted = below >= -math.floor(31 * 2**26 / 2**shift)
        scaled = _times((below * counted) << shift, round(fraction * 2**31))
        self._exps = _exp(scaled) * counted
        self._summands = _halved(self._exps, 12).astype(np.int32)
        self._table = table

    def __call__(self, x: Array, *, out: Array, threads: int) -> None:
        below = distances_from_peak(x)
        codes, rows = np.empty(below.shape[::-1], np.uint8), max(_BLOCK // len(below), 1)
        for start in range(0, len(codes), rows):
            codes[start : start + rows] = self._steps(below[:, start : start + rows]).T
        self._table((codes ^ 128).view(np.int8).reshape(x.shape), out=out, threads=threads)

    def _steps(self, distances: Array) -> Array:
        below = distances.astype(np.intp)  # which `take` would otherwise do twice
        total = self._summands.take(below).sum(axis=0, dtype=np.int64)  # Q12
        length = np.frexp(total)[1].astype(np.int64)
        inverse = _reciprocal((total << (32 - length)) - 2**31)
        # Both roundings at once: the product's by 31 bits, and then the quotient's.
        shift = np.minimum(length + 3, 32)  # which already gives 0, and more would overflow
        steps: Array = self._exps.take(below)
        steps *= inverse
        steps += 2**30 + (1 << (shift + 30))
        steps >>= shift + 31
        return np.minimum(steps, 255, out=steps).astype(np.uint8)


def distances_from_peak(x: Array) -> Array:
    """Each row's largest code less each code, as (length, rows): NumPy is slow along short rows."""
    columns = np.ascontiguousarray(x.reshape(-1, x.shape[-1]).T)
    distances: Array = (columns.max(axis=0) - columns).view(f"u{x.itemsize}")
    return distances
