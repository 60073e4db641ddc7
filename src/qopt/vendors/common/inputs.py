"""What each input is fed with, and the preprocessing that is still to be applied to it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from qopt.data.feeds import Data, Feeds, Progress
from qopt.data.preprocessing import PerInput, Preprocessing, Resize, channel_axis, feeding_steps
from qopt.errors import QoptError
from qopt.graph.core import Array, Graph, Value
from qopt.graph.metadata import read_metadata
from qopt.graph.operands import WINDOWED
from qopt.graph.protos import FLOATS
from qopt.quant.roles import ELEMENTWISE

Sample = dict[str, Array]
_KEPT = 2
_CHANNELS_FIRST = {*WINDOWED, "BatchNormalization", "GlobalAveragePool", "InstanceNormalization"}


@dataclass(frozen=True)
class Picture:
    """An input that is known to be made from an image's pixels."""

    axis: int
    channels: int
    step: Preprocessing  # what the model does not do itself
    folded: bool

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
        shape = (-1, *[1] * (3 - self.axis))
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


def preprocessing_steps(
    graph: Graph, mean: PerInput, std: PerInput, swap_rb: bool, resize: Resize
) -> dict[str, Preprocessing]:
    steps = feeding_steps(graph, mean, std, swap_rb, resize)
    remembered = feeding_steps(graph, None, None, False, resize)
    for name in steps.keys() & read_metadata(graph.header).get("preprocessing", {}).keys():
        given, known = [
            np.array(s.mean + s.std) for s in map(_spread, (steps[name], remembered[name]))
        ]
        if not np.allclose(given, known) or steps[name].swap_rb != remembered[name].swap_rb:
            raise QoptError(
                f"input {name!r} was quantized with other preprocessing than is given now",
                "leave out --mean, --std and --swap-rb: the model remembers them",
            )
    return steps


def _spread(step: Preprocessing) -> Preprocessing:
    """At a length that every channel count divides."""
    return replace(step, mean=tuple(np.resize(step.mean, 12)), std=tuple(np.resize(step.std, 12)))


class Samples:
    """The calibration data, which can be streamed once. The `first` few are at hand."""

    def __init__(
        self, graph: Graph, data: Data, steps: Mapping[str, Preprocessing], progress: Progress
    ) -> None:
        self._given = {value.name: value for value in graph.inputs}
        # Copies, since the graph's own may get other names.
        self.feeds = Feeds(data, [replace(value) for value in graph.inputs], (), steps)
        self._progress, self._rest = progress, iter(self.feeds)
        self.first = list(islice(self._rest, _KEPT))
        self.written = self.seen = 0
        if not self.first:
            raise QoptError("the data hold no inputs", "give at least one")

    @property
    def sources(self) -> list[Path]:
        return [file for files in self.feeds.files.values() for file in files]

    def are_images(self, value: Value) -> bool:
        return any(self._given[name] is value for name in self.feeds.prepared)

    def renamed(self, sample: Sample) -> Sample:
        return {self._given[name].name: array for name, array in sample.items()}

    def count(self, most: int) -> int | None:
        return self.feeds.count and min(self.feeds.count, most)

    def stream(self, most: int) -> Iterator[Sample]:
        """At most so many, spread evenly over the data if their number is known."""
        total = max(self.feeds.count or 0, most)
        for index, sample in enumerate(chain(self.first, self._rest)):
            self.seen = index + 1
            if self.written == most:
                break
            if index == self.written * total // most:
                yield self.renamed(sample)
                self.written += 1
                self._progress("writing calibration input", self.written, self.count(most))


def find_pictures(
    graph: Graph, steps: Mapping[str, Preprocessing], samples: Samples | None
) -> dict[Value, Picture]:
    recorded, pictures = read_metadata(graph.header).get("preprocessing", {}), {}
    for value in graph.inputs:
        step, entry = steps.get(value.name, Preprocessing()), recorded.get(value.name)
        from_images = samples is not None and samples.are_images(value)
        if len(value.shape or ()) != 4 or not (entry or from_images or step != Preprocessing()):
            continue
        axis = channel_axis(value.name, value.shape)
        channels = int(value.shape[axis])  # type: ignore[index]
        folded = isinstance(entry, dict) and bool(entry.get("folded"))
        picture = Picture(axis, channels, step, folded)
        fits = {len(step.mean), len(step.std)} <= {1, channels}
        if fits and (value.dtype in FLOATS or not picture.describe()):
            pictures[value] = picture
        elif len(graph.inputs) == 1:  # among several, unnamed numbers are meant for the others
            step.per_channel(value.name, channels)
            raise QoptError(f"input {value.name!r} takes integers", "leave out --mean and --std")
    return pictures


def channels_last(graph: Graph, value: Value) -> list[int]:
    """The order of axes that puts an input's channels last, as the vendors' tools want them."""
    if len(value.shape or ()) != 4:
        return list(range(len(value.shape or ())))
    # Sizes alone would take a map of [1, 64, 4, 4] for an image with four channels.
    tensors, is_first = [value], channel_axis(value.name, value.shape) == 1
    for tensor in tensors:
        for node in graph.readers(tensor):
            is_first |= node.kind in _CHANNELS_FIRST
            passes = node.kind in ELEMENTWISE or node.kind in ("Cast", "Concat", "Identity")
            tensors += [node.results[0]] * (passes and node.results[0] not in tensors)
    return [0, 2, 3, 1] if is_first else [0, 1, 2, 3]


def unscaled_notes(pictures: Mapping[Value, Picture]) -> Iterator[str]:
    """A vendor's tool calibrates on whatever it gets, so nothing later shows a missing scale."""
    for value, picture in pictures.items():
        is_bare = not (picture.normalizes or picture.folded)
        if is_bare and picture.channels == 3 and value.dtype in FLOATS:
            yield (
                f"{value.name!r} gets pixels of 0 to 255 as they are; if the model wants them "
                "scaled, start again with --mean and --std (such as --std 255)"
            )


def range_warnings(pictures: Mapping[Value, Picture], samples: Samples | None) -> Iterator[str]:
    for value, picture in pictures.items():
        if picture.channels == 3 and max(map(abs, picture.step.std)) < 1:
            yield (
                f"the --std of {value.name!r} is below 1, and divides pixels of 0 to 255: multiply "
                "a --mean and --std for pixels of 0 to 1 by 255, and invert a factor such as 0.0039"
            )
    for sample in map(samples.renamed, samples.first[:1]) if samples else ():
        for value, picture in pictures.items():
            pixels = picture.pixels(sample[value.name])
            low, high = float(pixels.min()), float(pixels.max())
            if picture.channels == 3 and (low < -1 or high > 256):
                yield (
                    f"the first data for {value.name!r} stand for pixels of {low:.4g} to "
                    f"{high:.4g}, not 0 to 255: arrays must hold what the given model takes"
                )
