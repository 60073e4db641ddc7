"""Scores with their 95% intervals, which say how far other inputs of the same kind might differ.

A metric is kept as a function of how often each input counts, so that the inputs can be
resampled (a bootstrap), and two models can be resampled alike.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from qopt.errors import QoptError
from qopt.graph.core import Array

_RESAMPLES = 400
_INPUTS_AT_ONCE = 250  # with more, the resamples go a few at a time, to bound the memory
_Z = 1.959964


@dataclass(frozen=True)
class Interval:
    """In percent."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.1f} ({self.low:.1f} to {self.high:.1f})"


@dataclass(frozen=True)
class Score(Interval):
    metric: str
    inputs: int
    higher_is_better: bool = True
    resampled: Array = field(default_factory=lambda: np.zeros(0), repr=False, compare=False)


Weighted = Callable[[Array], Array]  # [resamples, inputs] counts -> a share for each resample


def bootstrapped(metric: str, inputs: int, weighted: Weighted, value: float | None = None) -> Score:
    """`value` is for a metric that `weighted` only approximates."""
    value = float(weighted(np.ones((1, inputs)))[0]) if value is None else value
    parts = min(-(-inputs // _INPUTS_AT_ONCE), _RESAMPLES)
    resampled = 100 * np.concatenate(list(map(weighted, np.array_split(_resamples(inputs), parts))))
    low, high = _around(100 * value, resampled, inputs)
    return Score(100 * value, max(low, 0), min(high, 100), metric, inputs, True, resampled)


def proportion(metric: str, hits: Array) -> Score:
    """With Wilson's interval, which does not shrink to nothing at 20 out of 20."""
    n, share = len(hits), float(np.mean(hits))
    centre = (share + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    half = _Z * math.sqrt(share * (1 - share) / n + _Z**2 / (4 * n * n)) / (1 + _Z**2 / n)
    low, high = max(centre - half, 0), min(centre + half, 1)
    resampled = 100 * _resamples(n) @ hits / n
    return Score(100 * share, 100 * low, 100 * high, metric, n, True, resampled)


def ratio(metric: str, parts: Array, wholes: Array) -> Score:
    """The sum of the parts over the sum of the wholes."""
    return bootstrapped(metric, len(parts), lambda w: w @ parts / np.maximum(w @ wholes, 1e-12))


def error(metric: str, errors: Array) -> Score:
    """A mean for which lower is better, and which may exceed 100%."""
    n, value = len(errors), 100 * float(errors.mean())
    resampled = 100 * _resamples(n) @ errors / n
    low, high = _around(value, resampled, n)
    return Score(value, max(low, 0), high, metric, n, False, resampled)


def share_kept(reference: Score, candidate: Score) -> Interval:
    """The candidate's score as a percentage of the reference's, on the same inputs.

    Both are resampled alike, so what is merely hard or easy about the inputs cancels out.
    """
    if (reference.metric, reference.inputs) != (candidate.metric, candidate.inputs):
        raise ValueError("the scores are not of one metric on the same inputs")
    if not reference.higher_is_better:
        reference, candidate = candidate, reference
    if reference.value <= 0:
        raise QoptError(
            f"the {reference.metric} to compare with is 0, so no share of it can be kept",
            "check the labels and the preprocessing",
        )
    usable = reference.resampled > 0
    shares = 100 * candidate.resampled[usable] / reference.resampled[usable]
    value = 100 * candidate.value / reference.value
    low, high = _around(value, shares, reference.inputs)
    return Interval(value, max(low, 0), high)


def _resamples(inputs: int) -> Array:
    chances = np.full(inputs, 1 / inputs)
    return np.random.default_rng(0).multinomial(inputs, chances, _RESAMPLES).astype(np.float64)


def _around(value: float, resampled: Array, inputs: int) -> tuple[float, float]:
    """The resamples' spread, laid around the value: a resampled mAP lacks classes and runs high."""
    if inputs < 2:
        return 0.0, max(value, 100.0)
    low, middle, high = np.quantile(resampled, [0.025, 0.5, 0.975]).tolist()
    if high - low < 1e-9:
        # No input differed, which still leaves room for this share of inputs that would.
        return value * 0.05 ** (1 / inputs), value
    # A bootstrap is too narrow on few inputs; this is close to Student's correction.
    widening = math.sqrt(inputs / (inputs - 1)) * (1 + 1.3 / (inputs - 1))
    return value - (middle - low) * widening, value + (high - middle) * widening
