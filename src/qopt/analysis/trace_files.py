"""Read a folder of traces: TIDL's, or those of `qopt simulate --trace`. See docs/traces.md."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from qopt.errors import QoptError
from qopt.files import read_text
from qopt.graph.core import Array
from qopt.sim.traces import INDEX, VERSION

# The fields are the data id and then N, C or N, D1, D2, C. The width comes before the height.
_TIDL_FILE = re.compile(
    r"(?:C7x_(?P<core>\d+)_)?.*?trace_?(?:subgraph_(?P<subgraph>\d+)_)?"
    r"(?P<fields>(?:\d+_){3}|(?:\d+_){5})(?P<width>\d+)x(?P<height>\d+)(?P<kind>\.y|_float\.bin)",
    re.ASCII,
)
_LAYER_INFO = "*layer_info.txt"
_COPY_AGAIN = "copy the file again from the tempDir of TIDL's artifacts"
_SUBGRAPH = re.compile(r"subgraph_(\d+)_", re.ASCII)

# (subgraph, data id): the layer's place in the run, and its tensor's name
Names = dict[tuple[int, int], tuple[int, str]]


@dataclass
class Dump:
    """One tensor of one run."""

    id: int
    shape: tuple[int, ...]
    subgraph: int = 0
    core: int = 0
    name: str | None = None
    place: int | None = None
    codes_file: Path | None = None
    floats_file: Path | None = None
    array_file: Path | None = None
    scale: float | None = None
    zero_point: int = 0
    dtype: np.dtype | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def codes(self) -> Array | None:
        """None if there are none, or if the run stopped while it wrote them."""
        if self.array_file is not None:
            return _array(self.array_file, self.size) if self.scale is not None else None
        data = _bytes(self.codes_file)
        if data is None or len(data) not in (self.size, 2 * self.size) or not self.size:
            return None
        width = len(data) // self.size
        signed, unsigned = (np.frombuffer(data, f"<{kind}{width}") for kind in "iu")
        if self.dtype is not None:
            return signed if self.dtype.kind == "i" else unsigned
        # The file does not say. Read with the wrong sign, neighbouring codes lie far apart.
        return signed if signed.std() < unsigned.std() else unsigned

    def values(self) -> Array | None:
        if self.array_file is not None:
            array = _array(self.array_file, self.size)
            if array is None or self.scale is None:
                return array
            return np.asarray((array.astype(np.float64) - self.zero_point) * self.scale, np.float32)
        data = _bytes(self.floats_file)
        return np.frombuffer(data, "<f4") if data and len(data) == 4 * self.size else None


@dataclass
class Folder:
    path: Path
    dumps: list[Dump]
    names: Names = field(default_factory=dict)
    is_qopts: bool = False

    def take_names(self, names: Names) -> None:
        self.names = names
        for dump in self.dumps:
            dump.place, dump.name = names.get((dump.subgraph, dump.id), (None, None))
        placed = all(dump.place is not None for dump in self.dumps)
        self.dumps.sort(key=lambda d: (d.subgraph, d.place if placed else d.id, d.id, d.core))


def read_folder(path: Path, layer_info: Path | None) -> Folder:
    if not path.is_dir():
        raise QoptError(f"{path} is not a folder", "give the folder that holds the trace's files")
    if (path / INDEX).is_file():
        return Folder(path, _indexed(path), is_qopts=True)
    folder = Folder(path, _tidl_dumps(path))
    if not folder.dumps:
        raise QoptError(
            f"{path} holds no traces",
            "run TIDL with debug_level 3 or 4 and copy /tmp/tidl_trace* there, "
            "or use `qopt simulate --trace`",
        )
    folder.take_names(_names(_layer_infos(layer_info or path, must_exist=bool(layer_info))))
    return folder


def _listing(path: Path) -> list[Path]:
    try:
        return sorted(file for file in path.iterdir() if not file.name.startswith("."))
    except OSError as error:
        raise QoptError(f"cannot read {path}: {error.strerror}", "check the path") from None


def _tidl_dumps(path: Path) -> list[Dump]:
    dumps: dict[tuple[int, int, int], Dump] = {}
    for file in _listing(path):
        if (match := _TIDL_FILE.fullmatch(file.name)) and file.is_file():
            number, *outer = map(int, match["fields"].split("_")[:-1])
            shape = (*outer, int(match["height"]), int(match["width"]))
            key = int(match["subgraph"] or 0), int(match["core"] or 0), number
            dump = dumps.setdefault(key, Dump(number, shape, *key[:2]))
            slot = "codes_file" if match["kind"] == ".y" else "floats_file"
            if dump.shape != shape or getattr(dump, slot):
                other = dump.codes_file or dump.floats_file
                raise QoptError(
                    f"{path} holds two runs: {file.name} and {other and other.name}",
                    "TIDL leaves old traces in /tmp; remove them before each run",
                )
            setattr(dump, slot, file)
    # One core's number tells nothing, and would keep its traces from matching the host's.
    if len({dump.core for dump in dumps.values()}) == 1:
        for dump in dumps.values():
            dump.core = 0
    return list(dumps.values())


def _indexed(path: Path) -> list[Dump]:
    try:
        index = json.loads((path / INDEX).read_bytes())
        if index["version"] > VERSION:
            raise QoptError(f"a newer qopt wrote the trace in {path}", "upgrade qopt")
        return [_of_entry(path, entry) for entry in index["tensors"]]
    except OSError as error:
        raise QoptError(f"cannot read {path / INDEX}: {error.strerror}", "check it") from None
    except (ValueError, KeyError, TypeError):
        raise QoptError(f"{path / INDEX} is damaged", "write the trace again") from None


def _of_entry(path: Path, entry: dict[str, Any]) -> Dump:
    files = [path / Path(name).name for name in entry["files"]]

    def ending(suffix: str) -> Path | None:
        return next((file for file in files if file.suffix == suffix), None)

    return Dump(
        id=int(entry["id"]),
        shape=tuple(map(int, entry["shape"])),
        name=str(entry["name"]),
        codes_file=ending(".y"),
        floats_file=ending(".bin"),
        array_file=ending(".npy"),
        scale=None if entry["scale"] is None else float(entry["scale"]),
        zero_point=int(entry["zero_point"] or 0),
        dtype=np.dtype(entry["dtype"]),
    )


def _layer_infos(path: Path, must_exist: bool) -> list[Path]:
    """TIDL leaves them in its artifacts' tempDir, which people copy in whole."""
    if path.is_file():
        return [path]
    patterns = (f"{'*/' * depth}{_LAYER_INFO}" for depth in range(3))
    levels = ([f for f in sorted(path.glob(p)) if not f.name.startswith(".")] for p in patterns)
    found = next(filter(None, levels), [])
    if must_exist and not found:
        raise QoptError(
            f"there is no layer_info.txt at {path}", "it is in the tempDir of TIDL's artifacts"
        )
    return found


