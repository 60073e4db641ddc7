"""TIDL's traces: raw integers and floats for each layer, and a list of the layers' names."""

import math
import re
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from qopt.analysis.trace_files import Arrays, Dump, Names, Run, TraceFormat
from qopt.errors import QoptError
from qopt.files import read_text
from qopt.graph.core import Array
from qopt.sim.reports import SimulatedTensor

# The fields are the data id and then N, C or N, D1, D2, C. The width comes before the height.
_FILE = re.compile(
    r"(?:C7x_(?P<core>\d+)_)?.*?trace_?(?:subgraph_(?P<subgraph>\d+)_)?"
    r"(?P<fields>(?:\d+_){3}|(?:\d+_){5})(?P<width>\d+)x(?P<height>\d+)(?P<kind>\.y|_float\.bin)",
    re.ASCII,
)
_SUBGRAPH = re.compile(r"subgraph_(\d+)_", re.ASCII)
_RANK = 6
_FIRST_LAYER_INFO = "subgraph_0_tidl_net.bin.layer_info.txt"
_COPY_AGAIN = "copy the file again from the tempDir of TIDL's artifacts"


class TidlTraces(TraceFormat):
    name = "tidl"
    converted = "_netFormat"
    names_file = "layer_info.txt"
    names_help = "it is in the tempDir of TIDL's artifacts"
    traces_help = "run TIDL with debug_level 3 or 4 and copy /tmp/tidl_trace* there"
    floats_help = "debug_level 4 writes floats too"

    def tensor_files(self, number: int, tensor: SimulatedTensor) -> dict[str, bytes]:
        data, stem = tensor.data, _stem(number, tensor.data.shape)
        codes = data.astype(data.dtype.newbyteorder("<")).tobytes()
        files = {} if tensor.scale is None else {f"{stem}.y": codes}
        return files | {f"{stem}_float.bin": tensor.dequantized().astype("<f4").tobytes()}

    def list_files(self, tensors: Sequence[str]) -> dict[str, bytes]:
        lines = (f"{number} {number} {_one_word(name)}\n" for number, name in enumerate(tensors))
        return {_FIRST_LAYER_INFO: "".join(lines).encode()}

    def could_write(self, file: str) -> bool:
        return file == _FIRST_LAYER_INFO or "tidl_trace" in file

    def arrays(
        self, files: Sequence[Path], size: int, dtype: np.dtype, scale: float | None, zero: int
    ) -> Arrays:
        return _arrays({file.suffix: file for file in files}, size, dtype)

    def read(self, folder: Path, names_file: Path | None) -> Run | None:
        if not (dumps := _dumps(folder)):
            return None
        run = Run(folder, dumps, self)
        lists = _layer_infos(names_file or folder)
        if names_file and not lists:
            raise QoptError(f"there is no {self.names_file} at {names_file}", self.names_help)
        run.take_names(_names(lists))
        return run


def _stem(number: int, shape: tuple[int, ...]) -> str:
    """Six axes, right-aligned, with the width before the height."""
    n, d1, d2, c, h, w = (math.prod(shape[: 1 - _RANK]), *((1,) * 5 + shape)[1 - _RANK :])
    return f"tidl_trace_subgraph_0_{number:04}_{n:04}_{d1:04}_{d2:05}_{c:05}_{w:05}x{h:05}"


def _one_word(name: str) -> str:
    """A space or a line break in a name would begin another field or another layer."""
    return "".join(c if c.isprintable() and not c.isspace() else "_" for c in name)


def _dumps(folder: Path) -> list[Dump]:
    found: dict[tuple[int, int, int], tuple[tuple[int, ...], dict[str, Path]]] = {}
    for file in _listing(folder):
        if (match := _FILE.fullmatch(file.name)) and file.is_file():
            number, *outer = map(int, match["fields"].split("_")[:-1])
            shape = (*outer, int(match["height"]), int(match["width"]))
            key = int(match["subgraph"] or 0), int(match["core"] or 0), number
            first_shape, files = found.setdefault(key, (shape, {}))
            if first_shape != shape or file.suffix in files:
                raise QoptError(
                    f"{folder} holds two runs: {file.name} and {min(files.values()).name}",
                    "TIDL leaves old traces in /tmp; remove them before each run",
                )
            files[file.suffix] = file
    # One core's number tells nothing, and would keep its traces from matching the host's.
    has_cores = len({core for _, core, _ in found}) > 1
    return [
        Dump(
            number,
            shape,
            partial(_arrays, files, math.prod(shape), None),
            subgraph=subgraph,
            core=core if has_cores else 0,
            is_sign_known=False,
        )
        for (subgraph, core, number), (shape, files) in found.items()
    ]


def _listing(path: Path) -> list[Path]:
    try:
        return sorted(file for file in path.iterdir() if not file.name.startswith("."))
    except OSError as error:
        raise QoptError(f"cannot read {path}: {error.strerror}", "check the path") from None


def _arrays(files: dict[str, Path], size: int, dtype: np.dtype | None) -> Arrays:
    floats, codes = _bytes(files.get(".bin")), _bytes(files.get(".y"))
    values = np.frombuffer(floats, "<f4") if floats and len(floats) == 4 * size else None
    return values, _codes(codes, size, dtype) if codes and len(codes) in (size, 2 * size) else None


def _codes(data: bytes, size: int, dtype: np.dtype | None) -> Array:
    signed, unsigned = (np.frombuffer(data, f"<{kind}{len(data) // size}") for kind in "iu")
    if dtype is not None:
        return signed if dtype.kind == "i" else unsigned
    # The file does not say. Read with the wrong sign, neighbouring codes lie far apart.
    return signed if signed.std() < unsigned.std() else unsigned


def _bytes(path: Path | None) -> bytes | None:
    try:
        return path.read_bytes() if path else None
    except FileNotFoundError:
        return None
    except OSError as error:
        raise QoptError(f"cannot read {path}: {error.strerror}", "check the file") from None


def _layer_infos(path: Path) -> list[Path]:
    """TIDL leaves them in its artifacts' tempDir, which people copy in whole."""
    if path.is_file():
        return [path]
    patterns = (f"{'*/' * depth}*{TidlTraces.names_file}" for depth in range(3))
    levels = ([f for f in sorted(path.glob(p)) if not f.name.startswith(".")] for p in patterns)
    return next(filter(None, levels), [])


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
