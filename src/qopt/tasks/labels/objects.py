"""Gather labelled objects, from whatever format, into `Detections`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qopt.errors import QoptError
from qopt.graph.core import Array
from qopt.tasks.geometry import from_outlines
from qopt.tasks.head import Head
from qopt.tasks.predictions import Detections, Size


@dataclass(frozen=True)
class LabelledObject:
    """In the photo's pixels."""

    place: str  # where it was read, for messages
    category: int
    box: Sequence[float]  # x1, y1, x2, y2
    outline: Any = None  # COCO's segmentation: a list of flat polygons, or run lengths
    keypoints: Array | None = None  # [keypoints, 3]
    crowd: bool = False
    area: float | None = None


def gathered(head: Head, size: Size, objects: Sequence[LabelledObject]) -> Detections:
    """With what the head's task needs, which every object must have."""
    boxes = np.array([one.box for one in objects], float).reshape(-1, 4)
    for one, box in zip(objects, boxes, strict=True):
        if not np.isfinite(box).all() or (box[2:] < box[:2]).any():
            raise QoptError(f"{one.place}: the box has a negative or undefined size", "fix it")
    angles = keypoints = masks = None
    if head.task == "oriented-detection":
        corners = np.array([_corners(one) for one in objects]).reshape(-1, 4, 2)
        boxes, angles = from_outlines(corners)
    elif head.task == "instance-segmentation":
        masks = tuple(_run_lengths(one, size) for one in objects)
    elif head.task in ("pose", "keypoints"):
        assert head.keypoint_shape
        count = head.keypoint_shape[0]
        keypoints = np.array([_keypoints(one, count) for one in objects]).reshape(-1, count, 3)
    classes = np.array([one.category for one in objects], np.intp)
    crowds = np.array([one.crowd for one in objects], bool)
    areas = np.array([one.area for one in objects]) if all(one.area for one in objects) else None
    ones = np.ones(len(objects))
    return Detections(size, boxes, classes, ones, angles, keypoints, masks, crowds, areas)


def _lacking(one: LabelledObject, what: str, otherwise: str = "") -> QoptError:
    return QoptError(
        f"{one.place}: the object has no {what}, which this model is scored on",
        f"give labels for the model's task{otherwise}",
    )


_BOXES_ONLY = ", or score its boxes alone with --task detection"


def _corners(one: LabelledObject) -> Array:
    if not isinstance(one.outline, list) or [len(part) for part in one.outline] != [8]:
        raise _lacking(one, "four corners")
    return np.array(one.outline[0], float).reshape(4, 2)


def _keypoints(one: LabelledObject, count: int) -> Array:
    if one.keypoints is None:
        raise _lacking(one, "keypoints", _BOXES_ONLY)
    if len(one.keypoints) != count:
        raise QoptError(
            f"{one.place}: the object has {len(one.keypoints)} keypoints, and the model {count}",
            "give labels with the model's keypoints",
        )
    return one.keypoints


def _run_lengths(one: LabelledObject, size: Size) -> Any:
    from pycocotools import mask

    outline: Any = one.outline
    if isinstance(outline, dict):
        counts = outline.get("counts")
        if list(outline.get("size", ())) != list(size) or not (
            isinstance(counts, str) or (isinstance(counts, list) and sum(counts) == np.prod(size))
        ):
            raise QoptError(f"{one.place}: the mask does not have the image's size", "fix it")
        return outline if isinstance(counts, str) else mask.frPyObjects(outline, *size)
    # Held near the image, since pycocotools walks every pixel of an edge.
    reach = 2 * max(size)
    polygons: Any = [
        np.nan_to_num(np.array(part, float)).clip(-reach, reach).tolist()
        for part in outline or ()
        if len(part) >= 6
    ]
    if not polygons:
        raise _lacking(one, "outline", _BOXES_ONLY)
    return mask.merge(mask.frPyObjects(polygons, *size))
