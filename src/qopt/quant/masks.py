"""Find the values that stand for "ignore this", and keep them out of the quantized ranges.

A mask is a value far from the data, on its way to an operator that is flat out there: a Softmax, a
Sigmoid or a maximum. The graph says which tensors can carry one, and calibration which of them do.
Each mask is then brought as near to the data as leaves the results unchanged, whatever its size.
"""

import math
from collections.abc import Mapping

import numpy as np

from qopt.graph.build import Builder
from qopt.graph.core import Array, Graph, Node, Value
from qopt.graph.operands import read
from qopt.graph.origin import Origin
from qopt.graph.splice import set_constant, set_input
from qopt.graph.traits import COMPARISONS, ELEMENTWISE, FLOAT, JOINS, MOVES, is_activation
from qopt.qgraph.weighted import weighted_layer
from qopt.quant.insertion import append_to_layer
from qopt.quant.statistics import Statistics

Side = int
BELOW, ABOVE = -1, 1

_SOFTMAX_MARGIN = 12.0  # below the least score, where a masked one still vanishes in 16 bits
_FLAT_FROM: dict[str, dict[Side, float]] = {
    "Sigmoid": {BELOW: 12.0, ABOVE: 12.0},
    "Tanh": {BELOW: 6.0, ABOVE: 6.0},
    "Exp": {BELOW: 16.0},
    "Softplus": {BELOW: 16.0},
    "Relu": {BELOW: 0.0},
}
# These ignore the side wherever a less extreme value stands beside it.
_PREFERS_OTHERS = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "ReduceLogSumExp", "ArgMax", "TopK"), BELOW),
    **dict.fromkeys(("ReduceMax", "MaxPool", "GlobalMaxPool"), BELOW),
    **dict.fromkeys(("ReduceMin", "ArgMin"), ABOVE),
}
_SUMS = ("Add", "Sub", "Sum")
_PASSES = MOVES | JOINS | {*_SUMS, "Cast", "LogSoftmax", "Neg", "Trilu", "Where"}
_LEAST_LEVEL = 16.0  # a smaller mask costs a range too little to matter
_LEAST_RATIO = 4.0  # of a mask to the other values of its tensor
_MOST_OFFSET = 256.0
_SURE_LEVEL = 1000.0  # no trained value stands alone so far out
_HIGHEST_LEVEL = 1e30


