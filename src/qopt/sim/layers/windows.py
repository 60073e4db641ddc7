"""Average and global pools, and bilinear resizes."""

from functools import partial

import numpy as np

from qopt.graph.core import Array
from qopt.qgraph.params import QuantParams
from qopt.sim.layers.geometry import (
    as_stored,
    image,
    image_order,
    padding,
    pair,
    planar,
    pool_padding,
)
from qopt.sim.layers.lowering import Codes, Lowering
from qopt.sim.network import Layer
from qopt.sim.profiles.base import Bilinear, NoIntegerForm, Window
from qopt.sim.program import Kernel

_BLOCK = 1 << 16  # sums that stay in the cache


def _emit(lowering: Lowering, layer: Layer, kernel: Kernel, view: Array, y: QuantParams) -> Array:
    out = lowering.steps.new(layer.output.shape, y.dtype, image_order(view.ndim))
    lowering.steps.emit(kernel, [image(lowering.steps, view)], as_stored(out))
    return out


def average_pool(lowering: Lowering, layer: Layer) -> str:
    (view, x), tensor = lowering.codes(layer.inputs[0]), lowering.coded_result(layer)
    operands, pads = layer.operands, pool_padding(layer, view)
    if any(dilation != 1 for dilation in operands["dilations"]):
        raise NoIntegerForm("its window is dilated")
    counted = padding(layer) if operands["count_include_pad"] else None
    window = Window(pair(operands["kernel_shape"]), pair(operands["strides"]), pads, counted)
    kernel, y = lowering.profile.average_pool(layer, x, window)
    lowering.define(tensor, _emit(lowering, layer, kernel, view, y), y)
    return "integer"


def global_average_pool(lowering: Lowering, layer: Layer) -> str:
    (view, x), tensor = lowering.codes(layer.inputs[0]), lowering.coded_result(layer)
    kernel, y = lowering.profile.global_pool(layer, x, planar(view).shape[2:])
    lowering.define(tensor, _emit(lowering, layer, kernel, view, y), y)
    return "integer"


def global_max_pool(lowering: Lowering, layer: Layer) -> str:
    (view, x), tensor = lowering.codes(layer.inputs[0]), lowering.coded_result(layer)
    lowering.define_moved(tensor, Codes(_emit(lowering, layer, _largest, view, x), x))
    return "integer"


def _largest(x: Array, *, out: Array, threads: int) -> None:
    x.max(axis=(1, 2), out=out, keepdims=True)


def bilinear(lowering: Lowering, layer: Layer) -> str:
    (view, x), tensor = lowering.codes(layer.nodes[0].reads[0]), lowering.coded_result(layer)
    operands, scales = layer.operands, layer.operands["scales"]
    if operands["mode"] != "linear" or operands["antialias"] or view.ndim != 4:
        raise NoIntegerForm("only nearest and bilinear resizes have an integer form")
    whole = not isinstance(scales, list) or np.allclose(
        np.multiply(scales, view.shape), tensor.shape
    )
    if (
        view.shape[:2] != tensor.shape[:2]
        or not whole
        or operands["keep_aspect_ratio_policy"] != "stretch"
    ):
        raise NoIntegerForm("it does not scale height and width to whole sizes")
    kernel = partial(
        _interpolate, lowering.profile.bilinear(layer, view.shape[2:], tensor.shape[2:])
    )
    lowering.define_moved(tensor, Codes(_emit(lowering, layer, kernel, view, x), x))
    return "integer"


def _interpolate(resize: Bilinear, x: Array, *, out: Array, threads: int) -> None:
    rows, columns, divide = resize
    dtype = np.int32 if x.itemsize == 1 else np.int64
    across, down = columns.weight.astype(dtype)[:, None], rows.weight.astype(dtype)[:, None, None]
    wide = x[:, :, columns.low] * (columns.unit - across) + x[:, :, columns.high] * across
    count = max(_BLOCK // out[:, 0].size, 1)
    for start in range(0, len(down), count):
        band = slice(start, start + count)
        sums = wide[:, rows.low[band]] * (rows.unit - down[band])
        sums += wide[:, rows.high[band]] * down[band]
        out[:, band] = divide(sums)
