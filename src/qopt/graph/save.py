"""Turn a graph back into an ONNX model.

Weights are streamed from their arrays into the file, so saving copies none of
them. A model too large for one file gets a data file named for its content,
so that the old model stays whole until the new one is in its place.
"""

import glob
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx

from qopt.files import Chunk, Staging
from qopt.graph.core import Array, Graph, Value, dtype_code
from qopt.graph.dims import Free, Shape
from qopt.graph.mapping import release
from qopt.graph.protos import is_plain, node_proto, write_type
from qopt.graph.schemas import STANDARD_DOMAINS
from qopt.graph.wire import (
    GRAPH,
    INITIALIZER,
    NAME,
    RAW_DATA,
    field_head,
    point_outside,
    sized_field,
)

MOST_INLINE_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the nodes
IR_WITH_NODE_METADATA = 10
_SMALLEST_EXTERNAL = 1024
_ALIGNMENT = 4096
_SENT_AT_ONCE = 1 << 23  # bytes


def to_model(graph: Graph) -> onnx.ModelProto:
    model, weights = _skeleton(graph)
    for name, array in weights.items():
        model.graph.initializer.add().MergeFromString(b"".join(_tensor(name, array)))
    return model


def needs_external_data(graph: Graph) -> bool:
    arrays = [value.const for value in graph.values().values() if value.const is not None]
    return sum(array.nbytes for array in (*arrays, *graph.defaults.values())) > MOST_INLINE_BYTES


def save(graph: Graph, path: Path, stage: Staging) -> None:
    model, weights = _skeleton(graph)
    external = _write_external(weights, path, stage) if needs_external_data(graph) else {}
    body: list[Chunk] = [model.graph.SerializeToString()]
    for name, array in weights.items():
        body += sized_field(INITIALIZER, external.get(name) or _tensor(name, array))
    model.ClearField("graph")
    # The opsets go last, as protobuf would write them: a truncated file then lacks them.
    head = onnx.ModelProto()
    for field, value in model.ListFields():
        if field.number < GRAPH:
            setattr(head, field.name, value)
            model.ClearField(field.name)
    chunks = [head.SerializeToString(), *sized_field(GRAPH, body), model.SerializeToString()]
    with stage.open(path) as file:
        _write(file, chunks)


def _write(file: BinaryIO, chunks: Iterable[Chunk]) -> None:
    """The file will be synced, so the disk is set to work while the rest is still written."""
    sent = written = 0
    for chunk in chunks:
        written += file.write(chunk)
        if written - sent >= _SENT_AT_ONCE and hasattr(os, "posix_fadvise"):
            with suppress(OSError):  # it is only advice, on which Linux starts writing back
                os.posix_fadvise(file.fileno(), sent, written - sent, os.POSIX_FADV_DONTNEED)
            sent = written


def data_files_beside(path: Path) -> list[Path]:
    """The data files that `save` has written for any model of this name."""
    return sorted(path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 8}.data"))


def _raw(array: Array) -> memoryview:
    return array.ravel().view(np.uint8).data


def _described(name: str, array: Array) -> onnx.TensorProto:
    return onnx.TensorProto(name=name, data_type=dtype_code(array.dtype), dims=array.shape)


def _tensor(name: str, array: Array) -> list[Chunk]:
    if not is_plain(code := dtype_code(array.dtype)):
        return [onnx.numpy_helper.from_array(array, name).SerializeToString()]
    text, data = name.encode(), _raw(array)
    head = _tensor_type(code, array.shape) + field_head(NAME, len(text)) + text
    return [head + field_head(RAW_DATA, len(data)), data]


@lru_cache(maxsize=1024)
def _tensor_type(dtype: int, shape: tuple[int, ...]) -> bytes:
    return onnx.TensorProto(data_type=dtype, dims=shape).SerializeToString()


@lru_cache(maxsize=1024)
def _type(dtype: int, shape: Shape | None, other_type: bytes | None) -> onnx.TypeProto:
    proto = onnx.TypeProto()
    write_type(Value("", dtype, shape, other_type=other_type), proto, lambda dim: dim.name)
    return proto


