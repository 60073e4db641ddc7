"""Each tensor's errors and ranges, over all inputs.

A layer's own error leaves out the rounding of its inputs, which is theirs. So a bad scale shows
at its tensor, and not again at each layer that reads it.
The arrays here are stacks of several inputs, as in layer_runner.py.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from math import prod

import numpy as np

from qopt.analysis.layer_runner import (
    Arrays,
    LayerRunner,
    clamped,
    is_real,
    of_input,
    passes_on,
    users,
)
from qopt.analysis.measures import Distribution, Points
from qopt.analysis.original import ExactRuns, FloatModel, channel_axis
from qopt.analysis.outputs import MeasuredTensors, Output
from qopt.data.feeds import Feed
from qopt.graph.arrays import finite
from qopt.graph.core import Array, Graph
from qopt.sim.network import Layer, Tensor
from qopt.sim.simulator import GraphSimulator
from qopt.tasks.sqnr import ErrorSum

NEAR_ZERO_STEPS = 4
_MOST_STACKED = 32  # inputs
_USUAL_STACK, _ALL_STACKS = 1 << 15, 1 << 22  # the most elements in the average one, and in all


class TensorStatistics:
    def __init__(self, tensor: Tensor, levels: int) -> None:
        self.accumulated, self.local = ErrorSum(), ErrorSum()
        self.rounding, self.weights, self.clipping = ErrorSum(), ErrorSum(), ErrorSum()
        self.values = self.clipped = self.near_zero = 0
        axis = channel_axis(tensor)
        self.distribution = Distribution(None if axis is None else axis + 1)
        self.points = Points()
        self.used = np.zeros(levels, bool)

    @property
    def levels(self) -> int:
        return int(np.count_nonzero(self.used))


class ErrorStatistics:
    """They start empty, at the shapes of the `first` input."""

    def __init__(self, original: Graph, simulator: GraphSimulator, first: Feed) -> None:
        network = simulator.prepare(first)[0].network
        self.simulator = simulator
        self.runner = runner = LayerRunner(network, simulator.arithmetic.build(network))
        self.original = FloatModel(original, runner, first)
        self.ends = MeasuredTensors(runner)
        self.errors = self.ends.errors()
        self.tensors = {
            tensor: TensorStatistics(
                tensor, 2**held.bits if (held := runner.held.get(tensor)) else 0
            )
            for _, tensor in runner.results()
            if is_real(tensor)
        }
        self._direct = [(t, p, Output(p.output, p.name)) for t, p in self.ends.parts if p.output]
        self._indirect = [Output(name, name) for name in self.ends.indirect]
        self.first_not_finite: Tensor | None = None
        self.first_not_finite_in_float: Tensor | None = None
        self.inputs = 0

    @property
    def outputs(self) -> list[Output]:
        order = {v.name: at for at, v in enumerate(self.runner.network.graph.outputs)}
        found = [output for *_, output in self._direct] + self._indirect
        return sorted(found, key=lambda output: order[output.output])

    def batches(self, feeds: Iterable[Feed]) -> Iterator[list[Feed]]:
        sizes = [prod(tensor.shape) for _, tensor in self.runner.results()]
        room = min(_USUAL_STACK * len(sizes), _ALL_STACKS)
        count, rest = min(room // max(sum(sizes), 1), _MOST_STACKED) or 1, iter(feeds)
        while batch := list(islice(rest, count)):
            yield batch

    def add_runs(self, runs: ExactRuns) -> None:
        """The model as the chip runs it."""
        runner, ends, codes = self.runner, {}, self.runner.fed(runs.feeds)
        for layer in runner.layers:
            results = runner.on_each(runner.in_integers, layer, codes, len(runs.feeds))
            codes.update(zip(layer.outputs, results, strict=True))
            for tensor in filter(is_real, layer.outputs):
                actual = runner.decode(tensor, codes[tensor])
                self._add_result(tensor, runs.values[tensor], actual, codes[tensor])
                if tensor in self.ends.tensors:
                    ends[tensor] = actual
            runner.release(layer, codes)
        for at in range(len(runs.feeds)):
            self._add_outputs(runs, at, of_input(ends, at))

    def _add_outputs(self, runs: ExactRuns, at: int, ends: Arrays) -> None:
        exact = {tensor: runs.values[tensor][at, ...] for tensor in self.ends.tensors}
        self.ends.add(self.errors, exact, ends)
        for tensor, part, output in self._direct:
            output.add(part.take(exact[tensor]), part.take(ends.get(tensor, exact[tensor])))
        results = self.simulator.run(runs.feeds[at]) if self._indirect else {}
        for output in self._indirect:
            output.add(runs.outputs[at].get(output.name), results[output.name])
        self.inputs += 1

    def _add_result(self, tensor: Tensor, expected: Array, actual: Array, codes: Array) -> None:
        figures, undone = self.tensors[tensor], self.original.undone
        needed = clamped(expected, self.runner.harmless(tensor))
        figures.accumulated.add(undone(tensor, needed), undone(tensor, actual - needed))
        figures.points.add(expected, actual, len(actual))
        if self.first_not_finite is None and figures.accumulated.noise == np.inf:
            self.first_not_finite = tensor
        if self.first_not_finite_in_float is None and np.isnan(expected.min()):
            self.first_not_finite_in_float = tensor
        if not figures.used.all():
            figures.used[codes] = True  # a negative code counts from the end

    def add_layers(self, runs: ExactRuns, keep: bool) -> Arrays:
        """Each layer on exact inputs. With `keep`, gives what each adds, but for its weights."""
        runner, kept, codes, count = self.runner, {}, self.runner.fed(runs.feeds), len(runs.feeds)
        rounded = {tensor: runs.values[tensor] for tensor in runner.inputs}
        for layer in runner.layers:
            in_integers = runner.on_each(runner.in_integers, layer, codes, count)
            in_float = runner.on_each(runner.in_float, layer, rounded, count)
            for tensor, result, unrounded in zip(layer.outputs, in_integers, in_float, strict=True):
                exact, weights = runs.values[tensor], runs.weight_errors.get(tensor)
                codes[tensor] = runner.encode(tensor, exact)
                rounded[tensor] = runner.decode(tensor, codes[tensor])
                if is_real(tensor):
                    actual = runner.decode(tensor, result)
                    error = self._add_own(tensor, exact, actual, unrounded, weights)
                    if keep and error.any():
                        kept[tensor] = error
            runner.release(layer, codes, rounded)
        return kept

    def _add_own(
        self, tensor: Tensor, exact: Array, actual: Array, unrounded: Array, weights: Array | None
    ) -> Array:
        figures, span, layer = self.tensors[tensor], self.runner.span(tensor), tensor.producer
        assert layer is not None
        expected = clamped(exact, self.runner.harmless(tensor))
        signal = self.original.undone(tensor, expected)

        def add(total: ErrorSum, error: Array) -> None:
            total.add(signal, self.original.undone(tensor, error))

        figures.distribution.add(exact, len(exact))
        figures.values += expected.size
        error = actual - (unrounded if passes_on(layer) else clamped(unrounded, span))
        if held := self.runner.held.get(tensor):
            if figures.distribution.low < span[0] or figures.distribution.high > span[1]:
                # Of the exact values: a wrecked input must not make this range look wrong.
                cut = finite(clamped(expected, span) - expected)
                figures.clipped += int(np.count_nonzero(np.abs(cut) > held.scale / 2))
                add(figures.clipping, cut)
                error = error if passes_on(layer) else error + cut
            if any(map(is_singular, users(tensor))):
                near = np.abs(expected) < NEAR_ZERO_STEPS * held.scale
                figures.near_zero += int(np.count_nonzero(near))
        error = finite(error)
        add(figures.rounding, error)
        if weights is not None:
            add(figures.weights, weights)
        add(figures.local, error if weights is None else error + weights)
        return error


def is_singular(layer: Layer) -> bool:
    """Whether it has an operator whose slope can be endless at 0."""
    return any(op in ("Div", "Reciprocal", "Pow", "Sqrt", "Log") for op in layer.ops)
