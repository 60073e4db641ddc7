"""What calibration keeps of a tensor, channel by channel. Its size is fixed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np

from qopt.graph.core import Array, Value
from qopt.graph.traits import Bounds
from qopt.quant import histogram

# Extremes come from every element; all else from so many of each input.
_MOST_OF_TENSOR, _FEWEST_OF_CHANNEL, _MOST_OF_CHANNEL = 1 << 16, 256, 1 << 14
_MOST_DOUBT = 8


@dataclass
class ChannelStatistics:
    low: Array
    high: Array
    sums: Array  # [2, channel]: of the sampled elements, and of their squares
    bins: Array  # [channel, positive or negative, bin]
    tops: Array  # the key of each channel's first bin
    peaks: Array  # [2, channel]: the largest magnitude in the even inputs, and in the odd
    sampled: int = 0  # of each channel
    largest: int = 0  # the most elements that one input gave
    masked: bool = False  # some elements were a mask's, and are left out
    broken: bool = False  # some were NaN or infinite, and are left out
    measured_gains: Array | None = None  # see `gains`
    coherence: float = 1.0  # how much more its layer's weights cost than random noise of their size
    tail_weights: tuple[float, float] = (1, 1)  # how much more its highest and lowest values matter
    limits: Mapping[int, Bounds] = field(default_factory=dict)  # by bits: beyond, readers are flat
    factors: Array | None = None  # by which the tensor has been rescaled since

    @staticmethod
    def empty(channels: int) -> "ChannelStatistics":
        return ChannelStatistics(
            np.full(channels, np.inf, np.float32),
            np.full(channels, -np.inf, np.float32),
            np.zeros((2, channels)),
            np.zeros((channels, 2, histogram.BINS), np.uint32),
            np.zeros(channels, np.int32),
            np.zeros((2, channels), np.float32),
        )

    def observe(self, array: Array, axis: int | None, turn: int, binned: bool = True) -> None:
        """Without `binned` the bins stay empty, which saves numba's start."""
        if not array.size:
            return
        self.largest = max(self.largest, array.size)
        outer = 1 if axis is None else math.prod(array.shape[:axis])
        x = np.ascontiguousarray(array).reshape(outer, len(self.low), -1)
        low, high = x.min((0, 2)), x.max((0, 2))
        if not np.isfinite([low, high]).all():
            self.broken = True
            x = np.nan_to_num(x, nan=0, posinf=0, neginf=0)
            low, high = x.min((0, 2)), x.max((0, 2))
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        self.peaks[turn % 2] = np.maximum(self.peaks[turn % 2], np.maximum(-low, high))
        if not binned:
            self.sums += [x.sum((0, 2)), np.einsum("oci,oci->c", x, x)]
            self.sampled += x.size // len(low)
            return
        tops = histogram.keys_of(np.maximum(-self.low, self.high))
        size = x.size // len(low)
        wanted = min(max(_MOST_OF_TENSOR // len(low), _FEWEST_OF_CHANNEL), _MOST_OF_CHANNEL)
        # A stride that shares a factor with the map's width would see only some columns.
        stride = next(n for n in count(max(size // wanted, 1)) if math.gcd(n, size) == 1)
        start = turn % min(stride, size)
        histogram.gather()(x, start, stride, self.tops, tops, self.bins, self.sums)
        self.tops, self.sampled = tops, self.sampled + len(range(start, size, stride))

    def doubled(self, times: Array) -> "ChannelStatistics":
        """As if calibration had seen each channel doubled so many times."""
        factors = np.exp2(times).astype(np.float32)
        return replace(
            self,
            low=self.low * factors,
            high=self.high * factors,
            sums=self.sums * np.stack([factors, factors**2]),
            tops=self.tops + times * histogram.BINS_PER_OCTAVE,
            peaks=self.peaks * factors,
            measured_gains=None
            if self.measured_gains is None
            else self.measured_gains / factors**2,
        )

    def rescaled(self, factors: Array) -> "ChannelStatistics":
        return replace(self, factors=factors)

    def within_limits(self, bits: int) -> "ChannelStatistics":
        """With the extremes cut to what its readers tell apart at this width."""
        least, most = self.limits.get(8 if bits == 8 else 16, (-math.inf, math.inf))
        return replace(self, low=np.maximum(self.low, least), high=np.minimum(self.high, most))

    def rescaled_limits(self, bits: int) -> Bounds:
        least, most = self.limits.get(8 if bits == 8 else 16, (-math.inf, math.inf))
        return least * float(self._factors.max()), most * float(self._factors.max())

    @property
    def gains(self) -> Array:
        """For each channel, what noise of variance 1 in all its elements costs the answers."""
        if self.measured_gains is None:  # its channels then count alike
            energy = max(float(self.sums[1].sum()) / max(self.sampled, 1), 1e-30)
            return np.asarray(1 / energy / self._factors**2)
        return np.asarray(self.measured_gains / self._factors**2)

    @property
    def _factors(self) -> Array:
        return np.ones(len(self.low)) if self.factors is None else self.factors

    @property
    def extremes(self) -> tuple[Array, Array]:
        """Widened to hold zero."""
        return np.minimum(self.low, 0) * self._factors, np.maximum(self.high, 0) * self._factors

    @property
    def mean(self) -> Array:
        return np.asarray(self.sums[0] / max(self.sampled, 1) * self._factors)

    @property
    def power(self) -> Array:
        return np.asarray(self.sums[1] / max(self.sampled, 1) * self._factors**2)

    @property
    def variance(self) -> Array:
        return np.asarray(np.maximum(self.power - self.mean**2, self.power * 1e-6))

    @property
    def shares(self) -> Array:
        """Of each channel's elements in each bin. Zeros are in none."""
        return self.bins / max(self.sampled, 1)

    @property
    def magnitudes(self) -> Array:
        """The largest in each bin, so that no clipping goes unseen."""
        low, high = self.extremes
        edges = histogram.edges(self.tops) * self._factors[:, None]
        return np.asarray(np.minimum(edges[:, None], np.stack([high, -low], 1)[:, :, None]))

    def bulk(self, tail: float) -> Array:
        """[channel, side]: the magnitude that only this share of a channel's elements exceeds."""
        first = (self.shares.cumsum(2) <= tail).sum(2, keepdims=True).clip(max=histogram.BINS - 1)
        return np.take_along_axis(self.magnitudes, first, 2)[..., 0]

    @property
    def _disagreement(self) -> Array:
        """The logarithm of how far each channel's peak differs between the halves of the data."""
        least, most = self.peaks.min(0), self.peaks.max(0)
        return np.asarray(np.log(np.clip(most / np.maximum(least, 1e-30), 1, _MOST_DOUBT)))

    @property
    def doubt(self) -> float:
        """The usual disagreement. It is large where few inputs excite each channel."""
        active = self._disagreement[self.peaks.max(0) > 0]
        return float(np.sqrt(np.mean(active**2))) if active.size else 0.0

    @property
    def doubts(self) -> Array:
        """For each channel. Its own disagreement may be small by chance."""
        return np.asarray(np.hypot(self._disagreement, self.doubt) / 2**0.5)

    @property
    def headroom(self) -> Array:
        """The factor by which other inputs may exceed each channel's values. 1 if it saturates."""
        return np.asarray(np.exp(np.sqrt(self._disagreement * self.doubt) / 2))


Statistics = dict[Value, ChannelStatistics]
