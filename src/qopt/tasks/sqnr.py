"""Signal-to-noise ratios, and the one way in which an error is summed."""

import math
from dataclasses import dataclass

import numpy as np

from qopt.graph.core import Array

# JSON has no infinity, so an exact result has this SQNR, and NaN its negative.
MOST_DB = 150.0


def decibels(noise_ratio: float) -> float:
    """Of an error's energy as a share of the signal's."""
    least = 10 ** (-MOST_DB / 10)
    return -10 * math.log10(min(max(noise_ratio, least), 1 / least)) + 0.0


def _dot(a: Array, b: Array) -> float:
    # On long vectors BLAS starts threads, which would spin beside ours.
    return float(a.dot(b) if a.size <= 4096 else np.einsum("i,i->", a, b))


@dataclass
class ErrorSum:
    """Where the expected value is NaN or infinite, as in a mask, nothing counts."""

    signal: float = 0.0
    noise: float = 0.0
    cross: float = 0.0

    def add(self, expected: Array, error: Array) -> "ErrorSum":
        x, e = expected.ravel(), error.ravel()
        sums = _dot(x, x), _dot(e, e), _dot(x, e)
        if not (math.isfinite(sum(sums)) and sums[0] > 1e-20):
            counts = np.isfinite(x)
            x, e = x[counts].astype(np.float64), e[counts].astype(np.float64)
            sums = _dot(x, x), _dot(e, e), _dot(x, e)
        self.signal += sums[0]
        self.noise += sums[1] if math.isfinite(sums[1]) else math.inf
        self.cross += sums[2] if math.isfinite(sums[1]) else 0.0
        return self

    @property
    def ratio(self) -> float:
        if not self.noise:
            return 0.0
        most: float = 10 ** (MOST_DB / 10)
        return min(self.noise / self.signal, most) if self.signal else most

    @property
    def sqnr(self) -> float:
        return decibels(self.ratio)

    @property
    def cosine(self) -> float:
        if not self.noise:
            return 1.0
        power = self.signal + 2 * self.cross + self.noise
        if not self.signal or not 1e-5 * self.signal < power < math.inf:
            return 0.0
        return max(-1.0, min(1.0, (self.signal + self.cross) / math.sqrt(self.signal * power)))
