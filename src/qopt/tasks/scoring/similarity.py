"""The general measure, for outputs whose meaning is not known.

Each channel of each part of each output is judged on its own scale, by the share of its variance
that the candidate reproduces (R squared). The worst of them is the result.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from qopt.graph.core import Array
from qopt.tasks.head import Head
from qopt.tasks.predictions import Classes, DenseMap, Parts, Prediction
from qopt.tasks.scoring.uncertainty import Weighted

# A channel that hardly varies is judged against this share of its own energy instead, or against
# its tensor's liveliest channel if that is less, since a large offset must hide no error.
_LEAST_VARIANCE = 0.01
_FLOAT_NOISE = 1e-12  # of the energy


def similarity(
    head: Head, reference: Sequence[Prediction], candidate: Sequence[Prediction]
) -> Weighted:
    pairs = zip(reference, candidate, strict=True)
    by_input = [list(_sums(head, a, b)) for a, b in pairs]
    sums = np.array([np.hstack([np.zeros((4, 0)), *parts]) for parts in by_input])
    sizes = [part.shape[1] for part in by_input[0] if part.size]
    starts = np.cumsum([0, *sizes])[:-1]

    def worst(weights: Array) -> Array:
        count, total, energy, noise = np.tensordot(weights, sums, 1).transpose(1, 0, 2)
        variance = energy - total**2 / np.maximum(count, 1)
        varying = np.where(variance > _FLOAT_NOISE * energy, variance, 0)
        liveliest = np.repeat(np.maximum.reduceat(varying, starts, 1), sizes, 1)
        least = np.minimum(_LEAST_VARIANCE * energy, np.where(liveliest > 0, liveliest, np.inf))
        scale = np.where(count > 1, np.maximum(variance, least), energy)
        # A channel of zeros has no scale of its own, and borrows the smallest one.
        smallest = np.where(scale > 0, scale, np.inf).min(1, keepdims=True, initial=np.inf)
        scale = np.where(scale > 0, scale, np.where(np.isinf(smallest), 1e-30, smallest))
        result: Array = np.clip(1 - (noise / scale).max(1, initial=0), 0, 1)
        return result

    return worst


def _tensors(head: Head, prediction: Prediction) -> list[tuple[Array, tuple[int, ...]]]:
    match prediction:
        case Parts(arrays):
            return [(a, m.channel_axes) for a, m in zip(arrays, head.measured, strict=True)]
        case DenseMap(raster):
            return [(raster.values, (2,))]
        case Classes(logits):
            return [(logits, (0,))]
    raise TypeError(f"{type(prediction).__name__} has no general measure")


def _sums(head: Head, reference: Prediction, candidate: Prediction) -> Iterator[Array]:
    """For each channel: its count, sum, sum of squares, and the sum of its squared errors."""
    for (a, axes), (b, _) in zip(_tensors(head, reference), _tensors(head, candidate), strict=True):
        if a.dtype.kind not in "biuf":
            a, b = np.ones(a.shape), a == b if a.shape == b.shape else np.zeros(a.shape)
        # Rows that only one side has, as after a threshold, count as wholly wrong.
        shape = np.maximum(a.shape, b.shape).astype(int)
        a, b = (_padded(array, shape) for array in (a, b))
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        with np.errstate(invalid="ignore"):
            errors = np.where(same, 0, np.nan_to_num(a - b, nan=1e30, posinf=1e30, neginf=1e30))
        a = np.where(np.isfinite(a), a, 0)
        terms = np.stack([np.ones_like(a), a, a**2, errors**2])
        for axis in axes:
            yield terms.sum(tuple(other + 1 for other in range(a.ndim) if other != axis))
        if not axes:
            yield terms.reshape(4, -1).sum(1, keepdims=True)


def _padded(array: Array, shape: Array) -> Array:
    padded = np.zeros(shape)
    padded[tuple(slice(size) for size in array.shape)] = array
    return padded
