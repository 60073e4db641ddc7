"""Layers with constant weights, each seen as one matrix for each of its groups."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from qopt.graph.core import Array, Graph, Node, Value
from qopt.graph.dims import is_fixed
from qopt.graph.operands import read
from qopt.graph.splice import set_constant
from qopt.graph.traits import CONVOLUTIONS, FLOAT, PRODUCTS


@dataclass(eq=False)
class WeightedLayer:
    node: Node
    operands: dict[str, Any]
    adder: Node | None  # the Add that gives a MatMul its bias

    @property
    def x(self) -> Value:
        return self.node.reads[0]

    @property
    def y(self) -> Value:
        return (self.adder or self.node).results[0]

    @property
    def axis(self) -> int:
        """Of the channels, in `x` and in `y`."""
        return 1 if self.node.kind in CONVOLUTIONS else len(self.x.shape or ()) - 1

    @property
    def output_axis(self) -> int:
        """Of the stored weights."""
        return int(self.node.kind != "Conv" and not self.operands.get("transB"))

    @property
    def weights(self) -> Array:
        """As [groups, outputs of a group, inputs of a group, taps]."""
        stored, groups = self.node.reads[1].const, self.operands.get("group", 1)
        assert stored is not None
        grouped = stored.reshape(groups, len(stored) // groups, stored.shape[1], -1)
        return grouped.swapaxes(1, 2) if self.output_axis else grouped

    def stored(self, weights: Array) -> Array:
        """The reverse of `weights`."""
        moved = weights.swapaxes(1, 2) if self.output_axis else weights
        return np.ascontiguousarray(moved).reshape(self.node.reads[1].shape)

    @property
    def bias_place(self) -> tuple[Node, int] | None:
        """The node and input that hold the bias, or could."""
        if self.adder:
            return self.adder, int(self.adder.reads[1].const is not None)
        return None if self.node.kind == "MatMul" else (self.node, 2)

    @property
    def bias_value(self) -> Value | None:
        node, index = self.bias_place or (self.node, 2)
        return node.inputs[index] if index < len(node.inputs) else None

    @property
    def bias(self) -> Array:
        """As [groups, outputs of a group]."""
        shape, value = self.weights.shape[:2], self.bias_value
        given = np.zeros(1) if value is None or value.const is None else value.const.reshape(-1)
        return np.broadcast_to(given, math.prod(shape)).reshape(shape).astype(np.float64)

    def stored_bias(self, bias: Array) -> Array:
        shape = self.bias_value.shape if self.bias_value else None
        return bias.reshape(*(shape or (1,))[:-1], -1)

    def replace(self, graph: Graph, weights: Array, bias: Array) -> None:
        set_constant(graph, self.node, 1, self.stored(weights).astype(np.float32))
        if self.bias_place and (self.bias_value or bias.any()):
            set_constant(graph, *self.bias_place, self.stored_bias(bias).astype(np.float32))

    @property
    def has_patches(self) -> bool:
        """Whether each result is the weights times a patch of `x` that we can take."""
        return self.node.kind != "ConvTranspose" and is_fixed(self.operands.get("pads", ()))

    def taps(self, sizes: tuple[int, ...]) -> list[Array]:
        """For each axis of a Conv's map, [position, tap]: the place read, inside the map or not."""
        parts = (self.operands[name] for name in ("kernel_shape", "strides", "dilations"))
        pads, places = self.operands["pads"], []
        for axis, (size, kernel, stride, dilation) in enumerate(zip(sizes, *parts, strict=True)):
            last = size + pads[axis + len(sizes)] - (kernel - 1) * dilation
            places.append(
                np.arange(-pads[axis], last, stride)[:, None] + np.arange(kernel) * dilation
            )
        return places

    def coverage(self) -> Array:
        """For each tap, the share of positions at which it reads the map and not the padding."""
        sizes: Any = (self.x.shape or ())[2:]
        if self.node.kind == "ConvTranspose":
            return np.full(self.weights.shape[3], 1 / math.prod(self.operands["strides"]))
        shares = np.ones(1)
        if self.node.kind == "Conv" and self.has_patches and is_fixed(sizes):
            for size, places in zip(sizes, self.taps(sizes), strict=True):
                shares = np.outer(shares, ((places >= 0) & (places < size)).mean(0)).ravel()
        return np.broadcast_to(shares, self.weights.shape[3])

    def patches(self, x: Array, most: int, random: np.random.Generator) -> Array:
        """A few of the patches that the weights meet in this input: [groups, rows, columns]."""
        groups, _, channels, _ = self.weights.shape
        if self.node.kind != "Conv":
            return x.reshape(-1, channels)[_some(x.size // channels, most, random)][None]
        batch, _, *sizes = x.shape
        places = self.taps(tuple(sizes))
        counts = [batch, *map(len, places)]
        image, *positions = np.unravel_index(_some(math.prod(counts), most, random), counts)
        flat, inside = np.zeros((len(image), 1), np.intp), np.ones((len(image), 1), bool)
        for size, along, position in zip(sizes, places, positions, strict=True):
            at = along[position][:, None]
            flat = (flat[:, :, None] * size + at.clip(0, size - 1)).reshape(len(image), -1)
            inside = (inside[:, :, None] & (at >= 0) & (at < size)).reshape(len(image), -1)
        maps = x.reshape(batch, groups * channels, -1).swapaxes(0, 1)
        taken = maps.reshape(len(maps), -1).take(flat + image[:, None] * maps.shape[2], 1) * inside
        taken = taken.reshape(groups, channels, len(image), -1).swapaxes(1, 2)
        return np.asarray(taken.reshape(groups, len(image), -1))


def _some(count: int, most: int, random: np.random.Generator) -> Array:
    return np.arange(count) if count <= most else np.sort(random.choice(count, most, replace=False))


def weighted_layer(graph: Graph, node: Node) -> WeightedLayer | None:
    """None for anything but a plain product of one variable with constant weights."""
    operands = read(node, graph.opset) if node.kind in PRODUCTS else None
    if operands is None:
        return None
    (x, weights, *biases), values = node.reads, operands.values
    if x.const is not None or x.dtype != FLOAT or not x.shape:
        return None
    if weights.const is None or not weights.const.size or any(b.const is None for b in biases):
        return None
    if node.kind in CONVOLUTIONS:
        return WeightedLayer(node, values, None)
    plain = values.get("alpha", 1) == values.get("beta", 1) == 1 and not values.get("transA")
    if weights.const.ndim != 2 or not plain or not all(map(_is_row, biases)):
        return None
    return WeightedLayer(node, values, bias_after(graph, node))


def bias_after(graph: Graph, node: Node) -> Node | None:
    """The Add that gives a MatMul its bias."""
    add = graph.sole_reader(node.results[0]) if node.kind == "MatMul" else None
    if add is None or add.kind != "Add" or add.results[0].shape != node.results[0].shape:
        return None
    return add if any(map(_is_row, add.reads)) else None


def _is_row(value: Value) -> bool:
    return value.const is not None and math.prod(value.const.shape[:-1]) == 1