class Masks:
    """The tensors of a graph that can carry a mask."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._nodes = graph, graph.ordered()
        self._flat: dict[Value, set[Side]] = {}
        for node in reversed(self._nodes):
            for value in node.results:
                self._flat[value] = self._flat_sides(value)
        self._flat |= {value: self._flat_sides(value) for value in graph.inputs}
        # A mask is made from inputs, flags and constants, and never by a layer.
        self._uncomputed = set(graph.inputs)
        self._constant_levels: dict[Value, dict[Side, float]] = {}
        self.carriers = {value for value in graph.inputs if self._flat[value]}
        for node in self._nodes:
            self._follow(node)
        self._applied = set[Value]()  # those that later meet data, or an operator that ignores them
        for node in reversed(self._nodes):
            meets_data = node.kind in (*_SUMS, "Where") and node.results[0] not in self._uncomputed
            if meets_data or self._ignored_sides(node) or node.results[0] in self._applied:
                self._applied.update(node.reads)
        self._seen_levels: dict[Value, dict[Side, float]] = {}

    def lift_out_of_biases(self) -> None:
        """Give a mask of whole channels an Add of its own, where it was merged into a layer."""
        graph = self._graph
        for layer in filter(None, (weighted_layer(graph, node) for node in self._nodes)):
            bias = layer.bias
            is_mask = np.isinf(bias)
            for side, level in _levels(bias, False).items():
                if level >= _SURE_LEVEL and side in self._flat[layer.y]:
                    is_mask |= bias * side >= level
            if is_mask.any():
                layer.replace(graph, layer.weights, np.where(is_mask, 0, bias))
                append_to_layer(graph, layer, "Add", np.where(is_mask, bias, 0), ("open", "mask"))

    def _flat_sides(self, value: Value) -> set[Side]:
        """The sides on which no reader computes with the tensor's size."""
        sides = {BELOW, ABOVE} if is_activation(value) else set()
        for node in self._graph.readers(value):
            if not _only_inspects(node):
                slope, later = _slope(node, value), self._flat.get(node.results[0], set())
                passed = {side * int(np.sign(slope)) for side in later} if slope else set()
                sides &= passed | self._ignored_sides(node)
        return sides

    def _ignored_sides(self, node: Node) -> set[Side]:
        if node.kind == "TopK" and (operands := read(node, self._graph.opset)):
            return {BELOW if operands.values["largest"] else ABOVE}
        if node.kind in _PREFERS_OTHERS:
            return {_PREFERS_OTHERS[node.kind]}
        return set(_FLAT_FROM.get(node.kind, ()))

    def _follow(self, node: Node) -> None:
        variables = [value for value in node.reads if is_activation(value)]
        simple = node.kind in _PASSES | ELEMENTWISE and not node.kind.startswith("Gather")
        for result in node.results:
            if simple and self._uncomputed.issuperset(variables):
                self._uncomputed.add(result)
            if not self._flat[result]:
                continue
            for value in node.reads:
                if value.const is not None and (slope := _slope(node, value)):
                    # All of an added constant may be far out: that is an offset, and no mask.
                    levels = _levels(value.const * np.float32(slope), node.kind not in _SUMS)
                    self._constant_levels.setdefault(result, {}).update(levels)
            inherits = any(v in self.carriers and _slope(node, v) for v in variables)
            if inherits or result in self._uncomputed or self._constant_levels.get(result):
                self.carriers.add(result)

    def without_mask(self, value: Value, array: Array) -> tuple[Array, bool]:
        """The array with 0 for each masked value, and whether it has any.

        Tensors must come in the graph's order, one input after the other.
        """
        self._seen_levels[value], masked = {}, False
        for side, level in self._expected_levels(value, array).items():
            distance = array * side
            hidden = distance >= 0.6 * level
            # It is no mask if the data come near its level, or if whole rows merely lie lower.
            is_near = (~hidden & (distance > 0.4 * level)).any()
            is_offset = level < _MOST_OFFSET and np.atleast_1d(hidden).all(-1).any()
            if hidden.any() and not is_near and not is_offset:
                array, masked = np.where(hidden, np.float32(0), array), True
                self._seen_levels[value][side] = level
        return array, masked

    def _expected_levels(self, value: Value, array: Array) -> dict[Side, float]:
        levels = dict(self._constant_levels.get(value, {}))
        for source in value.producer.reads if value.producer else ():
            slope = _slope(value.producer, source) if value.producer else 0
            for side, level in self._seen_levels.get(source, {}).items() if slope else ():
                side, level = side * int(np.sign(slope)), level * abs(slope)
                levels[side] = min(level, levels.get(side, math.inf))
        if value in self._uncomputed and value in self._applied:
            levels = _levels(array, False) | levels
        return {side: level for side, level in levels.items() if side in self._flat[value]}

    def soften(self, statistics: Statistics) -> tuple[dict[Value, tuple[float, float]], set[Node]]:
        """Bring each mask near the data, in the graph.

        Returns the range that each masked tensor needs, and the nodes that must stay in float
        because a mask's true size is looked at, or because it cannot be changed where it is made.
        """
        masked = {v for v in self.carriers if v in statistics and statistics[v].masked}
        exact, guards = self._needed_exactly(masked, statistics)
        ranges: dict[Value, tuple[float, float]] = {}
        for node in reversed(self._nodes):
            if node in guards or not exact.isdisjoint(node.results) or _only_inspects(node):
                continue
            for index, value in enumerate(node.inputs):
                if value in masked:
                    low, high = self._needed_range(node, value, statistics, ranges)
                    if value in exact:
                        clipped = self._clip(node, index, low, high)
                        statistics[clipped], value = statistics[value], clipped
                    known = ranges.get(value, (low, high))
                    ranges[value] = min(low, known[0]), max(high, known[1])
                elif value and value.const is not None and node.results[0] in ranges:
                    self._soften_constant(node, index, statistics, ranges)
        self._graph.journal.clear()
        return ranges, guards | {value.producer for value in exact if value.producer}

    def _needed_exactly(
        self, masked: set[Value], statistics: Statistics
    ) -> tuple[set[Value], set[Node]]:
        """The masked tensors that keep their values, and the Softmaxes whose NaN is looked for."""
        graph, exact, guards = self._graph, set[Value](), set[Node]()
        for node in reversed(self._nodes):
            reads = masked.intersection(node.reads)
            if node.kind == "Softmax" and any(n.kind == "IsNaN" for n in graph.consumers(node)):
                guards.update([node] if reads else [])
            exact.update(v for v in node.results if v in masked and v.is_output)
            if (
                node.results[0] in masked
                and not reads
                and not _has_mask_to_soften(node, statistics)
            ):
                exact.add(node.results[0])
            if node in guards or _compares(node) or not exact.isdisjoint(node.results):
                exact.update(reads)
        return exact | masked.intersection(graph.inputs), guards

    def _needed_range(
        self,
        node: Node,
        value: Value,
        statistics: Statistics,
        ranges: Mapping[Value, tuple[float, float]],
    ) -> tuple[float, float]:
        """The range outside which this node's results no longer depend on the tensor."""
        low, high = _ends(value, statistics, {})
        ends = {BELOW: -low, ABOVE: high}
        result, slope = node.results[0], _slope(node, value)
        for side in self._flat.get(value, (BELOW, ABOVE)):
            needs = [ends[side], _FLAT_FROM.get(node.kind, {}).get(side, 0.0)]
            if node.kind in ("Softmax", "LogSoftmax", "ReduceLogSumExp") and side == BELOW:
                needs.append(ends[side] + _SOFTMAX_MARGIN)
            elif side in self._ignored_sides(node):
                needs.append(ends[side] + (high - low) / 16)
            if slope and result in statistics:
                needs.append(_distance(node, value, side, slope, statistics, ranges))
            ends[side] = max(needs)
        return -ends[BELOW], ends[ABOVE]

    def _soften_constant(
        self,
        node: Node,
        index: int,
        statistics: Statistics,
        ranges: Mapping[Value, tuple[float, float]],
    ) -> None:
        value = node.inputs[index]
        assert value is not None
        assert value.const is not None
        if slope := _slope(node, value):
            below, above = (
                _distance(node, value, side, slope, statistics, ranges)
                if side * int(np.sign(slope)) in self._flat[node.results[0]]
                else math.inf
                for side in (BELOW, ABOVE)
            )
        elif _scales_flags(node, statistics):
            below = above = max(map(abs, ranges[node.results[0]]))
        else:
            return
        softened = np.asarray(np.clip(value.const, -below, above), np.float32)
        if not np.array_equal(softened, value.const):
            set_constant(self._graph, node, index, softened)

    def _clip(self, reader: Node, index: int, low: float, high: float) -> Value:
        """A Clip also keeps the mask out of the ranges of a vendor's tool that calibrates anew."""
        source = reader.inputs[index]
        assert source is not None
        builder = Builder(self._graph, source.name)
        # The data may go further than in calibration, and some chips want an upper end above 0.
        flat, room = self._flat[source], max(high - low, 1.0)
        bounds = {"min": low - room * (BELOW not in flat), "max": high + room * (ABOVE not in flat)}
        clipped = builder.one("Clip", source, **bounds)
        (node,) = builder.nodes
        node.name = self._graph.fresh_name(source.name, "soften")
        node.order = self._graph.order_near(source.producer)
        node.origin = Origin(("quantize",), (reader.label,))
        self._graph.add(node)
        set_input(self._graph, reader, index, clipped)
        return clipped


