"""Layers that only pick and place elements. They work on codes and on anything else alike."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from qopt import kernels
from qopt.errors import QoptError
from qopt.graph.core import Array
from qopt.graph.runtime import evaluate
from qopt.graph.traits import RESHAPES
from qopt.kernels._copy import Copy
from qopt.qgraph.params import CODE_TYPES
from qopt.sim.layers.geometry import as_stored, image, image_order, pair, pool_padding
from qopt.sim.layers.lowering import Codes, Lowering
from qopt.sim.network import Layer
from qopt.sim.profiles.base import NoIntegerForm
from qopt.sim.program import CHANNELS_LAST, Assembler, Order, order_of, reshaped


def move(lowering: Lowering, layer: Layer) -> str:
    source, params = layer.nodes[0].reads[0], None
    if lowering.network.params_of(source) and all(tensor.params for tensor in layer.outputs):
        view, params = lowering.codes(source)
    else:
        view = lowering.plain(source)
    if layer.kind == "Pad":
        fill = layer.operands["constant_value"]
        if params is not None:
            # The value may lie outside the input's range, so the scale changes first.
            entries, params = lowering.profile.rescale(layer.output, params)
            view = lowering.steps.table(entries, view)
            fill = lowering.profile.quantize(fill, params)
        results = [_pad(lowering.steps, layer, view, fill)]
    elif layer.kind == "Split":
        results = _split(layer, view)
    else:
        results = [_MOVES[layer.kind](lowering, layer, view)]
    if [result.shape for result in results] != [tensor.shape for tensor in layer.outputs]:
        raise NoIntegerForm("NumPy and ONNX read its bounds differently")
    for tensor, result in zip(layer.outputs, results, strict=True):
        if params is None:
            lowering.define_plain(tensor, result)
        else:
            lowering.define_moved(tensor, Codes(result, params))
    return "move"


def concat(lowering: Lowering, layer: Layer) -> str:
    values, tensor, steps = layer.nodes[0].reads, layer.output, lowering.steps
    values = [value for value in values if 0 not in (value.shape or ())]
    coded = tensor.params is not None and all(map(lowering.network.params_of, values))
    if coded:
        views, all_params = zip(*map(lowering.codes, values), strict=True)
        tables, y = lowering.profile.concat(layer, all_params)
    else:
        views = tuple(map(lowering.plain, values))
    order = order_of(max(views, key=lambda view: view.size))
    out = steps.new(tensor.shape, y.dtype if coded else views[0].dtype, order)
    axis = layer.operands["axis"]
    parts = _cut(out, axis, [view.shape[axis] for view in views])
    if not coded:
        for view, part in zip(views, parts, strict=True):
            steps.copy(view, part)
        lowering.define_plain(tensor, out)
        return "move"
    for view, entries, part in zip(views, tables, parts, strict=True):
        steps.table(np.clip(entries, *lowering.profile.bounds(tensor, y)), view, part)
    lowering.define(tensor, out, y, bounded=True)
    return "integer"


def reshape(steps: Assembler, view: Array, shape: Sequence[int]) -> Array:
    if (result := reshaped(view, shape)) is not None:
        return result
    # An image is likely to meet a convolution next, so it is best copied straight to channels last.
    out = steps.new(shape, view.dtype, CHANNELS_LAST if len(shape) == 4 else None)
    if (target := reshaped(out, view.shape)) is None:
        return steps.arranged(view, whole=True).reshape(shape)
    steps.copy(view, target)
    return out


def padded(
    steps: Assembler,
    view: Array,
    shape: Sequence[int],
    places: Sequence[slice],
    fill: Any,
    order: Order,
) -> Array:
    copy = Copy()

    def kernel(x: Array, *, out: Array, threads: int) -> None:
        out.fill(np.ravel(fill)[0])
        copy(x, out=out[tuple(places)], threads=threads)

    out = steps.new(shape, view.dtype, order)
    steps.emit(kernel, [view], out)
    return out


def _along(axis: int, index: slice) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, index)


def _cut(view: Array, axis: int, sizes: Sequence[int]) -> list[Array]:
    return [view[_along(axis, slice(*ends))] for ends in pairwise(accumulate(sizes, initial=0))]


def _split(layer: Layer, view: Array) -> list[Array]:
    parts = _cut(view, layer.operands["axis"], layer.operands["split"])
    return [part for part, value in zip(parts, layer.nodes[0].outputs, strict=True) if value]


def _slice(lowering: Lowering, layer: Layer, view: Array) -> Array:
    names = "axes", "starts", "ends", "steps"
    for axis, *bounds in zip(*(layer.operands[name] for name in names), strict=True):
        view = view[_along(axis, slice(*bounds))]
    return view


def _taken(steps: Assembler, view: Array, indices: Array, axis: int) -> Array:
    if np.array_equal(indices, np.arange(view.shape[axis])):
        return view
    shape = [*view.shape[:axis], len(indices), *view.shape[axis + 1 :]]
    out = steps.new(shape, view.dtype, order_of(view))
    steps.emit(Copy(indices.astype(np.intp), axis), [view], out)
    return out


def _picked(steps: Assembler, view: Array, indices: Sequence[Array]) -> Array:
    """One list of positions for each axis. The inner axes go first, while there is less to move."""
    for axis in reversed(order_of(view)):
        view = _taken(steps, view, indices[axis], axis)
    return view


def _pad(steps: Assembler, layer: Layer, view: Array, fill: Any) -> Array:
    pads, mode = np.reshape(layer.operands["pads"], (2, -1)).T, layer.operands["mode"]
    cuts, pads = np.maximum(-pads, 0), np.maximum(pads, 0)
    view = view[tuple(slice(a, size - b) for (a, b), size in zip(cuts, view.shape, strict=True))]
    axes = list(zip(pads, view.shape, strict=True))
    if mode != "constant":
        return _picked(steps, view, [np.pad(np.arange(size), ends, mode) for ends, size in axes])
    places = [slice(before, before + size) for (before, _), size in axes]
    return padded(steps, view, layer.output.shape, places, fill, order_of(view))


def _tile(lowering: Lowering, layer: Layer, view: Array) -> Array:
    sizes = zip(view.shape, layer.output.shape, strict=True)
    return _picked(lowering.steps, view, [np.arange(new) % old for old, new in sizes])


def _nearest(lowering: Lowering, layer: Layer, view: Array) -> Array:
    """onnxruntime says which elements, by resizing their positions: there are many modes."""
    node, network, indices = layer.nodes[0], lowering.network, []
    settings = [value.const if value else None for value in node.inputs[1:]]
    for axis, size in enumerate(view.shape):
        positions = np.arange(size, dtype=np.float32).reshape(-1, *[1] * (view.ndim - axis - 1))
        given = [np.broadcast_to(positions, view.shape), *settings]
        resized = evaluate(node, given, network.graph.opset) if size > 1 else None
        if size > 1 and (resized is None or resized[0].shape != layer.output.shape):
            raise NoIntegerForm("only a float32 resize can be traced to its elements")
        line = tuple(slice(None) if other == axis else 0 for other in range(view.ndim))
        found = resized[0][line] if resized else np.zeros(layer.output.shape[axis])
        indices.append(found.astype(np.intp))
    return _picked(lowering.steps, view, indices)


def _gather(lowering: Lowering, layer: Layer, view: Array) -> Array:
    node, axis, size = layer.nodes[0], layer.operands["axis"], view.shape[layer.operands["axis"]]
    listed = node.reads[1].const
    if listed is not None and listed.ndim == 1 and ((-size <= listed) & (listed < size)).all():
        return _taken(lowering.steps, view, listed % size, axis % view.ndim)

    def kernel(x: Array, indices: Array, *, out: Array, threads: int) -> None:
        if (wrong := indices[(indices < -size) | (indices >= size)]).size:
            raise QoptError(
                f"{node!r} is given the index {wrong[0]}, and has {size} entries",
                "check the model's inputs",
            )
        np.take(x, indices, axis, out, mode="wrap")

    out = lowering.steps.new(layer.output.shape, view.dtype)
    inputs = [lowering.steps.arranged(view, whole=True), lowering.plain(node.reads[1])]
    lowering.steps.emit(kernel, inputs, out)
    return out


def _expand(lowering: Lowering, layer: Layer, view: Array) -> Array:
    out = lowering.steps.new(layer.output.shape, view.dtype)
    lowering.steps.copy(np.broadcast_to(view, out.shape), out)
    return out


def _max_pool(lowering: Lowering, layer: Layer, view: Array) -> Array:
    if view.dtype not in CODE_TYPES:
        raise NoIntegerForm("its input is not quantized")
    pool = kernels.MaxPool(
        pair(layer.operands["kernel_shape"]),
        dtype=view.dtype,
        stride=pair(layer.operands["strides"]),
        dilation=pair(layer.operands["dilations"]),
        padding=pool_padding(layer, view),
    )
    out = lowering.steps.new(layer.output.shape, view.dtype, image_order(view.ndim))
    lowering.steps.emit(pool, [image(lowering.steps, view)], as_stored(out))
    return out


def _shuffle(lowering: Lowering, layer: Layer, view: Array) -> Array:
    (batch, channels, height, width), block = view.shape, layer.operands["blocksize"]
    if layer.kind == "SpaceToDepth":
        shape, axes = (channels, height // block, block, width // block, block), (3, 5, 1, 2, 4)
    elif layer.operands["mode"] == "CRD":
        shape, axes = (-1, block, block, height, width), (1, 4, 2, 5, 3)
    else:
        shape, axes = (block, block, -1, height, width), (3, 4, 1, 5, 2)
    turned = reshape(lowering.steps, view, (batch, *shape)).transpose(0, *axes)
    return reshape(lowering.steps, turned, layer.output.shape)


def _reshape(lowering: Lowering, layer: Layer, view: Array) -> Array:
    return reshape(lowering.steps, view, layer.output.shape)


_MOVES: dict[str, Callable[[Lowering, Layer, Array], Array]] = {
    **dict.fromkeys([*RESHAPES, "Identity"], _reshape),
    "DepthToSpace": _shuffle,
    "Expand": _expand,
    "Gather": _gather,
    "MaxPool": _max_pool,
    "Resize": _nearest,
    "Slice": _slice,
    "SpaceToDepth": _shuffle,
    "Tile": _tile,
    "Transpose": lambda _, layer, view: view.transpose(layer.operands["perm"]),
}
