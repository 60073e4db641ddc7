"""Statistics that are summed over any number of inputs, in memory that does not grow."""

import math

import numpy as np

from qopt.analysis.reports import Histogram
from qopt.graph.arrays import finite
from qopt.graph.core import Array

_BINS = 1024
_SHOWN_BINS = 64
_SAMPLED, _DRAWN = 8192, 512  # of each input, for the histogram and for the points
_KEPT = 4 * _DRAWN  # points, before they are thinned
_BANDS, _POINTS_PER_BAND = 32, 4


class Distribution:
    """A tensor's extremes, by channel, and a histogram of a sample of its values."""

    def __init__(self, axis: int | None) -> None:
        self._axis = axis
        self.lows: Array = np.array([np.inf])
        self.highs: Array = np.array([-np.inf])
        # Even bins from -reach to reach. They are merged in pairs as the values grow.
        self._reach = 0.0
        self._counts = np.zeros(_BINS, np.int64)
        self._random = np.random.default_rng(0)

    def add(self, values: Array, inputs: int = 1) -> None:
        others = tuple(axis for axis in range(values.ndim) if axis != self._axis)
        lows, highs = values.min(others), values.max(others)
        if not (np.isfinite(lows).all() and np.isfinite(highs).all()):
            values = finite(values)
            lows, highs = values.min(others), values.max(others)
        self.lows, self.highs = np.minimum(self.lows, lows), np.maximum(self.highs, highs)
        while self.peak >= self._reach > 0:
            self._counts = np.pad(self._counts.reshape(-1, 2).sum(axis=1), _BINS // 4)
            self._reach *= 2
        self._reach = self._reach or 2.0 ** math.frexp(self.peak or 1e-30)[1]
        sample = np.ravel(values)
        if sample.size > (most := _SAMPLED * inputs):
            sample = sample[self._random.integers(0, sample.size, most)]
        self._counts += np.bincount(self._bin(sample), minlength=_BINS)

    def _bin(self, values: Array) -> Array:
        place = np.floor(values.astype(np.float64) * (_BINS / 2 / self._reach)) + _BINS // 2
        return np.asarray(place, np.intp)

    @property
    def low(self) -> float:
        return float(self.lows.min())

    @property
    def high(self) -> float:
        return float(self.highs.max())

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def channel_peaks(self) -> Array:
        return np.asarray(np.maximum(-self.lows, self.highs))

    @property
    def power(self) -> float:
        """The mean square, from the histogram."""
        centres = (np.arange(_BINS) + 0.5 - _BINS // 2) * (2 * self._reach / _BINS)
        return float(np.average(centres**2, weights=self._counts))

    def magnitude(self, share: float) -> float:
        """What this share of the values that are not next to 0 stay below."""
        half = _BINS // 2
        counts = np.cumsum((self._counts[half:] + self._counts[:half][::-1])[1:])
        return float(np.searchsorted(counts, share * counts[-1]) + 2) * self._reach / half

    def histogram(self) -> Histogram:
        """The extremes count at least once, sampled or not."""
        first, last = self._bin(np.array([self.low, self.high])).tolist()
        counts = self._counts[first : last + 1].copy()
        counts[[0, -1]] = np.maximum(counts[[0, -1]], 1)
        merged, width = -(-len(counts) // _SHOWN_BINS), 2 * self._reach / _BINS
        counts = np.pad(counts, (0, -len(counts) % merged))
        start = first * width - self._reach
        shown = counts.reshape(-1, merged).sum(axis=1).tolist()
        return Histogram(low=start, high=start + len(counts) * width, counts=shown)


def spread(peaks: Array) -> float | None:
    """The widest channel over the median one, of those that are ever used."""
    used = peaks[peaks > 0]
    return float(used.max() / np.median(used)) if len(used) > 1 else None


class Points:
    """A few pairs of expected and actual values: some from each part of the range, and its ends."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._pairs = [np.zeros((2, 0), np.float32)]
        self._count = 0

    def add(self, expected: Array, actual: Array, inputs: int = 1) -> None:
        x, y = expected.ravel(), actual.ravel()
        if x.size > (most := min(_DRAWN * inputs, _KEPT)):
            at = np.append(self._random.integers(0, x.size, most), [x.argmin(), x.argmax()])
            x, y = x[at], y[at]
        self._pairs.append(np.array([x, y]))
        self._count += x.size
        if self._count > _KEPT:
            self._pairs, self._count = [self._thinned()], 0

    def _thinned(self) -> Array:
        pairs = np.concatenate(self._pairs, axis=1)
        pairs = pairs[:, np.isfinite(pairs).all(axis=0)]
        if (values := pairs[0]).size <= _BANDS * _POINTS_PER_BAND:
            return pairs
        ends = np.array([values.argmin(), values.argmax()])
        bands = np.searchsorted(np.linspace(values.min(), values.max(), _BANDS + 1), values)
        order = np.argsort(bands + self._random.random(values.size))
        ranks = np.arange(values.size) - np.searchsorted(bands[order], bands[order])
        is_kept = np.zeros(values.size, bool)
        is_kept[order[ranks < _POINTS_PER_BAND]] = is_kept[ends] = True
        return pairs[:, is_kept]

    def listed(self) -> list[list[float]]:
        """To four digits, which keeps the report small."""
        pairs = self._thinned().T.astype(np.float64)
        places = 3 - np.floor(np.log10(np.abs(pairs) + (pairs == 0)))
        up, down = 10 ** np.maximum(places, 0), 10 ** np.maximum(-places, 0)
        listed: list[list[float]] = (np.rint(pairs * up / down) * down / up).tolist()
        return listed
