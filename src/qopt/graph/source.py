"""Open a model file, and say plainly what is wrong with one that is not a model."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from qopt.errors import QoptError
from qopt.files import LFS_POINTER, refuse_lfs_pointer
from qopt.graph.core import Array
from qopt.graph.limits import body_depth, refuse_deep_nesting
from qopt.graph.mapping import map_file
from qopt.graph.protos import is_plain, numpy_dtype, to_array
from qopt.graph.wire import IN_THIS_FILE, nesting_depth, parse_around_weights

ModelLike = str | os.PathLike[str] | onnx.ModelProto

_LOOKALIKES = (
    (LFS_POINTER, "a Git LFS pointer", "fetch the model with `git lfs pull`"),
    (b"PK\x03\x04", "a zip file or PyTorch checkpoint", "export it with torch.onnx.export"),
    *(
        (
            bytes([0x80, protocol]),
            "a pickle or PyTorch checkpoint",
            "export it with torch.onnx.export",
        )
        for protocol in range(2, 6)
    ),
    (b"\x89HDF", "an HDF5 (Keras) file", "convert it with tf2onnx"),
    (b"<!", "a web page", "download the raw file"),
)
_EXPORT_AGAIN = "export or download the model again"


@dataclass
class Source:
    """A model as it was given, and the folder that holds its external data."""

    model: onnx.ModelProto
    folder: Path | None = None
    contents: Array | None = None  # of the file, if the model's weights were left in there
    path: Path | None = None
    mapped: set[str] = field(default_factory=set)  # the data files that loading has opened

    def files(self) -> list[Path]:
        """The model's own file, then those of its external data.

        A data file that only a node's attribute or body names is known once the model is loaded.
        """
        if self.path is None or self.folder is None:
            return []
        names = {entry.value for entry in _locations(self.model)} | self.mapped
        return [self.path, *(self.folder / name for name in sorted(names))]


def _locations(model: onnx.ModelProto) -> list[onnx.StringStringEntryProto]:
    entries = (e for tensor in model.graph.initializer for e in tensor.external_data)
    return [entry for entry in entries if entry.key == "location" and entry.value != IN_THIS_FILE]


def _follow_links(source: Source, link: Path) -> None:
    """A download cache keeps a model and its data as links into one other folder."""
    folder, entries = _real(link).parent, _locations(source.model)
    if all(isinstance(entry.value, str) and "\0" not in entry.value for entry in entries):
        files = [_real(link.parent / entry.value) for entry in entries]
        if files and all(file.is_relative_to(folder) for file in files):
            source.folder = folder
            for entry, file in zip(entries, files, strict=True):
                entry.value = file.relative_to(folder).as_posix()


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises on a loop of links


def open_model(given: ModelLike, runnable: bool = False) -> Source:
    """Only a `runnable` source holds a file's weights in its proto, which takes two more copies."""
    if isinstance(given, onnx.ModelProto):
        source, name = Source(given), "the model"
        refuse_deep_nesting(body_depth(given.graph), name)
    elif isinstance(given, str | os.PathLike):
        path = Path(given)
        source, name = _read(path, runnable), str(path)
        source.path = path.absolute()
        if path.is_symlink():
            _follow_links(source, path)
    else:
        raise QoptError(
            f"a model cannot be a {type(given).__name__}", "pass a path or an onnx.ModelProto"
        )
    if not source.model.graph.output or not source.model.opset_import:
        lacking = "opset" if source.model.graph.output else "graph with outputs"
        raise QoptError(f"{name} is not a complete ONNX model: it has no {lacking}", _EXPORT_AGAIN)
    return source