def _names(files: Iterable[Path]) -> Names:
    names: Names = {}
    sources: dict[int, Path] = {}
    for file in files:
        subgraph = int(match[1]) if (match := _SUBGRAPH.search(file.name)) else 0
        if sources.setdefault(subgraph, file) != file:
            raise QoptError(
                f"both {sources[subgraph]} and {file} could name the layers",
                "choose one with --layer-info",
            )
        if not (text := read_text(file)).strip():
            raise QoptError(f"{file} is empty", _COPY_AGAIN)
        for number, line in enumerate(text.split("\n"), 1):
            fields = line.split(None, 2)
            if len(fields) == 3 and fields[0].isdecimal() and fields[1].isdecimal():
                names.setdefault((subgraph, int(fields[1])), (int(fields[0]), fields[2].strip()))
            elif fields and not re.fullmatch(r"\s*\d+\s+-?\d+(\s.*)?", line):
                raise QoptError(
                    f"{file}:{number}: this is not a layer's index, data id and name",
                    _COPY_AGAIN,
                )
    return names


def _bytes(path: Path | None) -> bytes | None:
    try:
        return path.read_bytes() if path else None
    except FileNotFoundError:
        return None
    except OSError as error:
        raise QoptError(f"cannot read {path}: {error.strerror}", "check the file") from None


def _array(path: Path, size: int) -> Array | None:
    try:
        array = np.ravel(np.load(path))
    except (OSError, ValueError, EOFError):
        return None
    return array if array.size == size and array.dtype.kind in "biuf" else None
