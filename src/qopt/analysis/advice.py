"""Score the analyzed model, and if it has lost its score, find out what brings that back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from qopt.analysis import fixes, verdict
from qopt.analysis.findings import CERTAIN, Proposal
from qopt.analysis.fixes import Fix, Options
from qopt.analysis.gallery import gallery
from qopt.analysis.reports import CostPoint, DifferingInput, Finding, TriedFix, Verdict
from qopt.analysis.runnable import in_onnxruntime, simulated_by
from qopt.analysis.scorer import Outcome, Scorer, Task
from qopt.analysis.survey import ErrorStatistics
from qopt.analysis.trials import Trial, Workbench, helpful, try_fixes
from qopt.data.dataset import Dataset
from qopt.data.feeds import Feed
from qopt.errors import QoptError
from qopt.graph.core import Graph
from qopt.graph.load import Shapes
from qopt.options import HeadOptions, Progress
from qopt.qgraph.graph import QuantizedGraph
from qopt.quant.goals import DEFAULT_KEEP
from qopt.quant.reports import QuantizeReport
from qopt.quant.widths import EVERY_TENSOR, INT16
from qopt.targets.target import Target
from qopt.tasks import GroundTruth, Head, Labels

_FOR_PICTURES = 24  # inputs, where the quantizer has already found that the score is kept
_CLEAR_MISS = 1.5  # times the loss that the goal allows
_ALL_16_BITS = fixes.requantize(
    "Use 16 bits everywhere.", effort="plain", precision={EVERY_TENSOR: INT16}
)


class Searched(NamedTuple):
    """What is known of a model that has just been quantized."""

    report: QuantizeReport
    head: Head  # of the model with its tail
    tail: Graph | None


@dataclass(frozen=True)
class Judging:
    """What it takes to score a model, and to make it anew."""

    dataset: Dataset
    task: HeadOptions
    # The float model as it is to be quantized, after these options of `rewrite`, and any new tail.
    rewrite: Callable[[Target, Shapes, Options], tuple[Graph, Graph | None]]
    labels: Labels | None = None
    keep: float | None = None
    searched: Searched | None = None


class Advice(NamedTuple):
    """Fields of an `AnalyzeReport`."""

    findings: list[Finding]
    verdict: Verdict | None
    fixes: list[TriedFix]
    fixes_tried: int
    curve: list[CostPoint]
    differences: list[DifferingInput]
    pictures: list[list[bytes]]


class Advisor:
    """Reads the labels at once, so that wrong ones stop the analysis before it begins."""

    def __init__(
        self,
        survey: ErrorStatistics,
        quantized: QuantizedGraph,
        first: Feed,
        judging: Judging,
        threads: int,
        progress: Progress,
    ) -> None:
        self._survey, self._quantized, self._judging = survey, quantized, judging
        self._threads, self._progress = threads, progress
        self._report = judging.searched.report if judging.searched else None
        made = quantized.graph.info.quantization
        keep = judging.keep or (made and made.keep) or DEFAULT_KEEP
        self._goal, self.search = round(100 * keep, 6), fixes.search(keep)
        self._verdict: Verdict | None = None
        self._outcome: Outcome | None = None
        self._at_16_bits: Outcome | None = None
        self.notes: list[str] = []
        self._scorer = self._scorer_for(first)

    def _scorer_for(self, first: Feed) -> Scorer | None:
        judging, original = self._judging, self._survey.original
        dataset, labels = judging.dataset, judging.labels
        task: Task | None
        if searched := judging.searched:
            model, tail = in_onnxruntime(original.graph), searched.tail
            task = Task(searched.head, model.then(tail) if tail else model, tail)
            if verdict.was_kept(searched.report, self._goal):
                dataset, labels = dataset.sample(_FOR_PICTURES), None
        elif (task := Task.of(original, self._quantized.graph, first, judging.task)) is None:
            lack = "FLOAT lacks some of the quantized model's outputs"
            if labels is not None:
                raise QoptError(f"{lack}, so it cannot be scored", "use `qopt evaluate`")
            self.notes.append(f"{lack}, so the score was not measured")
            return None
        truth = None if labels is None else GroundTruth(task.head, dataset, labels)
        return Scorer(task, dataset, truth, self._progress)

    def score(self, wide: ErrorStatistics | None) -> None:
        if (scorer := self._scorer) is None:
            return
        try:
            outcome = scorer.outcome(simulated_by(self._survey.simulator), "the quantized model")
            found = verdict.measured_verdict(scorer, outcome, self._goal)
            if wide and not found.ok:
                self._at_16_bits = scorer.outcome(simulated_by(wide.simulator), "it in 16 bits")
        except QoptError as error:
            if self._judging.labels is not None:
                raise
            self.notes.append(f"the score was not measured, since {error.message}")
            return
        self._outcome = outcome
        self._verdict = verdict.quantizers_verdict(found, self._report) if self._report else found

    @property
    def is_kept(self) -> bool:
        return self._verdict is not None and self._verdict.ok

    @property
    def is_lost(self) -> bool:
        """Clearly, since on few inputs a near miss may be chance."""
        if self._verdict is None or self._verdict.ok:
            return False
        return 100 - self._verdict.kept > _CLEAR_MISS * (100 - self._goal)

    @property
    def kept_at_16_bits(self) -> bool:
        return self.is_kept or bool(self._at_16_bits and self._at_16_bits.kept >= self._goal)

    def advise(
        self,
        proposals: Sequence[Proposal],
        target: Target | None,
        commands: verdict.Commands,
        shapes: Shapes,
    ) -> Advice:
        findings = [proposal.finding for proposal in proposals]
        found, outcome, scorer = self._verdict, self._outcome, self._scorer
        if not (found and outcome and scorer):
            return Advice(findings, None, [], 0, [], [], [])
        fault = next((one for one in findings if one.kind in CERTAIN), None)
        obstacle = f"{fault.message} {fault.cure}" if fault else self._obstacle(found, target)
        trials: list[Trial] = []
        shown: list[TriedFix] = []
        if target and not (found.ok or obstacle):
            trials = self._trials(scorer, target, shapes, [proposal.fix for proposal in proposals])
            ranked = helpful(trials, outcome.kept, self._goal)
            shown = verdict.tried_fixes(ranked, outcome, commands)
            findings = [verdict.with_tried_fix(*one, ranked, shown) for one in proposals]
        step = verdict.next_step(found, shown, obstacle)
        found = replace(found, ok=found.ok and fault is None, next_step=step)
        curve = verdict.curve(found, shown, self._report)
        pictures = gallery([scorer.reference, outcome.answers])
        return Advice(findings, found, shown, len(trials), curve, *pictures)

    def _obstacle(self, found: Verdict, target: Target | None) -> str | None:
        """Why no fix can be tried, as what to do about that."""
        if found.ok:
            return None
        if found.basis == "metric":
            return "No fix was tried, since only the quantizer's search uses your metric."
        if target is None:
            return "Add --target, so that fixes can be tried."
        if self._survey.original.was_edited:
            return "Give the model that `qopt rewrite` wrote as FLOAT, so that fixes can be tried."
        return None

    def _trials(
        self, scorer: Scorer, target: Target, shapes: Shapes, own: Sequence[Fix]
    ) -> list[Trial]:
        original, earlier = self._survey.original, fixes.earlier_options(self._quantized)
        made = self._quantized.graph.info.quantization
        general = [] if made and made.effort != "plain" else [fixes.with_default_effort()]
        score = self._report and self._report.score
        if not (score and score.goal):  # or that very search has just failed
            general.append(self.search)
        with TemporaryDirectory() as folder:
            bench = Workbench(
                scorer,
                partial(self._judging.rewrite, target, shapes),
                target,
                self._survey.simulator.arithmetic,
                self._judging.task,
                earlier,
                {original.name(t): original.float_name(t) for t in self._survey.tensors},
                self._threads,
                self._progress,
                Path(folder, "statistics"),
            )
            trials = try_fixes(bench, own, general, self._goal)
        if self._at_16_bits:
            trials.append(Trial(_ALL_16_BITS, self._at_16_bits, _ALL_16_BITS))
        return trials
