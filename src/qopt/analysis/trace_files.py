"""Read a folder of traces, in qopt's format or in a vendor's. See docs/traces.md."""

import io
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from qopt.errors import QoptError
from qopt.graph.core import Array
from qopt.sim.reports import SimulatedTensor

INDEX, VERSION = "trace.json", 1

# (subgraph, data id): the layer's place in the run, and its tensor's name
Names = dict[tuple[int, int], tuple[int, str]]
# Flat values and codes. Each is None if there are none, or if the run stopped while it wrote them.
Arrays = tuple[Array | None, Array | None]


@dataclass
class Dump:
    """One tensor of one run."""

    id: int
    shape: tuple[int, ...]
    read: Callable[[], Arrays]
    name: str | None = None
    subgraph: int = 0
    core: int = 0
    place: int | None = None
    is_sign_known: bool = True  # of its codes

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass
class Run:
    path: Path
    dumps: list[Dump]
    vendors_format: "TraceFormat | None" = None  # None for a run of qopt's, in whichever format
    names: Names = field(default_factory=dict)

    def take_names(self, names: Names) -> None:
        self.names = names
        for dump in self.dumps:
            dump.place, dump.name = names.get((dump.subgraph, dump.id), (None, None))
        placed = all(dump.place is not None for dump in self.dumps)
        self.dumps.sort(key=lambda d: (d.subgraph, d.place if placed else d.id, d.id, d.core))


class TraceFormat:
    """qopt's own: an .npy file for each tensor. A vendor's package subclasses this for its own."""

    name = "qopt"  # for --trace-format; a vendor's is also that of the arithmetic that it needs
    converted = ""  # ends the name of an input or output that the chip has converted to its type
    # For messages: what names a run's layers, where that is, and how to get traces and floats.
    names_file = names_help = traces_help = floats_help = ""

    def tensor_files(self, number: int, tensor: SimulatedTensor) -> dict[str, bytes]:
        np.save(file := io.BytesIO(), tensor.data)
        return {f"{number:04}.npy": file.getvalue()}

    def list_files(self, tensors: Sequence[str]) -> dict[str, bytes]:
        """What names the tensors, besides qopt's index."""
        return {}

    def could_write(self, file: str) -> bool:
        return file.removesuffix(".npy").isdecimal()

    def arrays(
        self, files: Sequence[Path], size: int, dtype: np.dtype, scale: float | None, zero: int
    ) -> Arrays:
        """Read what `tensor_files` gave."""
        try:
            array = np.ravel(np.load(files[0]))
        except (OSError, ValueError, EOFError, IndexError):
            return None, None
        if array.size != size or array.dtype.kind not in "biuf":
            return None, None
        if scale is None:
            return array, None
        return np.asarray((array.astype(np.float64) - zero) * scale, np.float32), array

    def read(self, folder: Path, names_file: Path | None) -> Run | None:
        """A run of the vendor's tool or device, which has no index, if the folder holds one."""
        return None


Formats = Mapping[str, TraceFormat]


def read_run(path: Path, names_file: Path | None, formats: Formats) -> Run:
    if not path.is_dir():
        raise QoptError(f"{path} is not a folder", "give the folder that holds the trace's files")
    if (path / INDEX).is_file():
        return Run(path, _indexed(path, formats))
    for form in formats.values():
        if run := form.read(path, names_file):
            return run
    ways = [form.traces_help for form in formats.values() if form.traces_help]
    raise QoptError(f"{path} holds no traces", ", or ".join([*ways, "use `qopt simulate --trace`"]))


def run_in_memory(path: Path, tensors: Mapping[str, Array]) -> Run:
    """`path` only stands for it in messages."""

    def read(name: str) -> Arrays:
        return np.ravel(tensors[name]).astype(np.float32), None

    numbered = enumerate(tensors.items())
    return Run(path, [Dump(i, a.shape, partial(read, name), name) for i, (name, a) in numbered])


def _indexed(path: Path, formats: Formats) -> list[Dump]:
    try:
        index = json.loads((path / INDEX).read_bytes())
        if index["version"] > VERSION:
            raise QoptError(f"a newer qopt wrote the trace in {path}", "upgrade qopt")
        return [_of_entry(path, formats[index["format"]], entry) for entry in index["tensors"]]
    except OSError as error:
        raise QoptError(f"cannot read {path / INDEX}: {error.strerror}", "check it") from None
    except (ValueError, KeyError, TypeError):
        raise QoptError(f"{path / INDEX} is damaged", "write the trace again") from None


def _of_entry(path: Path, form: TraceFormat, entry: dict[str, Any]) -> Dump:
    files = [path / Path(name).name for name in entry["files"]]
    shape, dtype = tuple(map(int, entry["shape"])), np.dtype(entry["dtype"])
    scale = None if entry["scale"] is None else float(entry["scale"])
    read = partial(
        form.arrays, files, math.prod(shape), dtype, scale, int(entry["zero_point"] or 0)
    )
    return Dump(int(entry["id"]), shape, read, str(entry["name"]))
