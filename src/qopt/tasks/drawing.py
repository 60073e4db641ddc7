"""Draw a prediction on its image."""

import colorsys
from typing import TYPE_CHECKING

import numpy as np

from qopt.graph.core import Array
from qopt.tasks.formulas import softmax
from qopt.tasks.geometry import outlines
from qopt.tasks.head import Head
from qopt.tasks.predictions import (
    Classes,
    DenseMap,
    Detections,
    Keypoints,
    Prediction,
    Raster,
    Segments,
    Text,
)
from qopt.tasks.scoring.scores import CONFIDENT

if TYPE_CHECKING:
    from PIL.Image import Image

Colour = tuple[int, int, int]

# Between COCO's 17 keypoints: the face, the arms, the trunk and the legs.
_LIMBS = (
    *((0, 1), (0, 2), (1, 3), (2, 4)),
    *((5, 7), (7, 9), (6, 8), (8, 10)),
    *((5, 6), (5, 11), (6, 12), (11, 12)),
    *((11, 13), (13, 15), (12, 14), (14, 16)),
)
_RAMP = ((20, 10, 60), (130, 35, 125), (240, 110, 70), (250, 245, 170))
_FONT_SIZE = 13


def caption(head: Head, prediction: Prediction, least_score: float = CONFIDENT) -> str:
    """The prediction in a few words, or "". Unlike the picture's font, it holds any character."""
    match prediction:
        case Classes(logits):
            chances = np.exp(logits) if head.activation == "sigmoid" else softmax(logits)
            return ", ".join(f"{_name(head, n)} ({chances[n]:.0%})" for n in prediction.top(3))
        case Detections():
            shown = prediction.classes[prediction.scores >= least_score]
            counts = zip(*np.unique(shown, return_counts=True), strict=True)
            return ", ".join(f"{count} x {_name(head, n)}" for n, count in counts) or "nothing"
        case Text():
            return prediction.text
    return ""


def draw(
    head: Head,
    prediction: Prediction,
    image: "Image",
    *,
    longer_side: int = 480,
    least_score: float = CONFIDENT,
    like: Prediction | None = None,
) -> "Image":
    """A scaled copy of the upright image, with a prediction that is in the image's pixels.

    A map takes its range of colours from `like`, so that two pictures can be compared.
    """
    canvas = _Canvas(image, longer_side)
    match prediction:
        case Detections():
            shown = prediction.take(np.flatnonzero(prediction.scores >= least_score)[::-1])
            _detections(canvas, head, shown)
        case Keypoints(points):
            canvas.keypoints(points, points[:, 2] >= CONFIDENT * points[:, 2].max(), _colour(0))
        case Segments(raster):
            classes = raster.nearest(*canvas.grid)
            palette = np.array([_colour(number) for number in range(classes.max() + 1)])
            canvas.tint(raster.covers(*canvas.grid), palette[classes], 0.5)
        case DenseMap(raster):
            colours = _map_colours(
                canvas, raster, like.map if isinstance(like, DenseMap) else raster
            )
            canvas.tint(raster.covers(*canvas.grid), colours, 1)
        case Classes() | Text():
            canvas.add_strip(caption(head, prediction))
    return canvas.image


def _name(head: Head, number: int) -> str:
    """A bare number would run into the count or the score beside it."""
    return head.class_name(number) if head.class_names else f"#{number}"


def _colour(number: int) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb(number * 0.618034 % 1, 0.7, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


class _Canvas:
    """Takes coordinates in the pixels of the original image."""

    def __init__(self, image: "Image", longer_side: int) -> None:
        from PIL import ImageDraw, ImageFont

        self._scale = longer_side / max(image.size)
        width, height = (max(round(side * self._scale), 1) for side in image.size)
        self.image = image.convert("RGB").resize((width, height))
        self.grid = (np.arange(width) + 0.5) / self._scale, (np.arange(height) + 0.5) / self._scale
        self._pen = ImageDraw.Draw(self.image)
        self._font = ImageFont.load_default(_FONT_SIZE)

    def _at(self, points: Array) -> list[float]:
        reach = 4 * max(self.image.size)  # a broken model's coordinates can overflow Pillow's
        return list(np.nan_to_num(points * self._scale).clip(-reach, reach).ravel().tolist())

    def tint(self, where: Array, colours: Array, strength: float) -> None:
        from PIL.Image import fromarray

        pixels = np.asarray(self.image)
        mixed = np.where(where[..., None], pixels * (1 - strength) + colours * strength, pixels)
        self.image.paste(fromarray(mixed.astype(np.uint8)))

    def line(self, points: Array, colour: Colour) -> None:
        self._pen.line(self._at(points), colour, width=2)

    def keypoints(self, points: Array, visible: Array, colour: Colour) -> None:
        for limb in _LIMBS if len(points) == 17 else ():
            if visible[list(limb)].all():
                self.line(points[list(limb), :2], colour)
        for point in points[visible, :2]:
            x, y = self._at(point)
            self._pen.ellipse((x - 3, y - 3, x + 3, y + 3), colour, "black")

    def tag(self, corner: Array, text: str, colour: Colour) -> None:
        text, (x, y) = " ".join(text.split()), self._at(corner)
        width, height = self._font.getlength(text) + 4, _FONT_SIZE + 3
        x, y = max(min(x, self.image.width - width), 0), max(y - height, 0)
        self._pen.rectangle((x, y, x + width, y + height), colour)
        self._pen.text((x + 2, y), text, "black", self._font)

    def add_strip(self, text: str) -> None:
        """A line of text below the picture."""
        from PIL import ImageDraw, ImageOps

        top = self.image.height + 3
        self.image = ImageOps.expand(self.image, (0, 0, 0, _FONT_SIZE + 9), "white")
        self._pen = ImageDraw.Draw(self.image)
        self._pen.text((3, top), " ".join(text.split()), "black", self._font)


def _detections(canvas: _Canvas, head: Head, found: Detections) -> None:
    colours = [_colour(number) for number in found.classes]
    for row, mask in enumerate(found.masks or ()):
        if isinstance(mask, Raster):
            canvas.tint(found.mask(row, *canvas.grid), np.array(colours[row]), 0.45)
    angles = np.zeros(len(found)) if found.angles is None else found.angles
    for row, corners in enumerate(outlines(found.boxes, angles)):
        canvas.line(corners[[0, 1, 2, 3, 0]], colours[row])
        if found.keypoints is not None:
            canvas.keypoints(found.keypoints[row], found.keypoints[row, :, 2] >= 0.5, colours[row])
        text = f"{_name(head, found.classes[row])} {found.scores[row]:.2f}"
        canvas.tag(corners[corners.sum(1).argmin()], text, colours[row])


def _map_colours(canvas: _Canvas, raster: Raster, like: Raster) -> Array:
    """Three channels are shown as a picture, and otherwise the first on a ramp of colours."""
    low, high = np.quantile(np.nan_to_num(like.values), [0, 1])
    shares = np.nan_to_num((raster.nearest(*canvas.grid) - low) / max(high - low, 1e-12)).clip(0, 1)
    if shares.shape[2:] == (3,):
        return np.asarray(255 * shares)
    shares = shares[..., 0] if shares.ndim == 3 else shares
    stops = np.linspace(0, 1, len(_RAMP))
    return np.stack([np.interp(shares, stops, band) for band in np.transpose(_RAMP)], axis=2)
