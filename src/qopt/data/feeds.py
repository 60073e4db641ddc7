"""Stream a model's inputs from arrays, images, folders and lists. The manual is docs/data.md.

Every header is read at the start, so that a wrong shape or count stops a run before it begins.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qopt.data.arrays import Sizes, StoredArray, archive_keys
from qopt.data.images import ImageReader
from qopt.data.listing import IMAGES, check_paired, find_files, kind_of
from qopt.data.preprocessing import Preprocessing
from qopt.errors import QoptError, unknown_name
from qopt.graph.core import Array, Value
from qopt.graph.dims import Free, show_shape
from qopt.graph.protos import dtype_name, is_plain, numpy_dtype

PathLike = str | os.PathLike[str]
Data = PathLike | Mapping[str, Any] | Iterable[Mapping[str, Any]]
# Is told what is being done, how much of it is done, and the total if that is known.
Progress = Callable[[str, int, int | None], None]

_BATCH_NAME = re.compile(r".*batch.*|n|b|bs", re.IGNORECASE)


class _Part(NamedTuple):
    """What one file or array holds for an input: whole inputs, or rows to be batched."""

    where: str
    size: int
    rows: bool
    read: Callable[[], Iterable[Any]]


class _Stream:
    """All the data of one input."""

    def __init__(self, value: Value, parts: list[_Part]) -> None:
        self._value, self._parts = value, parts
        first = value.shape[0] if value.shape else 1
        self._batch = first if isinstance(first, int) and first else 1
        rows = sum(part.size * (1 if part.rows else self._batch) for part in parts)
        self.count, self.repeats = -(-rows // self._batch), -rows % self._batch

    def __iter__(self) -> Iterator[Any]:
        if not any(part.rows for part in self._parts) or self._batch == 1:
            yield from self._typed()
            return
        rows = (row for piece in self._typed() for row in piece)
        while batch := list(islice(rows, self._batch)):
            if len({row.shape for row in batch}) > 1:
                raise QoptError(
                    f"the data for {self._value.name!r} differ in size, and cannot share a batch",
                    "pin the size with --shape",
                )
            yield np.stack(batch + batch[-1:] * (self._batch - len(batch)))

    def _typed(self) -> Iterator[Any]:
        for part in self._parts:
            for piece in part.read():
                yield _typed(piece[None] if part.rows else piece, self._value, part.where)


class Feeds:
    """An iterable of {input name: array}, checked against the model's inputs.

    With `one_by_one`, a stack for a model of any batch is fed a row at a time, in flat memory.
    """

    def __init__(
        self,
        data: Data,
        inputs: Sequence[Value],
        optional: Iterable[str],
        steps: Mapping[str, Preprocessing],
        *,
        one_by_one: bool = False,
    ) -> None:
        self._inputs = {value.name: value for value in inputs}
        self._needed = [name for name in self._inputs if name not in set(optional)]
        self._steps = steps
        self._splits = one_by_one and _takes_any_batch([self._inputs[n] for n in self._needed])
        self._notes: list[str] = []
        self._readers: dict[str, ImageReader] = {}
        self._items: Iterable[Mapping[str, Any]] = ()
        self._streams: dict[str, _Stream] = {}
        self.files: dict[str, list[Path]] = {}
        self.count: int | None = None  # unknown for an iterable
        given: Any = {None: data} if isinstance(data, str | os.PathLike) else data
        if isinstance(given, Mapping):
            self._streams = self._open(given, "the data", self._splits)
            self.count = next(iter(self._streams.values())).count if self._streams else 0
        elif isinstance(given, Iterable) and not isinstance(given, np.ndarray):
            self._items = given
        else:
            raise QoptError(
                f"the data cannot be a {type(data).__name__}",
                "give a path, {input name: path or array}, or an iterable of such dicts",
            )

    def __iter__(self) -> Iterator[dict[str, Array]]:
        yield from _together(self._streams)
        for index, item in enumerate(self._items):
            where = f"item {index + 1} of the data"
            if not isinstance(item, Mapping):
                raise QoptError(f"{where} is not a dict", "give {input name: array} for each item")
            yield from _together(self._open(item, where, splits=False))

    @property
    def notes(self) -> list[str]:
        """What a user should know of the data read so far."""
        notes = list(self._notes)
        for name, reader in self._readers.items():
            if len(firsts := reader.first_by_depth) > 1:
                notes.append(
                    f"{name!r} gets 8-bit images ({firsts[False].name}) and deeper ones "
                    f"({firsts[True].name}), each with its values as they are"
                )
        return notes

    @property
    def prepared(self) -> list[str]:
        """The inputs that have been given images."""
        return list(self._readers)

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)

    def _input(self, name: str | None) -> Value:
        if name is None:
            if len(self._needed) != 1:
                names = ", ".join(self._needed)
                raise QoptError(
                    f"the model has the inputs {names}", "give --data NAME=PATH for each"
                )
            name = self._needed[0]
        if name not in self._inputs:
            raise unknown_name("input", str(name), self._inputs)
        return self._inputs[name]

    def _open(self, given: Mapping[Any, Any], where: str, splits: bool) -> dict[str, _Stream]:
        parts: dict[str, list[_Part]] = {}
        folders: dict[str, list[Path]] = {}
        for name, source in given.items():
            if name is not None and not _is_path(source, self._input(name)):
                parts[name] = [_in_memory(source, self._input(name), where, splits)]
                continue
            for value, files in self._find(name, Path(source)):
                self.files.setdefault(value.name, []).extend(files)
                if os.path.isdir(source):
                    folders[value.name] = files
                parts[value.name] = [self._in_file(file, value, splits) for file in files]
        for name in self._needed:
            if name not in parts:
                raise QoptError(f"there is no data for input {name!r}", f"add --data {name}=PATH")
        streams = {name: _Stream(self._inputs[name], found) for name, found in parts.items()}
        if len({(stream.count, stream.repeats) for stream in streams.values()}) > 1:
            counts = (f"{sum(p.size for p in found):,} for {n!r}" for n, found in parts.items())
            raise QoptError(
                f"the inputs have different amounts of data: {', '.join(counts)}",
                "give as many of each; they are paired in the order of their names",
            )
        check_paired(folders)
        for name, stream in streams.items():
            if stream.repeats:
                self._note(f"the last batch is filled with {stream.repeats} more of its last row")
            if (
                self._steps.get(name, Preprocessing()) != Preprocessing()
                and name not in self._readers
            ):
                self._note(f"the arrays for {name!r} are fed as they are: only images are prepared")
        return streams

    def _find(self, name: str | None, path: Path) -> list[tuple[Value, list[Path]]]:
        found = find_files(path, self._inputs, self._notes)
        if None not in found:
            if name is not None and name not in found:
                raise QoptError(f"{path} lists no files for {name!r}", f"write {name}:=PATH in it")
            return [(self._input(n), files) for n, files in found.items() if name in (None, n)]
        files = found[None]
        stored = [key for key in archive_keys(files[0]) if key in self._inputs]
        return [(self._input(n), files) for n in (stored if name is None and stored else [name])]

    def _in_file(self, path: Path, value: Value, splits: bool) -> _Part:
        if kind_of(path) == IMAGES:
            if value.name not in self._readers:
                self._readers[value.name] = ImageReader(value, self._steps.get(value.name))
            reader = self._readers[value.name]
            return _Part(str(path), 1, reader.has_batch, lambda: [reader.read(path)])
        stored = StoredArray(path, value)
        count, piece, rows = _cut(stored.shape, value, str(path), splits)
        return _Part(str(path), count, rows, partial(stored.pieces, count, piece))


def _together(streams: dict[str, _Stream]) -> Iterator[dict[str, Array]]:
    for arrays in zip(*streams.values(), strict=True):
        yield dict(zip(streams, arrays, strict=True))


def _is_path(source: object, value: Value) -> bool:
    return isinstance(source, os.PathLike) or (isinstance(source, str) and is_plain(value.dtype))


def _takes_any_batch(inputs: Sequence[Value]) -> bool:
    """A free first axis may also be time, or points, whose rows do not stand alone."""
    firsts = [value.shape[0] if value.shape else None for value in inputs]
    named = any(_BATCH_NAME.fullmatch(str(first)) for first in firsts)
    images = any(len(value.shape or ()) == 4 for value in inputs)
    return all(isinstance(first, Free) for first in firsts) and (named or images)


def _in_memory(given: Any, value: Value, where: str, splits: bool) -> _Part:
    if not is_plain(value.dtype):
        return _Part(where, 1, False, lambda: [given])
    try:
        array = np.asarray(given)
    except ValueError:
        raise QoptError(
            f"{where} is ragged for {value.name!r}", "give one dict per input"
        ) from None
    count, piece, rows = _cut(array.shape, value, where, splits)
    stack = array.reshape(count, *piece)
    return _Part(where, count, rows, lambda: (stack[index, ...] for index in range(count)))


def _cut(sizes: Sizes, value: Value, where: str, splits: bool) -> tuple[int, Sizes, bool]:
    """How many pieces an array holds, their shape, and whether they lack the batch axis."""
    shape = value.shape

    def fits(sizes: Sizes, wanted: Sequence[object]) -> bool:
        return len(sizes) == len(wanted) and all(
            a == b or not isinstance(b, int) for a, b in zip(sizes, wanted, strict=True)
        )

    if shape is None or (fits(sizes, shape) and not splits):
        return 1, sizes, False
    if sizes and sizes[0] and fits(sizes[1:], shape):
        return sizes[0], sizes[1:], False
    if sizes and sizes[0] and shape and fits(sizes[1:], shape[1:]):
        return sizes[0], sizes[1:], True
    if shape and fits(sizes, shape[1:]):
        return 1, sizes, True
    turned = len(shape) == 4 and len(sizes) > 2 and fits((sizes[-1], *sizes[-3:-1]), shape[1:])
    raise QoptError(
        f"{where} has shape {list(sizes)}, and {value.name!r} takes {show_shape(shape)}",
        "move the channels before the height: arrays are fed as they are"
        if turned
        else "save arrays of that shape, alone or stacked along a first axis",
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
