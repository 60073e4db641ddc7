"""Choose the range of each group from its statistics."""

import numpy as np

from qopt.graph.core import Array, Value
from qopt.graph.runtime import evaluate
from qopt.graph.traits import clamp_bounds
from qopt.qgraph.layers import function_nodes
from qopt.qgraph.params import QuantParams
from qopt.quant.gains import Gains
from qopt.quant.placement import Placement, ScaleGroup
from qopt.quant.scales import for_range
from qopt.quant.statistics import Statistics

METHODS = ("error", "percentile", "minmax")
_PERCENTILE_TAIL = 1e-4
_CANDIDATES = 2 ** -np.linspace(0, 6, 145)
# Clipping always errs one way and on the values that matter, so its energy counts for more.
_CLIPPING_WEIGHT = 4.0
_WIDE_ROOM, _MOST_ROOM = 6, 2.0
_PROBES = 2049


class Ranges:
    def __init__(
        self, placement: Placement, statistics: Statistics, gains: Gains, method: str
    ) -> None:
        self._placement, self._statistics, self._gains, self._method = (
            placement,
            statistics,
            gains,
            method,
        )
        self._known: dict[tuple[ScaleGroup, int], QuantParams] = {}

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
        statistics = [self._statistics[value] for value in values]
        low = min(float(channels.extremes[0].min()) for channels in statistics)
        high = max(float(channels.extremes[1].max()) for channels in statistics)
        if masked := [self._placement.masked[v] for v in values if v in self._placement.masked]:
            low, high = min(low, *(r[0] for r in masked)), max(high, *(r[1] for r in masked))
            if len(group.tensors) == 1:
                low, high = self._where_it_matters(values[0], low, high, bits)
            return [low, high]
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
            least, most = zip(*map(self._clipped_to, values), strict=True)
            low = min(low, max(-sizes[:, 1].max(), min(least)))
            high = max(high, min(sizes[:, 0].max(), max(most)))
        if len(group.tensors) == 1:
            low, high = self._where_it_matters(values[0], low, high, bits)
        reach = np.array([high, -low])
        sizes = np.minimum(sizes, reach[:, None])
        shares = np.concatenate([channels.shares for channels in statistics])
        if self._method == "percentile":
            high, below = (
                _percentile(sizes[:, side], shares[:, side] / len(shares)) for side in (0, 1)
            )
            return [-min(below, -low) if bits == 8 else low, high if bits == 8 else reach[0]]
        gains = np.concatenate([self.gain(value) for value in values])
        high, below = _least_error(sizes, shares * gains[:, None, None], reach, group, bits)
        return [-below, high]

    def _clipped_to(self, value: Value) -> tuple[float, float]:
        """Room past a Clip's bounds is wasted, and keeps a compiler from fusing the Clip."""
        return clamp_bounds(self._placement.graph, value.producer) or (-np.inf, np.inf)

    def gain(self, value: Value) -> Array:
        channels = self._statistics[value]
        return self._gains[value] / (1 if channels.factors is None else channels.factors**2)

    def _where_it_matters(
        self, value: Value, low: float, high: float, bits: int
    ) -> tuple[float, float]:
        """Leave out the ends in which all that reads the tensor is flat, as a Sigmoid's tails."""
        graph, nodes = self._placement.graph, function_nodes(self._placement.graph, value)
        if not nodes or value.is_output or not set(graph.readers(value)) <= set(nodes):
            return low, high
        if any(self._statistics[v].factors is not None for v in (value, nodes[-1].results[0])):
            return low, high
        probes = np.linspace(low, high, _PROBES, dtype=np.float32)
        arrays, first, last = {value: probes}, _PROBES - 1, 0
        for node in nodes:
            inputs = [arrays.get(v, v.const) if v else None for v in node.inputs]
            results, result = evaluate(node, inputs, graph.opset), node.results[0]
            if results is None or not np.isfinite(results[0]).all():
                return low, high
            y = arrays[result] = results[0].ravel()
            if result.is_output or not set(graph.readers(result)) <= set(nodes):
                # The probes include 0, where a function such as 1 / x is far beyond its real size.
                margin = min(np.ptp(y), np.ptp(self._statistics[result].extremes)) / 2 ** (bits + 3)
                first = min(first, max(int(np.argmax(np.abs(y - y[0]) > margin)) - 1, 0))
                last = max(last, _PROBES - max(int(np.argmax(np.abs(y - y[-1])[::-1] > margin)), 1))
        return (
            (min(float(probes[first]), 0), max(float(probes[last]), 0))
            if first < last
            else (low, high)
        )


def _percentile(sizes: Array, shares: Array) -> float:
    order = np.argsort(-sizes.ravel(), kind="stable")
    beyond = np.searchsorted(shares.ravel()[order].cumsum(), _PERCENTILE_TAIL)
    return float(sizes.ravel()[order[min(int(beyond), len(order) - 1)]])


def _least_error(sizes: Array, costs: Array, reach: Array, group: ScaleGroup, bits: int) -> Array:
    """The upper end and the depth below zero at which clipping and rounding together cost least."""
    ends = reach[:, None] * _CANDIDATES
    clipping = np.zeros_like(ends)
    for side in (0, 1):
        # By the first candidate that clips them: the sums of cost, cost x and cost x^2.
        x, cost = sizes[:, side].ravel(), costs[:, side].ravel()
        first = np.searchsorted(-ends[side], -x, "right")
        m0, m1, m2 = (
            np.bincount(first, cost * x**n, len(_CANDIDATES) + 1)[:-1].cumsum() for n in range(3)
        )
        clipping[side] = m2 - 2 * m1 * ends[side] + m0 * ends[side] ** 2
    above, below = ends[0][:, None], ends[1][None, :]
    two_sided = group.symmetric and (group.signed or reach[1] > 0)
    width = 2 * np.maximum(above, below) if two_sided else above + below
    rounding = (width / (2**bits - 1)) ** 2 / 12 * costs.sum()
    error = rounding + _CLIPPING_WEIGHT * (clipping[0][:, None] + clipping[1][None, :])
    best = np.unravel_index(np.argmin(error), error.shape)
    return np.array([ends[0][best[0]], ends[1][best[1]]])
