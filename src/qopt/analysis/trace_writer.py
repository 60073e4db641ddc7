"""Write every tensor of one run to a folder, in qopt's form or in a vendor's. See docs/simulate.md.

Files are numbered, and the names that a model chose are only ever text inside the index.
"""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from qopt.analysis.trace_files import INDEX, VERSION, Formats
from qopt.errors import QoptError
from qopt.files import Staging, check_takes_files
from qopt.sim.reports import SimulatedLayer, SimulatedTensor


class TraceWriter:
    """Replaces an earlier trace of qopt's in the folder, and never anything else."""

    def __init__(
        self, folder: Path, formats: Formats, form: str, stage: Staging, read: list[Path]
    ) -> None:
        self._folder, self._form, self._stage = folder, formats[form], stage
        self._entries: list[dict[str, Any]] = []
        self._written: list[str] = []
        self._earlier = _earlier_files(folder, formats)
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
        number, data = len(self._entries), tensor.data
        self._write(files := self._form.tensor_files(number, tensor))
        facts = {key: value for key, value in vars(tensor).items() if key != "data"}
        facts |= {"shape": list(data.shape), "dtype": data.dtype.name}
        self._entries.append({"id": number, **facts, "files": list(files)})

    def finish(self, header: dict[str, Any], layers: list[SimulatedLayer]) -> None:
        by_name = {layer.name: asdict(layer) for layer in layers}
        tensors = [
            entry
            | {key: by_name.get(entry["name"], {}).get(key, missing) for key, missing in _OF_LAYER}
            for entry in self._entries
        ]
        self._write(self._form.list_files([entry["name"] for entry in tensors]))
        index = {"version": VERSION, "format": self._form.name, **header, "tensors": tensors}
        self._write({INDEX: json.dumps(index, indent=1).encode()})
        for name in self._earlier.difference(self._written):
            self._stage.remove(self._folder / name)

    def remove_unused_folder(self) -> None:
        """After the staged files are in place, or gone."""
        if self._created:
            with suppress(OSError):  # it holds the trace
                self._folder.rmdir()

    def _write(self, files: dict[str, bytes]) -> None:
        self._written += files
        for name, data in files.items():
            self._stage.write(self._folder / name, [data])


_OF_LAYER: tuple[tuple[str, Any], ...] = (("ops", []), ("form", "input"), ("notes", []))


def _earlier_files(folder: Path, formats: Formats) -> set[str]:
    """A device's traces have the very names that these could have, and cannot be made again."""
    if not folder.is_dir():
        return set()
    present, own = {path.name for path in folder.iterdir()}, set()
    with suppress(OSError, ValueError, KeyError, TypeError):
        index = json.loads((folder / INDEX).read_bytes())
        own = {INDEX, *(name for tensor in index["tensors"] for name in tensor["files"])}
        own.update(formats[index["format"]].list_files([]))
    for name in sorted(present - own):
        if name == INDEX or any(form.could_write(name) for form in formats.values()):
            raise QoptError(
                f"{folder} holds {name}, which is no part of a trace of qopt's",
                "give --trace a new or empty folder",
            )
    return present & own
