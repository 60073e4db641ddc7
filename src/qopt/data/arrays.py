"""Read .npy, .npz and raw files a piece at a time. A memory map would stay resident."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from qopt.errors import QoptError
from qopt.files import refuse_lfs_pointer
from qopt.graph.core import Array, Value
from qopt.graph.dims import is_fixed, show_shape
from qopt.graph.protos import dtype_name, is_plain, numpy_dtype

Sizes = tuple[int, ...]

_DAMAGE = (ValueError, EOFError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise QoptError(f"cannot read {path}: {error.strerror}", "fix or remove it") from None
    except _DAMAGE:
        refuse_lfs_pointer(path)
        raise QoptError(
            f"{path} is damaged, or holds Python objects", "save plain arrays with numpy.save"
        ) from None


def archive_keys(path: Path) -> list[str]:
    """The names in an .npz file; none for any other."""
    if path.suffix.lower() != ".npz":
        return []
    with _reading(path), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


class StoredArray:
    """The array that a file holds for one input."""

    def __init__(self, path: Path, value: Value) -> None:
        self._path, self._key = path, _key(path, value)
        self._raw = None if path.suffix.lower() in (".npy", ".npz") else _raw_form(path, value)
        with self._opened() as (_, shape, _, _):
            self.shape = shape

    @contextmanager
    def _opened(self) -> Iterator[tuple[IO[bytes], Sizes, bool, np.dtype[Any]]]:
        with _reading(self._path), self._path.open("rb") as file, ExitStack() as stack:
            if self._raw is not None:
                yield file, self._raw[0], False, self._raw[1]
                return
            member: IO[bytes] = file
            size = self._path.stat().st_size
            if self._key is not None:
                archive = stack.enter_context(zipfile.ZipFile(file))
                member = stack.enter_context(archive.open(f"{self._key}.npy"))
                size = archive.getinfo(f"{self._key}.npy").file_size
            if np.lib.format.read_magic(member) == (1, 0):
                shape, by_columns, dtype = np.lib.format.read_array_header_1_0(member)
            else:
                shape, by_columns, dtype = np.lib.format.read_array_header_2_0(member)
            if dtype.hasobject or min(shape, default=0) < 0:
                raise ValueError
            if member.tell() + math.prod(shape) * dtype.itemsize > size:
                raise QoptError(
                    f"{self._path} is damaged: too short for its shape {list(shape)}",
                    "save or copy it again",
                )
            yield member, shape, by_columns, dtype

    def pieces(self, piece: Sizes, numbers: Sequence[int]) -> Iterator[Array]:
        """Of the pieces that lie along its first axis, those with these numbers."""
        with self._opened() as (file, shape, by_columns, dtype):
            if by_columns:  # no row of it is contiguous
                whole = np.frombuffer(file.read(), dtype).reshape(shape, order="F")
                yield from whole.reshape(-1, *piece)[list(numbers)]
                return
            start, size = file.tell(), math.prod(piece) * dtype.itemsize
            for number in numbers:
                file.seek(start + number * size)
                yield np.frombuffer(file.read(size), dtype).reshape(piece)


def cut(sizes: Sizes, value: Value, where: str, splits: bool) -> tuple[int, Sizes, bool]:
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
        "arrays are fed as they are, so normalize them and move the channels before the height; "
        "or give PIL images, which qopt prepares"
        if turned
        else "save arrays of that shape, alone or stacked along a first axis",
    )


def _key(path: Path, value: Value) -> str | None:
    keys = archive_keys(path)
    if value.name in keys:
        return value.name
    if path.suffix.lower() == ".npz" and len(keys) != 1:
        raise QoptError(
            f"{path} has the arrays {keys}, and none is named {value.name!r}",
            "name each array for its input, or save only one",
        )
    return keys[0] if keys else None


def _raw_form(path: Path, value: Value) -> tuple[Sizes, np.dtype[Any]]:
    """Exactly one input, or one row of it: several would pass for one of a wider type."""
    if value.shape is None or not is_fixed(value.shape[1:]) or not is_plain(value.dtype):
        raise QoptError(
            f"{path} has no header, and {value.name!r} has shape {show_shape(value.shape)}",
            "pin it with --shape, or give .npy files",
        )
    shape = tuple(size if isinstance(size, int) else 1 for size in value.shape)
    dtype = numpy_dtype(value.dtype).newbyteorder("<")
    with _reading(path):
        size = path.stat().st_size
    for candidate in (shape, shape[1:]):
        if size == math.prod(candidate) * dtype.itemsize:
            return candidate, dtype
    refuse_lfs_pointer(path)
    raise QoptError(
        f"{path} has {size:,} bytes, and {value.name!r} takes {dtype_name(value.dtype)}"
        f"{list(shape)}, which is {math.prod(shape) * dtype.itemsize:,}",
        "write one input to each raw file, in the model's own type and layout",
    )