def _compares(node: Node) -> bool:
    return node.kind in COMPARISONS or (node.kind == "Cast" and node.results[0].dtype != FLOAT)


def _only_inspects(node: Node) -> bool:
    return _compares(node) or node.kind in ("Shape", "Size")


def _slope(node: Node, value: Value) -> float:
    """The least factor by which the node passes on this input's size; 0 if it does not."""
    if value.dtype != FLOAT or value not in node.inputs or node.results[0].dtype != FLOAT:
        return 0.0
    index = node.inputs.index(value)
    if node.kind in ("Mul", "Div"):
        other = node.reads[1 - index].const
        if other is None or not other.size or (node.kind, index) == ("Div", 1):
            return 0.0
        with np.errstate(all="ignore"):
            factors = other if node.kind == "Mul" else 1 / other
        one_sign = factors.min() > 0 or factors.max() < 0
        least = float(factors.flat[np.abs(factors).argmin()])
        return least if one_sign and math.isfinite(least) else 0.0
    if node.kind not in _PASSES or (node.kind in MOVES and index and node.kind != "Pad"):
        return 0.0
    return -1.0 if node.kind == "Neg" or (node.kind, index) == ("Sub", 1) else 1.0


def _levels(array: Array, may_fill: bool) -> dict[Side, float]:
    """For each side, the least size of the values that stand far apart from all others."""
    levels, sizes = dict[Side, float](), np.abs(array)
    for side in (BELOW, ABOVE):
        level = min(float(np.max(array * side, initial=0)), _HIGHEST_LEVEL)
        # One tensor may hold masks of several sizes.
        while level >= (_SURE_LEVEL if side in levels else _LEAST_LEVEL):
            nearest = float(sizes.min(where=sizes > level / _LEAST_RATIO, initial=level))
            if nearest >= level:
                if may_fill or (sizes < level).any():
                    levels[side] = level
                nearest = float(np.max(array * side, where=sizes < level, initial=0))
            level = nearest
    return levels


