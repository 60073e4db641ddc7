"""Estimate what noise in each channel costs at the outputs, without running anything.

The gain of a channel is the outputs' relative error for noise of variance 1 in all its elements. It
goes backwards through a layer by the squares of its weights, through an Add as it is, and through a
Relu as often as that is active. Any other result is taken to be as noisy, for its spread, as its
input.
"""

import numpy as np

from qopt.graph.core import Array, Node, Value
from qopt.graph.traits import moves_data, variables
from qopt.qgraph.weighted import WeightedLayer
from qopt.quant.channels import carried_axis
from qopt.quant.placement import Placement
from qopt.quant.statistics import Statistics

Gains = dict[Value, Array]
_TINY = 1e-30
_RARELY_ACTIVE = 1e-3


def gains_of(placement: Placement, statistics: Statistics) -> Gains:
    gains = {value: np.zeros(len(channels.low)) for value, channels in statistics.items()}
    joined: set[Value] = set()

    def seed(value: Value) -> None:
        """The parts of a concatenated output count alike, whatever their scales."""
        node = value.producer
        if (
            node
            and (node.kind == "Concat" or moves_data(placement.graph, node))
            and value not in joined
        ):
            joined.add(value)
            for part in variables(node):
                seed(part)
        elif value in statistics:
            gains[value] += 1 / max(statistics[value].power.sum(), _TINY)

    for value in placement.graph.outputs:
        for end in (
            [value] if value in statistics or not value.producer else variables(value.producer)
        ):
            seed(end)
    for node in reversed(placement.nodes):
        for result in (value for value in node.results if value in gains):
            for source in (value for value in dict.fromkeys(variables(node)) if value in gains):
                gains[source] += _through(
                    placement, statistics, node, source, result, gains[result]
                )
    # Where nothing is known, as before an ArgMax, a tensor's channels count alike.
    return {
        value: gain if gain.any() else gain + 1 / max(statistics[value].power.sum(), _TINY)
        for value, gain in gains.items()
    }


def input_gains(layer: WeightedLayer, gain: Array) -> Array:
    weights = layer.weights
    squares = np.einsum("goct,goct,t->goc", weights, weights, layer.coverage().astype(np.float32))
    return np.asarray(np.einsum("goc,go->gc", squares, gain.reshape(weights.shape[:2])).ravel())


def _through(
    placement: Placement,
    statistics: Statistics,
    node: Node,
    source: Value,
    result: Value,
    gain: Array,
) -> Array:
    before, after = statistics[source], statistics[result]
    axis, layer = placement.axes.get(source), placement.products.get(node)
    if layer and axis == layer.axis == placement.axes.get(result):
        return input_gains(layer, gain)
    aligned = axis is not None and carried_axis(
        placement.graph, node, source, axis
    ) == placement.axes.get(result, -1)
    if aligned and not layer and len(gain) == len(before.low):
        if node.kind in ("Add", "Sub", "Sum"):
            return gain
        if node.kind in ("Relu", "Clip"):
            return np.asarray(gain * np.maximum(after.shares.sum((1, 2)), _RARELY_ACTIVE))
        return np.asarray(gain * after.variance / np.maximum(before.variance, _TINY))
    if aligned and node.kind == "Concat" and source.shape and axis is not None:
        start = sum(int(v.shape[axis]) for v in node.reads[: node.reads.index(source)] if v.shape)
        return gain[start : start + len(before.low)]
    share = gain @ after.variance / max(before.variance.sum(), _TINY)
    return np.full(len(before.low), share)
