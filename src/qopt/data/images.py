"""Read an image file as one input of a model."""

from pathlib import Path

import numpy as np

from qopt.data.preprocessing import Preprocessing, channel_axis
from qopt.errors import QoptError
from qopt.graph.core import Array, Value

IMAGE_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".pgm", ".ppm", ".tif", ".tiff", ".webp")
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def read_image(path: Path, value: Value, step: Preprocessing | None) -> Array:
    """The image stretched to the input's size, in its layout, once for each item of its batch."""
    from PIL import Image, ImageOps

    axis = channel_axis(value.name, value.shape)
    assert value.shape is not None
    batch, *dims = value.shape
    channels, (height, width) = dims.pop(axis - 1), dims
    if not isinstance(channels, int) or channels not in _MODES:
        raise QoptError(f"input {value.name!r} has {channels} channels", "give it .npy files")
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
            deep = image.mode.startswith(("I", "F"))
            if deep and channels > 1:
                image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
            image = image.convert("F" if deep and channels == 1 else _MODES[channels])
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise QoptError(f"cannot read the image {path}: {error}", "mend or remove it") from None
    size = [
        new if isinstance(new, int) else old
        for new, old in zip((width, height), image.size, strict=True)
    ]
    pixels = np.asarray(image.resize((size[0], size[1]), Image.Resampling.BILINEAR)).round()
    pixels = np.moveaxis(pixels.reshape(1, size[1], size[0], channels), 3, axis)
    pixels = np.repeat(pixels, batch if isinstance(batch, int) else 1, 0)
    return step.apply(pixels, axis) if step else pixels
