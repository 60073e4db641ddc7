"""Move an image's preprocessing into the model.

This only puts plain nodes in front of the model, in an order that lets the
ordinary rules fold them into the first Conv as far as that is exact.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx

from qopt.data.image_inputs import image_layout
from qopt.data.preprocessing import Preprocessing
from qopt.errors import QoptError
from qopt.graph.build import Builder
from qopt.graph.core import Array, Graph, Layout, Value
from qopt.graph.dims import show_shape
from qopt.graph.info import update_info
from qopt.graph.layout import channel_count
from qopt.graph.protos import FLOATS, dtype_name, numpy_dtype
from qopt.graph.spelling import Unbuildable
from qopt.rewriter.edits.retype import replace_input
from qopt.rewriter.verify.reference import Bridge
from qopt.rewriter.verify.samples import InputSpec

_TO_NCHW, _TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]


def fold_preprocessing(
    graph: Graph, steps: Mapping[str, Preprocessing], nhwc: bool, uint8: bool
) -> tuple[list[str], dict[str, Bridge]]:
    """Edit the inputs; return what was done, and how verification accounts for it."""
    recorded = dict(graph.info.preprocessing)
    edits, bridges = [], {}
    for old in [value for value in graph.inputs if value.name in steps]:
        step = steps[old.name]
        entry = step.folded_record(nhwc, uint8)
        if recorded.get(old.name) == entry:
            continue
        if old.name in graph.info.folded:
            raise QoptError(
                f"input {old.name!r} has preprocessing folded in, and would get it twice",
                "start again from the exported model",
            )
        try:
            new = _prepend(graph, old, step, nhwc, uint8)
        except Unbuildable as problem:
            raise QoptError(f"folding into {old.name!r} needs {problem}", "add --float32") from None
        bridges[old.name] = _bridge(step, old, new, nhwc)
        recorded[old.name] = entry
        edits.append(
            f"input {old.name!r} now takes pixels of 0 to 255, "
            f"as {dtype_name(new.dtype)}{show_shape(new.shape)}"
        )
    update_info(graph.header, preprocessing=recorded)
    return edits, bridges


def recorded_bridges(original: Graph, edited: Graph) -> dict[str, Bridge]:
    """For the inputs into which `edited` has preprocessing folded and `original` has not."""
    had, has = original.info.folded, edited.info.folded
    inputs, bridges = {value.name: value for value in original.inputs}, {}
    for new in edited.inputs:
        if new.name not in had and (record := has.get(new.name)):
            step = Preprocessing.of(record)
            bridges[new.name] = _bridge(step, inputs[new.name], new, bool(record.nhwc))
    return bridges


def _fed_order(old: Value, nhwc: bool) -> list[int]:
    """The old input's axes, in the order in which the new one has them."""
    axes, channels = range(len(old.shape or ())), image_layout(old).channels
    return sorted(axes, key=lambda axis: nhwc and axis == channels)


def _bridge(step: Preprocessing, old: Value, new: Value, nhwc: bool) -> Bridge:
    back = np.argsort(_fed_order(old, nhwc)).tolist()
    assert new.shape is not None
    spec = InputSpec(new.name, new.dtype, new.shape, pixels=True)
    return Bridge(spec, tuple(new.shape[axis] for axis in back), partial(_by_hand, step, old, back))


def _by_hand(step: Preprocessing, old: Value, back: list[int], pixels: Array) -> Array:
    """What the user's own code would have fed to the original."""
    prepared = step.apply(pixels.transpose(back), image_layout(old).channels)
    return prepared.astype(numpy_dtype(old.dtype))


def _prepend(graph: Graph, old: Value, step: Preprocessing, nhwc: bool, uint8: bool) -> Value:
    if old.dtype not in FLOATS or old.shape is None:
        raise QoptError(
            f"input {old.name!r} is {dtype_name(old.dtype)}{show_shape(old.shape)}",
            "preprocessing folds into a float input of a known rank",
        )
    layout, fed = image_layout(old), _fed_order(old, nhwc)
    dtype = onnx.TensorProto.UINT8 if uint8 else old.dtype
    new = Value(old.name, dtype, tuple(old.shape[axis] for axis in fed))
    new.layout = Layout(
        None if layout.channels is None else fed.index(layout.channels),
        tuple(map(fed.index, layout.spatial)),
    )
    builder = Builder(graph, old.name)
    x = builder.one("Cast", new, to=dtype_name(old.dtype)) if uint8 else new
    if fed != sorted(fed):
        x = builder.one("Transpose", x, perm=np.argsort(fed).tolist())
    # A model that takes NHWC turns it round at once; doing so here cancels that Transpose.
    turns = len(fed) == 4 and layout.channels == 3
    if turns:
        x = builder.one("Transpose", x, perm=_TO_NCHW)
    axis = 1 if turns else layout.channels or 0
    along = [-1 if other == axis else 1 for other in range(len(fed))]
    order, mean, std = step.per_channel(old.name, channel_count(old, layout))
    if mean.any():
        x = builder.one("Add", x, -mean[np.argsort(order)].reshape(along))
    if step.swap_rb:
        x = builder.one("Gather", x, order, axis=axis)
    if (std != 1).any():
        x = builder.one("Mul", x, 1 / std.reshape(along))
    if turns:
        x = builder.one("Transpose", x, perm=_TO_NHWC)
    replace_input(graph, old, new, x, builder)
    return new
