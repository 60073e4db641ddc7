"""What each input is fed with, and the preprocessing that is still to be applied to it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qopt.data.dataset import Dataset
from qopt.data.feeds import Feed
from qopt.data.image_inputs import image_layout
from qopt.data.preprocessing import Preprocessing, feeding_steps
from qopt.errors import QoptError
from qopt.graph.core import Array, Graph, Value
from qopt.graph.layout import channel_count, layout_of, traced_layout
from qopt.graph.protos import FLOATS
from qopt.options import NO_PREPROCESSING, DataOptions


@dataclass(frozen=True)
class Picture:
    """An input that is known to be made from an image's pixels."""

    axis: int | None
    channels: int
    step: Preprocessing  # what the model does not do itself
    folded: bool
    deep: bool  # its pixels have more than 8 bits
    from_images: bool  # its calibration data are image files

    @property
    def is_8_bit_colour(self) -> bool:
        return self.channels == 3 and not self.deep

    @property
    def normalizes(self) -> bool:
        return any(self.step.mean) or set(self.step.std) != {1}

    @property
    def mean_and_std(self) -> tuple[list[float], list[float]]:
        _, mean, std = self.step.per_channel("the input", self.channels)
        return mean.tolist(), std.tolist()

    def pixels(self, array: Array) -> Array:
        """Undo the normalization, but not the swap."""
        if not self.normalizes:
            return array.astype(np.float32, copy=False)
        shape = (-1, *[1] * (array.ndim - 1 - (self.axis or 0)))
        mean, std = (np.array(part, np.float32).reshape(shape) for part in self.mean_and_std)
        pixels = array * std + mean
        whole = np.rint(pixels) + 0
        exact = np.abs(pixels - whole).max() < (0.3 if array.dtype == np.float16 else 1e-3)
        return np.asarray(whole if exact else pixels)

    @property
    def sizing(self) -> str:
        """How a frame gets the input's size, unless it is simply stretched."""
        fit = self.step.fit
        return {
            "crop": f"scaled in proportion and cropped to the central {fit.amount:.1%}",
            "letterbox": f"scaled to fit and padded evenly with the pixel value {fit.amount:g}",
        }.get(fit.mode, "")

    def describe(self) -> str:
        """What becomes of a pixel on its way to the model."""
        steps = ["red and blue are swapped"] * self.step.swap_rb
        if self.normalizes:
            mean, std = (", ".join(f"{n:g}" for n in part) for part in self.mean_and_std)
            steps.append(f"(pixel - [{mean}]) / [{std}]")
        return ", then ".join(steps)


def refuse_other_preprocessing(graph: Graph, options: DataOptions) -> None:
    steps, remembered = feeding_steps(graph, options), feeding_steps(graph, NO_PREPROCESSING)
    for name in steps.keys() & remembered.keys() & graph.info.preprocessing.keys():
        if not _is_alike(steps[name], remembered[name]):
            raise QoptError(
                f"input {name!r} was quantized with other preprocessing than is given now",
                "leave out --mean, --std and --swap-rb: the model remembers them",
            )


def _is_alike(a: Preprocessing, b: Preprocessing) -> bool:
    return a.swap_rb == b.swap_rb and all(
        (len(ours) == len(theirs) or 1 in (len(ours), len(theirs))) and np.allclose(ours, theirs)
        for ours, theirs in ((a.mean, b.mean), (a.std, b.std))
    )


def find_pictures(graph: Graph, dataset: Dataset) -> dict[Value, Picture]:
    """Once some of the data have been read, which shows whether they are images."""
    recorded, pictures = graph.info.preprocessing, {}
    for value in graph.inputs:
        step, entry = dataset.steps.get(value.name, Preprocessing()), recorded.get(value.name)
        from_images = value.name in dataset.prepared
        if not (entry or from_images or step != Preprocessing()):
            continue
        layout = image_layout(value)
        channels = int(channel_count(value, layout))
        folded = entry is not None and entry.folded
        # Colour photos show their own depth, and a std such as 1 / 0.0039 is for 8 bits.
        is_shown = from_images and channels == 3
        deep = value.name in dataset.deep or (step.is_for_more_bits and not is_shown)
        picture = Picture(layout.channels, channels, step, folded, deep, from_images)
        fits = {len(step.mean), len(step.std)} <= {1, channels}
        # Reading photos has refused any preprocessing whose results the integers cannot hold.
        can_hold = value.dtype in FLOATS or from_images or entry or not picture.normalizes
        if fits and can_hold:
            pictures[value] = picture
        elif len(graph.inputs) == 1:  # among several, unnamed numbers are meant for the others
            step.per_channel(value.name, channels)
            raise QoptError(f"input {value.name!r} takes integers", "leave out --mean and --std")
    return pictures


def channels_last(graph: Graph, value: Value) -> list[int]:
    """The order of axes that puts an input's channels last, as the vendors' tools want them."""
    if len(value.shape or ()) != 4:
        return list(range(len(value.shape or ())))
    # A part that was cut out of the model has inputs that `load` never saw.
    layout = traced_layout(graph, value) or layout_of(value)
    return [0, 1, 2, 3] if layout and layout.channels == 3 else [0, 2, 3, 1]


def input_taken_two_ways(parts: Sequence[Graph]) -> str | None:
    """An input that the first part normalizes itself, and that a tail takes normalized."""
    folded = parts[0].info.folded
    for tail in parts[1:]:
        for name in (value.name for value in tail.inputs):
            normalizes = name in folded and (any(folded[name].mean) or {*folded[name].std} != {1})
            if normalizes and name not in tail.info.folded:
                return name
    return None


def unscaled_notes(pictures: Mapping[Value, Picture]) -> Iterator[str]:
    """A vendor's tool calibrates on whatever it gets, so nothing later shows a missing scale."""
    for value, picture in pictures.items():
        is_bare = not (picture.normalizes or picture.folded or picture.step.is_stated)
        if is_bare and picture.is_8_bit_colour and value.dtype in FLOATS:
            yield (
                f"{value.name!r} gets pixels of 0 to 255 as they are; that is right only if the "
                "model was trained so, and otherwise start again with --mean and --std (such as "
                "--std 255)"
            )


def range_warnings(pictures: Mapping[Value, Picture], first: list[Feed]) -> Iterator[str]:
    for value, picture in pictures.items():
        if picture.is_8_bit_colour and max(map(abs, picture.step.std)) < 1:
            yield (
                f"the --std of {value.name!r} is below 1, and divides pixels of 0 to 255: multiply "
                "a --mean and --std for pixels of 0 to 1 by 255, and invert a factor such as 0.0039"
            )
    for sample in first[:1]:
        for value, picture in pictures.items():
            pixels = picture.pixels(sample[value.name])
            low, high = float(pixels.min()), float(pixels.max())
            if picture.is_8_bit_colour and (low < -1 or high > 256):
                yield (
                    f"the first data for {value.name!r} stand for pixels of {low:.4g} to "
                    f"{high:.4g}, not 0 to 255: arrays must hold what the given model takes"
                )
