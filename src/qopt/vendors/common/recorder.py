"""Write a results file. An export copies this code into the folder's record.py."""

from __future__ import annotations

import argparse
import json
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

HERE = Path(__file__).resolve().parent
RESULTS_VERSION, ABOUT = 1, "results.json"


def fail(message: str) -> NoReturn:
    print("error: " + message, file=sys.stderr)
    sys.exit(2)


def manifest() -> Any:
    if not (HERE / "qopt.json").is_file():
        fail(f"there is no qopt.json in {HERE}; copy the whole folder that qopt wrote")
    return json.loads((HERE / "qopt.json").read_bytes())


def model_checksums(files: dict[str, int]) -> dict[str, int]:
    return {name: checksum for name, checksum in files.items() if ".onnx" in name}


def common_arguments(parser: argparse.ArgumentParser, data: str) -> None:
    parser.add_argument("results", type=Path, help="the file to write, such as results.zip")
    parser.add_argument("--data", type=Path, help=f"other inputs than for calibration: {data}")
    parser.add_argument("--inputs", type=int, default=16, help="how many inputs to run (16)")
    parser.add_argument("--layers", action="store_true", help="also save each layer of the first")


def spread(count: int, most: int) -> list[int]:
    """The indices of at most so many inputs, spread evenly over all."""
    return [index * count // min(count, most) for index in range(min(count, most))]


class Recording:
    """What a vendor's tool gave, kept as it came. `qopt confirm` interprets it."""

    def __init__(self, archive: zipfile.ZipFile, source: str, on_calibration_data: bool) -> None:
        self.archive = archive
        self.about: dict[str, Any] = {
            "version": RESULTS_VERSION,
            "vendor": manifest()["vendor"],
            "models": model_checksums(manifest()["files"]),
            "source": source,
            "on_calibration_data": on_calibration_data,
            "error": None,
            "milliseconds": None,
            "runs": [],
            "layers": {},
            "files": [],
            "notes": [],
        }

    def add_run(self, inputs: dict[str, Any], outputs: dict[str, Any]) -> None:
        self.about["runs"].append({"inputs": self._saved(inputs), "outputs": self._saved(outputs)})

    def add_layers(self, layers: dict[str, Any]) -> None:
        self.about["layers"].update(self._saved(layers))

    def add_file(self, name: str, content: bytes) -> None:
        self.archive.writestr("files/" + name, content)
        self.about["files"].append(name)

    @contextmanager
    def optional(self, what: str) -> Iterator[None]:
        """For a step without which the rest is still worth having."""
        try:
            yield
        except Exception as error:  # the vendors' errors share no base class
            self.about["notes"].append(f"{what} could not be saved: {error!r}")
            print("warning: " + self.about["notes"][-1], file=sys.stderr)

    def _saved(self, arrays: dict[str, Any]) -> dict[str, str]:
        members = {}
        for name, array in arrays.items():
            members[name] = f"arrays/{len(self.archive.filelist):05}.npy"
            with self.archive.open(members[name], "w", force_zip64=True) as file:
                np.save(file, array, allow_pickle=False)
        return members


@contextmanager
def recording(given: argparse.Namespace, source: str) -> Iterator[Recording]:
    """The file appears only once it is complete. A failure of the vendor's tool is saved in it."""
    path = given.results.absolute()
    if given.inputs < 1:
        fail("--inputs must be at least 1")
    if path.exists():
        fail(f"{given.results} exists already; remove it, or choose another name")
    if not path.parent.is_dir():
        fail(f"there is no folder {path.parent}")
    draft = path.with_name(f".qopt-{path.name}")
    try:
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
            record = Recording(archive, source, on_calibration_data=given.data is None)
            try:
                yield record
            except Exception as error:  # the vendors' errors share no base class
                record.about["error"] = f"{type(error).__name__}: {error}"
            archive.writestr(ABOUT, json.dumps(record.about, indent=1))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    print(f"wrote {given.results}; now run: qopt confirm {HERE} {given.results}")
    if record.about["error"]:
        print(f"error: {source} failed: {record.about['error']}", file=sys.stderr)
        sys.exit(1)
