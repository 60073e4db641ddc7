"""Take a 16-bit input as two bytes a pixel, for a device that takes only uint8 images.

Each row becomes twice as long, low byte first, which is how a little-endian
frame already lies in memory. The model rebuilds the pixels in float32.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnx

from qopt.errors import QoptError, unknown_name
from qopt.graph.build import Builder
from qopt.graph.core import Array, Graph, Value
from qopt.graph.dims import show_shape
from qopt.graph.info import TwoBytesRecord, update_info
from qopt.graph.protos import dtype_name, is_plain, numpy_dtype
from qopt.graph.spelling import Unbuildable
from qopt.rewriter.edits.retype import replace_input
from qopt.rewriter.verify.reference import Bridge
from qopt.rewriter.verify.samples import InputSpec

_UINT8, _FLOAT = onnx.TensorProto.UINT8, onnx.TensorProto.FLOAT


def feed_as_two_bytes(graph: Graph, names: Sequence[str], bridges: dict[str, Bridge]) -> list[str]:
    """Edit the inputs, add to `bridges` how verification accounts for it, and say what was done."""
    recorded, edits = dict(graph.info.two_bytes), []
    inputs = {value.name: value for value in graph.fed_inputs}
    for name in names:
        if name not in inputs:
            raise unknown_name("input", name, inputs)
        if name in recorded:
            continue
        old, axis = inputs[name], _row_axis(inputs[name])
        try:
            new = _rebuild(graph, old, axis)
        except Unbuildable as problem:
            raise QoptError(f"--two-bytes needs {problem}", "export a later opset") from None
        bridges[name] = _bridge(old, new, bridges.get(name))
        recorded[name] = TwoBytesRecord(axis, old.dtype)
        edits.append(
            f"input {name!r} now takes 0 to 65,535 in two bytes a pixel, the low one first, "
            f"as uint8{show_shape(new.shape)}"
        )
    update_info(graph.header, two_bytes=recorded)
    return edits


def with_recorded_bytes(
    original: Graph, edited: Graph, earlier: Callable[[Graph, Graph], dict[str, Bridge]]
) -> dict[str, Bridge]:
    """The bridges of the `earlier` edits, behind those for inputs that became pairs of bytes."""
    had, has = original.info.two_bytes, edited.info.two_bytes
    olds = {
        new: before_two_bytes(new, has[new.name])
        for new in edited.inputs
        if new.name in has and new.name not in had
    }
    before = Graph(edited.header, edited.opset)
    before.inputs = tuple(olds.get(value, value) for value in edited.inputs)
    bridges = earlier(original, before)
    for new, old in olds.items():
        bridges[new.name] = _bridge(old, new, bridges.get(new.name))
    return bridges


def before_two_bytes(value: Value, record: TwoBytesRecord) -> Value:
    """The input as it was before it took pairs of bytes."""
    sizes = enumerate(value.shape or ())
    shape = tuple(size // 2 if axis == record.axis else size for axis, size in sizes)
    return replace(value, dtype=record.dtype, shape=shape)


def _row_axis(value: Value) -> int:
    """The last axis above 1, so that a one-channel image keeps one channel in either layout."""
    found = f"input {value.name!r} is {dtype_name(value.dtype)}{show_shape(value.shape)}"
    if not is_plain(value.dtype) or not np.can_cast(np.uint16, numpy_dtype(value.dtype)):
        fix = "add --float32" if "float" in dtype_name(value.dtype) else "name another input"
        raise QoptError(f"{found}, which cannot hold 16-bit pixels", fix)
    if not value.is_fixed or not value.shape:
        raise QoptError(found, "--two-bytes needs a tensor of a fixed shape; see --shape")
    return max((axis for axis, size in enumerate(value.shape) if size != 1), default=0)


def _rebuild(graph: Graph, old: Value, axis: int) -> Value:
    assert old.shape is not None
    shape = tuple(size * 2 if i == axis else size for i, size in enumerate(old.shape))
    new, builder = Value(old.name, _UINT8, shape, layout=old.layout), Builder(graph, old.name)
    floats = builder.one("Cast", new, to="float32")
    low, high = (
        builder.one("Slice", floats, starts=[first], ends=[shape[axis]], axes=[axis], steps=[2])
        for first in (0, 1)
    )
    pixels = restored = builder.one("Add", builder.one("Mul", high, 256), low)
    casts = [reader for reader in graph.readers(old) if reader.kind == "Cast"]
    if old.dtype != _FLOAT:
        restored = builder.one("Cast", pixels, to=dtype_name(old.dtype))
    replace_input(graph, old, new, restored, builder)
    # The model's own Cast to float needs no detour through a type that chips refuse.
    for cast in casts:
        if "float" in dtype_name(cast.results[0].dtype):
            graph.assign(cast, inputs=(pixels,))
    return new


def _bridge(old: Value, new: Value, then: Bridge | None) -> Bridge:
    assert old.shape is not None
    shape = old.shape

    def to_original(given: Array) -> Array:
        pixels = np.ascontiguousarray(given, np.uint8).reshape(-1).view("<u2")
        pixels = pixels.reshape(shape).astype(numpy_dtype(old.dtype))
        return then.to_original(pixels) if then else pixels

    spec = InputSpec(new.name, _UINT8, new.shape, pixels=True)
    return Bridge(spec, then.shape if then else shape, to_original)
