"""One whole `qopt analyze`, from the models and their data to the report."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from qopt.analysis.findings import Case, cases, widen_together
from qopt.analysis.measures import spread
from qopt.analysis.original import Original
from qopt.analysis.outputs import cost_of
from qopt.analysis.reports import Effect, Histogram, TensorFigures
from qopt.analysis.sensitivity import FLOAT_NOISE, Sensitivity, Source, affordable_inputs
from qopt.analysis.stepper import Stepper
from qopt.analysis.survey import Survey
from qopt.errors import QoptError
from qopt.graph.core import Array, Graph
from qopt.graph.protos import dtype_name
from qopt.graph.source import ModelLike
from qopt.options import Progress
from qopt.sim.network import Tensor
from qopt.sim.simulator import Engine
from qopt.tasks.sqnr import decibels

Feed = dict[str, Array]

# A smaller share gains under 1.3 dB, which a run on a few inputs cannot tell from chance.
_MEASURED_SHARE = 0.25
_MEASURED_CASES = 8
_CANCELLED = 10


def start(
    model: ModelLike, graph: Graph, engine: Engine, feeds: Iterable[Feed]
) -> tuple[Survey, Iterator[Feed]]:
    """An empty survey at the shapes of the first input, and all the inputs."""
    rest = iter(feeds)
    if (first := next(rest, None)) is None:
        raise QoptError("the data holds no inputs", "give at least one")
    build, _ = engine.prepare(first)
    stepper = Stepper(build.network, engine.arithmetic.build(build.network))

    def whole(feed: Mapping[str, Array]) -> dict[str, Any]:
        return build.run([feed[value.name] for value in engine.inputs])

    def checked(feed: Feed) -> Feed:
        for name, array in feed.items():
            if array.shape != first[name].shape:
                raise QoptError(
                    f"the data for {name!r} have the shapes {list(first[name].shape)} and "
                    f"{list(array.shape)}, and are analyzed at one",
                    "give arrays of one shape, or pin the size of images with --shape",
                )
        return feed

    survey = Survey(stepper, Original(model, graph, stepper, first), whole)
    return survey, map(checked, chain([first], rest))


class Analysis:
    def __init__(self, survey: Survey, threads: int, progress: Progress) -> None:
        self.survey, self._progress = survey, progress
        self.sensitivity = Sensitivity(survey.stepper, survey.ends, threads)
        self.costs: dict[Source, float] = {}
        self.cases: list[Case] = []
        self._gains: dict[frozenset[Source], float] = {}

    def run(
        self, feeds: Iterable[Feed], count: int | None, probed: int | None, most_multiplier: int
    ) -> None:
        """Sensitivities come from `probed` of the inputs, spread evenly if they are counted."""
        survey = self.survey
        probed = affordable_inputs(survey.stepper) if probed is None else probed
        probed = min(probed, count or probed) if survey.ends.parts else 0
        chosen = {index * (count or probed) // probed for index in range(probed)}
        due = 0
        for index, feed in enumerate(feeds):
            due += index in chosen
            self._add(feed, len(self.sensitivity.feeds) < due)
            self._progress("analyzed", index + 1, count)
        probed = len(self.sensitivity.feeds)
        self.costs = self._real(self.sensitivity.costs()) if probed else self._local_costs()
        self.cases = cases(survey, self.costs, most_multiplier)
        if probed:
            self._measure_gains()
        widen_together(self.cases)

    def _add(self, feed: Feed, probes: bool) -> None:
        exact = self.survey.original.exact(feed)
        self.survey.add_run(exact)
        # Outputs of 0, as a detector's on an empty scene, give errors no scale: the next stands in.
        probes = probes and any(exact.values[end].any() for end in self.survey.ends.tensors)
        roundings = self.survey.add_layers(exact, keep=probes)
        if probes:
            what = f"on input {self.survey.inputs}, sensitivity"
            for done, total in enumerate(self.sensitivity.add(exact, roundings), 1):
                self._progress(what, done, total)

    def _real(self, costs: dict[Source, float]) -> dict[Source, float]:
        """Without the weights that would alone cost far more than a working model loses in all.

        Later weights undo their change, which another tool made on purpose.
        """
        whole = cost_of(self.survey.errors)
        most = _CANCELLED * whole if _CANCELLED * whole < 1 else math.inf
        return {s: cost for s, cost in costs.items() if not (s.weights and cost > most)}

    def _local_costs(self) -> dict[Source, float]:
        return {
            Source(tensor, weights): error.ratio
            for tensor, figures in self.survey.tensors.items()
            for weights, error in ((False, figures.rounding), (True, figures.weights))
            if error.ratio > FLOAT_NOISE
        }

    def _measure_gains(self) -> None:
        least = _MEASURED_SHARE * sum(self.costs.values())
        groups = [case.sources for case in self.cases[:_MEASURED_CASES]]
        groups += [[source] for source in self.costs]
        groups = [group for group in groups if sum(self.costs[s] for s in group) >= least > 0]
        if not groups:
            return
        errors = {frozenset(group): self.survey.ends.errors() for group in [[], *groups]}
        for done, feed in enumerate(self.sensitivity.feeds, 1):
            exact = self.survey.original.exact(feed)
            for sources, found in errors.items():
                self.sensitivity.without(exact, sources, found)
            self._progress("measured the gains on input", done, len(self.sensitivity.feeds))
        sqnrs = {sources: decibels(cost_of(found)) for sources, found in errors.items()}
        self._gains = {key: sqnr - sqnrs[frozenset()] for key, sqnr in sqnrs.items() if key}
        for case in self.cases:
            case.gain = self._gains.get(frozenset(case.sources))
        self.cases = [case for case in self.cases if not case.is_refuted]

    def _effect(self, source: Source, total: float) -> Effect | None:
        if not self.sensitivity.feeds or not (cost := self.costs.get(source)):
            return None
        gain = self._gains.get(frozenset([source]))
        return Effect(
            alone_db=decibels(cost),
            share=cost / total,
            gain_db=decibels(1 - cost / total) if gain is None else gain,
            measured=gain is not None,
        )

    def tensors(self, wide: Survey | None) -> list[TensorFigures]:
        at_16 = wide.tensors.items() if wide else ()
        sqnrs = {wide.original.name(t): figures.accumulated.sqnr for t, figures in at_16 if wide}
        total, rows = sum(self.costs.values()), self.survey.original.rows
        return [self._row(tensor, name, total, sqnrs.get(name)) for tensor, name in rows.items()]

    def _row(self, tensor: Tensor, name: str, total: float, wide: float | None) -> TensorFigures:
        stepper, figures, layer = self.survey.stepper, self.survey.tensors[tensor], tensor.producer
        assert layer is not None
        coding, seen = stepper.shown(tensor), figures.distribution
        low, high, counts = seen.histogram()
        return TensorFigures(
            name=name,
            matched=tensor in self.survey.original.names,
            ops=[node.op for node in dict.fromkeys(layer.nodes + layer.folded)],
            shape=list(tensor.shape),
            dtype=coding.dtype.name if coding else dtype_name(tensor.value.dtype),
            scale=coding.scale if coding else None,
            zero_point=coding.zero_point if coding else None,
            range=list(stepper.span(tensor)) if coding else None,
            seen=[seen.low, seen.high],
            sqnr_db=figures.accumulated.sqnr,
            cosine=figures.accumulated.cosine,
            local_sqnr_db=figures.local.sqnr,
            local_cosine=figures.local.cosine,
            weights_sqnr_db=figures.weights.sqnr if figures.weights.ratio > FLOAT_NOISE else None,
            wide_sqnr_db=wide,
            clipped=figures.clipped / figures.values,
            levels=figures.levels if coding else None,
            channel_spread=spread(seen.channel_peaks),
            sensitivity=self._effect(Source(tensor, False), total),
            weights_sensitivity=self._effect(Source(tensor, True), total),
            notes=list(layer.notes),
            histogram=Histogram(low=low, high=high, counts=counts),
            points=figures.points.listed(),
        )
