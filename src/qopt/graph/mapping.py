"""Map a file of weights into memory, and give back the pages of what has been read."""

import mmap
import sys
from pathlib import Path

import numpy as np

from qopt.graph.core import Array

_LEAST_RELEASED = 1 << 16  # bytes


class _Mapping(mmap.mmap):
    address: int


def map_file(path: Path) -> Array:
    """The bytes of a file that is not empty."""
    with path.open("rb") as file:
        mapping = _Mapping(file.fileno(), 0, access=mmap.ACCESS_READ)
    data: Array = np.ndarray(len(mapping), np.uint8, mapping)
    mapping.address = data.ctypes.data
    return data


def release(array: Array) -> None:
    """A mapped array stops counting as the process's memory, until it is read again."""
    if sys.platform == "win32" or array.nbytes < _LEAST_RELEASED:
        return
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, _Mapping):
        start, end = (bound - owner.address for bound in np.lib.array_utils.byte_bounds(array))
        start -= start % mmap.PAGESIZE
        owner.madvise(mmap.MADV_DONTNEED, start, end - start)
