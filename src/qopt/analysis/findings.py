"""Which causes are worth telling, and in what order.

A source is named only if it harms the outputs, or makes much of the noise in a model that has lost
its score. The ordinary price of few bits must also stand out from the other sources, so that no
layer takes the blame for what all of them do. A finding's rank and severity follow its share of
the noise at the outputs.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from statistics import median
from typing import NamedTuple

from qopt.analysis import fixes
from qopt.analysis.causes import Causes
from qopt.analysis.causes.base import Cause, percent
from qopt.analysis.fixes import Fix
from qopt.analysis.outputs import cost_of
from qopt.analysis.reports import Finding
from qopt.analysis.sensitivity import Source
from qopt.analysis.survey import ErrorStatistics
from qopt.sim.network import Tensor
from qopt.tasks.sqnr import decibels

POOR_DB = 20  # outputs below this are in trouble
_NOTICEABLE_DB = 26
_HARMLESS_DB = 45  # a mistake that alone leaves the outputs this much is not told
_LEAST_GAIN_DB = 1
_LARGE_SHARE = 0.25
_ERROR_SHARE = 0.2
_TRIFLING_SHARE = 0.01
_STANDS_OUT = 5  # times the median source
_FEW_SOURCES = 8
_FEW_CULPRITS = 3  # if so few make half of the noise, it is not spread thinly
_RANGES = ("range_too_narrow", "range_too_wide")
CERTAIN = ("data_range", "multiplier_too_large")  # faults whatever the simulated outputs say


@dataclass
class RankedCause:
    """One cause, and the sources of error that it explains."""

    cause: Cause
    sources: list[Source] = field(default_factory=list)
    cost: float = 0.0
    is_estimate: bool = False  # the cost, from gradients
    gain: float | None = None

    @property
    def is_refuted(self) -> bool:
        """A mild cause that the run without it did not bear out."""
        mild = not self.cause.gross and decibels(self.cost) >= POOR_DB
        return mild and self.gain is not None and self.gain < _LEAST_GAIN_DB


def cases(
    survey: ErrorStatistics, costs: Mapping[Source, float], most_multiplier: int, is_lost: bool
) -> list[RankedCause]:
    """Worst first: the faults that are certain, and then the rest by their cost."""
    causes, found = Causes(survey), dict[tuple[str, str], RankedCause]()
    name = survey.original.name  # which a tensor shares with its conversions
    certain = list(filter(None, map(causes.ranges.wrong_data, survey.tensors)))
    certain += causes.chip.multipliers(most_multiplier) if most_multiplier else []
    found.update(((cause.kind, name(cause.tensor)), RankedCause(cause)) for cause in certain)
    total, usual = sum(costs.values()), median(costs.values()) if costs else 0.0

    def loses_score(cost: float) -> bool:
        """At any SQNR, since some tasks need far more than others."""
        return is_lost and cost >= _LARGE_SHARE * total > 0

    for source, cost in sorted(costs.items(), key=lambda item: -item[1]):
        if decibels(cost) < _HARMLESS_DB or loses_score(cost):
            cause = causes.of(source)
            case = found.setdefault((cause.kind, name(cause.tensor)), RankedCause(cause))
            case.sources.append(source)
            case.cost += cost
    _blame_wrong_scales(survey, found)

    def is_told(case: RankedCause) -> bool:
        if case.cause.kind in _RANGES and any(c.kind == "data_range" for c in certain):
            return False  # on other data every range is wrong
        stands_out = case.cost >= _STANDS_OUT * usual or len(costs) < _FEW_SOURCES
        limit = _NOTICEABLE_DB if case.cost >= _LARGE_SHARE * total else POOR_DB
        if case.cause.gross:
            matters = case.cost >= _TRIFLING_SHARE * total or decibels(case.cost) < _NOTICEABLE_DB
            return matters or case.cause.kind in CERTAIN
        return stands_out and (decibels(case.cost) < limit or loses_score(case.cost))

    def rank(case: RankedCause) -> tuple[int, float]:
        first = certain.index(case.cause) if case.cause in certain else len(certain)
        return first, -case.cost

    told = sorted(filter(is_told, found.values()), key=rank)
    _cut_where_possible(survey, told)
    return told


def _blame_wrong_scales(survey: ErrorStatistics, found: dict[tuple[str, str], RankedCause]) -> None:
    """What a chip's arithmetic loses on an operand whose range is far off is that range's loss."""
    wrong = {c.cause.tensor: c for c in found.values() if c.cause.kind in _RANGES and c.cause.gross}
    for key, case in list(found.items()):
        layer = case.cause.tensor.producer
        reads = survey.runner.reads[layer] if layer and case.cause.kind == "arithmetic" else ()
        if culprit := next((wrong[tensor] for tensor in reads if tensor in wrong), None):
            culprit.sources += case.sources
            culprit.cost += case.cost
            del found[key]


def widen_together(told: list[RankedCause]) -> None:
    """The first fix that widens takes in the others: while they remain, it gains little."""
    wide = [case for case in told if case.cause.fix.widened]
    names = dict.fromkeys(name for case in wide for name in case.cause.fix.widened)
    if wide and len(names) > len(wide[0].cause.fix.widened):
        text = f"Give 16 bits to the {len(names)} tensors that the findings name."
        wide[0].cause = replace(wide[0].cause, fix=fixes.widen(text, *names))


def _cut_where_possible(survey: ErrorStatistics, told: list[RankedCause]) -> None:
    """One cut fixes all the ranges that meet in the model's last few nodes."""
    original, graph = survey.original, survey.original.graph
    nodes = {}
    for index, case in enumerate(told):
        has_rule = case.cause.fix.command == "rewrite"
        if (
            case.cause.kind == "mixed_ranges"
            and case.cause.tensor in original.names
            and not has_rule
        ):
            node = original.values[original.names[case.cause.tensor]].producer
            if node is not None and fixes.host_tail(graph, [node]):
                nodes[index] = node
    tail = fixes.host_tail(graph, nodes.values())
    if tail and (ends := fixes.ends_before(graph, tail)):
        text = (
            "End the model before the ranges meet, so that each is an output with its own scale, "
            "and quantize that. The host runs the rest, which is saved beside it."
        )
        fix = Fix(text, "rewrite", {"end": ends})
        for index in nodes:
            told[index].cause = replace(told[index].cause, fix=fix)


