"""A model's inputs with their preprocessing, to be read any number of times, whole or in part."""

import heapq
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path

from qopt.data.feeds import Data, Example, Feed, Reader, Wanted
from qopt.data.images import ImageReader
from qopt.data.preprocessing import Preprocessing, feeding_steps
from qopt.data.spool import Spool
from qopt.data.stand_ins import checked_ranges, drawn
from qopt.errors import QoptError
from qopt.graph.core import Graph, Value
from qopt.options import DataOptions, Ranges

_WITHOUT_DATA = 16  # inputs, where ranges stand in for all the data
_GOLDEN = (math.sqrt(5) - 1) / 2


class Dataset:
    """Iterating gives {input name: array}, checked against `inputs`. Without data it is empty.

    `steps` prepare images, and `ranges` stand in for the inputs that have no data. With
    `one_by_one`, a stack for a model of any batch is fed a row at a time. An iterator is kept in
    a temporary file as it is read, unless the caller promises to read it only `once`.
    """

    def __init__(
        self,
        data: Data | None,
        inputs: Sequence[Value],
        steps: Mapping[str, Preprocessing],
        *,
        optional: Sequence[str] = (),
        ranges: Ranges | None = None,
        one_by_one: bool = False,
        once: bool = False,
    ) -> None:
        self.steps = dict(steps)
        self.ranges = checked_ranges(ranges or {}, inputs, data)
        # Copies, since an export may rename the graph's own.
        fed = [replace(value) for value in inputs if value not in self.ranges]
        self._reader = Reader([] if data is None else data, fed, optional, self.steps, one_by_one)
        self._read: Callable[[Wanted], Iterator[Example]] = self._reader.read
        self.has_data = data is not None
        # An iterable's is known only once it has been read to its end.
        self.count = self._reader.count if self.has_data else _WITHOUT_DATA * bool(self.ranges)
        if not self.has_data:
            self._read = _blanks(self.count or 0)
        elif not (once or self._reader.is_repeatable):
            self._read = _Replay(self._reader.read(_every)).read
        self._indices: Sequence[int] | None = None
        self._changes: tuple[Callable[[Feed], Feed], ...] = ()
        self._replaced: set[str] = set()

    @staticmethod
    def for_model(
        graph: Graph, data: Data | None, options: DataOptions, ranges: Ranges | None = None
    ) -> "Dataset":
        """Prepared as the options say, or else as the model remembers."""
        steps = feeding_steps(graph, options)
        return Dataset(data, graph.fed_inputs, steps, ranges=ranges, one_by_one=True)

    def __iter__(self) -> Iterator[Feed]:
        return (example.feed for example in self.examples())

    def examples(self) -> Iterator[Example]:
        """In the data's order. A sample's examples keep the indices that they have in the whole."""
        indices, seen = self._indices, 0
        for example in self._read(_every if indices is None else set(indices).__contains__):
            feed = example.feed | drawn(self.ranges, example.index)
            for change in self._changes:
                feed = change(feed)
            yield replace(example, feed=feed)
            seen += 1
            if indices is not None and seen == len(indices):
                return
        if self.has_data and indices is None and not seen:
            raise QoptError("the data hold no inputs", "give at least one")
        self.count = seen

    def size(self) -> int:
        """The number of inputs, even if the data must be read to find it."""
        return sum(1 for _ in self.examples()) if self.count is None else self.count

    def sample(self, count: int, skip: int = 0) -> "Dataset":
        """Up to `count` inputs, spread evenly however the data are sorted. No others are decoded.

        The inputs have a fixed ranking, of which this takes the next after the first `skip`. So
        `sample(n)` and `sample(m, skip=n)` share no input.
        """
        every = range(self.size()) if self._indices is None else self._indices
        ranked = heapq.nsmallest(skip + count, range(len(every)), key=lambda at: at * _GOLDEN % 1)
        return self.take(every[at] for at in ranked[skip:])

    def take(self, indices: Iterable[int]) -> "Dataset":
        """The examples with these `Example.index`es, in the data's order."""
        part = copy(self)
        part._indices = sorted(set(indices))
        part.count = len(part._indices)
        return part

    def split(self, count: int) -> tuple["Dataset", "Dataset"]:
        """A sample of `count` inputs, and all the others."""
        return self.sample(count), self.sample(self.size(), skip=count)

    def map(self, change: Callable[[Feed], Feed], replaces: Collection[str] = ()) -> "Dataset":
        """With each feed changed. The inputs that the change `replaces` are images no longer."""
        changed = copy(self)
        changed.steps = {name: step for name, step in self.steps.items() if name not in replaces}
        changed._replaced = {*self._replaced, *replaces}
        changed._changes += (change,)
        return changed

    def prepare_with(self, steps: Mapping[str, Preprocessing]) -> None:
        """Change the preprocessing, before the data are read or mapped."""
        self.steps.update(steps)

    @property
    def image_reader(self) -> ImageReader | None:
        """Of the first input that has been given images, even if a change replaces that input."""
        return next(iter(self._reader.images.values()), None)

    def row_files(self, example: Example) -> list[Path | None]:
        """The file of each row, if any, without the rows that fill the last batch."""
        images = self._reader.images
        name = next(iter(images or example.files), "")
        files = example.files.get(name, [])
        if files and name in images:
            return list(files)
        array = example.feed.get(name, next(iter(example.feed.values()), None))
        has_rows = getattr(array, "ndim", 0) and (name not in images or images[name].has_batch)
        rows = len(array) - example.padding if array is not None and has_rows else 1
        return list(files) if len(files) == rows else [None] * rows

    def every_row_file(self) -> list[list[Path | None]]:
        """`row_files` for each example of the whole data, even if this is a sample."""
        listed = self._reader.photos(next(iter(self._reader.images), ""))
        return listed or [self.row_files(example) for example in self._read(_every)]

    @property
    def notes(self) -> list[str]:
        """What a user should know of the data read so far."""
        return self._reader.notes

    @property
    def files(self) -> dict[str, list[Path]]:
        return self._reader.files

    @property
    def prepared(self) -> list[str]:
        """The inputs that have been given images."""
        return [name for name in self._reader.images if name not in self._replaced]

    @property
    def deep(self) -> list[str]:
        """The inputs that have been given images of more than 8 bits."""
        return [name for name in self.prepared if self._reader.images[name].is_deep]


def _every(index: int) -> bool:
    return True


def _blanks(count: int) -> Callable[[Wanted], Iterator[Example]]:
    return lambda wanted: (Example(index, {}, {}) for index in filter(wanted, range(count)))


class _Replay:
    """Keeps what an iterator has given, and reads on only when asked."""

    def __init__(self, examples: Iterator[Example]) -> None:
        self._rest, self._kept = examples, Spool[Example]()

    def read(self, wanted: Wanted) -> Iterator[Example]:
        index = 0
        while index < len(self._kept) or self._keep_next():
            if wanted(index):
                yield self._kept[index]
            index += 1

    def _keep_next(self) -> bool:
        if (example := next(self._rest, None)) is not None:
            self._kept.append(example)
        return example is not None
