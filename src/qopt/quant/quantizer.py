"""Quantize a rewritten graph: calibrate, prepare it, choose its weights and widths, and report."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from qopt.data.dataset import Dataset
from qopt.data.preprocessing import Preprocessing
from qopt.errors import QoptError, unknown_name
from qopt.graph.core import Graph
from qopt.graph.extract import copy_of
from qopt.graph.info import InputRecord, QuantizationRecord, update_info
from qopt.graph.opsets import unflatten_softmaxes
from qopt.graph.runtime import RunError
from qopt.options import FITTED, NO_HEAD, HeadOptions, Progress, QuantizeOptions, no_progress
from qopt.qgraph.graph import QuantizedGraph
from qopt.qgraph.runner import Tensors
from qopt.qgraph.writer import write_qdq
from qopt.quant import sanity, stored
from qopt.quant.assembly import assemble
from qopt.quant.calibration import calibrate, observed
from qopt.quant.choosing import Choice, Chooser, Trials
from qopt.quant.decoding import decoding_nodes
from qopt.quant.gains import measure_gains
from qopt.quant.goals import Goals
from qopt.quant.heap import release_freed
from qopt.quant.masks import Masks
from qopt.quant.memory import expected_bytes
from qopt.quant.opset import copy_for_pairs
from qopt.quant.placement import Placement
from qopt.quant.plan import Basis, Plan
from qopt.quant.preparation import Prepared, prepare
from qopt.quant.quality import FloatReference
from qopt.quant.ranges import METHODS, Ranges
from qopt.quant.reports import QuantizeReport
from qopt.quant.samples import Samples, split_samples
from qopt.quant.scoring import Task
from qopt.quant.statistics import ChannelStatistics, Statistics
from qopt.quant.widths import EVERY_TENSOR, FLOAT16, INT8, INT16, Widths, parse
from qopt.targets.judge import Judge
from qopt.targets.survey import survey
from qopt.targets.target import Target


@dataclass(frozen=True)
class Effort:
    method: str = "error"
    equalizes: bool = True
    searches_weights: bool = True
    corrects_bias: bool = True
    refits: bool | None = None  # None: if the score needs it


EFFORTS = {
    "plain": Effort("minmax", False, False, False, False),
    "fast": Effort(),
    "best": Effort(refits=True),
}
_SEARCH_AGAIN = "without chosen-16bit and chosen-weights, qopt searches for the 16-bit layers again"


@dataclass(frozen=True)
class Quantization:
    quantized: QuantizedGraph
    prepared: Graph  # in float: masks softened, channels equalized, weights not yet rounded
    calibration: stored.Calibration
    report: QuantizeReport
    widened: list[str]  # by the search
    is_fitted: bool


def check_request(
    graph: Graph, dataset: Dataset, options: QuantizeOptions, has_stats: bool = False
) -> None:
    """Refuse what can be refused before any long work."""
    if options.effort not in EFFORTS:
        raise unknown_name("effort", str(options.effort), EFFORTS)
    if options.method is not None and options.method not in METHODS:
        raise unknown_name("method", str(options.method), METHODS)
    parse(options.precision or {})
    sanity.refuse_unfit(graph)
    if dataset.has_data:
        return
    if any(given is not None for given in (options.keep, options.labels, options.metric)):
        raise QoptError("the score cannot be measured without data", "add --data PATH")
    if options.chosen_weights == FITTED and not dataset.ranges:
        raise QoptError("the weights cannot be fitted without data", "add --data PATH")
    if has_stats and (options.effort == "best" or options.min_sqnr is not None or options.ranges):
        raise QoptError(
            "--effort best, --min-sqnr and --range need more than statistics", "add --data PATH"
        )
    if not has_stats and not dataset.ranges:
        for value in (value for value in graph.inputs if value.name not in graph.defaults):
            raise QoptError(f"there is no data for input {value.name!r}", "add --data PATH")


def quantize_graph(
    graph: Graph,
    target: Target,
    dataset: Dataset,
    options: QuantizeOptions,
    progress: Progress = no_progress,
    stats: tuple[Path, int] | None = None,
    head: HeadOptions = NO_HEAD,
    tail: Graph | None = None,
) -> Quantization:
    """`graph` is rewritten for the target already, and is left as it is.

    `stats` are a file of saved statistics, and the fingerprint of the model that they must be of.
    A model that was cut is scored with its `tail`.
    """
    check_request(graph, dataset, options, has_stats=stats is not None)
    with _in_onnxruntime():
        return Quantizer(graph, target, dataset, options, progress).run(stats, head, tail)


def quantize_plainly(
    graph: Graph, target: Target, dataset: Dataset, progress: Progress
) -> list[QuantizedGraph]:
    """In 8 bits and in 16, as `--effort plain` does, but from one calibration and unscored."""
    both = [QuantizeOptions(effort="plain", precision=kind) for kind in (INT8, INT16)]
    check_request(graph, dataset, both[0])
    with _in_onnxruntime():
        quantizers = [Quantizer(graph, target, dataset, options, progress) for options in both]
        seen = quantizers[0].extremes()
        return [quantizer.unscored(seen) for quantizer in quantizers]


@contextmanager
def _in_onnxruntime() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise QoptError(
            f"onnxruntime cannot run the model while it is quantized: {error}",
            "cut off that part with `qopt rewrite --end`",
        ) from None


class Quantizer:
    def __init__(
        self,
        graph: Graph,
        target: Target,
        dataset: Dataset,
        options: QuantizeOptions,
        progress: Progress,
    ) -> None:
        self._exact, self._dataset, self._progress = graph, dataset, progress
        self._options, self._effort = options, EFFORTS[options.effort]
        self._method = options.method or self._effort.method
        self._given_precision = given = parse(options.precision or {})
        # 8 bits are where the search starts, so they are no tensor's own choice.
        self._precision = {
            n: kind for n, kind in given.items() if (n, kind) != (EVERY_TENSOR, INT8)
        }
        self._goals = Goals.of(options, EVERY_TENSOR in given)
        if dataset.ranges and not self._goals.is_asked and self._goals.keep:
            self._goals = replace(self._goals, keep=0)  # noise has no score to keep
        self._share = options.max_16bit
        if self._share is None:
            self._share = float(options.min_sqnr is not None or EVERY_TENSOR not in given)
        if not dataset.has_data and not dataset.ranges and options.max_16bit is None:
            self._share = 0

        graph = copy_of(graph)
        unflatten_softmaxes(graph)
        Masks(graph).lift_out_of_biases()
        graph.journal.clear()
        self._placement = Placement(graph, target)
        if not self._placement.groups:
            raise QoptError(
                "the target takes no float32 layer of this model, so there is nothing to quantize",
                "`qopt check` says why",
            )
        widths = Widths(self._placement)
        asked = widths.asked(self._precision)
        if set(widths.bits(asked).values()) == {16}:
            host = set() if options.decode_on_npu else decoding_nodes(graph, {})
            self._placement = Placement(
                graph, replace(target, scheme=target.scheme.for_16_bits(graph, host))
            )
        # Refuses a model that cannot be written, before the long work.
        copy_for_pairs(
            graph, bool(options.max_16bit or options.min_sqnr) or INT16 in asked.values()
        )

    def run(
        self, stats: tuple[Path, int] | None, head: HeadOptions, tail: Graph | None
    ) -> Quantization:
        dataset, effort, options = self._dataset, self._effort, self._options
        saved = stats and stored.read(stats[0], self._placement, stats[1])
        if saved:
            dataset.prepare_with(stored.steps_for(saved, dataset.steps))
        task = Task.of(self._exact, tail, dataset, head, options)
        has_inputs = dataset.has_data or dataset.count != 0
        samples = split_samples(self._exact, dataset, task) if has_inputs else None
        memory = expected_bytes(
            self._placement, samples.fitting if samples else None, effort.refits is not False
        )
        self._progress(f"expecting to use about {memory / 1e9:.1f} GB of memory", 0, None)
        release_freed()  # by the rewrite and its verification
        calibration = self._calibration(samples, saved, task)
        trials = self._trials(samples, task) if samples else None
        if saved:
            calibration = replace(saved, preprocessing=self._preprocessing() | saved.preprocessing)
        self._progress("choosing scales", 0, None)
        prepared, basis = self._prepared(calibration.statistics)
        chooser = Chooser(prepared, basis, self._goals, self._share or 0, trials, self._progress)
        if options.is_chosen:
            fits = options.chosen_weights == FITTED if options.chosen_weights else effort.refits
            choice = chooser.repeat(options.chosen_16bit, bool(fits))
        else:
            choice = chooser.choose(effort.refits)
        quantized = assemble(choice.plan)
        self._remember(quantized.graph, calibration, prepared, choice)
        checked = _checked_against(trials, choice, is_calibrated_here=not saved)
        report = self._report(quantized, calibration, prepared, choice, checked, memory)
        widened = [g.name for g, kind in choice.asked.items() if prepared.asked.get(g) != kind]
        is_fitted = bool(basis.fitted)
        return Quantization(quantized, prepared.graph, calibration, report, widened, is_fitted)

    def extremes(self) -> dict[str, ChannelStatistics]:
        """By name, all that min-max ranges need."""
        feeds = self._streamed("calibrating", self._dataset)
        return {v.name: seen for v, seen in calibrate(self._placement, feeds, binned=False).items()}

    def unscored(self, seen: dict[str, ChannelStatistics]) -> QuantizedGraph:
        statistics = {value: seen[value.name] for value in observed(self._placement)}
        prepared, basis = self._prepared(statistics)
        choice = Choice(Plan(basis, prepared.widths.bits(prepared.asked)), prepared.asked)
        quantized = assemble(choice.plan)
        calibration = stored.Calibration(statistics, 0, [], self._preprocessing(), [])
        self._remember(quantized.graph, calibration, prepared, choice)
        return quantized

    def _prepared(self, calibrated: Statistics) -> tuple[Prepared, Basis]:
        effort = self._effort
        prepared = prepare(
            self._placement,
            calibrated,
            self._precision,
            decode_on_npu=self._options.decode_on_npu,
            equalizes=effort.equalizes,
            skips_tails=self._method == "error",
        )
        placement, statistics = prepared.widths.placement, prepared.statistics
        ranges = Ranges(placement, statistics, self._method)
        # A vendor's tool that rounds the weights itself clips none of them.
        searches = effort.searches_weights and placement.scheme.keeps_rounding
        return prepared, Basis(placement, statistics, ranges, searches, effort.corrects_bias)

    def _calibration(
        self, samples: Samples | None, saved: stored.Calibration | None, task: Task
    ) -> stored.Calibration:
        if saved:
            return saved
        assert samples is not None
        placement, fitting = self._placement, samples.fitting
        statistics = calibrate(placement, self._streamed("calibrating", fitting))
        # Who asks for decibels wants every output clean, and not only what the task reads.
        head = task.head_within(placement.graph) if self._options.min_sqnr is None else task.general
        feeds = self._streamed("measuring sensitivity", samples.gradients)
        measure_gains(placement, statistics, feeds, head)
        release_freed()
        trial = [value.name for value in fitting.ranges]
        warnings = list(sanity.data_warnings(placement, statistics, fitting))
        return stored.Calibration(
            statistics, fitting.size(), trial, self._preprocessing(), warnings
        )

    def _trials(self, samples: Samples, task: Task) -> Trials:
        self._progress("running the float model", 0, None)
        held = samples.held_back
        held_back = FloatReference(self._exact, held, task) if held else None
        return Trials(samples.fitting, FloatReference(self._exact, samples.search, task), held_back)

    def _preprocessing(self) -> dict[str, InputRecord]:
        return {
            name: step.record
            for name, step in self._dataset.steps.items()
            if name in self._dataset.prepared or step != Preprocessing()
        }

    def _streamed(self, what: str, inputs: Dataset) -> Iterator[Tensors]:
        for done, feed in enumerate(inputs, 1):
            yield feed
            self._progress(what, done, inputs.count)

    def _remember(
        self, graph: Graph, calibration: stored.Calibration, prepared: Prepared, choice: Choice
    ) -> None:
        options = self._options
        record = QuantizationRecord(
            effort=options.effort,
            precision=self._given_precision,
            max_16bit=options.max_16bit and float(options.max_16bit),
            min_sqnr=options.min_sqnr and float(options.min_sqnr),
            keep=options.keep and float(options.keep),
            trial=tuple(calibration.trial),
            float16=tuple(_in_float16(choice)),
            host=tuple(value.name for node in prepared.host for value in node.results),
        )
        update_info(
            graph.header,
            preprocessing=calibration.preprocessing | graph.info.folded,
            equalization=prepared.factors,
            quantization=record,
        )

    def _report(
        self,
        quantized: QuantizedGraph,
        calibration: stored.Calibration,
        prepared: Prepared,
        choice: Choice,
        checked_against: str,
        memory: int,
    ) -> QuantizeReport:
        widths, quality, goals = prepared.widths, choice.quality, self._goals
        limit = _SEARCH_AGAIN if self._options.is_chosen else _limit(self._share or 0)
        problems = list(sanity.data_problems(widths.placement, prepared.statistics))
        problems += goals.problems(quality, limit) if quality else []
        notes = [*self._dataset.notes, *widths.notes(choice.asked), *choice.plan.notes]
        notes += prepared.notes + choice.notes + (goals.doubts(quality, limit) if quality else [])
        own = widths.describe(prepared.asked, [])
        taken, most = max(own.mac_share, own.tensor_share), self._options.max_16bit
        if most is not None and taken > most:
            notes.append(f"--precision alone takes a share of {taken:.1%}, above --max-16bit")
        if not quality and goals.keep:
            notes.append("without --data the score is not measured, so nothing was done to keep it")
        score = quality.score if quality and not calibration.trial else None
        return QuantizeReport(
            ok=not problems,
            effort=self._options.effort,
            method=self._method,
            inputs=calibration.inputs,
            trial=calibration.trial,
            tensors=len(choice.plan.params),
            layers=len(choice.plan.rounded),
            equalized=len(prepared.factors),
            gates=prepared.gates,
            refitted=choice.plan.refitted,
            wide=widths.describe(choice.asked, choice.curve),
            float16=_in_float16(choice),
            float_nodes=[node.label for node in prepared.host],
            score=score and replace(score, goal=goals.keep),
            outputs=quality.outputs if quality else [],
            arithmetic=widths.placement.scheme.arithmetic,
            problems=problems,
            checked_against=checked_against,
            expected_bytes=memory,
            warnings=calibration.warnings,
            notes=notes,
            rewrite=None,
            check=survey(Judge(write_qdq(quantized), self._placement.target)),
        )


def _in_float16(choice: Choice) -> list[str]:
    groups = (group for group, kind in choice.asked.items() if kind == FLOAT16)
    return [value.name for group in groups for value in group.tensors]


def _limit(share: float) -> str:
    if share == 1:
        return "more 16-bit layers would not help"
    if share:
        return "a higher --max-16bit would allow more 16-bit layers"
    return "without --precision and --max-16bit, qopt adds the 16-bit layers that it needs"


def _checked_against(trials: Trials | None, choice: Choice, is_calibrated_here: bool) -> str:
    if trials is None or choice.quality is None:
        return "nothing, since there were no data"
    if not (choice.quality.outputs or choice.quality.score):
        return "nothing, since no output is a tensor of numbers"
    inputs = f"{trials.search.count} of the calibration inputs"
    if trials.held_back:
        # Saved statistics may be of any inputs, these among them.
        steps = "calibration and the search" if is_calibrated_here else "the search"
        inputs = f"{trials.held_back.count} inputs held back from {steps}"
    return f"the float model on {inputs}, in {choice.quality.arithmetic}"
