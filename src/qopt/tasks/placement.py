"""Take a prediction from the model's input back to the photo that was fitted into it."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from qopt.data.preprocessing import Fit
from qopt.errors import QoptError
from qopt.graph.core import Array
from qopt.tasks.geometry import from_outlines, outlines
from qopt.tasks.predictions import (
    DenseMap,
    Detections,
    Keypoints,
    Prediction,
    Raster,
    Segments,
    Size,
)

_ORIENTATION_TAG, _SIDEWAYS = 0x0112, (5, 6, 7, 8)


def photo_size(path: Path) -> Size:
    """Height and width, once the photo is turned as its EXIF data say."""
    from PIL import Image

    try:
        with Image.open(path) as image:
            width, height = image.size
            sideways = image.getexif().get(_ORIENTATION_TAG) in _SIDEWAYS
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise QoptError(f"cannot read the image {path}: {error}", "fix or remove it") from None
    return (width, height) if sideways else (height, width)


@dataclass(frozen=True)
class Placement:
    """Where a photo lies in the input: its point p is at p x scale + offset, both as (x, y)."""

    photo: Size
    scale: tuple[float, float]
    offset: tuple[float, float]

    @staticmethod
    def of(photo: Size, input_size: Size, fit: Fit) -> "Placement":
        (h, w), (height, width) = photo, input_size
        new, offset = (width, height), (0, 0)
        if fit.mode == "crop":
            cover = round(width / fit.amount), round(height / fit.amount)
            new = max(cover[0], w * cover[1] // h), max(cover[1], h * cover[0] // w)
            offset = -round((new[0] - width) / 2), -round((new[1] - height) / 2)
        elif fit.mode == "letterbox":
            ratio = min(width / w, height / h)
            new = max(round(w * ratio), 1), max(round(h * ratio), 1)
            offset = (width - new[0]) // 2, (height - new[1]) // 2
        return Placement(photo, (new[0] / w, new[1] / h), offset)

    def points(self, points: Array) -> Array:
        """From the input to the photo. Whatever follows x and y on the last axis is kept."""
        moved = (points[..., :2] - self.offset) / self.scale
        return np.concatenate([moved, points[..., 2:]], axis=-1)

    def raster(self, raster: Raster) -> Raster:
        x1, y1, x2, y2 = self.points(np.reshape(raster.rectangle, (2, 2))).ravel().tolist()
        return Raster(raster.values, (x1, y1, x2, y2))


def on_photo(prediction: Prediction, placement: Placement) -> Prediction:
    """The prediction in the photo's pixels. Boxes are not clipped to it."""
    match prediction:
        case Detections():
            return _detections(prediction, placement)
        case Keypoints(points):
            return Keypoints(placement.points(points), max(placement.photo))
        case Segments(classes):
            return replace(prediction, classes=placement.raster(classes))
        case DenseMap(raster):
            return DenseMap(placement.raster(raster))
    return prediction


def _detections(found: Detections, placement: Placement) -> Detections:
    if found.angles is None:
        boxes, angles = placement.points(found.boxes.reshape(-1, 2)).reshape(-1, 4), None
    else:
        boxes, angles = from_outlines(placement.points(outlines(found.boxes, found.angles)))
    keypoints = None if found.keypoints is None else placement.points(found.keypoints)
    masks = found.masks and tuple(
        placement.raster(mask) if isinstance(mask, Raster) else mask for mask in found.masks
    )
    return replace(
        found, size=placement.photo, boxes=boxes, angles=angles, keypoints=keypoints, masks=masks
    )
