"""Measure what noise in each channel of each tensor costs the model's answers.

One backward pass gives that for all tensors at once. It starts from random signs at the outputs,
weighted by how much each value matters to the task, so that the square of a gradient is on average
the cost of a unit of noise there: the diagonal of the Fisher information.
"""

import math
from collections.abc import Iterable

import numpy as np

from qopt.graph.core import Array
from qopt.graph.cost import macs
from qopt.graph.derivatives import backpropagate
from qopt.qgraph.runner import Chain, Tensors, split_by_size
from qopt.quant.placement import Placement
from qopt.quant.statistics import ChannelStatistics, Statistics
from qopt.tasks import Head
from qopt.tasks.importance import importance

_UNSEEN = 0.05  # of a usual channel's gain, for one that these few inputs did not excite
_MOST_COHERENCE = 64.0
_TAIL = 4e-3  # of the elements, on each side


def measure_gains(
    placement: Placement, statistics: Statistics, feeds: Iterable[Tensors], head: Head
) -> None:
    """Set the `gains` and `coherence` of all statistics."""
    graph, axes = placement.graph, placement.axes
    nodes, sums = graph.ordered(), {value: _Sums(seen) for value, seen in statistics.items()}
    values = graph.values()
    chain = Chain(graph, split_by_size(nodes), {value for node in nodes for value in node.results})
    for turn, feed in enumerate(feeds):
        tensors, random = dict(feed), np.random.default_rng(turn)
        for step in chain.steps:
            tensors |= step(tensors)
        gradients = {
            values[name]: weights * random.choice(np.array([-1, 1], np.float32), weights.shape)
            for name, weights in importance(head, graph, tensors).items()
        }
        with np.errstate(all="ignore"):
            for value, gradient in backpropagate(nodes, graph.opset, tensors, gradients):
                if value in sums:
                    is_product = value.producer is not None and bool(macs(value.producer))
                    sums[value].add(tensors[value.name], gradient, axes.get(value), is_product)
    for value, own in sums.items():
        own.store(statistics[value])


class _Sums:
    def __init__(self, seen: ChannelStatistics) -> None:
        self._energy = np.zeros(len(seen.low))
        self._mean, self._spread = seen.mean, np.sqrt(np.maximum(seen.variance, 1e-30))
        self._inputs, self._coherent, self._size = 0, 0.0, 0
        self._bulk = seen.bulk(_TAIL).astype(np.float32)
        self._tails = np.zeros((2, 2, len(seen.low)))  # [energy or count, side, channel]

    def add(self, tensor: Array, gradient: Array, axis: int | None, is_product: bool) -> None:
        outer = 1 if axis is None else math.prod(tensor.shape[:axis])
        x, g = (array.reshape(outer, len(self._energy), -1) for array in (tensor, gradient))
        # Zero is always exact, so rounding adds no noise there.
        self._energy += np.einsum("oci,oci->c", g, g if is_product else g * (x != 0))
        self._inputs, self._size = self._inputs + 1, self._size + x[:, 0].size
        for side, is_far in enumerate((x > self._bulk[:, :1], x < -self._bulk[:, 1:])):
            far = np.flatnonzero(is_far)
            channels, count = far // x.shape[2] % x.shape[1], x.shape[1]
            self._tails[0, side] += np.bincount(channels, np.square(g.flat[far]), count)
            self._tails[1, side] += np.bincount(channels, minlength=count)
        if is_product:
            # Rounded weights err alike at neighbouring places, much as another channel varies.
            other = (
                np.einsum("oci,oci->c", g[:, 1:], x[:, :-1])
                - g[:, 1:].sum((0, 2)) * self._mean[:-1]
            )
            self._coherent += float(np.square(other / self._spread[:-1]).sum())

    def store(self, seen: ChannelStatistics) -> None:
        if not np.isfinite(self._energy).all() or not self._energy.any():
            return  # as before an ArgMax, where nothing is known
        nonzero, power = np.maximum(seen.shares.sum((1, 2)), 1e-3), np.maximum(seen.power, 1e-30)
        gains = self._energy / self._inputs / nonzero
        usual = np.minimum(np.median(gains[gains > 0]), np.mean(gains * power) / power)
        seen.measured_gains = np.maximum(gains, _UNSEEN * usual)
        energies, expected = self._tails[0].sum(1), self._tails[1] @ self._energy / self._size
        ratios = np.where(expected > 0, energies / np.maximum(expected, 1e-300), 1)
        seen.tail_weights = tuple(ratios.tolist())
        if self._coherent and (energy := self._energy[1:].sum()):
            seen.coherence = float(np.clip(self._coherent / energy, 1, _MOST_COHERENCE))
