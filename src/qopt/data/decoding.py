"""Decode an image file with the values that it stores.

Pillow reads ordinary pictures. It would cut 16-bit colour to 8 bits, stretch a PGM to its own
range, and drop a TIFF's further bands and pages, so other libraries read those.
"""

import logging
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from qopt.errors import QoptError
from qopt.files import refuse_lfs_pointer
from qopt.graph.core import Array

if TYPE_CHECKING:
    from PIL.Image import Image

ORIENTATION = 0x0112  # the tag, in EXIF and TIFF
_MOST_PIXELS = 178_956_970  # Pillow's own limit
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNM_MAGIC = (b"P2", b"P3", b"P5", b"P6")
_PNG_MAGIC, _PNG_DEPTH_AT = b"\x89PNG", 24
_TIFF_GREY, _TIFF_RGB, _TIFF_ALPHAS = 1, 2, ((1,), (2,))
# The codecs' own errors are RuntimeErrors, and a damaged TIFF directory gives LookupErrors.
_DAMAGE = (OSError, ValueError, SyntaxError, RuntimeError, LookupError, struct.error)

logging.getLogger("tifffile").addHandler(logging.NullHandler())


class Raster(NamedTuple):
    """An image that is not a picture of 8-bit colours."""

    values: Array  # height, width, bands
    top: int | None  # the largest value of its format, if that holds unsigned integers
    is_picture: bool  # its bands are grey or red, green and blue, and then perhaps alpha
    orientation: int = 1


@contextmanager
def reading(name: object) -> Iterator[None]:
    from PIL import UnidentifiedImageError
    from PIL.Image import DecompressionBombError

    try:
        with warnings.catch_warnings(action="ignore"):  # of large photos and odd EXIF data
            yield
    except (*_DAMAGE, DecompressionBombError) as error:
        if isinstance(name, Path) and name.is_file():
            refuse_lfs_pointer(name)
        why = "it is no image" if isinstance(error, UnidentifiedImageError) else error
        raise QoptError(f"cannot read the image {name}: {why}", "fix or remove it") from None


def decode(source: "Path | Image") -> "Raster | Image":
    from PIL import Image

    if not isinstance(source, Path):
        return _from_pillow(source)
    with source.open("rb") as file:
        head = file.read(_PNG_DEPTH_AT + 1)
    if head.startswith(_TIFF_MAGIC) and (raster := _tiff(source)):
        return raster
    with Image.open(source) as image:
        if head.startswith(_PNM_MAGIC):
            return _pnm(source) or _from_pillow(image)
        if head.startswith(_PNG_MAGIC) and head[_PNG_DEPTH_AT] == 16:
            from imagecodecs import png_decode

            orientation = image.getexif().get(ORIENTATION, 1)
            return Raster(np.atleast_3d(png_decode(source.read_bytes())), 65535, True, orientation)
        return _from_pillow(image)


def _from_pillow(image: "Image") -> "Raster | Image":
    from PIL import ImageOps

    upright = ImageOps.exif_transpose(image)
    if not upright.mode.startswith(("I", "F")):
        return upright
    values = np.atleast_3d(np.asarray(upright))
    has_16_bits = upright.mode != "F" and values.min() >= 0 and values.max() <= 65535
    return Raster(values, 65535 if has_16_bits else None, True)


def _pnm(path: Path) -> Raster | None:
    from netpbmfile import NetpbmFile

    with NetpbmFile(path) as file:
        if file.maxval == 255:
            return None
        frames = file.asarray().reshape(-1, file.height, file.width, file.depth)
        return Raster(frames[0], file.maxval, True)


def _tiff(path: Path) -> Raster | None:
    """The bands of all pages, but for previews and masks. None for an ordinary picture."""
    from tifffile import TiffFile

    with TiffFile(path) as file:
        every: list[Any] = list(file.pages)
        pages = [page for page in every if not (page.is_reduced or page.is_mask)] or every
        first = pages[0]
        colours = 3 if first.photometric == _TIFF_RGB else 1
        is_plain = first.photometric in (_TIFF_GREY, _TIFF_RGB)
        alphas = tuple(first.extrasamples) in _TIFF_ALPHAS
        is_picture = len(pages) == 1 and first.samplesperpixel == colours + alphas
        has_bytes = first.bitspersample <= 8 and first.dtype != np.int8
        if len(pages) == 1 and has_bytes and (is_picture or not is_plain):
            return None
        if len({(page.imagelength, page.imagewidth) for page in pages}) > 1:
            raise ValueError("its pages differ in size")
        if first.imagelength * first.imagewidth * len(pages) > _MOST_PIXELS:
            raise ValueError(f"it has more than {_MOST_PIXELS:,} pixels")
        values = np.concatenate([_bands_last(page) for page in pages], axis=2)
        top = (1 << first.bitspersample) - 1 if values.dtype.kind in "ub" else None
        return Raster(values, top, is_picture, int(first.tags.valueof(ORIENTATION, 1)))


def _bands_last(page: Any) -> Array:
    planes: Array = page.asarray().reshape(page.shaped)  # planes, depth, height, width, samples
    return np.moveaxis(planes, (2, 3), (0, 1)).reshape(page.imagelength, page.imagewidth, -1)
