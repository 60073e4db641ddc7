"""Choose each channel's factor so that the expected rounding noise at the outputs is least.

A larger factor gives a channel more of its tensor's steps, but may widen the tensor's range, and
moves the ranges of the weights on either side. With each maximum softened to a p-norm the noise is
convex in the factors' logarithms. Each round weighs, for every factor, the terms that grow with it
against those that shrink. That one sum covers cross-layer equalization, and moving a transformer's
outlier channels into the next weights.
"""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
from networkx.utils import UnionFind

from qopt.graph.core import Array, Value
from qopt.graph.info import EqualizationRecord
from qopt.quant.cost import Costs
from qopt.quant.flat_tails import mark_flat_tails
from qopt.quant.gates import LEVELS, GatedActivation, gate_slopes, gated_activations, open_gate
from qopt.quant.placement import Placement, ScaleGroup
from qopt.quant.scaling import FactorMap, factor_map, rescale, sides
from qopt.quant.statistics import ChannelStatistics, Statistics
from qopt.targets.scheme import lists

_ROUNDS = 100
_RANGE_NORM, _WEIGHT_NORM = 16, 8
_MOST_FACTOR = 128.0
_TAIL = 1e-5
_LOUD = 0.9  # a quantile of the channels
_DOUBTS, _MOST_DOUBT_UNDER_CEILING = 3.0, 0.5
_DIGITS = 4  # the factors are recorded, and applied as recorded
_TINY = 1e-300
_GATE_STEP = 1 / 16  # of a gate's input
# Of the noise for a share of the time: 16 bits remove all of it for about as much time again.
_LEAST_RETURN, _LEAST_GAIN = 1.0, 0.002

# Factor numbers, and the noise that grows and shrinks with each.
Slopes = Iterator[tuple[Array, Array, Array]]


class _Noise(Protocol):
    numbers: Array  # of all the factors that it depends on

    def slopes(self, factors: Array) -> Slopes: ...

    def total(self, factors: Array) -> float: ...


def _softened_peak(values: Array, norm: int) -> tuple[Array, Array]:
    """The p-norm along the first axis, and each element's share in it."""
    peak = np.maximum(values.max(0), _TINY)
    powers = (values / peak) ** norm
    total = np.maximum(powers.sum(0), 1)
    return peak * total ** (1 / norm), powers / total


def _likely_ends(seen: ChannelStatistics, most_doubt: float) -> Array:
    """A quiet channel may be loud on other inputs: with `most_doubt`, as loud as the loud ones."""
    ends = seen.bulk(_TAIL)
    trust = max(1 - seen.doubt / most_doubt, 0)
    return np.asarray(np.maximum(ends, ends**trust * np.quantile(ends, _LOUD, 0) ** (1 - trust)))


def _possible_ends(seen: ChannelStatistics) -> Array:
    """A quiet channel may be louder on other inputs, by as much as its peaks are in doubt."""
    ends = seen.bulk(_TAIL)
    louder = ends * np.exp(_DOUBTS * seen.doubts)[:, None]
    return np.asarray(np.maximum(ends, np.minimum(louder, np.quantile(ends, _LOUD, 0))))


class _Activations:
    """The rounding of tensors that share a scale."""

    def __init__(
        self, numbers: list[Array], statistics: list[ChannelStatistics], symmetric: bool, bits: int
    ) -> None:
        self.numbers = np.concatenate(numbers)
        ends = [_possible_ends(seen.within_limits(bits)) for seen in statistics]
        self._ends = np.concatenate(ends)
        if symmetric and self._ends[:, 1].any():
            self._ends = 2 * self._ends.max(1, keepdims=True)
        costs = [seen.gains * seen.shares.sum((1, 2)) for seen in statistics]
        self._costs = np.concatenate(costs) / 4**bits / 12

    def slopes(self, factors: Array) -> Slopes:
        own = factors[self.numbers]
        peaks, shares = _softened_peak(self._ends * own[:, None], _RANGE_NORM)
        noise = peaks.sum() ** 2 * self._costs / own**2
        yield self.numbers, noise.sum() * (shares @ peaks) / peaks.sum(), noise

    def total(self, factors: Array) -> float:
        own = factors[self.numbers]
        return float((self._ends * own[:, None]).max(0).sum() ** 2 * (self._costs / own**2).sum())


