"""How an image's pixels, from 0 to 255, become a model's input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qopt.data.image_inputs import channels_of, image_inputs
from qopt.errors import QoptError, unknown_name
from qopt.graph.core import Array, Graph, Value
from qopt.graph.dims import Dim, show_shape
from qopt.graph.info import InputRecord
from qopt.options import DataOptions, Numbers, Resize

_IMAGENET = {"mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375)}
_FITS = {"stretch": 0.0, "crop": 1.0, "letterbox": 114.0}


@dataclass(frozen=True)
class Fit:
    """How an image gets the input's size."""

    mode: str = "stretch"
    amount: float = 0.0  # the share of the image that a crop keeps, or a letterbox's grey

    @staticmethod
    def parse(text: str) -> "Fit":
        mode, colon, number = str(text).strip().lower().partition(":")
        if mode not in _FITS:
            raise unknown_name("way to resize", mode, _FITS)
        try:
            amount = float(number) if colon else _FITS[mode]
        except ValueError:
            amount = -1.0
        allowed = {"stretch": not colon, "crop": 0.1 <= amount <= 1}
        if not allowed.get(mode, 0 <= amount <= 65535):
            raise QoptError(
                f"--resize cannot be {text!r}", "write stretch, crop:0.875 or letterbox:114"
            )
        return Fit(mode, amount)

    def place(
        self, photo: tuple[int, int], size: tuple[int, int]
    ) -> tuple[tuple[int, int], tuple[int, int]]:
        """The size that a photo is scaled to, and where its corner then lies in an input.

        All pairs are (x, y). The corner of a photo that is cropped lies outside the input.
        """
        (w, h), (width, height) = photo, size
        if self.mode == "crop":
            cover = round(width / self.amount), round(height / self.amount)
            new = max(cover[0], w * cover[1] // h), max(cover[1], h * cover[0] // w)
            return new, (-round((new[0] - width) / 2), -round((new[1] - height) / 2))
        if self.mode == "letterbox":
            ratio = min(width / w, height / h)
            new = max(round(w * ratio), 1), max(round(h * ratio), 1)
            return new, ((width - new[0]) // 2, (height - new[1]) // 2)
        return size, (0, 0)

    def __str__(self) -> str:
        return self.mode if self.mode == "stretch" else f"{self.mode}:{self.amount:g}"


@dataclass(frozen=True)
class Preprocessing:
    """Red and blue are swapped first; mean and std are in the model's channel order."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    swap_rb: bool = False
    fit: Fit = Fit()
    folded_std: tuple[float, ...] = field(default=(), compare=False)  # what the model applies
    is_stated: bool = field(default=False, compare=False)  # the user gave a mean or a std

    @property
    def is_for_8_bits(self) -> bool:
        """Whether the numbers are the usual ones for pixels of 0 to 255."""
        std = self.folded_std or self.std
        return std == _IMAGENET["std"] or set(std) <= {127.5, 128, 255, 256}

    @property
    def is_for_more_bits(self) -> bool:
        return max(self.folded_std or self.std) > 300  # 1 / 0.0039 is a little over 256

    @property
    def record(self) -> InputRecord:
        """For the metadata of a model that leaves it to the caller."""
        return InputRecord(False, self.mean, self.std, self.swap_rb, resize=str(self.fit))

    def folded_record(self, nhwc: bool = False, uint8: bool = False) -> InputRecord:
        return InputRecord(True, self.mean, self.std, self.swap_rb, nhwc, uint8)

    @staticmethod
    def of(record: InputRecord) -> "Preprocessing":
        fit = Fit.parse(record.resize or Fit().mode)
        return Preprocessing(record.mean, _numbers("std", record.std), record.swap_rb, fit)

    def per_channel(self, name: str, channels: Dim) -> tuple[Array, Array, Array]:
        """For each of the model's channels: where it comes from, its mean and its std."""
        assert isinstance(channels, int)
        for option, numbers in (("mean", self.mean), ("std", self.std)):
            if len(numbers) not in (1, channels):
                raise QoptError(
                    f"--{option} has {len(numbers)} values, and {name!r} has {channels} channels",
                    "give one value, or one for each channel",
                )
        if self.swap_rb and channels < 3:
            raise QoptError(f"{name!r} has no red and blue to swap", "leave out --swap-rb")
        order = [2, 1, 0, *range(3, channels)] if self.swap_rb else list(range(channels))
        return np.array(order), np.resize(self.mean, channels), np.resize(self.std, channels)

    def apply(self, pixels: Array, axis: int | None) -> Array:
        if axis is None:
            return self.apply(pixels[None], 0).reshape(pixels.shape)
        order, mean, std = self.per_channel("the input", pixels.shape[axis])
        # Plane by plane, since NumPy is slow along a last axis of three.
        planes = np.moveaxis(pixels, axis, 0)
        prepared = np.empty(planes.shape)
        for at, source in enumerate(order):
            plane = prepared[at, ...]
            np.subtract(planes[source], mean[at], out=plane, dtype=np.float64)
            plane /= std[at]
        return np.moveaxis(prepared, 0, axis)


def preprocessing_for(inputs: Sequence[Value], options: DataOptions) -> dict[str, Preprocessing]:
    """By input. Values without a name go to every image, and the swap to those in colour."""
    names = [value.name for value in inputs]
    images, doubtful = image_inputs(inputs)
    given = {
        option: v for option, v in (("mean", options.mean), ("std", options.std)) if v is not None
    }
    unnamed = {o: _numbers(o, v) for o, v in given.items() if not isinstance(v, Mapping)}
    chosen = {v.name: dict[str, Any](unnamed) for v in _meant_by(unnamed, images, doubtful)}
    for option, by_name in given.items():
        for name, numbers in by_name.items() if isinstance(by_name, Mapping) else ():
            if name not in names:
                raise unknown_name("input", name, names)
            if numbers is not None:
                chosen.setdefault(name, {})[option] = _numbers(option, numbers)
    chosen = chosen or {value.name: {} for value in images}
    if options.swap_rb:
        meant = images + [value for value in inputs if value in doubtful and value.name in chosen]
        if not meant:
            raise QoptError("--swap-rb is for images, and no input is known as one", "leave it out")
        for value in [value for value in meant if channels_of(value) in (3, 4)] or meant:
            chosen.setdefault(value.name, {})["swap_rb"] = True
    steps = {
        name: Preprocessing(**settings, is_stated="mean" in settings or "std" in settings)
        for name, settings in chosen.items()
    }
    return _resized(steps, names, options.resize)


def _meant_by(
    unnamed: Mapping[str, tuple[float, ...]], images: list[Value], doubtful: list[Value]
) -> list[Value]:
    if not unnamed:
        return []
    option, numbers = max(unnamed.items(), key=lambda item: len(item[1]))
    if not images and not doubtful:
        raise QoptError(f"--{option} is for images, and no input is one", "leave it out")
    # A number for each channel says which inputs are meant.
    fitting = [v for v in images + doubtful if len(numbers) > 1 and channels_of(v) == len(numbers)]
    if doubtful and not fitting:
        listed = ", ".join(f"{v.name!r} {show_shape(v.shape)}" for v in images + doubtful)
        raise QoptError(
            f"--{option} has no name, and it is not clear which of {listed} are images",
            f"write --{option} NAME=... for each input that it is meant for",
        )
    return fitting or images


def feeding_steps(graph: Graph, options: DataOptions) -> dict[str, Preprocessing]:
    """As `preprocessing_for`, for running a model that may have its preprocessing folded in."""
    inputs = graph.fed_inputs
    told = preprocessing_for(inputs, replace(options, resize=None))
    steps = preprocessing_for(inputs, DataOptions(swap_rb=options.swap_rb)) | told
    names = [value.name for value in inputs]
    for name, record in graph.info.preprocessing.items():
        if record.folded and steps.get(name, Preprocessing()) != Preprocessing():
            raise QoptError(
                f"input {name!r} has its preprocessing folded in, and would get it twice",
                "leave out --mean, --std and --swap-rb",
            )
        if record.folded and name in steps:
            steps[name] = replace(steps[name], folded_std=record.std)
        if not record.folded and name in names:
            is_told = name in told and options.normalizes
            remembered = Preprocessing.of(record)
            steps[name] = replace(told[name], fit=remembered.fit) if is_told else remembered
    return _resized(steps, names, options.resize)


def _resized(
    steps: dict[str, Preprocessing], names: list[str], resize: Resize
) -> dict[str, Preprocessing]:
    if resize is not None:
        everywhere = dict.fromkeys(steps or names, resize)
        for name, text in (resize if isinstance(resize, Mapping) else everywhere).items():
            if name not in names:
                raise unknown_name("input", name, names)
            steps[name] = replace(steps.get(name, Preprocessing()), fit=Fit.parse(str(text)))
    return steps


def _numbers(option: str, given: Numbers) -> tuple[float, ...]:
    if isinstance(given, str) and given.strip().lower() == "imagenet":
        return _IMAGENET[option]
    try:
        numbers = np.asarray(given, np.float64).ravel()
    except (ValueError, TypeError):
        numbers = np.zeros(0)
    if (
        not numbers.size
        or not np.isfinite(numbers).all()
        or (option == "std" and not numbers.all())
    ):
        example = ",".join(map(str, _IMAGENET[option]))
        raise QoptError(f"--{option} cannot be {given!r}", f"write it as {example}, or imagenet")
    return tuple(numbers.tolist())
