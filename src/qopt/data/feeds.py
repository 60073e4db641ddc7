"""Stream a model's inputs from arrays, images and folders of them."""

import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from qopt.data.images import IMAGE_SUFFIXES, read_image
from qopt.data.preprocessing import Preprocessing
from qopt.errors import QoptError, unknown_name
from qopt.graph.core import Array, Value
from qopt.graph.dims import show_shape
from qopt.graph.protos import dtype_name, is_plain, numpy_dtype

PathLike = str | os.PathLike[str]
Data = PathLike | Mapping[str, PathLike] | Iterable[Mapping[str, Any]]

_SUFFIXES = (".npy", ".npz", *IMAGE_SUFFIXES)


class Feeds:
    """An iterable of {input name: array}, checked against the model's inputs."""

    def __init__(
        self,
        data: Data,
        inputs: Sequence[Value],
        optional: Iterable[str],
        steps: Mapping[str, Preprocessing],
    ) -> None:
        self._inputs = {value.name: value for value in inputs}
        self._needed = [name for name in self._inputs if name not in set(optional)]
        self._steps = steps
        self._files: dict[str | None, list[Path]] = {}
        self._given: Iterable[Mapping[str, Any]] = ()
        if isinstance(data, str | os.PathLike):
            self._files = {None: _files_in(Path(data))}
        elif not isinstance(data, Mapping):
            self._given = data
        elif all(isinstance(path, str | os.PathLike) for path in data.values()):
            self._files = {self._input(name).name: _files_in(Path(p)) for name, p in data.items()}
        else:
            self._given = [data]

    def __iter__(self) -> Iterator[dict[str, Array]]:
        for index, feeds in enumerate(self._given):
            where = f"item {index + 1} of the data"
            if not isinstance(feeds, Mapping):
                raise QoptError(f"{where} is not a dict", "give {input name: array} for each item")
            yield from map(self._complete, self._items(dict(feeds), where))
        streams = [self._stream(name, files) for name, files in self._files.items()]
        for parts in zip_longest(*streams):
            if None in parts:
                raise QoptError("the inputs have different amounts of data", "give as many of each")
            yield self._complete({name: array for part in parts for name, array in part.items()})

    def _input(self, name: str | None) -> Value:
        if name is None:
            if len(self._needed) != 1:
                names = ", ".join(self._needed)
                raise QoptError(
                    f"the model has the inputs {names}", "give --data NAME=PATH for each"
                )
            name = self._needed[0]
        if name not in self._inputs:
            raise unknown_name("input", name, self._inputs)
        return self._inputs[name]

    def _complete(self, feeds: dict[str, Array]) -> dict[str, Array]:
        for name in self._needed:
            if name not in feeds:
                raise QoptError(f"there is no data for input {name!r}", f"add --data {name}=PATH")
        return feeds

    def _stream(self, name: str | None, files: list[Path]) -> Iterator[dict[str, Array]]:
        for path in files:
            if path.suffix.lower() in IMAGE_SUFFIXES:
                value = self._input(name)
                arrays = {value.name: read_image(path, value, self._steps.get(value.name))}
            else:
                arrays = _read_arrays(path)
                if name in arrays:
                    arrays = {str(name): arrays[str(name)]}
                elif len(arrays) == 1 and (name or not arrays.keys() <= self._inputs.keys()):
                    arrays = {self._input(name).name: next(iter(arrays.values()))}
            yield from self._items(arrays, str(path))

    def _items(self, arrays: dict[str, Any], where: str) -> Iterator[dict[str, Array]]:
        stacks = {name: _stacked(array, self._input(name), where) for name, array in arrays.items()}
        if len({len(stack) for stack in stacks.values()}) > 1:
            raise QoptError(f"{where} has different amounts for its inputs", "give as many of each")
        for row in zip(*stacks.values(), strict=True):
            pairs = zip(stacks, row, strict=True)
            yield {name: _typed(array, self._inputs[name], where) for name, array in pairs}


def _files_in(path: Path) -> list[Path]:
    if not path.exists():
        raise QoptError(f"cannot read {path}: no such file or folder", "check the path")
    found = sorted(path.rglob("*")) if path.is_dir() else [path]
    files = [f for f in found if f.suffix.lower() in _SUFFIXES and f.name[0] != "." and f.is_file()]
    if not files:
        raise QoptError(f"{path} holds no data", "give .npy, .npz or image files, or their folder")
    return files


def _read_arrays(path: Path) -> dict[str, Array]:
    try:
        if path.suffix.lower() == ".npy":
            return {"": np.load(path, mmap_mode="r")}
        with np.load(path) as archive:
            return dict(archive)
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile):
        raise QoptError(
            f"{path} is damaged, or holds Python objects", "save plain arrays with numpy.save"
        ) from None


def _stacked(given: Any, value: Value, where: str) -> Sequence[Any]:
    """One input, several stacked along a new or the batch axis, or one without its batch axis."""
    if value.shape is None or not is_plain(value.dtype):
        return [given]
    array, shape = np.asarray(given), value.shape

    def fits(sizes: tuple[int, ...], wanted: Sequence[object]) -> bool:
        return len(sizes) == len(wanted) and all(
            a == b or not isinstance(b, int) for a, b in zip(sizes, wanted, strict=True)
        )

    batch = shape[0] if shape and isinstance(shape[0], int) and shape[0] else 1
    if fits(array.shape, shape):
        return [array]
    if array.ndim and fits(array.shape[1:], shape):
        return [array[index, ...] for index in range(len(array))]
    if array.ndim and shape and fits(array.shape[1:], shape[1:]) and len(array) % batch == 0:
        return [array[start : start + batch] for start in range(0, len(array), batch)]
    if fits((1, *array.shape), shape):
        return [array[None]]
    raise QoptError(
        f"{where} has shape {list(array.shape)}, and {value.name!r} takes {show_shape(shape)}",
        "save arrays of that shape, alone or stacked along a first axis",
    )


def _typed(array: Any, value: Value, where: str) -> Any:
    if not is_plain(value.dtype):
        return array
    array, dtype = np.asarray(array), numpy_dtype(value.dtype)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise QoptError(
            f"{where} holds NaN, infinity or text for {value.name!r}", "mend or remove it"
        )
    with np.errstate(all="ignore"):
        result = np.array(array, dtype, order="C")
    if not (np.isfinite(result).all() if dtype.kind == "f" else np.array_equal(result, array)):
        wanted = dtype_name(value.dtype)
        raise QoptError(
            f"{where} does not fit the {wanted} of {value.name!r}", f"save it as {wanted}"
        )
    return result
