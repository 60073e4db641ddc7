"""Read an image file as one row of a model's input."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from qopt.data.decoding import ORIENTATION, Raster, decode, reading
from qopt.data.image_inputs import image_layout
from qopt.data.preprocessing import Fit, Preprocessing
from qopt.errors import QoptError
from qopt.graph.core import Array, Layout, Value
from qopt.graph.dims import Dim, show_shape
from qopt.graph.layout import channel_count, layout_by_shape
from qopt.graph.protos import FLOATS, dtype_name

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".png"),
    *(".pbm", ".pgm", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
)
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)  # ITU-R BT.601


class ImageReader:
    def __init__(self, value: Value, steps: Mapping[str, Preprocessing]) -> None:
        layout, shape = _flat_layout(value), value.shape or ()
        channels = channel_count(value, layout)
        assert isinstance(channels, int)
        self._name, self._channels = value.name, channels
        self._height, self._width = (shape[axis] for axis in layout.spatial)
        axes = [*layout.spatial, layout.channels]
        self.has_batch = 0 not in axes
        self._order = [axes.index(axis) for axis in range(len(shape)) if axis in axes]
        self._has_channels = layout.channels is not None
        self._order += [] if self._has_channels else [2]
        self._spare_axes = [i - 1 for i in range(1, len(shape)) if i not in axes and self.has_batch]
        self._steps = steps
        self._step.per_channel(value.name, channels)
        self._takes_integers = value.dtype not in FLOATS
        self._takes_bytes = dtype_name(value.dtype) == "uint8"
        self._first_by_depth: dict[bool, str] = {}  # by whether it kept more than 8 bits
        self.notes: dict[str, str] = {}  # one of each kind

    @property
    def _step(self) -> Preprocessing:
        return self._steps.get(self._name, Preprocessing())

    @property
    def is_deep(self) -> bool:
        """Whether the images so far have values of more than 8 bits."""
        return True in self._first_by_depth

    @property
    def fit(self) -> Fit:
        return self._step.fit

    def input_size(self, photo: tuple[int, int]) -> tuple[int, int]:
        """The size that a photo gets. Both are height and width."""
        return _target_size(photo[::-1], self._width, self._height)[::-1]

    def read(self, source: "Path | Image", where: str) -> Array:
        """Without a batch axis, in the model's layout."""
        with reading(source if isinstance(source, Path) else where):
            image = decode(source)
            if isinstance(image, Raster):
                image = self._in_its_units(image, where)
                bands, deep = self._bands(image, where), image.top is None or image.top > 255
            else:
                bands, deep = self._colours(image, where), False
        self._check_depth(deep, where)
        size = _target_size(bands[0].size, self._width, self._height)
        # One at a time, since Pillow would blacken the colours under a transparent pixel.
        pixels = np.concatenate([_fitted(band, size, self._step.fit) for band in bands], axis=2)
        if isinstance(image, Raster) and image.values.dtype.kind != "f":
            pixels = pixels.round()
        pixels = self._step.apply(pixels, 2).transpose(self._order)
        if self._takes_integers and self._step.std != (1,) and (pixels % 1).any():
            raise QoptError(
                f"input {self._name!r} takes integers, and --std makes fractions of {where}",
                "leave out --mean and --std: such a model scales the pixels itself",
            )
        return np.expand_dims(pixels if self._has_channels else pixels[..., 0], self._spare_axes)

    def _check_depth(self, deep: bool, where: str) -> None:
        firsts = self._first_by_depth
        firsts.setdefault(deep, where)
        if len(firsts) > 1:
            raise QoptError(
                f"{self._name!r} gets 8-bit images ({firsts[False]}) and deeper ones "
                f"({firsts[True]}), whose values are in different units",
                "save them all with the same number of bits",
            )

    def _in_its_units(self, raster: Raster, where: str) -> Raster:
        """As it is stored, unless the input is known to take colours of 0 to 255."""
        if self._channels not in (3, 4) or not raster.is_picture or raster.top in (None, 255):
            if self._step.is_for_8_bits and not 1 < (most := raster.values.max()) <= 255:
                self.notes.setdefault(
                    "range", f"{where} has values up to {most:g}, and --std is one for 0 to 255"
                )
            return raster
        assert raster.top is not None
        is_grey = raster.values.shape[2] < 3
        wants_8_bits = self._takes_bytes or self._step.is_for_8_bits
        scales = wants_8_bits or (is_grey and not self._step.is_for_more_bits)
        if scales or not self._step.is_for_more_bits:
            self.notes.setdefault(
                "units",
                f"{where} has values of 0 to {raster.top:,}, which {self._name!r} gets "
                + ("scaled to 0 to 255" if scales else "as they are"),
            )
        if not scales:
            return raster
        values = (raster.values.astype(np.float32) * (255 / raster.top)).round().astype(np.uint8)
        return raster._replace(values=values, top=255)

    def _colours(self, image: "Image", where: str) -> list["Image"]:
        if self._channels not in _MODES:
            raise self._other_bands(where, len(image.getbands()))
        if "transparency" in image.info:
            image = image.convert("RGBA")
        image = image.convert(_MODES[self._channels])
        return list(image.split()) if image.mode.endswith("A") else [image]

    def _bands(self, raster: Raster, where: str) -> list["Image"]:
        from PIL import Image, ImageOps

        values, count = raster.values.astype(np.float32), raster.values.shape[2]
        if count != self._channels:
            if not raster.is_picture or self._channels not in _MODES:
                raise self._other_bands(where, count)
            if raster.top is None and self._channels > 1:
                raise self._other_bands(where, count)
            values = _converted(values, self._channels, raster.top or 1)
        bands = [Image.fromarray(values[..., band]) for band in range(self._channels)]
        for band in bands:
            band.getexif()[ORIENTATION] = raster.orientation
        return [ImageOps.exif_transpose(band) for band in bands]

    def _other_bands(self, where: str, count: int) -> QoptError:
        return QoptError(
            f"{where} has {count} bands or pages, and {self._name!r} has {self._channels} channels",
            "save each input as one TIFF with a band or a page for each channel, or as .npy",
        )


