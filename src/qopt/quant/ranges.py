"""Choose the range of each group from its statistics."""

import numpy as np

from qopt.graph.core import Array, Value
from qopt.graph.traits import clamp_bounds
from qopt.qgraph.params import QuantParams
from qopt.quant.placement import Placement, ScaleGroup
from qopt.quant.scales import for_range
from qopt.quant.statistics import Statistics

METHODS = ("error", "percentile", "minmax")
_PERCENTILE_TAIL = 1e-4
OCTAVES = np.linspace(-1.5, 1.5, 73)  # around a chosen range, at which its error is known
_CANDIDATES = 2 ** -np.linspace(0, 6, 145)
# Clipping always errs one way and on the values that matter, so its energy counts for more.
_CLIPPING_WEIGHT = 3.0
_LEAST_TAIL, _MOST_TAIL = 0.25, 100.0
_WIDE_ROOM, _MOST_ROOM = 6, 2.0


class Ranges:
    def __init__(self, placement: Placement, statistics: Statistics, method: str) -> None:
        self._placement, self._statistics, self._method = placement, statistics, method
        self._known: dict[tuple[ScaleGroup, int], QuantParams] = {}
        self._errors: dict[tuple[ScaleGroup, int], Array] = {}

    def errors(self, group: ScaleGroup, bits: int) -> Array | None:
        """Of a symmetric range that is moved by each of `OCTAVES`. None if it must stay."""
        self.params(group, bits)
        return self._errors.get((group, bits))

    def params(self, group: ScaleGroup, bits: int) -> QuantParams:
        if (group, bits) not in self._known:
            self._known[group, bits] = self._choose(group, bits)
        return self._known[group, bits]

    def _choose(self, group: ScaleGroup, bits: int) -> QuantParams:
        scheme = self._placement.scheme
        fixed = [self._fixed(value) for value in group.sources]
        free = [value for value, ends in zip(group.sources, fixed, strict=True) if ends is None]
        ends = [*filter(None, fixed), *([self._calibrated(group, free, bits)] if free else [])]
        low, high = min(end[0] for end in ends), max(end[1] for end in ends)
        params = for_range(low, high, bits, group.symmetric, group.signed, scheme.power_of_two)
        if not free and bits == 16 and not group.symmetric:
            # Chips have these built in as powers of two, and leave out the upper end.
            scale = (high - low) / 2**bits
            return QuantParams(
                params.dtype, scale, round(-low / scale) + int(np.iinfo(params.dtype).min)
            )
        return params

    def _fixed(self, value: Value) -> list[float] | None:
        fused = self._placement.layer_of.get(value.producer) if value.producer else None
        return self._placement.scheme.fixed_ranges.get(fused.nodes[-1].kind) if fused else None

    def _calibrated(self, group: ScaleGroup, values: list[Value], bits: int) -> list[float]:
        statistics = [self._statistics[value].within_limits(bits) for value in values]
        low = min(float(channels.extremes[0].min()) for channels in statistics)
        high = max(float(channels.extremes[1].max()) for channels in statistics)
        if masked := [self._placement.masked[v] for v in values if v in self._placement.masked]:
            return [min(low, *(r[0] for r in masked)), max(high, *(r[1] for r in masked))]
        # An input's extremes are mostly those of its format, whose own grid may then be kept.
        keeps_grid = bits == 8 and any(value.is_input for value in values)
        if self._method == "minmax" or low == high or keeps_grid:
            return [low, high]
        sizes = np.concatenate([c.magnitudes for c in statistics])
        if self._method == "error" and (bits > 8 or any(c.factors is not None for c in statistics)):
            # Factors were fitted to these very peaks; and in 16 bits, room costs next to nothing.
            power = _WIDE_ROOM if bits > 8 else 1
            room = np.concatenate([c.headroom for c in statistics]) ** power
            sizes = sizes * np.minimum(room, _MOST_ROOM)[:, None, None]
            least, most = zip(*(self._useful(value, bits) for value in values), strict=True)
            low = min(low, max(-sizes[:, 1].max(), min(least)))
            high = max(high, min(sizes[:, 0].max(), max(most)))
        reach = np.array([high, -low])
        sizes = np.minimum(sizes, reach[:, None])
        shares = np.concatenate([channels.shares for channels in statistics])
        if self._method == "percentile":
            high, below = (
                _percentile(sizes[:, side], shares[:, side] / len(shares)) for side in (0, 1)
            )
            return [-min(below, -low) if bits == 8 else low, high if bits == 8 else reach[0]]
        gains = np.concatenate([channels.gains for channels in statistics])
        weights = np.concatenate([np.tile(c.tail_weights, (len(c.low), 1)) for c in statistics])
        costs = shares * gains[:, None, None]
        clipped = costs * _CLIPPING_WEIGHT * np.clip(weights, _LEAST_TAIL, _MOST_TAIL)[:, :, None]
        rounding = float(costs.sum()) / (2**bits - 1) ** 2 / 12  # for a range as wide as 1
        ends = reach[:, None] * _CANDIDATES
        above, below, clipping = ends[0][:, None], ends[1][None, :], _clipping(sizes, clipped, ends)
        two_sided = group.symmetric and (group.signed or low < 0)
        width = 2 * np.maximum(above, below) if two_sided else above + below
        error = rounding * width**2 + clipping[0][:, None] + clipping[1][None, :]
        up, down = np.unravel_index(np.argmin(error), error.shape)
        if group.symmetric and len(values) == len(group.sources):
            near = max(ends[0][up], ends[1][down]) * 2 ** OCTAVES[::-1]
            clipping = _clipping(sizes, clipped, np.stack([near, near]))
            curve = rounding * ((1 + two_sided) * near) ** 2 + clipping.sum(0)
            self._errors[group, bits] = curve[::-1]
        return [-ends[1][down], ends[0][up]]

    def _useful(self, value: Value, bits: int) -> tuple[float, float]:
        """Room past a Clip's bounds is wasted, and keeps a compiler from fusing the Clip."""
        low, high = clamp_bounds(self._placement.graph, value.producer) or (-np.inf, np.inf)
        least, most = self._statistics[value].rescaled_limits(bits)
        return max(low, least), min(high, most)


def _percentile(sizes: Array, shares: Array) -> float:
    order = np.argsort(-sizes.ravel(), kind="stable")
    beyond = np.searchsorted(shares.ravel()[order].cumsum(), _PERCENTILE_TAIL)
    return float(sizes.ravel()[order[min(int(beyond), len(order) - 1)]])


def _clipping(sizes: Array, costs: Array, ends: Array) -> Array:
    """[side, end]: the cost of clipping at each of these ends, which fall."""
    clipping = np.zeros_like(ends)
    for side in (0, 1):
        # By the first end that clips them: the sums of cost, cost x and cost x^2.
        x, cost = sizes[:, side].ravel(), costs[:, side].ravel()
        first = np.searchsorted(-ends[side], -x, "right")
        m0, m1, m2 = (
            np.bincount(first, cost * x**n, ends.shape[1] + 1)[:-1].cumsum() for n in range(3)
        )
        clipping[side] = m2 - 2 * m1 * ends[side] + m0 * ends[side] ** 2
    return clipping
