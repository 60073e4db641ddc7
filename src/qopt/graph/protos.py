"""Small conversions between the graph's objects and ONNX's messages."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import onnx

from qopt.graph.core import PLAIN_TYPES, Array, Node, Value, dtype_code
from qopt.graph.dims import ANONYMOUS, Dim, Free


def _numpy_name(code: int, name: str) -> str:
    """As NumPy or ml_dtypes calls the type."""
    if code in PLAIN_TYPES:
        return PLAIN_TYPES[code].name
    name = re.sub(r"(?<=float\d)e", "_e", name.lower())
    return name + ("fnu" if name == "float8_e8m0" else "fn" * name.startswith(("float4", "float6")))


_DTYPE_NAMES = {
    code: _numpy_name(code, name) for name, code in onnx.TensorProto.DataType.items() if code
}
DTYPE_CODES = {name: code for code, name in _DTYPE_NAMES.items()}
FLOATS = frozenset(DTYPE_CODES[name] for name in ("float16", "float32", "float64", "bfloat16"))
INDEX_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
# The fields that hold a tensor's numbers, where they are not raw bytes.
_LISTED_IN: dict[int, str] = {
    onnx.TensorProto.FLOAT: "float_data",
    onnx.TensorProto.DOUBLE: "double_data",
    onnx.TensorProto.INT32: "int32_data",
    onnx.TensorProto.INT64: "int64_data",
}


def dtype_name(code: int) -> str:
    return _DTYPE_NAMES.get(code, "unknown")


def numpy_dtype(code: int) -> np.dtype[Any]:
    if code in PLAIN_TYPES:
        return PLAIN_TYPES[code]
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))


def is_plain(code: int) -> bool:
    """Whether NumPy itself has this type, laid out as in a model file."""
    return code in PLAIN_TYPES


def to_array(tensor: onnx.TensorProto) -> Array:
    """As onnx's, which loads ml_dtypes for any type; see startup.py."""
    dtype, field = PLAIN_TYPES.get(tensor.data_type), _LISTED_IN.get(tensor.data_type)
    if dtype is not None and not tensor.HasField("segment") and not tensor.data_location:
        if tensor.HasField("raw_data"):
            return np.frombuffer(tensor.raw_data, dtype).reshape(tensor.dims[:])
        if field:
            return np.array(getattr(tensor, field), dtype).reshape(tensor.dims[:])
    return onnx.numpy_helper.to_array(tensor)


def to_tensor(array: Array) -> onnx.TensorProto:
    if not is_plain(code := dtype_code(array.dtype)):
        return onnx.numpy_helper.from_array(array)
    return onnx.TensorProto(dims=array.shape, data_type=code, raw_data=array.tobytes())


def _decode(data: bytes) -> tuple[str, Any]:
    attribute = onnx.AttributeProto.FromString(data)
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    elif isinstance(value, onnx.TensorProto):
        value = to_array(value)
    elif attribute.type == attribute.STRINGS:
        value = [text.decode(errors="replace") for text in value]
    return attribute.name, value


_decode_small = lru_cache(maxsize=4096)(_decode)


def attribute_values(node: Node) -> dict[str, Any]:
    """The attributes as written. They are shared: do not change them."""
    return dict((_decode_small if len(data) < 512 else _decode)(data) for data in node.attributes)


def node_proto(node: Node, into: onnx.NodeProto | None = None) -> onnx.NodeProto:
    proto = onnx.NodeProto() if into is None else into
    proto.op_type = node.op
    if node.domain:
        proto.domain = node.domain
    proto.input.extend([value.name if value else "" for value in node.inputs])
    proto.output.extend([value.name if value else "" for value in node.outputs])
    for data in node.attributes:
        proto.attribute.add().MergeFromString(data)
    return proto


def write_type(value: Value, into: onnx.TypeProto, symbol: Callable[[Free], str | None]) -> None:
    if value.other_type is not None:
        into.MergeFromString(value.other_type)
    elif value.dtype:
        into.tensor_type.elem_type = value.dtype
        if value.shape is not None:
            shape = into.tensor_type.shape
            shape.SetInParent()
            for dim in value.shape:
                if isinstance(dim, Free):
                    shape.dim.add(dim_param=symbol(dim))
                else:
                    shape.dim.add(dim_value=dim)


def declared_value(info: onnx.ValueInfoProto) -> Value:
    value = Value(info.name)
    which = info.type.WhichOneof("value")
    if which == "tensor_type":
        tensor = info.type.tensor_type
        value.dtype = tensor.elem_type
        if tensor.HasField("shape"):
            value.shape = tuple(
                _declared_dim(dim, f"{info.name}:{axis}")
                for axis, dim in enumerate(tensor.shape.dim)
            )
    elif which is not None:
        value.other_type = info.type.SerializeToString()
    return value


def _declared_dim(dim: onnx.TensorShapeProto.Dimension, place: str) -> Dim:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    # Exporters write these for any free dimension, so two of them need not be equal.
    if dim.dim_param in ("", "-1", "None", "unk") or dim.dim_param.startswith(ANONYMOUS):
        return Free.anonymous(place)
    return Free((dim.dim_param,))


def bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.type == attribute.GRAPH:
            yield attribute.g
        elif attribute.type == attribute.GRAPHS:
            yield from attribute.graphs


def nested_graphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for body in bodies(node):
        yield body
        for inner in body.node:
            yield from nested_graphs(inner)


def with_nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those in their bodies at any depth."""
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from with_nested(body.node)


def defined_names(body: onnx.GraphProto) -> set[str]:
    names = {name for node in body.node for name in node.output}
    names.update([item.name for item in body.input], [item.name for item in body.initializer])
    return names | {sparse.values.name for sparse in body.sparse_initializer}


def captured_names(node: onnx.NodeProto) -> list[str]:
    """The outer tensors that the node's bodies read, at any depth."""
    captured: dict[str, None] = {}
    for body in bodies(node):
        local = defined_names(body) | {""}
        read = [name for inner in body.node for name in (*inner.input, *captured_names(inner))]
        read += [output.name for output in body.output]
        captured.update((name, None) for name in read if name not in local)
    return list(captured)
