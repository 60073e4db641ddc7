"""Boxes: their overlap, upright or turned, and non-maximum suppression.

A box is x1, y1, x2, y2. An oriented one is such a box, turned about its centre by an angle in
radians, from the x axis towards the y axis.
"""

import numpy as np

from qopt.graph.core import Array

_TINY = 1e-12


def corners_from(centres: Array, sizes: Array) -> Array:
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def centres_and_sizes(boxes: Array) -> tuple[Array, Array]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def areas(boxes: Array) -> Array:
    result: Array = (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
    return result


def box_iou(a: Array, b: Array) -> Array:
    """Intersection over union. The leading axes broadcast."""
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    shared = np.maximum(width, 0) * np.maximum(height, 0)
    result: Array = shared / np.maximum(areas(a) + areas(b) - shared, _TINY)
    return result


def outlines(boxes: Array, angles: Array) -> Array:
    """The four corners of each oriented box, as [boxes, 4, 2]."""
    centres, sizes = centres_and_sizes(boxes.astype(np.float64))
    half = np.abs(sizes[:, None]) / 2 * [(-1, -1), (1, -1), (1, 1), (-1, 1)]
    cos, sin, x, y = np.cos(angles)[:, None], np.sin(angles)[:, None], half[..., 0], half[..., 1]
    result: Array = centres[:, None] + np.stack([x * cos - y * sin, x * sin + y * cos], axis=2)
    return result


def from_outlines(corners: Array) -> tuple[Array, Array]:
    """The boxes and angles of rectangles, each given by its four corners in order."""
    along = (corners[:, 1] - corners[:, 0] + corners[:, 2] - corners[:, 3]) / 2
    across = (corners[:, 3] - corners[:, 0] + corners[:, 2] - corners[:, 1]) / 2
    width = np.hypot(along[:, 0], along[:, 1])
    height = np.abs(_cross(along, across)) / np.maximum(width, _TINY)
    boxes = corners_from(corners.mean(1), np.stack([width, height], axis=1))
    return boxes, np.arctan2(along[:, 1], along[:, 0])


def outline_iou(a: Array, b: Array) -> Array:
    """As `box_iou`, for what `outlines` gives."""
    origin = a.mean(-2, keepdims=True)
    a, b = a - origin, b - origin
    # Moved by a hair, so that an edge that both share is counted once.
    b = b + np.array([1.0, 0.618]) * 1e-7 * np.abs(a).max((-1, -2), keepdims=True)
    area_a, area_b = (_cross(p, np.roll(p, -1, axis=-2)).sum(-1) / 2 for p in (a, b))
    shared = np.clip(_area_along(a, b) + _area_along(b, a), 0, np.minimum(area_a, area_b))
    result: Array = shared / np.maximum(area_a + area_b - shared, _TINY)
    return result


def _area_along(a: Array, b: Array) -> Array:
    """The shoelace sum over the pieces of a's edges that lie inside b."""
    edges, sides = np.roll(a, -1, axis=-2) - a, (np.roll(b, -1, axis=-2) - b)[..., None, :, :]
    depth = _cross(sides, a[..., :, None, :] - b[..., None, :, :])
    rate = _cross(sides, edges[..., :, None, :])
    rate = np.where(np.abs(rate) < _TINY, _TINY, rate)
    crossing = -depth / rate
    enters = np.maximum(np.where(rate > 0, crossing, 0).max(-1), 0)
    leaves = np.minimum(np.where(rate < 0, crossing, 1).min(-1), 1)
    result: Array = (np.maximum(leaves - enters, 0) * _cross(a, edges)).sum(-1) / 2
    return result


def _cross(a: Array, b: Array) -> Array:
    result: Array = a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
    return result


def suppress(boxes: Array, classes: Array, angles: Array | None, iou: float, most: int) -> Array:
    """The rows that greedy suppression within each class keeps, of boxes sorted best first."""
    shapes, overlap = (boxes, box_iou) if angles is None else (outlines(boxes, angles), outline_iou)
    alive = np.ones(len(boxes), bool)
    kept: list[int] = []
    while len(kept) < most and alive.any():
        best = int(alive.argmax())
        kept.append(best)
        alive[best] = False
        rivals = np.flatnonzero(alive & (classes == classes[best]))
        if rivals.size:
            alive[rivals] = overlap(shapes[best], shapes[rivals]) <= iou
    return np.array(kept, np.intp)
