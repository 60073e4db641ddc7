"""How far one tensor lies from another, each channel on its own scale."""

from typing import Any

import numpy as np

from qopt.graph.core import Array
from qopt.reports import Difference

_FEWEST_IN_CHANNEL = 4  # fewer elements say too little about a channel's scale
# A faint channel holds rounding from stronger sums, so its scale is raised towards this
# share of the tensor's peak, but never so far that an error of _MOST_HIDDEN of it passes.
_FLOOR = 0.02
_MOST_HIDDEN = 0.01
_SHORT_FLOOR = 0.05  # the same for a channel with fewer elements, in float32
_DENORMAL = 1e-30
_HALF = np.finfo(np.float16)
_MASKED = -5e3  # attention masks use -10,000 and below


def difference(
    name: str, expected: Any, actual: Any, tolerance: float, float16: bool = False
) -> Difference:
    """With `float16`, one of the two was computed in that type, whatever type it has now."""

    def beyond_measure(detail: str) -> Difference:
        return Difference(tensor=name, error=None, max_abs=None, detail=detail)

    if isinstance(expected, list | dict):
        return _of_collections(name, expected, actual, tolerance, float16)
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
        if type(expected) is not type(actual):
            return beyond_measure("one is a tensor and the other is not")
        expected, actual = np.asarray(expected), np.asarray(actual)
    if expected.shape != actual.shape:
        return beyond_measure(f"shape {list(actual.shape)} for {list(expected.shape)}")
    if np.array_equal(expected, actual):
        return Difference(tensor=name, error=0.0, max_abs=0.0, detail="")
    if expected.dtype.kind != "f":
        return beyond_measure(f"{np.sum(expected != actual)} of {expected.size} elements differ")

    work = np.result_type(expected, actual, np.float32)
    expected, actual = np.atleast_1d(
        expected.astype(work, copy=False), actual.astype(work, copy=False)
    )
    if float16:
        # What float16 holds as infinity, float32 holds as a large number.
        large = np.minimum(np.abs(expected), np.abs(actual)) >= float(_HALF.max) * (1 - tolerance)
        overflowed = (
            large & (np.isinf(expected) | np.isinf(actual)) & ((expected > 0) == (actual > 0))
        )
        actual = np.where(overflowed, expected, actual)
    finite = np.isfinite(expected)
    if not finite.all():
        if (np.isinf(expected) & (expected != actual)).any():
            return beyond_measure("an infinity has changed")
        expected, actual = np.where(finite, expected, 0), np.where(finite, actual, 0)
    if not np.isfinite(actual).all():
        return beyond_measure("NaN or infinity in place of a number")
    with np.errstate(over="ignore"):
        gap = np.abs(actual - expected)
        # Below its normal numbers, float16 rounds in steps that no longer shrink with the value.
        least = float(_HALF.smallest_normal) if float16 else 0
        share = gap / np.maximum(_scales_beside_masks(expected, tolerance), least)
    at = np.unravel_index(np.argmax(share), share.shape)
    detail = f"{actual[at]:.7g} for {expected[at]:.7g} at {[int(index) for index in at]}"
    if not np.isfinite(share[at]):
        return beyond_measure(detail)
    return Difference(tensor=name, error=float(share[at]), max_abs=float(gap.max()), detail=detail)


def _scales_beside_masks(expected: Array, tolerance: float) -> Array:
    """A mask's huge negative numbers would hide any error in the scores between them."""
    size = np.abs(expected)
    if expected.min() <= _MASKED:
        masked = expected <= _MASKED
        rest = np.where(masked, 0, size)
        if 0 < rest.max() < size[masked].min() / 10:
            return np.where(masked, size, _scales(rest, tolerance))
    return _scales(size, tolerance)


def _scales(size: Array, tolerance: float) -> Array:
    """For each element, the least peak among the slices that it lies in, whatever the layout."""
    peak = size.max()
    scale = np.full((1,) * size.ndim, peak)
    for axis, count in enumerate(size.shape):
        if count == 1:
            continue
        own = size.max(tuple(other for other in range(size.ndim) if other != axis), keepdims=True)
        if size.size // count >= _FEWEST_IN_CHANNEL:
            raised = np.minimum(peak * _FLOOR, own * max(_MOST_HIDDEN / tolerance, 4))
            scale = np.minimum(scale, np.where(own == 0, peak * _FLOOR, np.maximum(own, raised)))
        elif tolerance < _MOST_HIDDEN:
            scale = np.minimum(scale, np.maximum(own, peak * _SHORT_FLOOR))
    return np.maximum(scale, _DENORMAL)  # type: ignore[no-any-return]


def _of_collections(
    name: str, expected: Any, actual: Any, tolerance: float, float16: bool
) -> Difference:
    if type(expected) is not type(actual) or len(expected) != len(actual):
        return Difference(tensor=name, error=None, max_abs=None, detail="the lengths differ")
    keys = expected if isinstance(expected, dict) else range(len(expected))
    given = actual.get if isinstance(actual, dict) else actual.__getitem__
    parts = [difference(name, expected[key], given(key), tolerance, float16) for key in keys]
    return max(
        parts, key=severity, default=Difference(tensor=name, error=0.0, max_abs=0.0, detail="")
    )


def severity(found: Difference) -> float:
    return np.inf if found.error is None else found.error


def rounding_of_sum(terms: Array, result: Array, is_mean: bool, float16: bool) -> float:
    """What summing in another order, or from terms rounded otherwise, may change."""
    sizes = np.abs(terms[np.isfinite(terms) & (terms > _MASKED)])
    count = max(terms.size / max(result.size, 1), 1)
    steps = 4 * float((_HALF if float16 else np.finfo(terms.dtype)).eps) + 4 * np.finfo(
        np.float32
    ).eps * np.sqrt(count)
    total = float(sizes.max(initial=0)) if is_mean else float(sizes.sum(dtype=np.float64))
    return float(steps) * total / (1 if is_mean else max(result.size, 1))


def near_ranking_ties(
    axis: int, scores: Array, expected: Array, actual: Array, tolerance: float
) -> bool:
    """Whether the two sets of indices pick scores that are equal up to rounding."""
    if expected.shape != actual.shape or actual.min() < 0 or actual.max() >= scores.shape[axis]:
        return False
    if expected.ndim < scores.ndim:
        expected, actual = np.expand_dims(expected, axis), np.expand_dims(actual, axis)
    if (np.diff(np.sort(actual, axis), axis=axis) == 0).any():
        return False
    picked, other = (np.take_along_axis(scores, indices, axis) for indices in (expected, actual))
    return severity(difference("", picked, other, tolerance)) <= tolerance


def near_rounding_ties(
    scale: float, real: Array, expected: Array, actual: Array, tolerance: float
) -> bool:
    """Whether two quantized tensors differ by one step at most, and only half-way between steps."""
    if expected.shape != actual.shape or expected.dtype.kind not in "iu":
        return False
    steps, gap = real.astype(np.float64) / scale, actual.astype(np.int64) - expected
    off_tie = np.abs(steps[gap != 0] % 1 - 0.5)
    return bool(np.abs(gap).max() <= 1 and off_tie.max() <= tolerance * np.abs(steps).max())
