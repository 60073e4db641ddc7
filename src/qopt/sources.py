"""The model that a call is given, and the files that it reads, which no result may replace.

What cannot be listed is left out: the step that reads it explains what is wrong with it.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from qopt.data.listing import find_files
from qopt.errors import QoptError
from qopt.files import check_writable, refuse_to_replace
from qopt.graph.load import Shapes, load
from qopt.graph.protos import declared_value
from qopt.graph.source import ModelLike, Source, open_model
from qopt.options import PathLike
from qopt.rulelang.parser import rule_files_in
from qopt.targets.choice import TargetRequest

_LABEL_SUFFIXES = (".txt", ".xml", ".json", ".yaml", ".yml", ".npy", ".png", ".tif", ".tiff")


class GivenModel:
    """The caller's model, loaded, and the target that the call means. `source` is it, opened."""

    def __init__(
        self,
        model: ModelLike,
        request: TargetRequest,
        shapes: Shapes | None,
        source: Source | None = None,
    ) -> None:
        self.model, self.request, self.shapes = model, request, shapes
        source = source or open_model(model)
        self.graph = load(source, shapes)
        self.target = request.resolve(self.graph)
        self.files = source.files()  # the model's own comes first
        self._inputs = [value.name for value in self.graph.inputs]
        free = {v.name for v in map(declared_value, source.model.graph.input) if not v.is_fixed}
        free -= self.graph.defaults.keys()
        self.is_pinned = any(value.is_fixed and value.name in free for value in self.graph.inputs)

    def files_read(
        self, data: object, rules: Iterable[PathLike] = (), labels: Iterable[object] = ()
    ) -> list[Path]:
        """`labels` are the arguments that give labels or class names."""
        files = self.files + data_files(data, self._inputs) + label_files(*labels)
        return files + rule_files(rules, self.target.folder)


def label_files(*given: object) -> list[Path]:
    """The paths among these labels and class names, and the files in them that can hold labels."""
    paths = [Path(item).absolute() for item in given if isinstance(item, str | os.PathLike)]
    inside = (file for path in paths if path.is_dir() for file in path.rglob("*"))
    return paths + [file for file in inside if file.suffix.lower() in _LABEL_SUFFIXES]


def data_files(data: object, inputs: Iterable[str]) -> list[Path]:
    """The paths in `data`, and the files that its folders and lists stand for."""
    given = data.values() if isinstance(data, Mapping) else [data]
    if isinstance(data, list | tuple):
        given = [p for one in data for p in (one.values() if isinstance(one, Mapping) else [one])]
    paths = [Path(item) for item in given if isinstance(item, str | os.PathLike)]
    files, names = list(paths), list(inputs)
    for path in paths:
        with suppress(QoptError, OSError):
            files += [file for found in find_files(path, names, []).values() for file in found]
    return [file.absolute() for file in files]


def rule_files(rules: Iterable[PathLike], target_folder: Path | None) -> list[Path]:
    """The user's own rule files, and those of the target."""
    files = rule_files_in(rules)
    if target_folder is not None:
        files += [*target_folder.glob("*.rules"), *target_folder.glob("*.toml")]
    return [file.absolute() for file in files]


def check_destinations(
    paths: Iterable[PathLike | None], model: str, data: object, *others: PathLike | None
) -> None:
    """Refuse, before the work, what `save` would refuse after it. `model` itself is not judged."""
    destinations = [Path(path) for path in paths if path is not None]
    for index, path in enumerate(destinations):
        check_writable(path)
        if os.path.realpath(path) in map(os.path.realpath, destinations[:index]):
            raise QoptError(f"two results would be one file, {path}", "give them two names")
    if not any(path.exists() for path in destinations):
        return
    read, inputs = [Path(other) for other in others if other is not None], list[str]()
    if os.path.isfile(model):  # a pipe can be read only once
        source = open_model(model)
        read += source.files()[1:]
        inputs = [info.name for info in source.model.graph.input]
    read += data_files(data, inputs)
    for path in destinations:
        refuse_to_replace(path, read)
