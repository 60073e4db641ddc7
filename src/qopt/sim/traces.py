"""Write every tensor of one run to a folder, in qopt's form or in TI's. See docs/simulate.md.

Files are numbered, and the names that a model chose are only ever text inside the index.
"""

import io
import json
import math
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from qopt.errors import QoptError
from qopt.files import Staging, check_takes_files
from qopt.sim.reports import SimulatedLayer, SimulatedTensor

VERSION = 1
FORMATS = ("qopt", "tidl")
INDEX = "trace.json"
_LAYER_INFO = "subgraph_0_tidl_net.bin.layer_info.txt"
_TIDL_RANK = 6


class Trace:
    """Replaces an earlier trace of qopt's in the folder, and never anything else."""

    def __init__(self, folder: Path, form: str, stage: Staging, read: list[Path]) -> None:
        self._folder, self._form, self._stage = folder, form, stage
        self._entries: list[dict[str, Any]] = []
        self._written: list[str] = []
        self._earlier = _earlier_files(folder)
        self._created = not folder.exists()
        earlier = {(folder / name).resolve() for name in self._earlier}
        for file in (file for file in read if earlier and file.resolve() in earlier):
            raise QoptError(
                f"{file} is read, and belongs to the trace that would be replaced",
                "give --trace another folder",
            )
        if folder.is_dir():
            check_takes_files(folder, folder)
        try:
            folder.mkdir(exist_ok=True)
        except OSError as error:
            raise QoptError(
                f"cannot make the folder {folder}: {error.strerror}", "choose another --trace"
            ) from None

    def add(self, tensor: SimulatedTensor) -> None:
        number, data, first = len(self._entries), tensor.data, len(self._written)
        if self._form == "qopt":
            file = io.BytesIO()
            np.save(file, data)
            self._write(f"{number:04}.npy", file.getvalue())
        else:
            stem = _tidl_name(number, data.shape)
            if tensor.scale is not None:
                self._write(f"{stem}.y", data.astype(data.dtype.newbyteorder("<")).tobytes())
            self._write(f"{stem}_float.bin", tensor.dequantized().astype("<f4").tobytes())
        facts = {key: value for key, value in vars(tensor).items() if key != "data"}
        facts |= {"shape": list(data.shape), "dtype": data.dtype.name}
        self._entries.append({"id": number, **facts, "files": self._written[first:]})

    def finish(self, header: dict[str, Any], layers: list[SimulatedLayer]) -> None:
        by_name = {layer.name: asdict(layer) for layer in layers}
        tensors = [
            entry
            | {key: by_name.get(entry["name"], {}).get(key, missing) for key, missing in _OF_LAYER}
            for entry in self._entries
        ]
        if self._form == "tidl":
            lines = (f"{t['id']} {t['id']} {_one_word(t['name'])}\n" for t in tensors)
            self._write(_LAYER_INFO, "".join(lines).encode())
        index = {"version": VERSION, "format": self._form, **header, "tensors": tensors}
        self._write(INDEX, json.dumps(index, indent=1).encode())
        for name in self._earlier.difference(self._written):
            self._stage.remove(self._folder / name)

    def remove_unused_folder(self) -> None:
        """After the staged files are in place, or gone."""
        if self._created:
            with suppress(OSError):  # it holds the trace
                self._folder.rmdir()

    def _write(self, name: str, data: bytes) -> None:
        self._written.append(name)
        self._stage.write(self._folder / name, [data])


_OF_LAYER: tuple[tuple[str, Any], ...] = (("ops", []), ("form", "input"), ("notes", []))


def _earlier_files(folder: Path) -> set[str]:
    """A device's traces have the very names that these could have, and cannot be made again."""
    if not folder.is_dir():
        return set()
    present, own = {path.name for path in folder.iterdir()}, set()
    with suppress(OSError, ValueError, KeyError, TypeError):
        index = json.loads((folder / INDEX).read_bytes())
        own = {INDEX, *(name for tensor in index["tensors"] for name in tensor["files"])}
        own |= {_LAYER_INFO} if index["format"] == "tidl" else set()
    for name in sorted(present - own):
        numbered = name.removesuffix(".npy").isdecimal()
        if numbered or name in (INDEX, _LAYER_INFO) or "tidl_trace" in name:
            raise QoptError(
                f"{folder} holds {name}, which is no part of a trace of qopt's",
                "give --trace a new or empty folder",
            )
    return present & own


def _tidl_name(number: int, shape: tuple[int, ...]) -> str:
    """Six axes, right-aligned, with the width before the height."""
    n, d1, d2, c, h, w = (math.prod(shape[: 1 - _TIDL_RANK]), *((1,) * 5 + shape)[1 - _TIDL_RANK :])
    return f"tidl_trace_subgraph_0_{number:04}_{n:04}_{d1:04}_{d2:05}_{c:05}_{w:05}x{h:05}"


def _one_word(name: str) -> str:
    """A space or a line break in a name would begin another field or another layer."""
    return "".join(c if c.isprintable() and not c.isspace() else "_" for c in name)
