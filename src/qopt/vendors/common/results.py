"""Read the results file that a folder's record.py wrote. See docs/formats.md."""

import io
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import numpy as np

from qopt.data.feeds import Feed
from qopt.errors import QoptError
from qopt.graph.core import Array, Graph, Value
from qopt.graph.dims import show_shape
from qopt.tasks.predictions import Prediction
from qopt.vendors.common.recorder import ABOUT, RESULTS_VERSION

T = TypeVar("T")
RECORD = "record.py"
RECORD_AGAIN = f"copy the file again, or run the folder's {RECORD} again"
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError)


class _Versioned(msgspec.Struct):
    version: int


class _Run(msgspec.Struct):
    inputs: dict[str, str]  # the archive's members, by the vendor's names for the tensors
    outputs: dict[str, str]


class About(msgspec.Struct):
    vendor: str
    models: dict[str, int]  # the checksums of the folder's models
    source: str
    on_calibration_data: bool
    error: str | None
    milliseconds: Annotated[float, msgspec.Meta(gt=0)] | None  # measured, for one input
    runs: list[_Run]
    layers: dict[str, str]
    files: list[str]
    notes: list[str]


class Results:
    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self.path, self._archive = path, archive
        if ABOUT not in archive.namelist():
            raise _not_results(path)
        with self._reading(ABOUT):
            text = archive.read(ABOUT)
            if msgspec.json.decode(text, type=_Versioned).version > RESULTS_VERSION:
                raise QoptError(f"a newer qopt's {RECORD} wrote {path}", "upgrade qopt")
            self.about = msgspec.json.decode(text, type=About)

    def arrays(self, members: Mapping[str, str]) -> dict[str, Array]:
        arrays = {}
        for name, member in members.items():
            with self._reading(member):
                arrays[name] = np.lib.format.read_array(io.BytesIO(self._archive.read(member)))
                if arrays[name].dtype.kind not in "biuf":
                    raise ValueError("it holds no numbers")
        return arrays

    def runs(self) -> Iterator[tuple[dict[str, Array], dict[str, Array]]]:
        """The inputs and the outputs of each."""
        for run in self.about.runs:
            yield self.arrays(run.inputs), self.arrays(run.outputs)

    def content(self, name: str) -> bytes:
        """One of the vendor's own files."""
        with self._reading(name):
            return self._archive.read(f"files/{name}")

    def text(self, name: str) -> str | None:
        return self.content(name).decode(errors="replace") if name in self.about.files else None

    def json(self, name: str, kind: type[T]) -> T | None:
        if name not in self.about.files:
            return None
        with self._reading(name):
            return msgspec.json.decode(self.content(name), type=kind)

    def damaged(self, why: str) -> QoptError:
        return QoptError(f"{self.path} is damaged: {why}", RECORD_AGAIN)

    @contextmanager
    def _reading(self, member: str) -> Iterator[None]:
        try:
            yield
        except (*_UNREADABLE, msgspec.DecodeError) as error:
            raise self.damaged(f"its {member} cannot be read ({error})") from None


@contextmanager
def open_results(path: Path) -> Iterator[Results]:
    try:
        archive = zipfile.ZipFile(path)
    except (FileNotFoundError, IsADirectoryError):
        what = "is a folder" if path.is_dir() else "does not exist"
        raise QoptError(
            f"{path} {what}", f"give the file that the folder's {RECORD} wrote; see its README"
        ) from None
    except OSError as error:
        raise QoptError(f"cannot read {path}: {error.strerror}", "check the file") from None
    except _UNREADABLE:
        with path.open("rb") as file:
            began_as_one = b"PK\x03\x04".startswith(file.read(4))
        cut_off = QoptError(f"{path} is cut off before its end", RECORD_AGAIN)
        raise (cut_off if began_as_one else _not_results(path)) from None
    with archive:
        yield Results(path, archive)


def _not_results(path: Path) -> QoptError:
    return QoptError(f"{path} is not a results file", f"give the file that {RECORD} wrote")


@dataclass(kw_only=True)
class Observed:
    """What a results file says, in the names and layouts of the folder's model."""

    # Where the tool placed each node that it speaks of. None if it gave no partition.
    on_npu: dict[str, bool] | None = None
    reasons: dict[str, str] = field(default_factory=dict)  # the tool's, for nodes off the NPU
    subgraphs: int | None = None
    feeds: list[Feed] = field(default_factory=list)
    outputs: list[dict[str, Array]] = field(default_factory=list)  # for each feed
    decoded: list[Prediction] | None = None  # in place of outputs, from the vendor's decoder
    layers: dict[str, Array] = field(default_factory=dict)  # for the first feed
    layers_are_rescaled: bool = False  # each channel by a factor and an offset that are not known
    trace_files: list[str] = field(default_factory=list)  # in place of layers: the vendor's dumps
    estimated_milliseconds: float | None = None
    notes: list[str] = field(default_factory=list)

    def add_runs(self, results: Results, chip: Graph) -> None:
        """For a tool that keeps the model's names."""
        values = chip.values()
        for inputs, outputs in results.runs():
            self.feeds.append(checked_feed(results, chip.inputs, inputs))
            known = (name for name in outputs if name in values)
            self.outputs.append({name: in_shape_of(values[name], outputs[name]) for name in known})


def in_shape_of(value: Value, array: Array, channels_last: bool = False) -> Array:
    """A vendor's tensor as ONNX lays it out, or as it is if its shape does not fit.

    Axes of size 1 may come and go. `channels_last` settles a shape that fits in both ways.
    """
    if not value.is_fixed:
        return array
    shape = tuple(map(int, value.shape or ()))
    moved = (*shape[:1], *shape[2:], *shape[1:2])
    as_it_is = _long_axes(array.shape) == _long_axes(shape)
    is_moved = len(shape) > 2 and _long_axes(array.shape) == _long_axes(moved)
    if is_moved and (not as_it_is or (channels_last and len(shape) == 4)):
        return np.moveaxis(array.reshape(moved), -1, 1)
    return array.reshape(shape) if as_it_is else array


def _long_axes(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def checked_feed(results: Results, inputs: Sequence[Value], feed: Feed) -> Feed:
    for value in inputs:
        if value.name not in feed or feed[value.name].shape != value.shape:
            raise results.damaged(f"it has no input {value.name!r} of {show_shape(value.shape)}")
    return feed
