"""Stream arrays into one .npy file, whose length need not be known beforehand."""

from pathlib import Path
from typing import Any

import numpy as np

from qopt.graph.core import Array


class Stack:
    """Joins arrays along their first axis. NumPy's header leaves room for that axis to grow."""

    def __init__(self, path: Path) -> None:
        self._path, self.rows = path, 0
        self.shape: tuple[int, ...] = ()

    def append(self, array: Array) -> None:
        with self._path.open("r+b" if self.rows else "wb") as file:
            self.rows += len(array)
            self.shape = (self.rows, *array.shape[1:])
            header: Any = {"descr": array.dtype.str, "fortran_order": False, "shape": self.shape}
            np.lib.format.write_array_header_1_0(file, header)
            file.seek(0, 2)
            file.write(np.ascontiguousarray(array).data)
