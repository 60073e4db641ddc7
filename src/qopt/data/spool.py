"""Sequences whose memory does not grow with their length."""

import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from qopt.errors import QoptError

T = TypeVar("T")


class Computed(Sequence[T]):
    """Makes each item when it is asked for."""

    def __init__(self, count: int, item: Callable[[int], T]) -> None:
        self._count, self._item = count, item

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        return map(self._item, range(len(self)))

    def __getitem__(self, at: Any) -> Any:
        chosen = range(len(self))[at]
        if isinstance(chosen, range):
            return Computed(len(chosen), lambda index: self._item(chosen[index]))
        return self._item(chosen)


class Spool(Computed[T]):
    """Keeps its items in a temporary file without a name."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        file, offsets = tempfile.TemporaryFile(prefix="qopt-"), [0]  # noqa: SIM115
        weakref.finalize(self, file.close)

        def read(index: int) -> T:
            file.seek(offsets[index])
            item: T = pickle.load(file)
            return item

        super().__init__(0, read)
        self._file, self._offsets = file, offsets
        for item in items:
            self.append(item)

    def append(self, item: T) -> None:
        try:
            self._file.seek(self._offsets[-1])
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            raise QoptError(
                f"cannot keep the data in {tempfile.gettempdir()}: {error.strerror}",
                "set TMPDIR to a folder with room",
            ) from None
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise QoptError(
                f"cannot keep the data for a second reading: {error}", "give them as a list"
            ) from None
        self._offsets.append(self._file.tell())
        self._count += 1