def _scales_flags(node: Node, statistics: Statistics) -> bool:
    """As in (1 - keep) * -10000."""
    flags = [statistics[value] for value in node.reads if value in statistics]
    in_range = len(flags) == 1 and max(-flags[0].low.min(), flags[0].high.max()) == 1
    return node.kind == "Mul" and in_range and any(v.const is not None for v in node.reads)


def _has_mask_to_soften(node: Node, statistics: Statistics) -> bool:
    """For the node in which a mask first appears."""
    constants = (value for value in node.reads if value.const is not None)
    if _scales_flags(node, statistics):
        return True
    return any(
        _slope(node, v) and v.const is not None and _levels(v.const, True) for v in constants
    )


def _ends(
    value: Value, statistics: Statistics, ranges: Mapping[Value, tuple[float, float]]
) -> tuple[float, float]:
    if value in ranges:
        return ranges[value]
    if value.const is not None:
        return float(value.const.min(initial=0)), float(value.const.max(initial=0))
    low, high = statistics[value].extremes
    return float(low.min()), float(high.max())


def _distance(
    node: Node,
    value: Value,
    side: Side,
    slope: float,
    statistics: Statistics,
    ranges: Mapping[Value, tuple[float, float]],
) -> float:
    """How far out this input must lie to take the node's result to the end of its range."""
    after = side * int(np.sign(slope))
    distance = after * _ends(node.results[0], statistics, ranges)[after > 0]
    for other in (v for v in node.reads if v is not value and node.kind in _SUMS):
        # The other terms may pull the sum back by as much as they reach on the opposite side.
        ends = _ends(other, statistics, {})
        distance += max(-after * _slope(node, other) * end for end in ends)
    return distance / abs(slope)
