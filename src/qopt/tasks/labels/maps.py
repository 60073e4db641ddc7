"""Labels as a file for each image: masks, depth maps and vectors."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qopt.data.listing import LABEL_ENDINGS
from qopt.errors import QoptError
from qopt.graph.core import Array
from qopt.tasks.framing import photo_size
from qopt.tasks.head import Head
from qopt.tasks.labels.matching import ByName, files_under
from qopt.tasks.predictions import DenseMap, Raster, Segments, Size

_SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".gif", ".pgm", ".npy")
_NOT_COUNTED = 255
_ASPECT_TOLERANCE = 0.03


def label_files(folder: Path, images: Sequence[Path]) -> list[Path]:
    photos, entries = {image.resolve() for image in images}, []
    for file in files_under(folder, _SUFFIXES):
        if file.resolve() not in photos:
            name = str(file.absolute().with_suffix("")).casefold()
            bare = [name.removesuffix(ending) for ending in LABEL_ENDINGS if name.endswith(ending)]
            entries += [(key, file) for key in (name, *bare, *(f"{b}_leftimg8bit" for b in bare))]
    return ByName(folder, entries).each(images)


def read_array(path: Path, head: Head) -> Array:
    from PIL import Image

    try:
        if path.suffix.lower() == ".npy":
            return np.asarray(np.load(path, allow_pickle=False))
        with Image.open(path) as image:
            if image.mode == "P":
                colours = np.asarray(image.convert("RGBA"))
                if _is_packed_grey(colours, head):
                    return colours
            return np.asarray(image)  # of a palette image, its indices
    except (OSError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise QoptError(f"cannot read the label {path}: {error}", "fix or remove it") from None


def _is_packed_grey(colours: Array, head: Head) -> bool:
    """GIF and PNG optimizers give a grey image a palette, whose indices mean nothing."""
    if (colours[..., :3] != colours[..., :1]).any():
        return False
    greys = set(np.unique(colours[..., 0]).tolist()) - {0, _NOT_COUNTED}
    return bool(greys) and max(greys) < (head.classes or _NOT_COUNTED)


def map_label(head: Head, values: Array, image: Path | None, place: str) -> Segments | DenseMap:
    """The map may be smaller than its image, but has its proportions."""
    if values.ndim == 3 and values.shape[2] <= 4:
        colours = values[..., : 3 if values.shape[2] > 2 else 1]
        if (colours != values[..., :1]).any():
            raise QoptError(
                f"{place} is a colour image, and nothing says what its colours mean",
                "save it with one channel, or with a palette whose indices are the classes",
            )
        values = values[..., 0]
    values = values[0] if values.ndim == 3 and len(values) == 1 else values
    if values.ndim != 2 or not values.size or values.dtype.kind not in "biuf":
        raise QoptError(f"{place} is not a map of numbers", "give an array of [height, width]")
    size: Size = photo_size(image) if image else (values.shape[0], values.shape[1])
    if abs(values.shape[1] * size[0] / (values.shape[0] * size[1]) - 1) > _ASPECT_TOLERANCE:
        raise QoptError(
            f"{place} has {values.shape[1]}x{values.shape[0]} pixels, "
            f"and its image {size[1]}x{size[0]}",
            "give the label of that image, with the same proportions",
        )
    rectangle = (0, 0, size[1], size[0])
    if head.task == "depth":
        return DenseMap(Raster(values.astype(np.float32), rectangle))
    return Segments(Raster(_classes(head, values, place), rectangle))


def _classes(head: Head, values: Array, place: str) -> Array:
    if values.dtype.kind == "f" and (values != values.round()).any():
        raise QoptError(f"{place} holds fractions", "give each pixel the number of its class")
    classes = values.astype(np.int64)
    if head.classes == 2 and not (classes == 1).any():
        classes[classes == _NOT_COUNTED] = 1  # a black and white mask
    if head.classes <= _NOT_COUNTED:
        classes[classes == _NOT_COUNTED] = -1
    if classes.max() >= (head.classes or np.iinfo(np.int16).max):
        raise QoptError(
            f"{place} has the class {classes.max()}, and the model has {head.classes} classes",
            f"number the classes from 0, with {_NOT_COUNTED} for pixels that do not count",
        )
    return classes.clip(-1).astype(np.int16)
