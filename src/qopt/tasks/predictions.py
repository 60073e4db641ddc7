"""What a model says about one input. Labels use the same types.

Coordinates are pixels: of the model's input after decoding, and of the photo after `on_photo`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from qopt.graph.core import Array

Size = tuple[int, int]  # height, width
Rectangle = tuple[float, float, float, float]  # x1, y1, x2, y2


@dataclass(frozen=True)
class Raster:
    """A [rows, columns, ...] array that is stretched over a rectangle."""

    values: Array
    rectangle: Rectangle

    def nearest(self, xs: Array, ys: Array) -> Array:
        """The values on a grid of points. Beyond the rectangle they are those of its edge."""
        rows, columns = (np.rint(at).astype(np.intp) for at in self._indices(xs, ys))
        result: Array = self.values[rows][:, columns]
        return result

    def linear(self, xs: Array, ys: Array) -> Array:
        """As `nearest`, interpolated, for an array of rank 2."""
        values = self.values.astype(np.float32)
        for at in self._indices(xs, ys):
            low = at.astype(np.intp)
            high, weight = np.minimum(low + 1, len(values) - 1), (at - low)[:, None]
            values = (values[low] * (1 - weight) + values[high] * weight).T
        return values

    def covers(self, xs: Array, ys: Array) -> Array:
        x1, y1, x2, y2 = self.rectangle
        return np.outer((ys >= y1) & (ys < y2), (xs >= x1) & (xs < x2))

    def _indices(self, xs: Array, ys: Array) -> tuple[Array, Array]:
        (x1, y1, x2, y2), (rows, columns) = self.rectangle, self.values.shape[:2]
        return (
            np.clip((ys - y1) * rows / (y2 - y1) - 0.5, 0, rows - 1),
            np.clip((xs - x1) * columns / (x2 - x1) - 0.5, 0, columns - 1),
        )


def pixel_centres(size: Size) -> tuple[Array, Array]:
    """The xs and ys of an image's pixels."""
    return np.arange(size[1]) + 0.5, np.arange(size[0]) + 0.5


@dataclass(frozen=True)
class Classes:
    logits: Array  # or the logarithms of probabilities

    def top(self, count: int = 5) -> Array:
        return np.argsort(-self.logits, kind="stable")[:count]


@dataclass(frozen=True)
class Detections:
    """Objects, the best first."""

    size: Size  # of the image that they lie in
    boxes: Array  # [objects, 4]: x1, y1, x2, y2
    classes: Array
    scores: Array
    angles: Array | None = None  # by which each box is turned; see `geometry`
    keypoints: Array | None = None  # [objects, keypoints, 3]: x, y, visibility
    # Logits around each box. A label has a COCO run-length encoding of the whole image.
    masks: tuple[Raster | Mapping[str, Any], ...] | None = None
    crowds: Array | None = None  # labels only: regions in which nothing is counted
    areas: Array | None = None  # labels only: what keypoint distances are measured against

    def __len__(self) -> int:
        return len(self.boxes)

    def take(self, rows: Array) -> Self:
        """Only the objects with these indices."""
        arrays: dict[str, Any] = {
            name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        masks = None if self.masks is None else tuple(self.masks[row] for row in rows)
        return replace(self, **arrays, masks=masks)

    def mask(self, row: int, xs: Array, ys: Array) -> Array:
        """A predicted mask on a grid of points. It ends at the object's box."""
        assert self.masks is not None
        logits, (x1, y1, x2, y2) = self.masks[row], self.boxes[row]
        assert isinstance(logits, Raster)
        columns, rows = (xs >= x1) & (xs < x2), (ys >= y1) & (ys < y2)
        mask = np.zeros((len(ys), len(xs)), bool)
        mask[np.ix_(rows, columns)] = logits.linear(xs[columns], ys[rows]) > 0
        return mask


@dataclass(frozen=True)
class Keypoints:
    """Of the one object in an image."""

    points: Array  # [keypoints, 3]: x, y, and confidence or a label's visibility
    extent: float  # the longer side of the object's box, or else of the image


@dataclass(frozen=True)
class Segments:
    classes: Raster  # in a label, -1 marks pixels that are not counted
    probabilities: Array | None = None  # [points, classes], on a coarse grid


@dataclass(frozen=True)
class Text:
    symbols: tuple[int, ...]  # the characters' classes
    text: str  # a class's number in brackets stands in for a character that is not known
    best: Array  # [steps, a few]: the likeliest classes of each step, in order
    probabilities: Array  # of those classes


@dataclass(frozen=True)
class Embedding:
    vectors: Array  # [tokens or 1, length]


@dataclass(frozen=True)
class DenseMap:
    map: Raster  # [rows, columns] for depth, and otherwise [rows, columns, channels]


@dataclass(frozen=True)
class Parts:
    """The outputs of an unknown model, in the order of `Head.measured`."""

    arrays: tuple[Array, ...]


Prediction = Classes | Detections | Keypoints | Segments | Text | Embedding | DenseMap | Parts
Label = int | str | Detections | Keypoints | Segments | Embedding | DenseMap
