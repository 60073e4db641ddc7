"""Run the inputs, rank the sources of error by their cost, and give each layer its row."""

import math
from collections.abc import Collection, Iterable

from qopt.analysis.findings import RankedCause, cases, widen_together
from qopt.analysis.layer_runner import of_input
from qopt.analysis.measures import spread
from qopt.analysis.outputs import cost_of
from qopt.analysis.reports import Effect, TensorFigures
from qopt.analysis.sensitivity import FLOAT_NOISE, Sensitivity, Source
from qopt.analysis.survey import ErrorStatistics
from qopt.data.feeds import Feed
from qopt.graph.protos import dtype_name
from qopt.options import Progress
from qopt.sim.network import Tensor
from qopt.tasks.sqnr import decibels

# A smaller share gains under 1.3 dB, which a run on a few inputs cannot tell from chance.
_MEASURED_SHARE = 0.25
_MEASURED_CASES = 8
_CANCELLED = 10


class Analysis:
    """`wide` is for the same model in 16 bits, of which only the accumulated errors are taken."""

    def __init__(
        self,
        survey: ErrorStatistics,
        wide: ErrorStatistics | None,
        threads: int,
        progress: Progress,
    ) -> None:
        self.survey, self._wide, self._progress = survey, wide, progress
        self.sensitivity = Sensitivity(survey.runner, survey.ends, threads)
        self.costs: dict[Source, float] = {}
        self.cases: list[RankedCause] = []
        self._gains: dict[frozenset[Source], float] = {}

    def run(self, feeds: Iterable[Feed], count: int | None, probed: int | None) -> None:
        """Sensitivities come from `probed` of the inputs, spread evenly if they are counted."""
        survey = self.survey
        probed = self.sensitivity.affordable_inputs if probed is None else probed
        probed = min(probed, count or probed) if survey.ends.parts else 0
        chosen = {index * (count or probed) // probed for index in range(probed)}
        for batch in survey.batches(feeds):
            self._add(batch, chosen)
            if wide := self._wide:
                wide.add_runs(wide.original.exact(batch, weight_errors=False))
            self._progress("analyzed", survey.inputs, count)
        probed = len(self.sensitivity.feeds)
        self.costs = self._real(self.sensitivity.costs()) if probed else self._local_costs()

    def rank(self, most_multiplier: int, is_lost: bool) -> None:
        probed = bool(self.sensitivity.feeds)
        self.cases = cases(self.survey, self.costs, most_multiplier, is_lost and probed)
        if probed:
            for case in self.cases:
                case.is_estimate = self.sensitivity.is_estimate(case.sources)
            self._measure_gains()
        widen_together(self.cases)

    def _add(self, batch: list[Feed], chosen: Collection[int]) -> None:
        survey, first = self.survey, self.survey.inputs
        runs, probed = survey.original.exact(batch), list[int]()
        ends = [runs.values[end] for end in survey.ends.tensors]
        for at in range(len(batch)):
            due = sum(index <= first + at for index in chosen) - len(self.sensitivity.feeds)
            # Outputs of 0, as on an empty scene, give errors no scale. The next input stands in.
            if len(probed) < due and any(end[at].any() for end in ends):
                probed.append(at)
        survey.add_runs(runs)
        roundings = survey.add_layers(runs, keep=bool(probed))
        for at in probed:
            what = f"on input {first + at + 1}, measured the effect of suspect"
            suspects = self.sensitivity.add(runs[at], of_input(roundings, at))
            for done, total in enumerate(suspects, 1):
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
        batches = map(self.survey.original.exact, self.survey.batches(self.sensitivity.feeds))
        each = (runs[at] for runs in batches for at in range(len(runs.feeds)))
        for done, exact in enumerate(each, 1):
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
            estimated=self.sensitivity.is_estimate([source]),
            gain_db=decibels(1 - cost / total) if gain is None else gain,
            measured=gain is not None,
        )

    def tensors(self) -> list[TensorFigures]:
        wide = self._wide
        at_16 = wide.tensors.items() if wide else ()
        sqnrs = {wide.original.name(t): figures.accumulated.sqnr for t, figures in at_16 if wide}
        total, rows = sum(self.costs.values()), self.survey.original.rows
        return [self._row(tensor, name, total, sqnrs.get(name)) for tensor, name in rows.items()]

    def _row(self, tensor: Tensor, name: str, total: float, wide: float | None) -> TensorFigures:
        runner, figures, layer = self.survey.runner, self.survey.tensors[tensor], tensor.producer
        assert layer is not None
        params, seen = runner.shown(tensor), figures.distribution
        # The weights of a fused layer may lie in an earlier part of it.
        parts = (part.output for part in runner.network.fused.get(layer, ()) if part is not layer)
        with_figures = [tensor, *filter(self.survey.tensors.__contains__, parts)]
        weighted = max(with_figures, key=lambda t: self.survey.tensors[t].weights.ratio)
        weights = self.survey.tensors[weighted].weights
        return TensorFigures(
            name=name,
            matched=tensor in self.survey.original.names,
            ops=[op for op, _ in runner.network.nodes_of(layer)],
            shape=list(tensor.shape),
            dtype=params.dtype.name if params else dtype_name(tensor.value.dtype),
            scale=params.scale if params else None,
            zero_point=params.zero_point if params else None,
            range=list(runner.span(tensor)) if params else None,
            seen=[seen.low, seen.high],
            sqnr_db=figures.accumulated.sqnr,
            cosine=figures.accumulated.cosine,
            local_sqnr_db=figures.local.sqnr,
            local_cosine=figures.local.cosine,
            weights_sqnr_db=weights.sqnr if weights.ratio > FLOAT_NOISE else None,
            wide_sqnr_db=wide,
            clipped=figures.clipped / figures.values,
            levels=figures.levels if params else None,
            channel_spread=spread(seen.channel_peaks),
            sensitivity=self._effect(Source(tensor, False), total),
            weights_sensitivity=self._effect(Source(weighted, True), total),
            notes=list(layer.notes),
            histogram=seen.histogram(),
            points=figures.points.listed(),
        )
