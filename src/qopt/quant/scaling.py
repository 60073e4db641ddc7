"""Find the channels that can be rescaled without changing a model's results, and rescale them.

Each channel of each tensor has the number of its factor. Channels that must move together, as
those of an Add's inputs, share one; factor 0 is always 1.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from qopt.graph.core import Array, Node, Value
from qopt.graph.operands import read
from qopt.graph.runtime import evaluate
from qopt.graph.splice import set_constant
from qopt.graph.traits import POOLS, RESHAPES, is_activation, variables
from qopt.qgraph.weighted import WeightedLayer
from qopt.quant.channels import carried_axis
from qopt.quant.gates import GatedActivation
from qopt.quant.placement import Placement
from qopt.quant.statistics import Statistics

# f(s x) = s f(x) for any positive s, where they keep the channels apart.
_HOMOGENEOUS = RESHAPES | {
    *("Abs", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Identity", "LeakyRelu"),
    *("MaxPool", "Neg", "PRelu", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Relu"),
    *("Resize", "Transpose", "Clip", "Pad", "Slice"),
}


@dataclass
class Multiplier:
    """A constant with a number for each channel, which turns one set of factors into another."""

    node: Node
    index: int
    source: Value | None  # None where the input is normalized first


@dataclass
class FactorMap:
    numbers: dict[Value, Array]
    count: int = 1
    layers: list[WeightedLayer] = field(default_factory=list)
    multipliers: list[Multiplier] = field(default_factory=list)
    shifts: list[tuple[Node, int]] = field(default_factory=list)
    ceilings: list[tuple[Value, float]] = field(default_factory=list)  # results of Clip(0, top)


class _Finder:
    def __init__(
        self, placement: Placement, statistics: Statistics, gated: Collection[GatedActivation]
    ) -> None:
        self._gated = {activation.last: activation for activation in gated}
        opened = {node for activation in gated for node in activation.first}
        self._placement, self._graph = placement, placement.graph
        self._layers = {layer.node: layer for layer in placement.weighted}
        self._adders = {layer.adder: layer for layer in placement.weighted if layer.adder}
        self.found = FactorMap({v: np.zeros(len(c.low), np.intp) for v, c in statistics.items()})
        self._ties: list[tuple[Array, Array]] = []
        for node in placement.nodes:
            if node.kind not in ("Shape", "Size") and node not in opened and not self._follow(node):
                self._fix(*node.reads)
        self._fix(*self._graph.outputs, *placement.masked)
        self._merge()

    def _fix(self, *values: Value) -> None:
        numbers = (self.found.numbers[value] for value in values if value in self.found.numbers)
        self._ties += [(own, np.zeros_like(own)) for own in numbers]

    def _fresh(self, value: Value) -> None:
        size = len(self.found.numbers[value])
        self.found.numbers[value] = np.arange(self.found.count, self.found.count + size)
        self.found.count += size

    def _follow(self, node: Node) -> bool:
        """Number the node's result, if factors can pass it."""
        found, axes, result = self.found, self._placement.axes, node.results[0]
        if node not in self._placement.layer_of or result not in found.numbers:
            return False
        if node.kind in ("Split", "Slice") and self._follow_channels(node):
            return True
        if len(node.results) > 1:
            return False
        if layer := self._layers.get(node):
            if axes.get(layer.x) != layer.axis:
                self._fix(layer.x)
            if axes.get(result) == layer.axis:
                self._fresh(result)
            found.layers.append(layer)
            return True
        if node in self._adders:
            found.numbers[result] = found.numbers[self._adders[node].node.results[0]]
            return True
        inputs, axis = variables(node), axes.get(result)
        operands = read(node, self._graph.opset)
        if not inputs or axis is None or operands is None or not result.shape:
            return False
        constants = [i for i, value in enumerate(node.inputs) if value and not is_activation(value)]
        if node.kind == "LayerNormalization":
            along = operands.values["axis"] == axis == len(result.shape) - 1
            if (
                not along
                or not all(self._is_per_channel(node, i) for i in constants)
                or len(inputs) > 1
            ):
                return False
            self._fix(inputs[0])
            self._fresh(result)
            found.multipliers.append(Multiplier(node, 1, None))
            found.shifts += [(node, index) for index in constants[1:]]
            return True
        if node in self._gated:
            self._fix(*(gate for gate in inputs if gate is not self._gated[node].x))
            inputs = [self._gated[node].x]
        elif node.kind == "Mul" and len(set(inputs)) == 2:
            # As in squeeze-and-excitation: the factors of one input pass, and the other has none.
            gate = min(inputs, key=lambda value: bool(found.numbers[value].any()))
            inputs.remove(gate)
            self._fix(gate)
        if not all(
            v in axes and carried_axis(self._graph, node, v, axes[v]) == axis for v in inputs
        ):
            return False
        numbers = [found.numbers[value] for value in inputs]
        if node.kind == "Concat" and not constants and operands.values["axis"] == axis:
            found.numbers[result] = np.concatenate(numbers)
            return True
        if any(len(own) != len(found.numbers[result]) for own in numbers):
            return False
        if node.kind == "Mul" and constants and self._is_per_channel(node, constants[0]):
            self._fresh(result)
            found.multipliers.append(Multiplier(node, constants[0], inputs[0]))
            return True
        if node.kind in ("Add", "Sub") and constants and self._is_per_channel(node, constants[0]):
            found.shifts.append((node, constants[0]))
        elif node.kind in ("Add", "Sub", "Sum", "Max", "Min", "Concat") and not constants:
            self._ties += [(numbers[0], other) for other in numbers[1:]]
        elif node.kind == "Mul" or node in self._gated:
            if len(inputs) > 1:  # a square
                return False
        elif inputs != node.reads[:1] or not self._is_homogeneous(node, operands.values, axis):
            return False
        found.numbers[result] = numbers[0]
        return True

    def _follow_channels(self, node: Node) -> bool:
        """For a node that takes some of its input's channels."""
        x, axes = node.reads[0], self._placement.axes
        if x not in axes or any(axes.get(result) != axes[x] for result in node.results):
            return False
        along = [-1 if axis == axes[x] else 1 for axis in range(len(x.shape or ()))]
        numbers = self.found.numbers[x]
        if not x.is_fixed or any(value.const is None for value in node.reads[1:]):
            return False
        places = np.arange(len(numbers), dtype=np.float32).reshape(along)
        others = [value.const if value else None for value in node.inputs[1:]]
        shape = tuple(map(int, x.shape or ()))
        parts = evaluate(node, [np.broadcast_to(places, shape), *others], self._graph.opset)
        if parts is None or not all(part.size for part in parts):
            return False
        for result, part in zip(node.results, parts, strict=True):
            taken = np.moveaxis(part, axes[x], 0).reshape(part.shape[axes[x]], -1)[:, 0]
            self.found.numbers[result] = numbers[taken.astype(np.intp)]
        return True

    def _is_per_channel(self, node: Node, index: int) -> bool:
        constant, result = node.inputs[index], node.results[0]
        if constant is None or constant.const is None or result.shape is None:
            return False
        sizes = (1,) * (len(result.shape) - constant.const.ndim) + constant.const.shape
        return bool(
            constant.const.size
            == sizes[self._placement.axes[result]]
            == len(self.found.numbers[result])
        )

    def _is_homogeneous(self, node: Node, operands: dict[str, object], axis: int) -> bool:
        if node.kind not in _HOMOGENEOUS or any(value.const is None for value in node.reads[1:]):
            return False
        if node.kind == "Clip":
            if operands["min"] != 0 or not isinstance(top := operands["max"] or math.inf, float):
                return False
            self.found.ceilings.append((node.results[0], top))
        if node.kind == "Pad" and isinstance(pads := operands["pads"], list):
            return not (operands["constant_value"] or pads[axis] or pads[axis + len(pads) // 2])
        if node.kind == "Slice":
            return isinstance(axes := operands["axes"], list) and axis not in axes
        if node.kind == "Resize":
            return operands["roi"] is None and axis == 1
        return node.kind not in POOLS or axis == 1

    def _merge(self) -> None:
        """Give tied factors the least of their numbers."""
        least = np.arange(self.found.count)
        a, b = (
            np.concatenate([pair[side] for pair in self._ties] or [least[:1]]) for side in (0, 1)
        )
        while (least[a] != least[b]).any():
            lower = np.minimum(least[a], least[b])
            np.minimum.at(least, np.concatenate([a, b]), np.concatenate([lower, lower]))
            least = least[least]
        self.found.numbers = {value: least[own] for value, own in self.found.numbers.items()}


def factor_map(
    placement: Placement, statistics: Statistics, gated: Collection[GatedActivation]
) -> FactorMap:
    """Factors also pass the `gated` activations, whose gates the caller must then open."""
    return _Finder(placement, statistics, gated).found


def sides(placement: Placement, scalable: FactorMap, layer: WeightedLayer) -> tuple[Array, Array]:
    """The numbers of a layer's outputs and inputs, each as [groups, channels of a group]."""
    groups, outputs, inputs, _ = layer.weights.shape
    own = [
        scalable.numbers[value]
        if placement.axes.get(value) == layer.axis
        else np.zeros(groups * size, np.intp)
        for value, size in ((layer.node.results[0], outputs), (layer.x, inputs))
    ]
    return own[0].reshape(groups, -1), own[1].reshape(groups, -1)


def rescale(placement: Placement, scalable: FactorMap, factors: Array) -> None:
    graph = placement.graph
    for layer in scalable.layers:
        after, before = (factors[numbers] for numbers in sides(placement, scalable, layer))
        if (after != 1).any() or (before != 1).any():
            gain = (after[:, :, None] / before[:, None, :]).astype(np.float32)
            layer.replace(graph, layer.weights * gain[..., None], layer.bias * after)
    changes = [(m.node, m.index, m.source) for m in scalable.multipliers]
    for node, index, source in changes + [(*place, None) for place in scalable.shifts]:
        ratio = factors[scalable.numbers[node.results[0]]]
        ratio = ratio / factors[scalable.numbers[source]] if source else ratio
        old = node.inputs[index]
        assert old is not None
        assert old.const is not None
        if (ratio != 1).any():
            set_constant(
                graph, node, index, (old.const * ratio.reshape(old.const.shape)).astype(np.float32)
            )
    graph.journal.clear()