def _write_external(
    weights: dict[str, Array], path: Path, stage: Staging
) -> dict[str, list[Chunk]]:
    large = {
        n: a for n, a in weights.items() if a.nbytes >= _SMALLEST_EXTERNAL and a.dtype != object
    }
    spans, offset, checksum = {}, 0, 0
    for name, data in zip(large, _streamed(large.values()), strict=True):
        spans[name] = (offset, len(data))
        offset, checksum = offset + len(data) + -len(data) % _ALIGNMENT, zlib.crc32(data, checksum)
    location = f"{path.name}.{checksum:08x}.data"
    with stage.open(path.with_name(location)) as file:
        padded = ((data, bytes(-len(data) % _ALIGNMENT)) for data in _streamed(large.values()))
        _write(file, chain.from_iterable(padded))
    tensors: dict[str, list[Chunk]] = {}
    for name, (start, length) in spans.items():
        tensor = _described(name, weights[name])
        point_outside(tensor, location, start, length)
        tensors[name] = [tensor.SerializeToString()]
    return tensors


def _streamed(arrays: Iterable[Array]) -> Iterator[Chunk]:
    """The bytes of each array. Of those that are mapped, one at a time is in memory."""
    for array in arrays:
        plain = is_plain(dtype_code(array.dtype))
        yield _raw(array) if plain else onnx.numpy_helper.from_array(array).raw_data
        release(array)


def _skeleton(graph: Graph) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The model without its initializers, and those in order of first use."""
    model = onnx.ModelProto()
    model.CopyFrom(graph.header)
    body, header = model.graph, graph.header.graph
    for field in ("input", "output", "value_info"):
        body.ClearField(field)
    body.name = body.name or "main"
    for given, declared, into in (
        (graph.inputs, header.input, body.input),
        (graph.outputs, header.output, body.output),
    ):
        stated = {info.name: info for info in declared}
        for value in given:
            _write_boundary(value, stated.get(value.name), into.add())
    weights = {v.name: graph.defaults[v.name] for v in graph.inputs if v.name in graph.defaults}
    nodes = graph.ordered()
    for node in nodes:
        proto = node_proto(node, body.node.add())
        if node.name:
            proto.name = node.name
        if node.extras:
            proto.MergeFromString(node.extras)
            if model.ir_version < IR_WITH_NODE_METADATA:
                proto.ClearField("metadata_props")
        if node.origin:
            proto.doc_string = str(node.origin)
        for value in node.reads:
            if value.const is not None:
                weights[value.name] = value.const
        for value in node.results:
            if not value.is_output and (value.dtype or value.other_type):
                kind = _type(value.dtype, value.shape, value.other_type)
                body.value_info.add(name=value.name, type=kind)
    weights.update((v.name, v.const) for v in graph.outputs if v.const is not None)
    standard = [entry for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    if not standard and any(not node.domain for node in nodes):
        standard = [model.opset_import.add(domain="")]
    for entry in standard:
        entry.version = graph.opset
    return model, weights


def _write_boundary(
    value: Value, stated: onnx.ValueInfoProto | None, into: onnx.ValueInfoProto
) -> None:
    """An input or output as it was declared, with whatever has become fixed filled in."""
    if stated is None or not stated.type.WhichOneof("value"):
        into.name = value.name
        write_type(value, into.type, lambda dim: dim.name)
        return
    into.CopyFrom(stated)
    if not value.dtype or not into.type.HasField("tensor_type"):
        return
    tensor = into.type.tensor_type
    tensor.elem_type = value.dtype
    if value.shape is None:
        return
    if not tensor.HasField("shape") or len(tensor.shape.dim) != len(value.shape):
        into.ClearField("type")
        write_type(value, into.type, lambda dim: dim.name)
        return
    for dim, size in zip(tensor.shape.dim, value.shape, strict=True):
        if not isinstance(size, Free):
            dim.dim_value = size
        elif dim.dim_value < 0:
            dim.ClearField("dim_value")
