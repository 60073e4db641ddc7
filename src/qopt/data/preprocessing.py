"""How an image's pixels, from 0 to 255, become a model's input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qopt.errors import QoptError, unknown_name
from qopt.graph.core import Array, Graph, Value
from qopt.graph.dims import Dim, Shape, show_shape
from qopt.graph.metadata import read_metadata

Numbers = float | Sequence[float] | str
PerInput = Numbers | Mapping[str, Numbers] | None
Resize = str | Mapping[str, str] | None

_IMAGENET = {"mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375)}
_CHANNEL_COUNTS = (3, 1, 4, 2)  # the likeliest first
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

    def __str__(self) -> str:
        return self.mode if self.mode == "stretch" else f"{self.mode}:{self.amount:g}"


@dataclass(frozen=True)
class Preprocessing:
    """Red and blue are swapped first; mean and std are in the model's channel order."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    swap_rb: bool = False
    fit: Fit = Fit()

    def to_dict(self) -> dict[str, Any]:
        return {"mean": list(self.mean), "std": list(self.std), "swap_rb": self.swap_rb}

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

    def apply(self, pixels: Array, axis: int) -> Array:
        order, mean, std = self.per_channel("the input", pixels.shape[axis])
        shape = (-1, *[1] * (pixels.ndim - axis - 1))
        prepared: Array = (pixels.take(order, axis) - mean.reshape(shape)) / std.reshape(shape)
        return prepared


def _channel_axis(shape: Shape | None) -> int | None:
    if shape is None or len(shape) != 4:
        return None
    return next(
        (axis for count in _CHANNEL_COUNTS for axis in (1, 3) if shape[axis] == count), None
    )


def channel_axis(name: str, shape: Shape | None) -> int:
    """1 for NCHW or 3 for NHWC. With more than four channels it is taken to be NCHW."""
    axis = _channel_axis(shape)
    if axis is None and (shape is None or len(shape) != 4 or not isinstance(shape[1], int)):
        raise QoptError(
            f"input {name!r} has shape {show_shape(shape)}, which is not an image's",
            "an image input is NCHW or NHWC; pin its channels with --shape",
        )
    return axis or 1


def preprocessing_for(
    inputs: Sequence[Value], mean: PerInput, std: PerInput, swap_rb: bool
) -> dict[str, Preprocessing]:
    """By input. Values without a name, and the swap, go to every input shaped like an image."""
    names = [value.name for value in inputs]
    images = [value.name for value in inputs if _channel_axis(value.shape)]
    images = images or [value.name for value in inputs if len(value.shape or ()) == 4]
    chosen: dict[str, dict[str, Any]] = {}
    for option, given in (("mean", mean), ("std", std)):
        if given is not None and not isinstance(given, Mapping) and not images:
            raise QoptError(f"--{option} is for images, and no input has rank 4", "leave it out")
        by_name = given if isinstance(given, Mapping) else dict.fromkeys(images, given)
        for name, numbers in by_name.items():
            if name not in names:
                raise unknown_name("input", name, names)
            if numbers is not None:
                chosen.setdefault(name, {})[option] = _numbers(option, numbers)
    colour = [
        v.name for v in inputs if (a := _channel_axis(v.shape)) and v.shape and v.shape[a] in (3, 4)
    ]
    return {
        name: Preprocessing(**chosen.get(name, {}), swap_rb=swap_rb and name in (colour or images))
        for name in chosen or images
    }


def feeding_steps(
    graph: Graph, mean: PerInput, std: PerInput, swap_rb: bool, resize: Resize
) -> dict[str, Preprocessing]:
    """As `preprocessing_for`, for running a model that may have its preprocessing folded in."""
    inputs = [value for value in graph.inputs if value.name not in graph.defaults]
    steps = preprocessing_for(inputs, None, None, swap_rb)
    steps |= preprocessing_for(inputs, mean, std, swap_rb)
    for name, entry in read_metadata(graph.header).get("preprocessing", {}).items():
        folded = isinstance(entry, dict) and entry.get("folded")
        if folded and steps.get(name, Preprocessing()) != Preprocessing():
            raise QoptError(
                f"input {name!r} has its preprocessing folded in, and would get it twice",
                "leave out --mean, --std and --swap-rb",
            )
        if not folded and name in steps:
            told = mean is not None or std is not None or swap_rb
            steps[name] = remembered(name, entry, steps[name] if told else None)
    names = [value.name for value in inputs]
    if resize is not None:
        everywhere = dict.fromkeys(steps or names, resize)
        for name, text in (resize if isinstance(resize, Mapping) else everywhere).items():
            if name not in names:
                raise unknown_name("input", name, names)
            steps[name] = replace(steps.get(name, Preprocessing()), fit=Fit.parse(str(text)))
    return steps


def remembered(name: str, entry: Any, told: Preprocessing | None) -> Preprocessing:
    """What `quantize` was given, unless the caller says otherwise."""
    try:
        fit = Fit.parse(entry["resize"])
        numbers = _numbers("mean", entry["mean"]), _numbers("std", entry["std"])
        return replace(told or Preprocessing(*numbers, bool(entry["swap_rb"])), fit=fit)
    except (QoptError, KeyError, TypeError):
        raise QoptError(
            f"the model's record of the preprocessing of {name!r} is damaged",
            "start again from the exported model",
        ) from None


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
