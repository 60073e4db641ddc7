"""What rounding each tensor, and each layer's weights, costs at the outputs.

Each is rounded alone in the float model. Such noises add up, so one shows its cost even where
others are as bad, and widening it alone would gain nothing.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import pairwise

import numpy as np

from qopt.graph.core import Node, Value
from qopt.graph.cost import macs, moved
from qopt.qgraph.runner import Chain, Step, Tensors, split
from qopt.qgraph.weighted import WeightedLayer
from qopt.quant.placement import ScaleGroup
from qopt.quant.plan import Basis, Plan
from qopt.quant.quality import FloatReference

Cause = ScaleGroup | WeightedLayer
_MOST_WORK = 2e12  # in multiply-accumulates; the causes that seem worst are tried first
_WORK_OF_ELEMENT, _WORK_OF_NODE = 50, 5e5
_MOST_INPUTS = 8


def estimated(basis: Basis, plan: Plan, cause: Cause) -> float:
    if isinstance(cause, ScaleGroup):
        step = plan.params[cause.sources[0]].scale
        shares = (
            (basis.ranges.gain(v), basis.statistics[v].shares.sum((1, 2))) for v in cause.sources
        )
        return float(sum(gains @ nonzero for gains, nonzero in shares) * step**2 / 12)
    errors = np.square(plan.rounded[cause].real - cause.weights).sum((2, 3))
    power = basis.statistics[cause.x].variance.mean() if cause.x in basis.statistics else 1
    return float((errors * plan.output_costs(cause)).sum() * power)


def noises(
    basis: Basis,
    plan: Plan,
    causes: Collection[Cause],
    reference: FloatReference | None,
    tick: Callable[[int, int], None],
) -> dict[Cause, float]:
    """Measured as far as the work allows. Estimates, scaled to those, stand for the rest."""
    guesses = {cause: estimated(basis, plan, cause) for cause in causes}
    if reference is None or not reference.has_floats or not guesses:
        return guesses
    left: dict[Node | None, float] = {}
    work = 0.0
    for node in reversed(basis.placement.nodes):
        work = left[node] = work + macs(node) + _WORK_OF_ELEMENT * moved(node) + _WORK_OF_NODE
    left[None] = work
    ranked = sorted(guesses, key=lambda cause: -guesses[cause])
    costs = np.cumsum(
        [
            left[c.node]
            if isinstance(c, WeightedLayer)
            else sum(left[v.producer] for v in c.sources)
            for c in ranked
        ]
    )
    tried = ranked[: max(int(np.searchsorted(costs, _MOST_WORK)), 1)]
    inputs = int(np.clip(_MOST_WORK // costs[-1], 1, min(_MOST_INPUTS, len(reference.feeds))))
    found = _Trials(plan, tried, reference).run(inputs, tick)
    ratio = np.median([found[cause] / guesses[cause] for cause in tried if guesses[cause]] or [1])
    return {cause: found.get(cause, guess * float(ratio)) for cause, guess in guesses.items()}


class _Trials:
    """The float model runs once for each input; each trial branches off where its cause lies."""

    def __init__(self, plan: Plan, causes: list[Cause], reference: FloatReference) -> None:
        self._plan, self._reference = plan, reference
        self._placement = {
            v: cause for cause in causes if isinstance(cause, ScaleGroup) for v in cause.sources
        }
        self._layers = {cause.node: cause for cause in causes if isinstance(cause, WeightedLayer)}
        nodes = plan.placement.nodes
        starts = {after for node, after in pairwise(nodes) if self._placement.keys() & node.results}
        values = plan.placement.graph.values()
        ends = [values[name] for name in reference.comparable]
        self._chain = Chain(plan.placement.graph, split(nodes, starts.__contains__), ends=ends)

    def run(self, inputs: int, tick: Callable[[int, int], None]) -> dict[Cause, float]:
        causes: list[Cause] = [*self._placement.values(), *self._layers.values()]
        found = dict.fromkeys(causes, 0.0)
        done, total = 0, inputs * (len(self._placement) + len(self._layers))
        for index, feed in enumerate(self._reference.feeds[:inputs]):
            for cause, outputs in self._outcomes(feed):
                noise = self._reference.noise(index, outputs) * len(self._reference.feeds) / inputs
                found[cause], done = found[cause] + noise, done + 1
                tick(done, total)
        return found

    def _outcomes(self, tensors: Tensors) -> Iterator[tuple[Cause, Tensors]]:
        plan, chain, graph = self._plan, self._chain, self._plan.placement.graph
        yield from self._rounded(graph.inputs, tensors, 0)
        for at, run in enumerate(chain.runs):
            for layer in (self._layers[node] for node in run if node in self._layers):
                constants = plan.real_constants([layer.node])
                if layer.adder and layer.adder not in run:
                    constants = {(layer.node, 1): constants[layer.node, 1]}
                step = Step(graph, run, chain.kept[at], constants=constants)
                yield layer, chain.run(chain.carried(at, tensors | step(tensors)), at + 1)
            tensors = chain.carried(at, tensors | chain.steps[at](tensors))
            yield from self._rounded([v for node in run for v in node.results], tensors, at + 1)

    def _rounded(
        self, values: Sequence[Value], tensors: Tensors, start: int
    ) -> Iterator[tuple[Cause, Tensors]]:
        for value in (v for v in values if v in self._placement and v.name in tensors):
            params = self._plan.params[value]
            rounded = np.asarray(params.dequantize(params.quantize(tensors[value.name])))
            yield self._placement[value], self._chain.run(tensors | {value.name: rounded}, start)