class _Weights:
    """`sizes` are [groups, outputs, inputs]; `costs` and `powers` are of the outputs and inputs."""

    def __init__(
        self,
        sizes: Array,
        numbers: tuple[Array, Array],
        costs: Array,
        powers: Array,
        per_channel: bool,
    ) -> None:
        self._outputs, self._inputs = numbers
        self.numbers = np.concatenate([side.ravel() for side in numbers])
        self._peaks = np.maximum(sizes.max(2), 1e-30).astype(np.float64)
        self._shape = np.asarray(
            (sizes / self._peaks[:, :, None].astype(np.float32)) ** _WEIGHT_NORM
        )
        self._shape[self._shape < 1e-16] = 0  # denormal products are slow
        self._costs, self._powers, self._per_channel = costs / 12, powers, per_channel

    def _terms(self, factors: Array) -> tuple[Array, Array | None, Array, Array, Array]:
        after, before = factors[self._outputs], factors[self._inputs]
        least = before.min(1, keepdims=True)
        inverse = (least / before) ** _WEIGHT_NORM
        products = self._shape @ inverse.astype(np.float32)[:, :, None]
        sums = products[:, :, 0].astype(np.float64) + 1e-36
        rows = self._peaks * sums ** (1 / _WEIGHT_NORM) * after / least
        inputs = self._powers * before**2
        steps, row_shares = (
            (rows, None) if self._per_channel else _softened_peak(rows.ravel(), _WEIGHT_NORM)
        )
        noise = steps**2 * self._costs / after**2 * inputs.sum(1, keepdims=True)
        return noise, row_shares, sums, inverse, inputs

    def total(self, factors: Array) -> float:
        return float(self._terms(factors)[0].sum())

    def slopes(self, factors: Array) -> Slopes:
        noise, row_shares, sums, inverse, inputs = self._terms(factors)
        # What each row's peak costs; with a scale for each row, the row's own factor cancels.
        blame = noise if row_shares is None else noise.sum() * row_shares.reshape(noise.shape)
        if row_shares is not None:
            yield self._outputs, blame, noise
        if self._per_channel and self._inputs.shape[1] == 1:
            return
        spread = blame / sums
        top = np.maximum(spread.max(1, keepdims=True), _TINY)
        through = (
            ((spread / top).astype(np.float32)[:, None, :] @ self._shape)[:, 0] * top * inverse
        )
        total = np.maximum(inputs.sum(1, keepdims=True), _TINY)
        yield self._inputs, noise.sum(1, keepdims=True) * inputs / total, through


def _noises(
    placement: Placement,
    scalable: FactorMap,
    statistics: Statistics,
    bits: dict[ScaleGroup, int],
) -> Iterator[_Noise]:
    for group, width in bits.items():
        numbers = [scalable.numbers[value] for value in group.sources]
        yield _Activations(numbers, [statistics[v] for v in group.sources], group.symmetric, width)
    for layer in scalable.layers:
        outputs, inputs = sides(placement, scalable, layer)
        read, made = placement.group_of.get(layer.x), statistics[layer.node.results[0]]
        wide = placement.scheme.wide_weights and read is not None and bits.get(read, 8) > 8
        gains = made.gains * made.coherence / 4 ** (15 if wide else 7)
        powers = _spread(statistics[layer.x].variance * layer.coverage().sum(), inputs, False)
        per_channel = lists(placement.scheme.per_channel, layer.node.kind)
        sizes, costs = np.abs(layer.weights).max(3), _spread(gains, outputs, True)
        yield _Weights(sizes, (outputs, inputs), costs, powers, per_channel)
    for step in scalable.multipliers:
        result, constant = step.node.results[0], step.node.inputs[step.index]
        assert constant is not None
        assert constant.const is not None
        outputs = scalable.numbers[result][:, None]
        inputs = scalable.numbers[step.source][:, None] if step.source else np.zeros_like(outputs)
        powers = statistics[step.source].power[:, None] if step.source else np.ones(outputs.shape)
        sizes = np.abs(constant.const).reshape(-1, 1, 1)
        yield _Weights(
            sizes, (outputs, inputs), statistics[result].gains[:, None] / 4**7, powers, False
        )


def _spread(values: Array, like: Array, is_total: bool) -> Array:
    """Statistics along another axis than the layer's give only its channels' average."""
    if values.size == like.size:
        return values.reshape(like.shape)
    return np.full(like.shape, values.sum() / like.size if is_total else values.mean())


def _bounds(scalable: FactorMap, statistics: Statistics, coded: set[Value]) -> tuple[Array, Array]:
    low, high = np.full(scalable.count, 1 / _MOST_FACTOR), np.full(scalable.count, _MOST_FACTOR)
    for value, ceiling in scalable.ceilings:
        # Under a Relu6 a channel may only grow, and only until its calibrated values reach the 6.
        if np.isfinite(ceiling):
            low[scalable.numbers[value]] = 1
            seen = statistics[value]
            peaks = np.maximum(
                seen.extremes[1], _likely_ends(seen, _MOST_DOUBT_UNDER_CEILING)[:, 0]
            )
            room = ceiling / np.maximum(peaks * np.exp(seen.doubt), ceiling / _MOST_FACTOR)
            # That is safe only where a range would clip as much, and for values that were seen.
            room = np.where((peaks > 0) & (value in coded), np.maximum(room, 1), 1)
            np.minimum.at(high, scalable.numbers[value], room)
    low[0] = high[0] = 1
    return low, high


def _best_factors(all_noises: list[_Noise], low: Array, high: Array) -> Array:
    factors, noises = np.ones(len(low)), [noise for noise in all_noises if noise.numbers.any()]
    for _ in range(_ROUNDS if noises else 0):
        numbers, grows, shrinks = (
            np.concatenate([part.ravel() for part in parts])
            for parts in zip(*(s for noise in noises for s in noise.slopes(factors)), strict=True)
        )
        up, down = (np.bincount(numbers, terms, len(factors)) for terms in (grows, shrinks))
        # A faint pull towards 1 holds the factors that hardly matter.
        pull = 1e-5 * down.mean() + _TINY
        ratio = (down + pull / factors**2) / (up + pull * factors**2)
        factors = np.clip(factors * ratio ** (1 / (_RANGE_NORM + 2)), low, high)
    return _recorded(factors)


