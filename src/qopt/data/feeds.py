"""Stream a model's inputs from arrays, images, videos, folders and lists. See docs/data.md.

Every header is read at the start, so that a wrong shape or count stops a run before it begins.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from qopt.data.arrays import StoredArray, archive_keys, cut
from qopt.data.forms import as_array, holds_files, input_among, is_image, is_single, suits
from qopt.data.images import ImageReader
from qopt.data.listing import IMAGES, VIDEOS, find_files, kind_of
from qopt.data.pairing import paired
from qopt.data.preprocessing import Preprocessing
from qopt.data.video import MOST_FRAMES, Video
from qopt.errors import QoptError, some_names, unknown_name
from qopt.graph.core import Array, Value
from qopt.graph.dims import Free
from qopt.graph.protos import dtype_name, is_plain, numpy_dtype
from qopt.options import PathLike

Data = PathLike | Mapping[str, Any] | Iterable[Any] | ArrayLike
Feed = dict[str, Array]
Wanted = Callable[[int], bool]

_BATCH_NAME = re.compile(r".*batch.*|n|b|bs", re.IGNORECASE)


@dataclass(frozen=True)
class Example:
    """What one run of a model takes."""

    index: int
    feed: Feed
    files: dict[str, list[Path]]  # by input, the file of each row that came from one
    padding: int = 0  # the rows that only fill the last batch


class _Part(NamedTuple):
    """What one file or array holds for an input: whole inputs, or rows to be batched."""

    where: str
    size: int
    rows: bool
    read: Callable[[Sequence[int]], Iterable[Any]]  # gives the pieces with these numbers
    file: Path | None = None


class _Stream:
    """All the data of one input."""

    def __init__(self, value: Value, parts: Iterable[_Part]) -> None:
        self.value, self.parts, self.end = value, parts, 0

    def measure(self) -> tuple[int, int]:
        """How many batches it holds, and how many rows the last one lacks."""
        batch = _batch_size(self.value)
        rows = sum(part.size * (1 if part.rows else batch) for part in self.parts)
        return -(-rows // batch), -rows % batch

    def read(self, wanted: Wanted, first: int) -> Iterator[Example]:
        """The wanted batches, numbered from `first`. Afterwards `end` is the next number."""
        value, size = self.value, _batch_size(self.value)
        at, rows, files = first * size, list[Array](), list[Path | None]()

        def example(row: int, array: Any, files: Iterable[Path | None]) -> Example:
            return Example(row // size, {value.name: array}, {value.name: [*filter(None, files)]})

        for part in self.parts:
            width = 1 if part.rows else size
            starts = range(at, at + part.size * width, width)
            at = starts.stop
            numbers = [
                number
                for number, start in enumerate(starts)
                if wanted(start // size) or wanted((start + width - 1) // size)
            ]
            for number, piece in zip(numbers, part.read(numbers) if numbers else (), strict=True):
                array = _typed(piece[None] if part.rows else piece, value, part.where)
                if width == size and starts[number] % size == 0:
                    yield example(starts[number], array, [part.file])
                    continue
                for row, values in enumerate(array, starts[number]):
                    if wanted(row // size):
                        rows.append(values)
                        files.append(part.file)
                    if len(rows) == size:
                        yield example(row, _stacked(rows, value), files)
                        rows, files = [], []
        if rows:
            padding = size - len(rows)
            last = example(at, _stacked(rows + rows[-1:] * padding, value), files)
            yield replace(last, padding=padding)
        self.end = -(-at // size)


def _batch_size(value: Value) -> int:
    first = value.shape[0] if value.shape else 1
    return first if isinstance(first, int) and first else 1


def _stacked(rows: list[Array], value: Value) -> Array:
    if len({row.shape for row in rows}) > 1:
        raise QoptError(
            f"the data for {value.name!r} differ in size, and cannot share a batch",
            "pin the size with --shape",
        )
    return np.stack(rows)


class Reader:
    """Reads what a `Dataset` holds, from any of the forms in which a caller gives data."""

    def __init__(
        self,
        data: Data,
        inputs: Sequence[Value],
        optional: Iterable[str],
        steps: Mapping[str, Preprocessing],
        one_by_one: bool,
    ) -> None:
        self._inputs = {value.name: value for value in inputs}
        self._needed = [name for name in self._inputs if name not in set(optional)]
        self._steps = steps
        self._splits = one_by_one and _takes_any_batch([self._inputs[n] for n in self._needed])
        self._notes: list[str] = []
        self._items: Iterable[Any] = ()
        self._streams: dict[str, _Stream] = {}
        self.images: dict[str, ImageReader] = {}
        self.files: dict[str, list[Path]] = {}
        self.count: int | None = None  # unknown for an iterable
        given: Any = {None: data} if is_single(data) else data
        # What has no index may give other items, or another order, the next time.
        self.is_repeatable = hasattr(given, "__getitem__") and not isinstance(given, Iterator)
        if isinstance(given, list | tuple) and given and not isinstance(given[0], Mapping):
            value = self._sole_input("the data")
            parts = list(self._parts_of_items(enumerate(given, 1), value))
            self._streams = self._streams_of({value.name: parts})
        elif isinstance(given, Mapping):
            self._streams = self._open(given, "the data", self._splits)
        elif isinstance(given, Iterable) or self.is_repeatable:
            self._items = given
            return
        else:
            raise QoptError(
                f"the data cannot be of the type {type(data).__name__}",
                "give a path, an array, {input name: path or array}, or an iterable of those",
            )
        self.count = next(iter(self._streams.values())).measure()[0] if self._streams else 0

    def read(self, wanted: Wanted) -> Iterator[Example]:
        first = 0
        for streams in self._stretches():
            for parts in zip(*(stream.read(wanted, first) for stream in streams), strict=True):
                feed = {name: array for part in parts for name, array in part.feed.items()}
                files = {name: found for part in parts for name, found in part.files.items()}
                yield replace(parts[0], feed=feed, files=files)
            first = streams[0].end if streams else first

    def photos(self, name: str) -> list[list[Path | None]] | None:
        """An image input's files, by example, if they are known without reading any."""
        stream = self._streams.get(name)
        if stream is None or any(part.size != 1 for part in stream.parts):
            return None
        files = [part.file for part in stream.parts]
        if not all(file and kind_of(file) == IMAGES for file in files):
            return None
        size = _batch_size(stream.value) if self.images[name].has_batch else 1
        return [files[start : start + size] for start in range(0, len(files), size)]

    def _stretches(self) -> Iterator[list[_Stream]]:
        """The streams of all inputs, for one stretch of the data after the other."""
        yield list(self._streams.values())
        numbered = enumerate(self._items, 1)
        for named, items in groupby(numbered, lambda pair: isinstance(pair[1], Mapping)):
            if named:
                for number, item in items:
                    where = f"item {number} of the data"
                    yield list(self._open(self._inputs_among(item), where, False).values())
            else:
                value = self._sole_input("an item of the data")
                yield [_Stream(value, self._parts_of_items(items, value))]

    def _inputs_among(self, item: Mapping[Any, Any]) -> Mapping[Any, Any]:
        """A loader's items hold labels too. While an input is missing, a key may be misspelt."""
        others = [key for key in item if key is not None and key not in self._inputs]
        kept = {name: name for name in self._inputs}
        if len(kept) == 1 and len(others) == len(item):  # as in {"image": ..., "label": ...}
            (value,) = self._inputs.values()
            if len(suited := [key for key in others if suits(item[key], value)]) == 1:
                kept[value.name] = suited[0]
        if not others or not set(kept.values()) <= item.keys():
            return item
        if skipped := [str(key) for key in others if key not in kept.values()]:
            self._note(f"skipped {some_names(skipped)} in the data: no such input")
        return {name: item[key] for name, key in kept.items()}

    @property
    def notes(self) -> list[str]:
        of_images = [note for reader in self.images.values() for note in reader.notes.values()]
        return list(dict.fromkeys(self._notes + of_images))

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

    def _sole_input(self, what: str) -> Value:
        if len(self._needed) != 1:
            raise QoptError(
                f"{what} is not a dict, and the model has the inputs {', '.join(self._needed)}",
                "give {input name: path or array}, or an iterable of such dicts",
            )
        return self._input(None)

    def _parts_of_items(self, items: Iterable[tuple[int, Any]], value: Value) -> Iterator[_Part]:
        for number, item in items:
            where = f"item {number} of the data"
            yield from self._parts(input_among(item, value, where), value, where, self._splits)

    def _parts(self, source: Any, value: Value, where: str, splits: bool) -> list[_Part]:
        if is_image(source):
            return [self._in_image(source, value, where)]
        if _is_path(source, value):
            ((_, files),) = self._find(value.name, Path(source))
            return self._in_files(files, value, splits)
        if holds_files(source, value):
            return [part for item in source for part in self._parts(item, value, where, splits)]
        return [_in_memory(source, value, where, splits)]

    def _open(self, given: Mapping[Any, Any], where: str, splits: bool) -> dict[str, _Stream]:
        parts: dict[str, list[_Part]] = {}
        found: dict[str, list[Path]] = {}
        folders: dict[str, list[Path]] = {}
        for name, source in given.items():
            is_path = name is None and isinstance(source, str | os.PathLike)
            if not is_path and not _is_path(source, value := self._input(name)):
                parts[value.name] = self._parts(source, value, where, splits)
                continue
            for value, files in self._find(name, Path(source)):
                (folders if os.path.isdir(source) else found)[value.name] = files
        for name, files in (found | paired(folders, self._notes)).items():
            parts[name] = self._in_files(files, self._inputs[name], splits)
        return self._streams_of(parts)

    def _streams_of(self, parts: dict[str, list[_Part]]) -> dict[str, _Stream]:
        for name in self._needed:
            if name not in parts:
                raise QoptError(f"there is no data for input {name!r}", f"add --data {name}=PATH")
        streams = {name: _Stream(self._inputs[name], found) for name, found in parts.items()}
        if len({stream.measure() for stream in streams.values()}) > 1:
            counts = (f"{sum(p.size for p in found):,} for {n!r}" for n, found in parts.items())
            raise QoptError(
                f"the inputs have different amounts of data: {', '.join(counts)}",
                "give as many of each",
            )
        for name, stream in streams.items():
            if repeats := stream.measure()[1]:
                self._note(f"the last batch is filled with {repeats} more of its last row")
            has_steps = self._steps.get(name, Preprocessing()) != Preprocessing()
            if has_steps and name not in self.images:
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

    def _image_reader(self, value: Value) -> ImageReader:
        if value.name not in self.images:
            self.images[value.name] = ImageReader(value, self._steps)
        return self.images[value.name]

    def _in_image(self, source: Any, value: Value, where: str) -> _Part:
        reader = self._image_reader(value)
        file = source if isinstance(source, Path) else None
        return _Part(where, 1, reader.has_batch, lambda _: [reader.read(source, where)], file)

    def _in_files(self, files: list[Path], value: Value, splits: bool) -> list[_Part]:
        self.files.setdefault(value.name, []).extend(files)
        paths = [file for file in files if kind_of(file) == VIDEOS]
        videos = self._in_videos(paths, value) if paths else {}
        return [videos.get(file) or self._in_file(file, value, splits) for file in files]

    def _in_videos(self, paths: list[Path], value: Value) -> dict[Path, _Part]:
        reader, most = self._image_reader(value), max(MOST_FRAMES // len(paths), 1)
        videos = {p: Video(p, most, partial(reader.read, where=str(p))) for p in paths}
        taken = sum(video.count for video in videos.values())
        frames = sum(video.length for video in videos.values())
        source = paths[0] if len(videos) == 1 else f"{len(videos):,} videos for {value.name!r}"
        self._note(f"took {taken:,} of the {frames:,} frames of {source}, evenly spaced")
        return {p: _Part(str(p), v.count, reader.has_batch, v.rows) for p, v in videos.items()}

    def _in_file(self, path: Path, value: Value, splits: bool) -> _Part:
        if kind_of(path) == IMAGES:
            return self._in_image(path, value, str(path))
        stored = StoredArray(path, value)
        count, piece, rows = cut(stored.shape, value, str(path), splits)
        return _Part(str(path), count, rows, partial(stored.pieces, piece), path)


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
        return _Part(where, 1, False, lambda _: [given])
    array = as_array(given, value, where)
    count, piece, rows = cut(array.shape, value, where, splits)
    stack = array.reshape(count, *piece)
    return _Part(where, count, rows, lambda numbers: (stack[at, ...] for at in numbers))


def _typed(array: Any, value: Value, where: str) -> Any:
    if not is_plain(value.dtype):
        return array
    array, dtype = np.asarray(array), numpy_dtype(value.dtype)
    if array.dtype.kind not in "biuf" or np.isnan(array).any():
        raise QoptError(f"{where} holds NaN or text for {value.name!r}", "fix or remove it")
    with np.errstate(all="ignore"):
        result = np.array(array, dtype, order="C")
    # An infinity is data, as in a mask, unless the conversion made it.
    kept = (np.isinf(result), np.isinf(array)) if dtype.kind == "f" else (result, array)
    if not np.array_equal(*kept):
        wanted = dtype_name(value.dtype)
        raise QoptError(
            f"{where} does not fit the {wanted} of {value.name!r}", f"save it as {wanted}"
        )
    return result
