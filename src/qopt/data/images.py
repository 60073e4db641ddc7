"""Read an image file as one row of a model's input."""

import struct
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from qopt.data.preprocessing import Fit, Preprocessing, channel_axis
from qopt.errors import QoptError
from qopt.files import refuse_lfs_pointer
from qopt.graph.core import Array, Value
from qopt.graph.dims import Dim

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_SUFFIXES = (
    *(".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".png"),
    *(".pbm", ".pgm", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
)
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


class ImageReader:
    def __init__(self, value: Value, step: Preprocessing | None) -> None:
        shape = value.shape
        # [1, H, W] and [3, H, W] are whole images.
        self.has_batch = shape is None or len(shape) != 3 or not {shape[0], shape[2]} & {1, 3}
        shape = shape if self.has_batch or shape is None else (1, *shape)
        self._axis = channel_axis(value.name, shape)
        assert shape is not None
        dims = list(shape[1:])
        channels = dims.pop(self._axis - 1)
        if not isinstance(channels, int) or channels not in _MODES:
            raise QoptError(f"input {value.name!r} has {channels} channels", "give it .npy files")
        self._channels, (self._height, self._width) = channels, dims
        self._step = step or Preprocessing()
        self._step.per_channel(value.name, channels)
        self.first_by_depth: dict[bool, Path] = {}  # by whether it kept more than 8 bits

    def read(self, path: Path) -> Array:
        """Without a batch axis, in the model's layout."""
        bands, deep = _decode(path, self._channels)
        self.first_by_depth.setdefault(deep, path)
        size = _target_size(bands[0].size, self._width, self._height)
        # One at a time, since Pillow would blacken the colours under a transparent pixel.
        pixels = np.concatenate([_fitted(band, size, self._step.fit) for band in bands], axis=2)
        if deep and bands[0].info["whole"]:
            pixels = pixels.round()
        pixels = np.moveaxis(pixels, 2, self._axis - 1)
        return self._step.apply(pixels, self._axis - 1)


def _decode(path: Path, channels: int) -> tuple[list["Image"], bool]:
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith(("I", "F")):
                values, whole = np.asarray(image).astype(np.float32), image.mode != "F"
                if channels == 1:
                    image = Image.fromarray(values)
                    image.info["whole"] = whole
                    return [image], True
                if not whole or values.min() < 0 or values.max() > 65535:
                    raise ValueError("32-bit pixels only suit an input of one channel")
                image = Image.fromarray((values / 257).round().astype(np.uint8))
            if "transparency" in image.info:
                image = image.convert("RGBA")
            image = image.convert(_MODES[channels])
    except (OSError, ValueError, SyntaxError, struct.error, Image.DecompressionBombError) as error:
        refuse_lfs_pointer(path)
        why = "it is no image" if isinstance(error, UnidentifiedImageError) else error
        raise QoptError(f"cannot read the image {path}: {why}", "mend or remove it") from None
    return list(image.split()) if image.mode.endswith("A") else [image], False


def _target_size(size: tuple[int, int], width: Dim, height: Dim) -> tuple[int, int]:
    """A free side keeps the image's proportions."""
    if isinstance(width, int):
        return width, height if isinstance(height, int) else max(
            round(size[1] * width / size[0]), 1
        )
    if isinstance(height, int):
        return max(round(size[0] * height / size[1]), 1), height
    return size


def _fitted(image: "Image", size: tuple[int, int], fit: Fit) -> Array:
    """(height, width, bands)."""
    from PIL.Image import Resampling

    (width, height), (w, h) = size, image.size
    new = size
    if fit.mode == "crop":
        cover = round(width / fit.amount), round(height / fit.amount)
        new = max(cover[0], w * cover[1] // h), max(cover[1], h * cover[0] // w)
    elif fit.mode == "letterbox":
        ratio = min(width / w, height / h)
        new = max(round(w * ratio), 1), max(round(h * ratio), 1)
    pixels = np.asarray(image.resize(new, Resampling.BILINEAR)).reshape(new[1], new[0], -1)
    if fit.mode == "letterbox":
        boxed = np.full((height, width, pixels.shape[2]), fit.amount, np.float32)
        top, left = (height - new[1]) // 2, (width - new[0]) // 2
        boxed[top : top + new[1], left : left + new[0]] = pixels
        return boxed
    top, left = round((new[1] - height) / 2), round((new[0] - width) / 2)
    return pixels[top : top + height, left : left + width]
