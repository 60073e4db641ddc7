"""Compute all that follows from weights and input shapes, so that every shape is a number.

Unlike the rewriter's folding, this goes through quantizers, since some tools quantize the
arithmetic that makes a Pad's sizes. A dequantized constant remembers its integers.
"""

from typing import Any

import numpy as np
import onnx

from qopt.errors import QoptError
from qopt.graph.core import DEQUANTIZE, QUANTIZE, Array, Graph, Node, Value
from qopt.graph.fold import is_pure
from qopt.graph.protos import attribute_values, dtype_name, numpy_dtype
from qopt.graph.runtime import evaluate
from qopt.graph.shapes import infer
from qopt.qgraph.params import CODE_TYPES, QuantizedArray, QuantParams
from qopt.sim.floats import FloatNodes

# onnxruntime's own versions take 16-bit types before opset 21.
QUANTIZERS = (QUANTIZE, f"com.microsoft.{QUANTIZE}")
DEQUANTIZERS = (DEQUANTIZE, f"com.microsoft.{DEQUANTIZE}")
CONTRIB_ACTIVATIONS = ("com.microsoft.Gelu", "com.microsoft.QuickGelu")
_RESHAPES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_NARROW_TYPES = {"int4": np.int8, "uint4": np.uint8, "int2": np.int8, "uint2": np.uint8}
_LARGEST_SETTING = 1024  # elements of a constant that may decide a shape


class Constants:
    """Settles the graph in place: it is the simulator's own copy."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.quantized: dict[Value, QuantizedArray] = {}
        for value in graph.inputs:
            if (default := graph.defaults.get(value.name)) is not None:
                value.const, value.shape = default, default.shape
        self.variable_nodes = [node for node in graph.ordered() if not self._settle(node)]

    def __contains__(self, value: Value) -> bool:
        return value.const is not None or value in self.quantized

    def real(self, value: Value) -> Array:
        if value.const is not None:
            return value.const
        return self.quantized[value].real.astype(numpy_dtype(value.dtype), copy=False)

    def coding_of(self, node: Node) -> QuantParams | None:
        """What a quantizer or dequantizer says, if that is one scale on 8 or 16 bits."""
        codes = node.results[0] if node.kind in QUANTIZERS else node.reads[0]
        if dtype_name(codes.dtype) not in map(str, CODE_TYPES):
            return None
        if not all(value in self and self.real(value).size == 1 for value in node.reads[1:]):
            return None
        scale, *zero = (self.real(value).item() for value in node.reads[1:])
        if not 0 < scale < np.inf:
            raise QoptError(
                f"{node!r} has the scale {scale}",
                "quantize the model again: its calibration met NaN, infinity or a constant tensor",
            )
        return QuantParams(numpy_dtype(codes.dtype), scale, int(zero[0]) if zero else 0)

    def _settle(self, node: Node) -> bool:
        """Give the node's results their types, and say whether they are constant."""
        self._infer(node)
        results = node.results
        if all(value.known is not None and value.known.dtype != object for value in results):
            arrays: list[Any] = [value.known for value in results]
        elif not all(value in self for value in node.reads):
            return False
        elif (quantized := self._dequantized(node)) is not None:
            self.quantized[results[0]] = quantized
            if quantized.codes.size <= _LARGEST_SETTING:
                results[0].const = self.real(results[0])
            return True
        elif node.kind in QUANTIZERS and dtype_name(results[0].dtype) in _NARROW_TYPES:
            arrays = [self._narrow_codes(node)]
        elif is_pure(node) or node.kind in QUANTIZERS + DEQUANTIZERS:
            given = [self.real(value) if value else None for value in node.inputs]
            arrays = (
                evaluate(node, given, self._graph.opset)
                or FloatNodes(self._graph, [node], [], results, self.real)()
            )
        else:
            return False
        if not all(isinstance(array, np.ndarray) for array in arrays):
            return False
        for value, array in zip(results, arrays, strict=True):
            value.const, value.shape = array, array.shape
        if (moved := self._moved(node)) is not None:
            self.quantized[results[0]] = moved
        return True

    def _infer(self, node: Node) -> None:
        node.memo.clear()
        if node.domain and node.kind in QUANTIZERS + DEQUANTIZERS + CONTRIB_ACTIVATIONS:
            typed = {QUANTIZE: node.reads[2:], DEQUANTIZE: node.reads[1:]}.get(node.op, node.reads)
            node.results[0].dtype = typed[0].dtype if typed else onnx.TensorProto.UINT8
            node.results[0].shape = node.reads[0].shape
            return
        inferred = infer(node, self._graph.opset)
        if isinstance(inferred, str):
            inferred = []
        # A declared shape may be stale, and the layers trust every shape that is left.
        for value in node.results:
            value.shape = None
        for value, facts in zip(node.results, inferred, strict=False):
            value.dtype, value.shape = facts.dtype or value.dtype, facts.shape
            # What the graph calls known has lost the integers of a dequantized constant.
            value.known = facts.known if node.kind in ("Shape", "Size") else None
        node.memo.clear()

    def _spread(self, node: Node) -> list[Array]:
        """The scale and the zero point, shaped to broadcast against the node's first input."""
        shape, attributes = self.real(node.reads[0]).shape, attribute_values(node)
        axis, block = attributes.get("axis", 1), attributes.get("block_size", 0)
        arrays = [self.real(value) for value in node.reads[1:]] + [np.zeros(())]
        spread = []
        for array, dtype in zip(arrays, (np.float32, np.int64), strict=False):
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

    def _dequantized(self, node: Node) -> QuantizedArray | None:
        name = dtype_name(node.reads[0].dtype) if node.kind in DEQUANTIZERS else ""
        if "int" not in name:
            return None
        codes = self.real(node.reads[0]).astype(_NARROW_TYPES.get(name, name), copy=False)
        scale, zero = self._spread(node)
        if codes.dtype == np.uint8 and (zero == 128).all():  # symmetric, as chips hold in int8
            return QuantizedArray(np.asarray(codes ^ 0x80).view(np.int8), scale, zero - 128)
        return QuantizedArray(codes, scale, zero)

    def _narrow_codes(self, node: Node) -> Array:
        """onnxruntime cannot hand over arrays of fewer than 8 bits."""
        name, (scale, zero) = dtype_name(node.results[0].dtype), self._spread(node)
        levels = 2 ** int(name[-1])
        low = 0 if name.startswith("u") else -levels // 2
        codes = np.clip(np.rint(self.real(node.reads[0]) / scale) + zero, low, low + levels - 1)
        return np.asarray(codes, np.int8).astype(numpy_dtype(node.results[0].dtype))

    def _moved(self, node: Node) -> QuantizedArray | None:
        """Weights keep their integers through a Transpose or a Reshape."""
        source = self.quantized.get(node.reads[0]) if node.reads else None
        if source is None:
            return None
        parts = source.codes, source.scale, source.zero_point
        if node.kind == "Transpose":
            return QuantizedArray(
                *(part.transpose(attribute_values(node).get("perm")) for part in parts)
            )
        if node.kind in _RESHAPES:
            shape = self.real(node.results[0]).shape
            return QuantizedArray(
                *(np.broadcast_to(p, parts[0].shape).reshape(shape) for p in parts)
            )
        return None
