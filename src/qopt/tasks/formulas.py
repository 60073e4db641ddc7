"""Turn a detector's raw or half-decoded values into boxes, scores, keypoints and angles.

A *form* says how far the model has got. Each role has "raw", and further:

    box         sigmoid, distances (after DFL, in cells), pixel-distances, and the `BOX_FORMS`
    objectness  sigmoid
    classes     sigmoid, softmax, product (already times the objectness)
    keypoints   pixels
    angle       radians
"""

from dataclasses import dataclass

import numpy as np

from qopt.graph.core import Array
from qopt.tasks.geometry import centres_and_sizes, corners_from
from qopt.tasks.head import Coding, Level

# Corners, or centre and size; in input pixels, or as shares of the input.
BOX_FORMS = ("xyxy", "xywh", "xyxy-shares", "xywh-shares")
_LARGEST_EXPONENT = 30.0


def sigmoid(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(np.minimum(-x, 80)))
    return result


def softmax(x: Array, axis: int = -1) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True))
    result: Array = powers / powers.sum(axis, keepdims=True)
    return result


def to_corners(values: Array, form: str, input_size: tuple[int, int]) -> Array:
    """From one of the `BOX_FORMS` to x1, y1, x2, y2 in input pixels."""
    if form.endswith("shares"):
        values = values * np.tile(input_size[::-1], 2)
    return corners_from(values[:, :2], values[:, 2:]) if form.startswith("xywh") else values


def from_corners(boxes: Array, form: str, input_size: tuple[int, int]) -> Array:
    if form.startswith("xywh"):
        boxes = np.hstack(centres_and_sizes(boxes))
    return boxes / np.tile(input_size[::-1], 2) if form.endswith("shares") else boxes


def class_scores(coding: Coding, values: Array, form: str) -> Array:
    if form != "raw":
        return values
    return softmax(values) if coding.scores == "softmax" else sigmoid(values)


def angles(coding: Coding, values: Array, form: str) -> Array:
    if form == "raw" and coding.angle == "sigmoid":
        return (sigmoid(values[:, 0]) - 0.25) * np.pi
    return values[:, 0]


def distances(coding: Coding, values: Array) -> Array:
    if coding.bins == 1:
        return values
    return softmax(values.reshape(-1, 4, coding.bins)) @ np.arange(coding.bins, dtype=np.float32)


@dataclass(frozen=True)
class Candidates:
    """Some of a level's anchors and cells. The values that the methods take have a row for each."""

    coding: Coding
    level: Level
    anchor: Array
    cell: Array

    @property
    def position(self) -> Array:
        row, column = np.divmod(self.cell, self.level.grid[1])
        return np.stack([column, row], axis=1)

    def boxes(self, values: Array, form: str, angle: Array | None = None) -> Array:
        """Corners in input pixels. An oriented box is given as it is before it is turned."""
        coding, cell, step = self.coding, self.position, np.array(self.level.step)
        if coding.box == "distances":
            sides = distances(coding, values) if form == "raw" else values
            sides = sides / np.tile(step, 2) if form == "pixel-distances" else sides
            shift = (sides[:, 2:] - sides[:, :2]) / 2
            if angle is not None:
                (x, y), cos, sin = shift.T, np.cos(angle), np.sin(angle)
                shift = np.stack([x * cos - y * sin, x * sin + y * cos], axis=1)
            centre = cell + coding.cell_offset + shift
            return corners_from(centre * step, (sides[:, :2] + sides[:, 2:]) * step)
        if coding.box == "yolox":
            size = np.exp(np.minimum(values[:, 2:], _LARGEST_EXPONENT))
            return corners_from((values[:, :2] + cell) * step, size * step)
        anchor = np.array(self.level.anchors)[self.anchor]
        if coding.box == "yolov5":
            doubled = 2 * (sigmoid(values) if form == "raw" else values)
            return corners_from((doubled[:, :2] - 0.5 + cell) * step, doubled[:, 2:] ** 2 * anchor)
        centre = (cell + 0.5) * step + coding.variances[0] * values[:, :2] * anchor
        size = np.exp(np.minimum(coding.variances[1] * values[:, 2:], _LARGEST_EXPONENT))
        return corners_from(centre, size * anchor)

    def keypoints(self, values: Array, shape: tuple[int, int]) -> Array:
        """From raw values to [rows, keypoints, 2 or 3]: input pixels, and any visibility."""
        points = values.reshape(-1, *shape)
        cell = self.position[:, None] + self.coding.keypoint_offset
        pixels = (self.coding.keypoint_gain * points[..., :2] + cell) * self.level.step
        return np.concatenate([pixels, sigmoid(points[..., 2:])], axis=2)
