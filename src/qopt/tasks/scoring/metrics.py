"""The scores of the tasks that do not find objects. In each list the main score is the first."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from qopt.errors import QoptError
from qopt.graph.core import Array
from qopt.tasks.predictions import Classes, DenseMap, Embedding, Keypoints, Raster, Segments
from qopt.tasks.scoring.uncertainty import Score, bootstrapped, error, proportion, ratio

KEYPOINT_REACH = 0.05  # of the object's longer side
DEPTH_FACTOR = 1.25
_TINY = 1e-12


def top_k(found: Sequence[Classes], truth: Sequence[int]) -> list[Score]:
    hits = [one.top(5) == label for one, label in zip(found, truth, strict=True)]
    scores = [proportion("top-1", np.array([hit[0] for hit in hits]))]
    if len(found[0].logits) > 5:
        scores.append(proportion("top-5", np.array([hit.any() for hit in hits])))
    return scores


def edit_distance(a: Sequence[object], b: Sequence[object]) -> int:
    previous = list(range(len(b) + 1))
    for row, x in enumerate(a, 1):
        current = [row]
        for column, y in enumerate(b):
            current.append(
                min(previous[column] + (x != y), previous[column + 1] + 1, current[-1] + 1)
            )
        previous = current
    return previous[-1]


def text_accuracy(found: Sequence[str], truth: Sequence[str]) -> list[Score]:
    distances = np.array([edit_distance(a, b) for a, b in zip(found, truth, strict=True)])
    lengths = np.array([max(len(a), len(b), 1) for a, b in zip(found, truth, strict=True)])
    return [
        proportion("line accuracy", distances == 0),
        ratio("character accuracy", lengths - distances, lengths),
    ]


def keypoint_offsets(found: Keypoints, truth: Keypoints) -> Array:
    """How far each keypoint is off, in units of the distance that still counts as right."""
    distance = np.linalg.norm(found.points[:, :2] - truth.points[:, :2], axis=1)
    result: Array = distance / (KEYPOINT_REACH * truth.extent)
    return result


def keypoint_accuracy(found: Sequence[Keypoints], truth: Sequence[Keypoints]) -> list[Score]:
    visible = np.array([one.points[:, 2] > 0 for one in truth])
    if not visible.any():
        raise QoptError("the labels hold no visible keypoint", "give labels with keypoints")
    near = np.array([keypoint_offsets(a, b) <= 1 for a, b in zip(found, truth, strict=True)])
    return [ratio("keypoint accuracy", (near & visible).sum(1), visible.sum(1))]


def cosines(a: Array, b: Array) -> Array:
    a, b = a.astype(np.float64), b.astype(np.float64)
    lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    cosine = np.nan_to_num((a * b).sum(1) / np.maximum(lengths, _TINY))
    return np.where((a == b).all(1), 1.0, cosine)


def cosine(found: Sequence[Embedding], truth: Sequence[Embedding]) -> list[Score]:
    means = [cosines(a.vectors, b.vectors).mean() for a, b in zip(found, truth, strict=True)]
    return [ratio("cosine", np.array(means), np.ones(len(means)))]


def _grid(raster: Raster) -> tuple[Array, Array]:
    (x1, y1, x2, y2), (rows, columns) = raster.rectangle, raster.values.shape[:2]
    xs = x1 + (np.arange(columns) + 0.5) * (x2 - x1) / columns
    return xs, y1 + (np.arange(rows) + 0.5) * (y2 - y1) / rows


def mean_iou(found: Sequence[Segments], truth: Sequence[Segments]) -> list[Score]:
    """At the labels' resolution, over the part of each photo that the model saw."""
    count = 1 + max(int(one.classes.values.max()) for one in chain(found, truth))
    shared, given, wanted = np.zeros((3, len(found), count))
    for row, (one, label) in enumerate(zip(found, truth, strict=True)):
        grid = _grid(label.classes)
        counted = one.classes.covers(*grid) & (label.classes.values >= 0)
        a, b = one.classes.nearest(*grid)[counted], label.classes.values[counted]
        shared[row], given[row], wanted[row] = (
            np.bincount(values, minlength=count) for values in (a[a == b], a, b)
        )

    def weighted(weights: Array) -> Array:
        union = weights @ (given + wanted - shared)
        ious = weights @ shared / np.maximum(union, 1)
        result: Array = ious.sum(1) / np.maximum((union > 0).sum(1), 1)
        return result

    return [
        bootstrapped("mIoU", len(found), weighted),
        ratio("pixel accuracy", shared.sum(1), wanted.sum(1)),
    ]


def depth_accuracy(
    found: Sequence[DenseMap], truth: Sequence[DenseMap], align: bool
) -> list[Score]:
    """With `align`, each map is first fitted to its label, as models give depth in no set unit."""

    def pairs() -> Iterator[tuple[Array, Array]]:
        for one, label in zip(found, truth, strict=True):
            grid, depths = _grid(label.map), label.map.values
            counted = one.map.covers(*grid) & np.isfinite(depths) & (depths > 0)
            if counted.any():
                yield np.nan_to_num(one.map.linear(*grid)[counted]), depths[counted]

    if next(pairs(), None) is None:
        raise QoptError("no label holds a depth above 0", "give depth maps of the images")
    # Decided once for all inputs, or a bad answer could pick the reading that suits it.
    inverse = align and sum(np.sign(np.dot(a - a.mean(), b - b.mean())) for a, b in pairs()) < 0
    near, errors = [], []
    for given, wanted in pairs():
        if inverse:
            terms = np.stack([given, np.ones_like(given)], axis=1)
            fitted = terms @ np.linalg.lstsq(terms, 1 / wanted)[0]
            given = 1 / np.maximum(fitted, 1 / wanted.max())
        elif align:
            given = given * np.median(wanted) / max(float(np.median(given)), _TINY)
        near.append(np.mean((given < wanted * DEPTH_FACTOR) & (given * DEPTH_FACTOR > wanted)))
        errors.append(np.mean(np.abs(given - wanted) / wanted))
    return [
        ratio("depth accuracy", np.array(near), np.ones(len(near))),
        error("relative depth error", np.array(errors)),
    ]