def _read(path: Path, runnable: bool) -> Source:
    try:
        if path.is_file() and path.stat().st_size >= 2**31:
            raise QoptError(f"{path} is over 2 GB, which no ONNX file is", "use external data")
        if path.is_char_device() or path.is_block_device():
            raise QoptError(f"{path} is a device", "give the path of a model")
        if path.is_file():
            data = np.fromfile(path, np.uint8)
        else:
            with path.open("rb") as pipe:
                data = np.frombuffer(pipe.read(2**31), np.uint8)
    except OSError as error:
        raise QoptError(f"cannot read {path}: {error.strerror}", "check the path") from None
    if not data.size:
        raise QoptError(f"{path} is empty", _EXPORT_AGAIN)
    for start, what, fix in _LOOKALIKES:
        if data[: len(start)].tobytes() == start:
            raise QoptError(f"{path} is {what}, not an ONNX model", fix)
    try:
        if runnable:
            return Source(onnx.ModelProto.FromString(data.data), path.absolute().parent)  # type: ignore[arg-type]
        return Source(parse_around_weights(data.data), path.absolute().parent, data)
    except DecodeError:
        refuse_deep_nesting(nesting_depth(data.data), str(path))
        raise QoptError(f"{path} is truncated or is not an ONNX model", _EXPORT_AGAIN) from None


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


class Weights:
    """Reads tensors, mapping each external file into memory once."""

    def __init__(
        self, folder: Path | None, contents: Array | None = None, mapped: set[str] | None = None
    ) -> None:
        self._folder = folder
        self._mapped = set() if mapped is None else mapped
        self._files: dict[str, Array] = {} if contents is None else {IN_THIS_FILE: contents}

    def array(self, tensor: onnx.TensorProto) -> Array:
        try:
            if min(tensor.dims[:], default=0) < 0:
                raise ValueError("a dimension is negative")
            if not is_external(tensor):
                return to_array(tensor)
            if is_plain(tensor.data_type):
                return self._bytes(tensor).view(numpy_dtype(tensor.data_type)).reshape(tensor.dims)
            inline = onnx.TensorProto()
            inline.CopyFrom(tensor)
            return to_array(self.embed(inline))
        except (ValueError, TypeError, KeyError) as error:
            raise QoptError(f"tensor {tensor.name!r} is damaged: {error}", _EXPORT_AGAIN) from None

    def dense(self, sparse: onnx.SparseTensorProto) -> Array:
        values, indices = self.array(sparse.values), self.array(sparse.indices)
        try:
            array = np.zeros(sparse.dims, values.dtype)
            array.flat[
                indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, array.shape)
            ] = values
        except (ValueError, IndexError, MemoryError) as error:
            name = sparse.values.name
            raise QoptError(f"tensor {name!r} is damaged: {error}", _EXPORT_AGAIN) from None
        return array

    def embed(self, tensor: onnx.TensorProto) -> onnx.TensorProto:
        if is_external(tensor):
            tensor.raw_data = self._bytes(tensor).tobytes()
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        return tensor

    def _bytes(self, tensor: onnx.TensorProto) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if location not in self._files:
            self._files[location] = self._map(location, tensor.name)
            self._mapped.add(location)
        data, start = self._files[location], int(entries.get("offset") or 0)
        if "length" in entries:
            length = int(entries["length"])
        elif is_plain(tensor.data_type):
            length = math.prod(tensor.dims) * numpy_dtype(tensor.data_type).itemsize
        else:
            length = data.size - start
        if start < 0 or length < 0 or start + length > data.size:
            if self._folder is not None:
                refuse_lfs_pointer(self._folder / location)
            raise QoptError(f"{location} is too short to hold {tensor.name!r}", _EXPORT_AGAIN)
        return data[start : start + length]

    def _map(self, location: str, name: str) -> Array:
        if self._folder is None:
            raise QoptError(
                f"the weights of {name!r} are in {location}, which was not loaded",
                "pass the model's path, or load it with its external data",
            )
        path = self._folder / location
        strays = Path(location).is_absolute() or ".." in Path(location).parts
        if strays or not _real(path).is_relative_to(_real(self._folder)):
            raise QoptError(
                f"the external data of {name!r} lies outside the model's folder: {location}",
                "save the model with its data beside it",
            )
        try:
            if not path.stat().st_size:
                return np.zeros(0, np.uint8)
            return map_file(path)
        except OSError as error:
            raise QoptError(
                f"cannot read the model's external data {path}: {error.strerror}",
                "copy that file along with the model",
            ) from None