def _flat_layout(value: Value) -> Layout:
    """A layout with a height and a width. For a 1-D Conv, a picture's rows are the channels."""
    layout: Layout | None = image_layout(value)
    if layout and len(layout.spatial) == 1:
        layout = layout_by_shape(value.shape)
    used = [] if layout is None else [*layout.spatial, layout.channels]
    spare = [size for axis, size in enumerate(value.shape or ()) if axis and axis not in used]
    if layout is None or len(layout.spatial) != 2 or set(spare) - {1} or (spare and 0 in used):
        raise QoptError(
            f"input {value.name!r} has shape {show_shape(value.shape)}, which no image can fill",
            "give it .npy files",
        )
    return layout


def _converted(values: Array, channels: int, opaque: int) -> Array:
    """Between grey and colour, with or without alpha, as Pillow does it for 8 bits."""
    has_alpha = values.shape[2] % 2 == 0
    colours = values[..., :-1] if has_alpha else values
    alpha = values[..., -1:] if has_alpha else np.full_like(values[..., :1], opaque)
    if channels < 3 and colours.shape[2] == 3:
        colours = colours @ _LUMA
    elif channels >= 3 and colours.shape[2] == 1:
        colours = colours.repeat(3, axis=2)
    return np.concatenate([colours, alpha], axis=2)[..., :channels]


def _target_size(size: tuple[int, int], width: Dim, height: Dim) -> tuple[int, int]:
    """A free side keeps the image's proportions."""
    if isinstance(width, int) and isinstance(height, int):
        return width, height
    if isinstance(width, int):
        return width, max(round(size[1] * width / size[0]), 1)
    if isinstance(height, int):
        return max(round(size[0] * height / size[1]), 1), height
    return size


def _fitted(image: "Image", size: tuple[int, int], fit: Fit) -> Array:
    """(height, width, bands)."""
    from PIL.Image import Resampling

    width, height = size
    new, (left, top) = fit.place(image.size, size)
    pixels = np.asarray(image.resize(new, Resampling.BILINEAR)).reshape(new[1], new[0], -1)
    if fit.mode == "letterbox":
        boxed = np.full((height, width, pixels.shape[2]), fit.amount, np.float32)
        boxed[top : top + new[1], left : left + new[0]] = pixels
        return boxed
    return pixels[-top : height - top, -left : width - left]
