"""Change the types in which a model computes and is fed."""

from collections.abc import Collection

import numpy as np
import onnx

from qopt.errors import QoptError
from qopt.graph.build import Builder
from qopt.graph.core import Array, Graph, Value
from qopt.graph.protos import dtype_name, nested_graphs, node_proto, with_nested
from qopt.graph.splice import redirect

_FLOAT, _INT32, _INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32, onnx.TensorProto.INT64
_OTHER_FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE, onnx.TensorProto.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "stash_type", "precision")


def to_float32(graph: Graph) -> list[str]:
    found = set()
    for node in graph:
        if node.kind == "BitCast" or any(value.other_type for value in node.results):
            raise QoptError(f"--float32 cannot convert {node!r}", "export the model in float32")
        proto = node_proto(node)
        for body in nested_graphs(proto):
            for info in (*body.input, *body.output, *body.value_info):
                if info.type.tensor_type.elem_type in _OTHER_FLOATS:
                    info.type.tensor_type.elem_type = _FLOAT
            for tensor in body.initializer:
                _convert_tensor(tensor)
        for inner in with_nested([proto]):
            _convert_attributes(inner)
        graph.assign(node, attributes=tuple(a.SerializeToString() for a in proto.attribute))
    for value in graph.values().values():
        if value.dtype in _OTHER_FLOATS:
            found.add(dtype_name(value.dtype))
            const = None if value.const is None else _single(value.name, value.const)
            graph.assign(value, dtype=_FLOAT, const=const, known=None)
            if value.name in graph.defaults:
                graph.defaults[value.name] = _single(value.name, graph.defaults[value.name])
    return [f"converted {' and '.join(sorted(found))} to float32"] if found else []


def _single(name: str, array: Array) -> Array:
    with np.errstate(over="ignore"):
        result = array.astype(np.float32)
    if (np.isinf(result) & ~np.isinf(array)).any():
        raise QoptError(f"the constant {name!r} is too large for float32", "leave out --float32")
    if array.any() and not result.any():
        raise QoptError(f"the constant {name!r} is too small for float32", "leave out --float32")
    return result


def _convert_tensor(tensor: onnx.TensorProto) -> None:
    if tensor.data_type in _OTHER_FLOATS:
        array = _single(tensor.name, onnx.numpy_helper.to_array(tensor))
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def _convert_attributes(node: onnx.NodeProto) -> None:
    for attribute in node.attribute:
        if attribute.HasField("t"):
            _convert_tensor(attribute.t)
        elif attribute.name in _TYPE_ATTRIBUTES and attribute.i in _OTHER_FLOATS:
            attribute.i = _FLOAT


def replace_input(graph: Graph, old: Value, new: Value, restored: Value, builder: Builder) -> None:
    """Feed `new` in the place of `old`, whose readers get `restored`, built from `new`."""
    if old.is_output or any(old in reader.captures for reader in graph.readers(old)):
        raise QoptError(
            f"cannot change the input {old.name!r}: an output or a control-flow body names it",
            "pass it through an Identity first",
        )
    redirect(graph, old, restored)
    for node in builder.nodes:
        node.order = graph.order_near(None)
        node.name = graph.fresh_name(old.name, f"{node.op}_node")
        graph.add(node)
    new.is_input = True
    graph.inputs = tuple(new if value is old else value for value in graph.inputs)


def to_int32_inputs(graph: Graph, names: Collection[str]) -> list[str]:
    """Rules remove the Cast back to int64 wherever its readers take int32."""
    edits = []
    for old in graph.fed_inputs:
        if old.dtype == _INT64 and old.name in names:
            new, builder = Value(old.name, _INT32, old.shape), Builder(graph, old.name)
            replace_input(graph, old, new, builder.one("Cast", new, to="int64"), builder)
            edits.append(f"input {old.name!r} now takes int32")
    return edits
