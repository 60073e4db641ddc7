"""Fill in what the caller left out from what the model's exporter stored, and say so."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from qopt.analysis.fixes import feeding_options
from qopt.data.dataset import Dataset
from qopt.data.exporters import exported_settings
from qopt.data.preprocessing import preprocessing_for
from qopt.graph.core import Graph
from qopt.graph.source import ModelLike
from qopt.options import DataOptions, HeadOptions

_NAMES = "names"  # the entry of the metadata in which heads find their classes' names


@dataclass
class Completed:
    pixels: DataOptions
    data: Any  # in place of the given data, which may have been looked into
    notes: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)


def completed(graph: Graph, model: ModelLike | None, data: Any, pixels: DataOptions) -> Completed:
    """Any flag, and anything that the model remembers, wins. Arrays are prepared already."""
    is_told = pixels.normalizes or pixels.resize is not None or graph.info.preprocessing
    found = None if is_told or data is None else exported_settings(graph, _path(model))
    if found is None:
        return Completed(pixels, data)
    probed = data
    if isinstance(data, Iterator):
        probed = list(islice(data, 1))
        data = chain(probed, data)
    steps = preprocessing_for(graph.fed_inputs, found.pixels)
    dataset = Dataset(probed, graph.fed_inputs, steps, one_by_one=True, once=True)
    next(iter(dataset))  # what an iterable holds is known only once it is read
    if not dataset.prepared:
        return Completed(pixels, data)
    note = (
        f"took {shlex.join(feeding_options(steps)) or 'raw pixels'} from {found.source}; "
        "any of --mean, --std, --swap-rb and --resize replaces all of that"
    )
    return Completed(found.pixels, data, [note], [file.absolute() for file in found.files])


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