class _Problem:
    """The choice of factors, with these activations letting them pass."""

    def __init__(
        self,
        placement: Placement,
        statistics: Statistics,
        bits: dict[ScaleGroup, int],
        gated: list[GatedActivation],
    ) -> None:
        self._placement, self._statistics = placement, statistics
        self.scalable = scalable = factor_map(placement, statistics, gated)
        self._gated = [each for each in gated if scalable.numbers[each.x].any()]
        self._noises = list(_noises(placement, scalable, statistics, bits))
        # Where the chip fuses the activation into its layer, x is now rounded for the first time.
        self._added = {
            each: _Activations([scalable.numbers[each.x]], [statistics[each.x]], False, 8)
            for each in self._gated
            if each.x not in placement.group_of
        }
        coded = {value for group in bits for value in group.tensors}
        self._least, most = _bounds(scalable, statistics, coded)
        self.factors = _best_factors([*self._noises, *self._added.values()], self._least, most)

    def worthwhile(self) -> list[GatedActivation]:
        """The gates that remove more noise for their cost than 16 bits would."""
        numbers, factors = self.scalable.numbers, self.factors
        tied = UnionFind(self._gated)
        first: dict[int, GatedActivation] = {}
        for each in self._gated:
            for number in filter(None, numbers[each.x].tolist()):
                tied.union(each, first.setdefault(number, each))
        totals = [noise.total(factors) for noise in self._noises]
        kept, costs = set[GatedActivation](), Costs(self._placement)
        for together in tied.to_sets():
            own = np.zeros(len(factors), bool)
            own[np.concatenate([numbers[each.x] for each in together])], own[0] = True, False
            without = np.where(own, 1, factors)
            pairs = zip(self._noises, totals, strict=True)
            gain = sum(n.total(without) - total for n, total in pairs if own[n.numbers].any())
            gain -= sum(map(self._own_noise, together))
            cost = sum(costs.of_gate(each.x) for each in together)
            if gain > sum(totals) * max(_LEAST_RETURN * cost, _LEAST_GAIN):
                kept |= together
        return [each for each in self._gated if each in kept]

    def _own_noise(self, gated: GatedActivation) -> float:
        """Of rounding the gate's input, and what else of the activation was not rounded before."""
        x, y = self._statistics[gated.x], self._statistics[gated.y]
        noise = float(y.gains @ gate_slopes(x)) * _GATE_STEP**2 / 12
        if not gated.first or gated in self._added:
            noise += float(y.gains @ x.power) / 255**2 / 12
        return noise + (self._added[gated].total(self.factors) if gated in self._added else 0)

    def snap_to_gates(self) -> None:
        """A gate's constant has 8 bits too, so its factors must be ones that those can hold."""
        free = self._least < 1  # any other is fixed, or would move a Relu6's ceiling
        for each in self._gated:
            numbers = self.scalable.numbers[each.x]
            step = 1 / self.factors[numbers].min() / LEVELS
            snapped = 1 / (np.maximum(np.rint(1 / self.factors[numbers] / step), 1) * step)
            self.factors[numbers] = np.where(
                free[numbers], _recorded(snapped), self.factors[numbers]
            )
            free[numbers] = False


def _recorded(factors: Array) -> Array:
    return np.array([float(f"{factor:.{_DIGITS}g}") for factor in factors])


def equalize(
    placement: Placement,
    statistics: Statistics,
    bits: dict[ScaleGroup, int],
    named: set[ScaleGroup],
) -> tuple[dict[str, EqualizationRecord], int]:
    """Rescale the graph and its statistics. Returns the record, and the count of opened gates.

    No gate is opened into the groups that the user has `named`.
    """
    graph, in_8_bits = (
        placement.graph,
        {v for g in bits.keys() - named if bits[g] == 8 for v in g.tensors},
    )
    gated = [each for each in gated_activations(placement, statistics) if each.y in in_8_bits]
    problem = _Problem(placement, statistics, bits, gated)
    if gated:
        gated = problem.worthwhile()
        problem = _Problem(placement, statistics, bits, gated)
        problem.snap_to_gates()
    scalable, factors = problem.scalable, problem.factors
    rescale(placement, scalable, factors)
    for each in gated:
        row = factors[scalable.numbers[each.x]]
        mark_flat_tails(
            graph, statistics, open_gate(graph, each, placement.axes[each.x], row, statistics)
        )
    graph.journal.clear()
    own = {value: factors[numbers] for value, numbers in scalable.numbers.items()}
    own = {value: row for value, row in own.items() if (row != 1).any()}
    record = {
        v.name: EqualizationRecord(placement.axes[v], tuple(row.tolist())) for v, row in own.items()
    }
    statistics |= {v: statistics[v].rescaled(row) for v, row in own.items()}
    return record, len(gated)
