"""Take a prediction from the model's input back to the photo that was fitted into it."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from qopt.data.images import ImageReader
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
class Framing:
    """Where a photo lies in the input: its point p is at p x scale + offset, both as (x, y)."""

    photo: Size
    scale: tuple[float, float]
    offset: tuple[float, float]

    @staticmethod
    def of(photo: Size, input_size: Size, fit: Fit) -> "Framing":
        (h, w), (height, width) = photo, input_size
        new, offset = fit.place((w, h), (width, height))
        return Framing(photo, (new[0] / w, new[1] / h), offset)

    @staticmethod
    def of_file(photo: Path, reader: ImageReader) -> "Framing":
        size = photo_size(photo)
        return Framing.of(size, reader.input_size(size), reader.fit)

    def points(self, points: Array) -> Array:
        """From the input to the photo. Whatever follows x and y on the last axis is kept."""
        moved = (points[..., :2] - self.offset) / self.scale
        return np.concatenate([moved, points[..., 2:]], axis=-1)

    def raster(self, raster: Raster) -> Raster:
        x1, y1, x2, y2 = self.points(np.reshape(raster.rectangle, (2, 2))).ravel().tolist()
        return Raster(raster.values, (x1, y1, x2, y2))


def on_photo(prediction: Prediction, framing: Framing) -> Prediction:
    """The prediction in the photo's pixels. Boxes are not clipped to it."""
    match prediction:
        case Detections():
            return _detections(prediction, framing)
        case Keypoints(points):
            return Keypoints(framing.points(points), max(framing.photo))
        case Segments(classes):
            return replace(prediction, classes=framing.raster(classes))
        case DenseMap(raster):
            return DenseMap(framing.raster(raster))
    return prediction


def _detections(found: Detections, framing: Framing) -> Detections:
    if found.angles is None:
        boxes, angles = framing.points(found.boxes.reshape(-1, 2)).reshape(-1, 4), None
    else:
        boxes, angles = from_outlines(framing.points(outlines(found.boxes, found.angles)))
    keypoints = None if found.keypoints is None else framing.points(found.keypoints)
    masks = found.masks and tuple(
        framing.raster(mask) if isinstance(mask, Raster) else mask for mask in found.masks
    )
    return replace(
        found, size=framing.photo, boxes=boxes, angles=angles, keypoints=keypoints, masks=masks
    )
