"""Gather each input's results into one .npz file without holding them in memory."""

import math
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from qopt.errors import QoptError
from qopt.files import Staging
from qopt.graph.core import Array

_CHUNK = 1 << 20


class _Column:
    """One name's arrays, end to end in a temporary file."""

    def __init__(self, file: IO[bytes], dtype: np.dtype[Any]) -> None:
        self.file, self.dtype = file, dtype
        self.runs: list[list[Any]] = []  # a shape, and how many arrays in a row have it

    def members(self, name: str) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Joined along the first axis, or numbered if their shapes differ."""
        if len(self.runs) == 1:
            shape, count = self.runs[0]
            yield name, (count * math.prod(shape[:1]), *shape[1:])
        else:
            shapes = (shape for shape, count in self.runs for _ in range(count))
            yield from ((f"{name}/{index}", shape) for index, shape in enumerate(shapes))


class Archive(ExitStack):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._columns: dict[str, _Column] = {}
        self.constants: dict[str, Array] = {}

    def append(self, name: str, array: Any) -> None:
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biufc":
            raise QoptError(
                f"{name!r} is not a tensor of numbers, which an .npz file needs",
                "read it with qopt.Simulator, or end the model before it",
            )
        try:
            if name not in self._columns:
                # Beside the result, since the system's own folder is often in memory.
                file = self.enter_context(tempfile.TemporaryFile(dir=self._path.parent))  # noqa: SIM115
                self._columns[name] = _Column(file, array.dtype)
            column = self._columns[name]
            column.file.write(array.tobytes())
            column.file.flush()
        except OSError as error:
            raise QoptError(
                f"cannot write {self._path}: {error.strerror}",
                "free some space or choose another folder",
            ) from None
        if not column.runs or column.runs[-1][0] != array.shape:
            column.runs.append([array.shape, 0])
        column.runs[-1][1] += 1

    def save(self, stage: Staging) -> None:
        with stage.open(self._path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, column in self._columns.items():
                column.file.seek(0)
                for key, shape in column.members(name):
                    with _member(archive, key) as member:
                        header = {"descr": column.dtype.str, "fortran_order": False, "shape": shape}
                        np.lib.format.write_array_header_1_0(member, header)
                        size = math.prod(shape) * column.dtype.itemsize
                        for start in range(0, size, _CHUNK):
                            member.write(column.file.read(min(_CHUNK, size - start)))
            for name, array in self.constants.items():
                with _member(archive, name) as member:
                    np.lib.format.write_array(member, array)


def _member(archive: zipfile.ZipFile, key: str) -> IO[bytes]:
    """Without a date, so that the same results give the same bytes."""
    return archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True)
