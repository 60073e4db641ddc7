"""Just enough of protobuf's wire format to read and write weights without copying them."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError

from qopt.files import Chunk

GRAPH, INITIALIZER, NAME, RAW_DATA = 7, 5, 8, 9  # field numbers in onnx.proto
_FUNCTION, _FUNCTION_NODE, _NODE, _ATTRIBUTE, _BODY = 25, 7, 1, 5, 6
IN_THIS_FILE = "\0"  # as a location of external data; no real file can have this name
_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_SMALLEST_LEFT_IN_PLACE = 1 << 16


@lru_cache(maxsize=1024)
def field_head(number: int, size: int) -> bytes:
    """What stands before `size` bytes of a field."""
    head = [number << 3 | _SIZED]
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size])


def sized_field(number: int, chunks: list[Chunk]) -> list[Chunk]:
    return [field_head(number, sum(map(len, chunks))), *chunks]


class _Field(NamedTuple):
    start: int
    content: int
    end: int


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    if at < len(data) and data[at] < 0x80:
        return data[at], at + 1
    number = 0
    for index, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, at + index + 1
    raise DecodeError


def _large_fields(
    data: memoryview, number: int, at: int, end: int, least: int = _SMALLEST_LEFT_IN_PLACE
) -> Iterator[_Field]:
    while at < end:
        tag, content = _varint(data, at)
        if tag & 7 == _VARINT:
            after = _varint(data, content)[1]
        elif tag & 7 == _SIZED:
            size, content = _varint(data, content)
            after = content + size
        else:
            after = content + _FIXED_SIZES.get(tag & 7, end)
        if after > end or not tag >> 3:
            raise DecodeError
        if tag >> 3 == number and tag & 7 == _SIZED and after - content >= least:
            yield _Field(at, content, after)
        at = after


def parse_around_weights(data: memoryview) -> onnx.ModelProto:
    """The model, with its large initializers as external data that point into `data`."""
    model, model_done = onnx.ModelProto(), 0
    for graph in _large_fields(data, GRAPH, 0, len(data)):
        model.MergeFromString(bytes(data[model_done : graph.start]))
        model_done, done = graph.end, graph.content
        for field in _large_fields(data, INITIALIZER, graph.content, graph.end):
            for raw in list(_large_fields(data, RAW_DATA, field.content, field.end))[-1:]:
                model.graph.MergeFromString(bytes(data[done : field.start]))
                tensor, done = model.graph.initializer.add(), field.end
                around = bytes(data[field.content : raw.start]) + bytes(data[raw.end : field.end])
                tensor.MergeFromString(around)
                point_outside(tensor, IN_THIS_FILE, raw.content, raw.end - raw.content)
        model.graph.MergeFromString(bytes(data[done : graph.end]))
    model.MergeFromString(bytes(data[model_done:]))
    return model


def nesting_depth(data: memoryview) -> int:
    """How deep the bodies lie in a model that protobuf would not parse; 0 if it is damaged."""

    def inside(fields: list[_Field], *numbers: int) -> list[_Field]:
        for number in numbers:
            fields = [f for o in fields for f in _large_fields(data, number, o.content, o.end, 0)]
        return fields

    try:
        model, depth = [_Field(0, 0, len(data))], 0
        nodes = inside(model, GRAPH, _NODE) + inside(model, _FUNCTION, _FUNCTION_NODE)
        while nodes := inside(nodes, _ATTRIBUTE, _BODY, _NODE):
            depth += 1
    except DecodeError:
        return 0
    return depth


def point_outside(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.ClearField("external_data")
    for key, entry in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(entry))
