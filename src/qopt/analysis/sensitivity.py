"""What each source of error costs at the outputs.

A source is a tensor's rounding, or its layer's weights. Its cost is measured with everything else
exact, which nothing can mask. That takes a run for each source, so it is done for a fixed number
of suspects, and the other costs are estimated from gradients. What the outputs gain without a
source is measured in the integer model, for the costliest only: any change there rounds all later
layers anew, and a small gain drowns.
"""

from collections import ChainMap
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from heapq import nlargest
from math import prod
from typing import NamedTuple

import numpy as np

from qopt.analysis.first_order import FirstOrder
from qopt.analysis.layer_runner import Arrays, LayerRunner, clamped, is_real, passes_on
from qopt.analysis.original import ExactRun
from qopt.analysis.outputs import MeasuredTensors, cost_of
from qopt.graph.core import Array
from qopt.graph.cost import macs
from qopt.sim.network import Tensor
from qopt.tasks.sqnr import ErrorSum

_MOST_INPUTS = 8
_SUSPECTS = 16  # by the estimate, and half as many again by their own error
# Work is counted in multiply-accumulates, so that the number of inputs depends on no clock.
_PER_ELEMENT, _PER_LAYER = 300, 2e6
_WORK = 3.5e11
_WORTH_THREADS = 3 * _PER_LAYER  # for the average layer; below it they only wait for Python's lock
# An error is followed until every value is this near the exact one, which is checked now and then.
_FADED, _CHECKED_EVERY, _GLANCE = 1e-6, 8, 4096
_LITTLE = 0.1
# Below this share of a tensor's power, an error is float32's own.
FLOAT_NOISE = 1e-11


class Source(NamedTuple):
    tensor: Tensor
    weights: bool