class Proposal(NamedTuple):
    """A finding, and its fix before any trial."""

    finding: Finding
    fix: Fix


class FindingWriter:
    """`costs` are `at_outputs`, or else at each tensor itself.

    If the score `is_kept`, there is no loss for a share of the noise to be an error in.
    """

    def __init__(
        self,
        survey: ErrorStatistics,
        costs: Mapping[Source, float],
        at_outputs: bool,
        commands: Callable[[Fix], list[str]],
        is_kept: bool,
        is_lost: bool,
        search: Fix,
    ) -> None:
        self._survey, self._costs, self._at_outputs = survey, costs, at_outputs
        self._commands, self._is_kept, self._search = commands, is_kept, search
        self._is_lost = is_lost
        self._total = sum(costs.values()) or 1.0

    def findings(self, told: list[RankedCause], wide: ErrorStatistics | None) -> list[Proposal]:
        """`wide` is the model in 16 bits, if that does not keep its score either."""
        explained = {source for case in told for source in case.sources}
        at_16_bits = list(self._wrong_at_16_bits(wide))
        causes = [*map(self._of_case, told), *([] if at_16_bits else self._spread(explained))]
        # A mistake is simple to put right, so it goes before the noise of all other layers.
        ranked = causes[: len(told)] if any(case.cause.gross for case in told) else causes
        errors = [one for one in ranked if one.finding.severity == "error"]
        return [
            *self._not_finite_in_float(),
            *errors,
            *self._dead_outputs(),
            *at_16_bits,
            *(one for one in causes if one not in errors),
        ]

    def _finding(
        self,
        kind: str,
        tensor: str | None,
        message: str,
        evidence: list[str],
        fix: Fix,
        cost: float | None = None,
    ) -> Proposal:
        share = None if cost is None else cost / self._total
        is_large = share is None or (share >= _ERROR_SHARE and not self._is_kept)
        finding = Finding(
            kind=kind,
            tensor=tensor,
            layer=tensor,
            severity="error" if is_large or kind in CERTAIN else "warning",
            message=message,
            evidence=evidence,
            cure=fix.text,
            command=next(iter(self._commands(fix)), None),
            options=fixes.flags(fix.options),
            share=share,
        )
        return Proposal(finding, fix)

    def _of_case(self, case: RankedCause) -> Proposal:
        cause, evidence = case.cause, list(case.cause.evidence)
        if case.sources and self._at_outputs:
            evidence.append(
                f"{'estimated from gradients, ' * case.is_estimate}it makes "
                f"{percent(case.cost / self._total)} of the noise at the outputs, "
                f"and alone it would leave them an SQNR of {decibels(case.cost):.1f} dB"
            )
        elif case.sources:
            evidence.append(f"its own result has an SQNR of {decibels(case.cost):.1f} dB")
        if case.gain is not None:
            masked = ", while the other errors remain" if case.gain < _LEAST_GAIN_DB else ""
            gain = f"{case.gain:.1f} dB" if round(case.gain, 1) > 0 else "nothing"
            evidence.append(f"if it were exact, the outputs would gain {gain}{masked}")
        name = self._survey.original.name(cause.tensor)
        if (in_float := self._survey.original.float_name(cause.tensor)) != name:
            evidence.append(f"the float model lacks it; the next tensor there is {in_float!r}")
        found, fix = self._finding(cause.kind, name, cause.message, evidence, cause.fix, case.cost)
        row = self._survey.original.rows.get(self._survey.runner.row_of(cause.tensor), name)
        return Proposal(replace(found, tensor=in_float, layer=row, gain_db=case.gain), fix)

    def _first(self, tensor: Tensor | None) -> list[str]:
        return [f"it begins at {self._survey.original.name(tensor)!r}"] if tensor else []

    def _not_finite_in_float(self) -> Iterator[Proposal]:
        for output in self._survey.outputs:
            if output.not_finite_in_float:
                yield self._finding(
                    "nan_output",
                    output.name,
                    f"The float model itself gives NaN or infinity in {output.name!r}.",
                    [
                        f"{output.not_finite_in_float:,} values are affected, and are not compared",
                        *self._first(self._survey.first_not_finite_in_float),
                    ],
                    Fix("Check the data and their preprocessing, and then the model's export."),
                )

    def _dead_outputs(self) -> Iterator[Proposal]:
        for output in self._survey.outputs:
            if output.not_finite:
                yield self._finding(
                    "nan_output",
                    output.name,
                    f"{output.name!r} holds NaN or infinity where the float model has numbers.",
                    [
                        f"{output.not_finite:,} values are affected",
                        *self._first(self._survey.first_not_finite),
                    ],
                    Fix("An operand was rounded to 0 or below. Give it 16 bits, or an epsilon."),
                )
            elif output.is_stuck:
                value = output.only_value
                what = "the same for every input" if value is None else f"{value:g} everywhere"
                yield self._finding(
                    "constant_output",
                    output.name,
                    f"{output.name!r} is {what}, and in the float model it is not.",
                    [f"seen on {self._survey.inputs:,} input{'s' * (self._survey.inputs > 1)}"],
                    Fix("Fix the other findings. If there is none, give this output 16 bits."),
                )

    def _wrong_at_16_bits(self, wide: ErrorStatistics | None) -> Iterator[Proposal]:
        outputs = [(o.error.sqnr, o.name) for o in (wide.outputs if wide else ()) if o.error]
        if wide is None or not outputs or min(outputs)[0] >= POOR_DB:
            return
        sqnr, name = min(outputs)
        poor = (t for t, figures in wide.tensors.items() if figures.accumulated.sqnr < POOR_DB)
        evidence = [
            f"at 16 bits the first tensor below {POOR_DB} dB is {wide.original.name(tensor)!r}"
            for tensor in [next(poor, None)]
            if tensor
        ]
        yield self._finding(
            "wrong_at_16_bits",
            name,
            f"{name!r} is wrong at 16 bits too ({sqnr:.1f} dB).",
            evidence,
            Fix(
                "Fix the other findings first. Then try --effort best for the weights, and leave "
                "what still fails in float, with --end or --precision NAME=fp16."
            ),
        )

    def _spread(self, explained: Collection[Source]) -> Iterator[Proposal]:
        rest = {source: cost for source, cost in self._costs.items() if source not in explained}
        noise = sum(rest.values())
        left = decibels(noise if explained else cost_of(self._survey.errors))
        matters = left < POOR_DB or (self._is_lost and not explained)
        if not (noise and matters) or (explained and not self._at_outputs):
            return
        ranked, half, count = sorted(rest.values(), reverse=True), noise / 2, 0
        while half > 0 and count < len(ranked):
            half, count = half - ranked[count], count + 1
        message = "The error is spread over many layers, and no one of them is to blame."
        if explained:
            message = "The rest of the error is spread over many layers."
        if count <= _FEW_CULPRITS:
            largest = sorted(rest, key=rest.__getitem__, reverse=True)[:count]
            names = dict.fromkeys(repr(self._survey.original.name(s.tensor)) for s in largest)
            message = f"Small errors add up, and the largest are at {', '.join(names)}."
        yield self._finding(
            "spread",
            None,
            message,
            [
                f"{len(rest):,} tensors and weights together leave the outputs an SQNR of "
                f"{'about ' * bool(explained)}{left:.1f} dB",
                f"the largest makes {percent(ranked[0] / noise)} of that noise, and it takes "
                f"{count:,} of them to make half",
            ],
            self._search,
            noise,
        )
