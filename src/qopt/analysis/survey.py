"""Each tensor's errors and ranges, over all inputs.

A layer's own error leaves out the rounding of its inputs, which is theirs. So a bad scale shows
at its tensor, and not again at each layer that reads it.
"""

import numpy as np

from qopt.analysis.layer_runner import Arrays, LayerRunner, clamped, is_real, passes_on, users
from qopt.analysis.measures import Distribution, Points
from qopt.analysis.original import ExactRun, FloatModel, channel_axis
from qopt.analysis.outputs import MeasuredTensors, Output
from qopt.data.feeds import Feed
from qopt.graph.arrays import finite
from qopt.graph.core import Array, Graph
from qopt.sim.network import Layer, Tensor
from qopt.sim.simulator import GraphSimulator
from qopt.tasks.sqnr import ErrorSum

NEAR_ZERO_STEPS = 4


class TensorStatistics:
    def __init__(self, tensor: Tensor, levels: int) -> None:
        self.accumulated, self.local = ErrorSum(), ErrorSum()
        self.rounding, self.weights, self.clipping = ErrorSum(), ErrorSum(), ErrorSum()
        self.values = self.clipped = self.near_zero = 0
        self.distribution = Distribution(channel_axis(tensor))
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

    def add_run(self, exact: ExactRun) -> None:
        """The model as the chip runs it."""
        runner, ends = self.runner, {}
        codes = {tensor: exact.feed[tensor.name] for tensor in runner.inputs}
        for layer in runner.layers:
            codes.update(zip(layer.outputs, runner.in_integers(layer, codes), strict=True))
            for tensor in filter(is_real, layer.outputs):
                actual = runner.decode(tensor, codes[tensor])
                self._add_result(tensor, exact.values[tensor], actual, codes[tensor])
                if tensor in self.ends.tensors:
                    ends[tensor] = actual
            runner.release(layer, codes)
        self.ends.add(self.errors, exact.values, ends)
        for tensor, part, output in self._direct:
            expected = exact.values[tensor]
            output.add(part.take(expected), part.take(ends.get(tensor, expected)))
        results = self.simulator.run(exact.feed) if self._indirect else {}
        for output in self._indirect:
            output.add(exact.outputs.get(output.name), results[output.name])
        self.inputs += 1

    def _add_result(self, tensor: Tensor, expected: Array, actual: Array, codes: Array) -> None:
        figures, undone = self.tensors[tensor], self.original.undone
        needed = clamped(expected, self.runner.harmless(tensor))
        figures.accumulated.add(undone(tensor, needed), undone(tensor, actual - needed))
        figures.points.add(expected, actual)
        if self.first_not_finite is None and figures.accumulated.noise == np.inf:
            self.first_not_finite = tensor
        if self.first_not_finite_in_float is None and np.isnan(expected.min()):
            self.first_not_finite_in_float = tensor
        if not figures.used.all():
            figures.used[codes] = True  # a negative code counts from the end

    def add_layers(self, exact: ExactRun, keep: bool) -> Arrays:
        """Each layer on exact inputs. With `keep`, gives what each adds, but for its weights."""
        runner, kept = self.runner, {}
        codes = {tensor: exact.feed[tensor.name] for tensor in runner.inputs}
        rounded = {tensor: exact.values[tensor] for tensor in runner.inputs}
        for layer in runner.layers:
            results = runner.in_integers(layer, codes), runner.in_float(layer, rounded)
            for tensor, result, unrounded in zip(layer.outputs, *results, strict=True):
                codes[tensor] = runner.encode(tensor, exact.values[tensor])
                rounded[tensor] = runner.decode(tensor, codes[tensor])
                if is_real(tensor):
                    actual = runner.decode(tensor, result)
                    error = self._add_own(layer, tensor, exact, actual, unrounded)
                    if keep and error.any():
                        kept[tensor] = error
            runner.release(layer, codes, rounded)
        return kept

    def _add_own(
        self, layer: Layer, tensor: Tensor, exact: ExactRun, actual: Array, unrounded: Array
    ) -> Array:
        figures, span = self.tensors[tensor], self.runner.span(tensor)
        expected = clamped(exact.values[tensor], self.runner.harmless(tensor))
        signal = self.original.undone(tensor, expected)

        def add(total: ErrorSum, error: Array) -> None:
            total.add(signal, self.original.undone(tensor, error))

        figures.distribution.add(exact.values[tensor])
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
        error = finite(np.asarray(error))
        add(figures.rounding, error)
        if (weights := exact.weight_errors.get(tensor)) is not None:
            add(figures.weights, weights)
        add(figures.local, error if weights is None else error + weights)
        return error


def is_singular(layer: Layer) -> bool:
    """Whether it has an operator whose slope can be endless at 0."""
    return any(op in ("Div", "Reciprocal", "Pow", "Sqrt", "Log") for op in layer.ops)
