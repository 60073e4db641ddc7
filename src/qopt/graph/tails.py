"""Tell which tail belongs to which model.

A cut writes the tail's checksum into the metadata of both parts. The model keeps it through
later rewrites and quantizing, so a tail is never paired by its file's name alone.
"""

import hashlib
from pathlib import Path

import numpy as np
import onnx
from msgspec import UNSET

from qopt.errors import QoptError
from qopt.graph.core import Graph
from qopt.graph.info import read_info, update_info
from qopt.graph.load import load
from qopt.graph.source import open_model


def tail_path(model: Path) -> Path:
    return model.with_name(f"{model.stem}.tail.onnx")


def pair(model: Graph, tail: Graph | None) -> None:
    """Without a new tail, a model keeps its earlier one, or records that it has none."""
    checksum = model.info.tail or None
    if tail is not None:
        checksum = _checksum(tail)
        update_info(tail.header, tail_checksum=checksum)
    update_info(model.header, tail=checksum)


def is_tail_of(model: onnx.ModelProto, tail: onnx.ModelProto) -> bool:
    info, checksum = read_info(model), read_info(tail).tail_checksum
    if checksum is None:
        # Release 118dd65 recorded only the target, and paired the two parts by their names.
        return info.target is not None and info.tail is UNSET
    return info.tail == checksum


def is_tail_of_another(model: onnx.ModelProto, tail: onnx.ModelProto) -> bool:
    """False where that cannot be told, as for a tail that the user made."""
    recorded = read_info(model).tail is not UNSET and read_info(tail).tail_checksum is not None
    return recorded and not is_tail_of(model, tail)


def is_stale_tail(file: Path, model: Graph) -> bool:
    """Whether the file is another model's tail, and still exactly what qopt cut off."""
    if file.is_symlink() or not file.is_file():
        return False
    try:
        tail = load(open_model(file))
        unchanged = tail.info.tail_checksum == _checksum(tail)
        return unchanged and not is_tail_of(model.header, tail.header)
    except QoptError:
        return False


def stray_tail(model: Path) -> Path | None:
    """The file that is named like this model's tail, if there is one and it is not that."""
    file = tail_path(model)
    if not file.is_file():
        return None
    try:
        return None if is_tail_of(open_model(model).model, open_model(file).model) else file
    except QoptError:
        return file


def _checksum(graph: Graph) -> str:
    """Of the nodes and weights, in whatever order a file holds them."""
    parts = [repr([value.name for value in graph.outputs]).encode()]
    for node in graph:
        names = [value and value.name for value in (*node.inputs, *node.outputs)]
        parts.append(repr((node.op, names, sorted(node.attributes))).encode())
    constants = {name: v.const for name, v in graph.values().items() if v.const is not None}
    for name, array in (constants | graph.defaults).items():
        content = repr(array.tolist()).encode() if array.dtype == np.object_ else array.tobytes()
        parts.append(name.encode() + hashlib.sha256(content).digest())
    return hashlib.sha256(b"".join(sorted(parts))).hexdigest()[:16]
