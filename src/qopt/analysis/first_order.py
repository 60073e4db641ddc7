"""Estimate what errors anywhere in a model cost at its outputs, from one backward pass.

The pass starts from random signs at the outputs, so that the square of a gradient's product with an
error is on average the energy of the noise that this error makes there.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from qopt.analysis.layer_runner import UNBOUNDED, Arrays, LayerRunner
from qopt.analysis.original import ExactRun, channel_axis
from qopt.analysis.outputs import MeasuredTensors
from qopt.graph.core import Array
from qopt.graph.derivatives import backpropagate
from qopt.sim.network import ADOPT, QUANTIZE, RESCALE, Layer, Tensor
from qopt.tasks.sqnr import ErrorSum


class FirstOrder:
    def __init__(self, runner: LayerRunner, ends: MeasuredTensors) -> None:
        self._runner, self._ends = runner, ends
        self._random = np.random.default_rng(0)

    def costs(
        self, exact: ExactRun, signals: list[ErrorSum], errors: Sequence[tuple[Tensor, Array]]
    ) -> list[float]:
        """For each error at a tensor, in the unit of `cost_of`."""
        costs, at = [0.0] * len(errors), defaultdict(list)
        for index, (tensor, _) in enumerate(errors):
            at[tensor].append(index)
        gradients = self._seeds(signals)
        for layer in reversed(self._runner.layers):
            arriving = {t: gradients.pop(t) for t in layer.outputs if t in gradients}
            for tensor, gradient in arriving.items():
                for index in at[tensor]:
                    costs[index] = _energy(gradient * errors[index][1], channel_axis(tensor))
            for tensor, part in self._back(layer, exact, arriving) if arriving else ():
                gradients[tensor] = gradients[tensor] + part if tensor in gradients else part
        return costs

    def _seeds(self, signals: list[ErrorSum]) -> Arrays:
        seeds = {tensor: np.zeros(tensor.shape, np.float32) for tensor in self._ends.tensors}
        count = sum(bool(end.signal) for end in signals)
        for (tensor, part), end in zip(self._ends.parts, signals, strict=True):
            if end.signal:
                places = np.ravel(part.take(np.arange(seeds[tensor].size).reshape(tensor.shape)))
                signs = self._random.choice([-1, 1], places.size)
                seeds[tensor].flat[places] += signs / math.sqrt(end.signal * count)
        return seeds

    def _back(
        self, layer: Layer, exact: ExactRun, arriving: Arrays
    ) -> Iterator[tuple[Tensor, Array]]:
        runner, network = self._runner, self._runner.network
        for tensor, gradient in arriving.items():
            if (bounds := runner.bounds[tensor]) != UNBOUNDED:
                values = exact.values[tensor]
                arriving[tensor] = gradient * ((values > bounds[0]) & (values < bounds[1]))
        if layer.kind in (QUANTIZE, RESCALE, ADOPT):
            yield runner.reads[layer][0], arriving[layer.output]
            return
        results = zip(layer.nodes[-1].results, layer.outputs, strict=True)
        given = {value: arriving[tensor] for value, tensor in results if tensor in arriving}
        tensors = runner.inside(layer, exact.values)
        for value, gradient in backpropagate(layer.nodes, network.graph.opset, tensors, given):
            if value in layer.inputs:
                yield network.tensors[value], gradient


def _energy(products: Array, axis: int | None) -> float:
    """Errors add up within a channel, as those of its weights do. Channels count as independent."""
    others = tuple(a for a in range(products.ndim) if a != axis) if axis is not None else ()
    energy = float(np.square(products.sum(others, np.float64)).sum())
    return energy if math.isfinite(energy) else 0.0
