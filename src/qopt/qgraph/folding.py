"""Compute all that follows from weights and input shapes, and infer every other shape anew.

Unlike the rewriter's folding, this goes through quantizers, since some tools quantize the
arithmetic that makes a Pad's sizes. A dequantized constant remembers its integers.
"""

from typing import Any

import numpy as np

from qopt.errors import QoptError
from qopt.graph.core import DEQUANTIZE, QUANTIZE, Array, Node
from qopt.graph.fold import is_pure
from qopt.graph.protos import FLOATS, attribute_values, dtype_name, numpy_dtype
from qopt.graph.runtime import evaluate
from qopt.graph.shapes import infer
from qopt.graph.traits import CONTRIB_ACTIVATIONS, RESHAPES
from qopt.qgraph.graph import QuantizedGraph
from qopt.qgraph.params import QuantizedArray
from qopt.qgraph.runner import FloatNodes

_NARROW_TYPES = {"int4": np.int8, "uint4": np.uint8, "int2": np.int8, "uint2": np.uint8}


def fold_constants(quantized: QuantizedGraph) -> None:
    """In place. An input with a default becomes a constant."""
    graph = quantized.graph
    for value in graph.inputs:
        if (default := graph.defaults.get(value.name)) is not None:
            value.const, value.shape = default, default.shape
    for node in graph.ordered():
        _infer(node, graph.opset)
        arrays = _evaluate(quantized, node)
        if not arrays or not all(isinstance(array, np.ndarray) for array in arrays):
            continue
        if source := node.reads and quantized.constants.get(node.reads[0]):
            moved = _moved(node, source, arrays[0].shape)
            quantized.constants.update({node.results[0]: moved} if moved else {})
        for value, array in zip(node.results, arrays, strict=True):
            value.const, value.shape = array, array.shape
            if (params := quantized.params.pop(value, None)) and value.dtype in FLOATS:
                codes = params.quantize(array)
                value.const = params.dequantize(codes).astype(array.dtype)
                constant = QuantizedArray.along(None, codes, params.arrays[0], params.zero_point)
                quantized.constants[value] = constant
        graph.remove(node)
    graph.journal.clear()


def _infer(node: Node, opset: int) -> None:
    node.memo.clear()
    if node.kind in CONTRIB_ACTIVATIONS:
        node.results[0].dtype, node.results[0].shape = node.reads[0].dtype, node.reads[0].shape
        return
    inferred = infer(node, opset)
    if isinstance(inferred, str):
        inferred = []
    # A declared shape may be stale, and the simulator trusts every shape that is left.
    for value in node.results:
        value.shape = None
    for value, facts in zip(node.results, inferred, strict=False):
        value.dtype, value.shape = facts.dtype or value.dtype, facts.shape
        # What the graph calls known has lost the integers of a dequantized constant.
        value.known = facts.known if node.kind in ("Shape", "Size") else None
    node.memo.clear()


def _evaluate(quantized: QuantizedGraph, node: Node) -> list[Any]:
    """The node's results, if they are constant."""
    results, graph = node.results, quantized.graph
    if all(value.known is not None and value.known.dtype != object for value in results):
        return [value.known for value in results]
    arrays = [value.const for value in node.reads if value.const is not None]
    if len(arrays) < len(node.reads):
        return []
    if node.kind == DEQUANTIZE and "int" in dtype_name(node.reads[0].dtype):
        constant = quantized.constants[results[0]] = _dequantized(node, arrays)
        return [constant.real.astype(numpy_dtype(results[0].dtype), copy=False)]
    if node.kind == QUANTIZE and dtype_name(results[0].dtype) in _NARROW_TYPES:
        return [_narrow_codes(node, arrays)]
    if not is_pure(node) and node.kind not in (QUANTIZE, DEQUANTIZE):
        return []
    given = [value.const if value else None for value in node.inputs]
    return evaluate(node, given, graph.opset) or FloatNodes(graph, [node], [], results)()


def _spread(node: Node, arrays: list[Array]) -> list[Array]:
    """The scale and the zero point, shaped to broadcast against the node's first input."""
    shape, attributes = arrays[0].shape, attribute_values(node)
    axis, block = attributes.get("axis", 1), attributes.get("block_size", 0)
    spread = []
    for array, dtype in zip([*arrays[1:], np.zeros(())], (np.float32, np.int64), strict=False):
        sizes = [1] * len(shape)
        if array.size > 1 and block:
            array = np.take(array, np.arange(shape[axis]) // block, axis)
            sizes = list(shape)
        elif array.size > 1:
            if not -len(shape) <= axis < len(shape) or array.size != shape[axis]:
                raise QoptError(
                    f"{node!r} has {array.size} scales for axis {axis} of {list(shape)}",
                    "quantize the model again; per-channel scales need opset 13",
                )
            sizes[axis] = -1
        spread.append(array.astype(dtype).reshape(sizes))
    return spread


def _dequantized(node: Node, arrays: list[Array]) -> QuantizedArray:
    name, (scale, zero) = dtype_name(node.reads[0].dtype), _spread(node, arrays)
    codes = arrays[0].astype(_NARROW_TYPES.get(name, name), copy=False)
    if codes.dtype == np.uint8 and (zero == 128).all():  # symmetric, as chips hold in int8
        return QuantizedArray(np.asarray(codes ^ 0x80).view(np.int8), scale, zero - 128)
    return QuantizedArray(codes, scale, zero)


def _narrow_codes(node: Node, arrays: list[Array]) -> Array:
    """onnxruntime cannot hand over arrays of fewer than 8 bits."""
    name, (scale, zero) = dtype_name(node.results[0].dtype), _spread(node, arrays)
    levels = 2 ** int(name[-1])
    low = 0 if name.startswith("u") else -levels // 2
    codes = np.clip(np.rint(arrays[0] / scale) + zero, low, low + levels - 1)
    return np.asarray(codes, np.int8).astype(numpy_dtype(node.results[0].dtype))


def _moved(node: Node, source: QuantizedArray, shape: tuple[int, ...]) -> QuantizedArray | None:
    """Weights keep their integers through a Transpose or a Reshape."""
    parts = source.codes, source.scale, source.zero_point
    if node.kind == "Transpose":
        order = attribute_values(node).get("perm")
        return QuantizedArray(*(part.transpose(order) for part in parts))
    if node.kind in RESHAPES | {"Identity"}:
        return QuantizedArray(*(np.broadcast_to(p, parts[0].shape).reshape(shape) for p in parts))
    return None
