"""Follow the small tensors from which a model computes its shapes.

They may hold free dimensions, in an array of objects: the 3 in
Gather(Shape(x), 1) is known even while the batch is not.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from qopt.graph.core import Array, Node, Value
from qopt.graph.dims import Dim, Free, Shape, is_fixed, product
from qopt.graph.fold import is_foldable
from qopt.graph.protos import INDEX_TYPES, attribute_values, is_plain, numpy_dtype
from qopt.graph.runtime import evaluate

_MOST_ELEMENTS = 1024
_MOVES_FIRST_INPUT = ("Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Identity", "Split")


def _divide(a: Any, b: Any) -> Any:
    if isinstance(a, Free):
        return a // b
    if isinstance(b, Free) or not b:
        return Free.anonymous(f"{a!r}/{b!r}")
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": lambda a, b: 0 if a == b else a + b * -1,
    "Mul": operator.mul,
    "Div": _divide,
}


def known_data(value: Value) -> Array | None:
    data = value.known if value.const is None else value.const
    small = data is not None and data.size <= _MOST_ELEMENTS and is_plain(value.dtype)
    return data if small else None


def known_results(
    node: Node, types: list[tuple[int, Shape | None]], opset: int
) -> list[Array] | None:
    if node.kind in ("Shape", "Size"):
        return _measured(node)
    arrays: list[Any] = []
    for value in node.inputs:
        array = known_data(value) if value else None
        if value and array is None:
            return None
        arrays.append(array)
    small = all(is_fixed(s) and math.prod(s) <= _MOST_ELEMENTS for _, s in types)  # type: ignore[arg-type]
    if not small or not is_foldable(node) or not all(is_plain(dtype) for dtype, _ in types):
        return None
    if not any(array is not None and array.dtype == object for array in arrays):
        return evaluate(node, arrays, opset)
    dtype = types[0][0]
    if dtype not in INDEX_TYPES:
        return None
    if node.kind == "Cast":
        return [arrays[0]]
    if node.kind in _ARITHMETIC:
        pairs = np.broadcast(*(array.astype(object) for array in arrays))
        return [_dims([_ARITHMETIC[node.kind](a, b) for a, b in pairs], pairs.shape, dtype)]
    if node.kind == "Concat" or node.kind in _MOVES_FIRST_INPUT:
        return _moved(node, arrays, len(arrays) if node.kind == "Concat" else 1, dtype, opset)
    return None


def _measured(node: Node) -> list[Array] | None:
    shape = node.reads[0].shape
    if shape is None:
        return None
    if node.kind == "Size":
        return [_dims([product(shape)], (), onnx.TensorProto.INT64)]
    bounds = attribute_values(node)
    dims = list(shape[bounds.get("start") : bounds.get("end")])
    return [_dims(dims, (len(dims),), onnx.TensorProto.INT64)]


def _moved(node: Node, arrays: list[Any], moved: int, dtype: int, opset: int) -> list[Array] | None:
    """Run the node on the positions of the elements, then look the elements up."""
    if any(array is not None and array.dtype == object for array in arrays[moved:]):
        return None
    items: list[Dim] = []
    for index, array in enumerate(arrays[:moved]):
        positions = np.arange(len(items), len(items) + array.size, dtype=numpy_dtype(dtype))
        items += array.ravel().tolist()
        arrays[index] = positions.reshape(array.shape)
    results = evaluate(node, arrays, opset)
    return results and [_dims([items[i] for i in r.flat], r.shape, dtype) for r in results]


def _dims(items: list[Dim], shape: tuple[int, ...], dtype: int) -> Array:
    if is_fixed(items):
        return np.array(items, np.int64).astype(numpy_dtype(dtype)).reshape(shape)
    return np.array(items, object).reshape(shape)
