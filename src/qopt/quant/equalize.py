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

from qopt.graph.core import Array, Value
from qopt.graph.info import EqualizationRecord
from qopt.quant.gains import Gains
from qopt.quant.placement import Placement, ScaleGroup
from qopt.quant.scaling import FactorMap, factor_map, rescale, sides
from qopt.quant.statistics import ChannelStatistics, Statistics
from qopt.targets.scheme import lists

_ROUNDS = 100
_RANGE_NORM, _WEIGHT_NORM = 16, 8
_MOST_FACTOR = 128.0
_TAIL = 1e-5
_LOUD = 0.9  # a quantile of the channels
_MOST_DOUBT, _MOST_DOUBT_UNDER_CEILING = 0.2, 0.5
_DIGITS = 4  # the factors are recorded, and applied as recorded
_TINY = 1e-300

Slopes = Iterator[
    tuple[Array, Array, Array]
]  # factor numbers, and the noise that grows and shrinks


class _Noise(Protocol):
    def slopes(self, factors: Array) -> Slopes: ...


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


class _Activations:
    def __init__(
        self,
        group: ScaleGroup,
        scalable: FactorMap,
        statistics: Statistics,
        gains: Gains,
        bits: int,
    ):
        self._numbers = np.concatenate([scalable.numbers[value] for value in group.sources])
        self._ends = np.concatenate(
            [_likely_ends(statistics[value], _MOST_DOUBT) for value in group.sources]
        )
        if group.symmetric and self._ends[:, 1].any():
            self._ends = 2 * self._ends.max(1, keepdims=True)
        costs = [gains[value] * statistics[value].shares.sum((1, 2)) for value in group.sources]
        self._costs = np.concatenate(costs) / 4**bits / 12

    def slopes(self, factors: Array) -> Slopes:
        own = factors[self._numbers]
        peaks, shares = _softened_peak(self._ends * own[:, None], _RANGE_NORM)
        noise = peaks.sum() ** 2 * self._costs / own**2
        yield self._numbers, noise.sum() * (shares @ peaks) / peaks.sum(), noise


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
        self._peaks = np.maximum(sizes.max(2), 1e-30).astype(np.float64)
        self._shape = np.asarray(
            (sizes / self._peaks[:, :, None].astype(np.float32)) ** _WEIGHT_NORM
        )
        self._shape[self._shape < 1e-16] = 0  # denormal products are slow
        self._costs, self._powers, self._per_channel = costs / 12, powers, per_channel

    def slopes(self, factors: Array) -> Slopes:
        after, before = factors[self._outputs], factors[self._inputs]
        least = before.min(1, keepdims=True)
        inverse = (least / before) ** _WEIGHT_NORM
        sums = (self._shape @ inverse.astype(np.float32)[:, :, None])[:, :, 0].astype(
            np.float64
        ) + 1e-36
        rows = self._peaks * sums ** (1 / _WEIGHT_NORM) * after / least
        inputs = self._powers * before**2
        steps, row_shares = (
            (rows, None) if self._per_channel else _softened_peak(rows.ravel(), _WEIGHT_NORM)
        )
        noise = steps**2 * self._costs / after**2 * inputs.sum(1, keepdims=True)
        # What each row's peak costs; with a scale for each row, the row's own factor cancels.
        blame = noise if row_shares is None else noise.sum() * row_shares.reshape(rows.shape)
        if row_shares is not None:
            yield self._outputs, blame, noise
        if self._per_channel and before.shape[1] == 1:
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
    gains: Gains,
    bits: dict[ScaleGroup, int],
    care: float,
) -> Iterator[_Noise]:
    for group, width in bits.items():
        if any(scalable.numbers[value].any() for value in group.sources):
            yield _Activations(group, scalable, statistics, gains, width)
    for layer in scalable.layers:
        outputs, inputs = numbers = sides(placement, scalable, layer)
        if outputs.any() or inputs.any():
            read = placement.group_of.get(layer.x)
            wide = placement.scheme.wide_weights and read is not None and bits.get(read, 8) > 8
            costs = _spread(
                gains[layer.node.results[0]] * care / 4 ** (15 if wide else 7), outputs, True
            )
            powers = _spread(statistics[layer.x].variance * layer.coverage().sum(), inputs, False)
            per_channel = lists(placement.scheme.per_channel, layer.node.kind)
            yield _Weights(np.abs(layer.weights).max(3), numbers, costs, powers, per_channel)
    for step in scalable.multipliers:
        result, constant = step.node.results[0], step.node.inputs[step.index]
        assert constant is not None
        assert constant.const is not None
        outputs = scalable.numbers[result][:, None]
        inputs = scalable.numbers[step.source][:, None] if step.source else np.zeros_like(outputs)
        powers = statistics[step.source].power[:, None] if step.source else np.ones(outputs.shape)
        sizes = np.abs(constant.const).reshape(-1, 1, 1)
        yield _Weights(sizes, (outputs, inputs), gains[result][:, None] / 4**7, powers, False)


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


def _best_factors(noises: list[_Noise], low: Array, high: Array) -> Array:
    factors = np.ones(len(low))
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
    return np.array([float(f"{factor:.{_DIGITS}g}") for factor in factors])


def equalize(
    placement: Placement,
    statistics: Statistics,
    gains: Gains,
    bits: dict[ScaleGroup, int],
    care: float,
) -> tuple[Statistics, dict[str, EqualizationRecord]]:
    """Rescale the graph; returns its statistics now, and the record for the metadata.

    `care` is the share of the weights' rounding noise that later steps will leave.
    """
    scalable = factor_map(placement, statistics)
    noises = _noises(placement, scalable, statistics, gains, bits, care)
    coded = {value for group in bits for value in group.tensors}
    factors = _best_factors(list(noises), *_bounds(scalable, statistics, coded))
    rescale(placement, scalable, factors)
    own = {value: factors[numbers] for value, numbers in scalable.numbers.items()}
    own = {value: row for value, row in own.items() if (row != 1).any()}
    record = {
        v.name: EqualizationRecord(placement.axes[v], tuple(row.tolist())) for v, row in own.items()
    }
    return statistics | {v: statistics[v].rescaled(row) for v, row in own.items()}, record