class Sensitivity:
    def __init__(self, runner: LayerRunner, ends: MeasuredTensors, threads: int) -> None:
        self._runner, self._ends = runner, ends
        work = [
            sum(map(macs, layer.nodes)) + _PER_ELEMENT * prod(layer.output.shape) + _PER_LAYER
            for layer in runner.layers
        ]
        each = min(len(work), _SUSPECTS) * sum(work)
        self.affordable_inputs = int(min(max(_WORK // max(each, 1), 1), _MOST_INPUTS))
        self._threads = threads if sum(work) >= _WORTH_THREADS * len(work) else 1
        self._after = {layer: index + 1 for index, layer in enumerate(runner.layers)}
        # At each of the ends: the noise that was measured, and that which was estimated.
        self._measured: dict[Source, list[ErrorSum]] = {}
        self._estimated: dict[Source, list[ErrorSum]] = {}
        self._estimator = FirstOrder(runner, ends)
        self._signals = ends.errors()
        self.feeds: list[dict[str, Array]] = []

    def add(self, exact: ExactRun, roundings: Arrays) -> Iterable[int]:
        """Yields how many sources are measured on this input, once for each that is done."""
        errors = {Source(tensor, False): error for tensor, error in roundings.items()}
        errors |= {Source(tensor, True): error for tensor, error in exact.weight_errors.items()}
        own = {s: ErrorSum().add(exact.values[s.tensor], e).ratio for s, e in errors.items()}
        errors = {source: error for source, error in errors.items() if own[source] > FLOAT_NOISE}
        for source in errors:
            self._measured.setdefault(source, self._ends.errors())
            self._estimated.setdefault(source, self._ends.errors())
        signals = self._ends.errors()
        self._ends.add(signals, exact.values, {})
        sources = list(errors)
        if len(sources) > _SUSPECTS:
            located = [(source.tensor, error) for source, error in errors.items()]
            costs = dict(zip(errors, self._estimator.costs(exact, signals, located), strict=True))
            # A gradient says little about an error as large as the tensor itself.
            suspects = nlargest(_SUSPECTS, costs, costs.__getitem__)
            suspects += nlargest(_SUSPECTS // 2, costs, own.__getitem__)
            sources = list(dict.fromkeys(suspects))
            for source in costs.keys() - set(sources):
                for error, end in zip(self._estimated[source], signals, strict=True):
                    error.noise += costs[source] * end.signal

        def measure(source: Source) -> None:
            with np.errstate(all="ignore"):
                ends = self._carry(exact, source.tensor, errors[source])
                self._ends.add(self._measured[source], exact.values, ends)

        pool = ThreadPoolExecutor(self._threads)
        try:
            yield from (len(sources) for _ in pool.map(measure, sources))
        finally:
            pool.shutdown(cancel_futures=True)
        for whole, end in zip(self._signals, signals, strict=True):
            whole.signal += end.signal
        self.feeds.append(exact.feed)

    def _carry(self, exact: ExactRun, tensor: Tensor, error: Array) -> Arrays:
        """One error, through the rest of the model in float."""
        assert tensor.producer is not None
        runner, changed = self._runner, {tensor: np.asarray(exact.values[tensor] + error)}
        reals = ChainMap(changed, exact.values)
        for count, layer in enumerate(runner.layers[self._after[tensor.producer] :], 1):
            if any(read in changed for read in runner.reads[layer]):
                for made, result in zip(layer.outputs, runner.in_float(layer, reals), strict=True):
                    changed[made] = _with_exact_weights(exact, made, result)
                runner.release(layer, changed, keep=self._ends.tensors)
            if count % _CHECKED_EVERY == 0 and all(_has_faded(exact, *t) for t in changed.items()):
                break
        return changed

    def _cost(self, errors: list[ErrorSum]) -> float:
        """Over all inputs: also those on which the source was exact."""
        pairs = zip(self._signals, errors, strict=True)
        return cost_of([ErrorSum(whole.signal, own.noise) for whole, own in pairs])

    def costs(self) -> dict[Source, float]:
        measured = self._measured.items()
        return {s: self._cost(errors) + self._cost(self._estimated[s]) for s, errors in measured}

    def is_estimate(self, sources: Collection[Source]) -> bool:
        """Whether more than a little of their cost comes from gradients."""
        estimated = sum(self._cost(self._estimated[source]) for source in sources)
        measured = sum(self._cost(self._measured[source]) for source in sources)
        return estimated > _LITTLE * (estimated + measured)

    def without(self, exact: ExactRun, sources: Collection[Source], errors: list[ErrorSum]) -> None:
        """Run the integer model with these sources exact. Their readers then compute in float."""
        runner, ends = self._runner, {}
        codes = {tensor: exact.feed[tensor.name] for tensor in runner.inputs}
        unrounded: Arrays = {}
        touched = {source.tensor for source in sources}
        for layer in runner.layers:
            reads = runner.reads[layer]
            if touched.isdisjoint(layer.outputs) and unrounded.keys().isdisjoint(reads):
                codes.update(zip(layer.outputs, runner.in_integers(layer, codes), strict=True))
            else:
                reals = {t: runner.decode(t, codes[t]) for t in reads if t not in unrounded}
                # A later layer's Clip cuts after the rounding, and its bound may be no code.
                results = runner.uncut(layer, reals | unrounded)
                lifted = {runner.held.get(t) for t in reads if t in unrounded and passes_on(layer)}
                for tensor, result in zip(layer.outputs, results, strict=True):
                    result = clamped(result, layer.bounds)
                    if Source(tensor, True) in sources:
                        result = _with_exact_weights(exact, tensor, result)
                    if Source(tensor, False) in sources or runner.held.get(tensor) in lifted:
                        unrounded[tensor] = runner.meant(tensor, result)
                    else:
                        codes[tensor] = runner.encode(tensor, result)
            for tensor in self._ends.tensors.intersection(layer.outputs):
                kept = unrounded.get(tensor)
                ends[tensor] = runner.decode(tensor, codes[tensor]) if kept is None else kept
            runner.release(layer, codes, unrounded)
        self._ends.add(errors, exact.values, ends)


def _has_faded(exact: ExactRun, tensor: Tensor, values: Array) -> bool:
    """Value by value, since a tensor's energy would hide the error of its small parts."""
    expected = exact.values[tensor]
    if not is_real(tensor):
        return np.array_equal(values, expected)
    # The first few mostly settle it.
    parts = slice(_GLANCE), slice(None)
    return all(np.allclose(values.flat[at], expected.flat[at], _FADED, 0) for at in parts)


def _with_exact_weights(exact: ExactRun, tensor: Tensor, result: Array) -> Array:
    """Right to first order, and it needs no float weights, which a rewrite may have folded."""
    if is_real(tensor) and (error := exact.weight_errors.get(tensor)) is not None:
        result -= error
    return result
