"""The inner loop of calibration.

A magnitude's key is the top of its float32 bits: the exponent and three bits of the fraction. So
bins are spaced by ratio and need no range beforehand, and rescaling a channel only relabels them.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from qopt.graph.core import Array

BINS = 48  # six octaves below a channel's peak; the last also holds all smaller values but zero
_DROPPED_BITS = 20
BINS_PER_OCTAVE = 1 << 23 - _DROPPED_BITS


def keys_of(magnitudes: Array) -> Array:
    keys: Array = np.abs(magnitudes).astype(np.float32).view(np.int32) >> _DROPPED_BITS
    return keys


def edges(tops: Array) -> Array:
    """[channel, bin]: the largest magnitude in each."""
    keys = np.maximum(tops[:, None] - np.arange(BINS, dtype=np.int32), 0)
    return np.asarray((keys + 1 << _DROPPED_BITS) - 1, np.int32).view(np.float32)


def _gather(
    x: Any, start: int, stride: int, old_tops: Any, tops: Any, bins: Any, sums: Any
) -> None:
    """Add every `stride`-th element of each channel of x[outer, channel, inner]."""
    outer, channels, inner = x.shape
    bits = x.view(np.int32)
    for channel in range(channels):
        rise = tops[channel] - old_tops[channel]
        for side in range(2 if rise else 0):
            for index in range(BINS - 2, -1, -1):
                bins[channel, side, min(index + rise, BINS - 1)] += bins[channel, side, index]
                bins[channel, side, index] = 0
    first = start
    for row in range(outer):
        for channel in range(channels if first < inner else 0):
            total, squares, top = 0.0, 0.0, tops[channel]
            for at in range(first, inner, stride):
                value, word = np.float64(x[row, channel, at]), bits[row, channel, at]
                total += value
                squares += value * value
                depth = top - ((word & 0x7FFFFFFF) >> _DROPPED_BITS)
                bins[channel, word >> 31 & 1, min(depth, BINS - 1)] += value != 0
            sums[0, channel] += total
            sums[1, channel] += squares
        first = (first - inner) % stride if first < inner else first - inner


@cache
def gather() -> Callable[..., None]:
    import numba

    try:
        return numba.njit(nogil=True, cache=True)(_gather)
    except RuntimeError:  # there is no folder in which to keep the compiled code
        return numba.njit(nogil=True)(_gather)
