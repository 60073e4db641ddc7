"""Keep data that can be read only once on the disk, since quantizing reads it several times."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from qopt.errors import QoptError
from qopt.graph.core import Array


class Spool:
    def __init__(self, feeds: Iterable[Mapping[str, Array]], folder: Path) -> None:
        self._folder = folder
        self._names: list[str] = []
        self.count = 0
        for feed in feeds:
            self._names = self._names or list(feed)
            try:
                np.savez(folder / f"{self.count}.npz", *(feed[name] for name in self._names))
            except OSError as error:
                raise QoptError(
                    f"cannot keep the data in {folder}: {error.strerror}",
                    "give a list or a path, or set TMPDIR to a folder with room",
                ) from None
            self.count += 1

    def __iter__(self) -> Iterator[dict[str, Array]]:
        for index in range(self.count):
            with np.load(self._folder / f"{index}.npz") as stored:
                yield {name: stored[f"arr_{at}"] for at, name in enumerate(self._names)}
