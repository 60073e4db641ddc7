"""Fill in what the caller left out from what the model's exporter stored, and say so."""

import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from qopt.analysis.fixes import feeding_options
from qopt.data.dataset import Dataset
from qopt.data.exporters import PROCESSOR, Exported, exported_settings, settings_file
from qopt.data.image_inputs import channels_of
from qopt.data.preprocessing import preprocessing_for
from qopt.errors import QoptError
from qopt.graph.core import Graph, Value
from qopt.graph.layout import layout_of
from qopt.graph.load import Shapes, load, pin_shapes
from qopt.graph.protos import declared_value
from qopt.graph.source import ModelLike, Source, open_model
from qopt.options import DataOptions, HeadOptions

_NAMES = "names"  # the entry of the metadata in which heads find their classes' names


@dataclass
class Completed:
    pixels: DataOptions
    data: Any  # in place of the given data, which may have been looked into
    notes: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)


def completed(graph: Graph, model: ModelLike | None, data: Any, pixels: DataOptions) -> Completed:
    """The flags, and anything that the model remembers, win. Arrays are prepared already."""
    if graph.info.preprocessing or data is None:
        return Completed(pixels, data)
    found = exported_settings(graph, _path(model))
    file = None if found or pixels.normalizes else settings_file(graph, _path(model))
    if not (found or file):
        return Completed(pixels, data)
    data, probed = _with_probe(data)
    if not _are_images(probed, graph.fed_inputs):
        return Completed(pixels, data)
    if found is None:
        cause = f"{file} is damaged, does not fit the model, or asks for a step that qopt lacks"
        fix = "give --mean, --std and --resize as in training, or --std 1 for raw pixels"
        if file and file.name == PROCESSOR:  # a config.json may well be another model's
            raise QoptError(cause, fix)
        return Completed(pixels, data, [f"{cause}, so the model gets raw pixels; {fix}"])
    if pixels.normalizes:
        return Completed(pixels, data, _overruled(graph, found, pixels))
    taken = found.pixels if pixels.resize is None else replace(found.pixels, resize=None)
    note = f"took {_as_flags(graph, taken)} from {found.source}"
    if found.stretches_first and pixels.resize is None:
        note += "; it stretches a photo before it crops it, and qopt keeps the proportions"
    pixels = replace(taken, resize=pixels.resize or taken.resize)
    return Completed(pixels, data, [note], [file.absolute() for file in found.files])


def _as_flags(graph: Graph, pixels: DataOptions) -> str:
    return shlex.join(feeding_options(preprocessing_for(graph.fed_inputs, pixels))) or "raw pixels"


def _overruled(graph: Graph, found: Exported, pixels: DataOptions) -> list[str]:
    """A note if the flags leave out or change a step, as --swap-rb alone would drop a --std."""
    (image,) = graph.fed_inputs
    ours, theirs = (preprocessing_for([image], p)[image.name] for p in (pixels, found.pixels))
    numbers = [step.per_channel(image.name, channels_of(image) or 0) for step in (ours, theirs)]
    if ours.fit == theirs.fit and np.allclose(numbers[0], numbers[1], rtol=1e-2):
        return []
    return [
        f"your options prepare the images with {_as_flags(graph, pixels)}, and {found.source} has "
        f"{_as_flags(graph, found.pixels)}; leave them out to use that"
    ]


def open_with_shapes(
    model: ModelLike, shapes: Shapes | None, data: Any, *, must_be_fixed: bool = False
) -> tuple[Source, Shapes | None, Any, list[str]]:
    """The opened model, its shapes, what takes the place of the data, and notes.

    Given shapes win, and so do arrays. A batch that alone is free stays so, unless it
    `must_be_fixed`.
    """
    source = open_model(model)
    as_given = source, shapes, data, list[str]()
    if shapes or all(declared_value(info).is_fixed for info in source.model.graph.input):
        return as_given
    graph = load(source)
    if (found := exported_settings(graph, _path(model))) is None or found.shape is None:
        return as_given
    (image,) = graph.fed_inputs
    layout, own = layout_of(image), image.shape or ()
    axes = [] if layout is None else [layout.channels, *layout.spatial]
    has_size = all(isinstance(own[at], int) for at in axes if at is not None)
    if image.is_fixed or (has_size and not must_be_fixed):
        return as_given
    taken = {image.name: list(found.shape)}
    try:
        pin_shapes(graph, taken)
    except QoptError:  # the file is another model's
        return as_given
    # Photos need the channels to be known, and arrays may have any size.
    any_size = tuple(found.shape[at] if at == axes[0] else s for at, s in enumerate(own))
    data, probed = _with_probe(data)
    if data is not None and not _are_images(probed, [replace(image, shape=any_size)]):
        return source, shapes, data, []
    flag = shlex.quote(f"{image.name}={','.join(map(str, found.shape))}")
    note = f"took --shape {flag} from {found.source}; your own --shape replaces it"
    return source, taken, data, [note]


def _with_probe(data: Any) -> tuple[Any, Any]:
    """The data, and as much of them as can be looked into without using them up."""
    if not isinstance(data, Iterator):
        return data, data
    first = list(islice(data, 1))
    return chain(first, data), first


def _are_images(data: Any, inputs: Sequence[Value]) -> bool:
    dataset = Dataset(data, inputs, {}, one_by_one=True, once=True)
    next(iter(dataset))  # what an iterable holds is known only once it is read
    return bool(dataset.prepared)


def store_class_names(graph: Graph, model: ModelLike, task: HeadOptions) -> list[str]:
    """Put those from a file beside the model into its metadata. Returns a note if it did."""
    entries = graph.header.metadata_props
    if task.class_names is not None or any(entry.key == _NAMES for entry in entries):
        return []
    found = exported_settings(graph, _path(model))
    if not found or not found.class_names:
        return []
    entries.add(key=_NAMES, value=repr(dict(enumerate(found.class_names))))
    return [f"took {len(found.class_names):,} class names from {found.files[-1]}"]


def _path(model: ModelLike | None) -> Path | None:
    return Path(model) if isinstance(model, str | os.PathLike) else None
