"""Quantize a rewritten graph: calibrate, equalize, choose widths, round, measure."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from qopt.data.dataset import Dataset
from qopt.data.preprocessing import Preprocessing
from qopt.errors import QoptError, some_names, unknown_name
from qopt.graph.core import Graph, Node
from qopt.graph.extract import copy_of
from qopt.graph.info import EqualizationRecord, InputRecord, QuantizationRecord, update_info
from qopt.graph.runtime import RunError
from qopt.options import Progress, QuantizeOptions, no_progress
from qopt.qgraph.graph import QuantizedGraph
from qopt.qgraph.runner import Tensors
from qopt.qgraph.writer import write_qdq
from qopt.quant import quality, refit, sanity, stored
from qopt.quant.assembly import assemble
from qopt.quant.calibration import calibrate
from qopt.quant.decoding import decoding_nodes, even_out_channels
from qopt.quant.equalize import equalize
from qopt.quant.gains import gains_of
from qopt.quant.heap import release_freed
from qopt.quant.masks import Masks
from qopt.quant.memory import expected_bytes
from qopt.quant.noise import noises
from qopt.quant.opset import copy_for_pairs, unflatten_softmaxes
from qopt.quant.placement import Placement
from qopt.quant.plan import Basis, Plan
from qopt.quant.ranges import METHODS, Ranges
from qopt.quant.reports import CurvePoint, OutputQuality, QuantizeReport
from qopt.quant.search import Asked, Search, best_order, left_out, open_causes
from qopt.quant.statistics import Statistics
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
    refits: bool = False


EFFORTS = {
    "plain": Effort("minmax", False, False, False),
    "fast": Effort(),
    "best": Effort(refits=True),
}
_RESCUED_DB = 20.0
_LEFT_BY_REFIT = 0.25  # of the noise of rounding the weights


@dataclass(frozen=True)
class Quantization:
    quantized: QuantizedGraph
    prepared: Graph  # in float: masks softened, channels equalized, weights not yet rounded
    calibration: stored.Calibration
    report: QuantizeReport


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
) -> Quantization:
    """`graph` is rewritten for the target already, and is left as it is.

    `stats` are a file of saved statistics, and the fingerprint of the model that they must be of.
    """
    check_request(graph, dataset, options, has_stats=stats is not None)
    try:
        return Quantizer(graph, target, dataset, options, progress, stats).run()
    except RunError as error:
        raise QoptError(
            f"onnxruntime cannot run the model while it is quantized: {error}",
            "cut off that part with `qopt rewrite --end`",
        ) from None


@dataclass
class _Built:
    plan: Plan
    quantized: QuantizedGraph
    refitted: int
    outputs: list[OutputQuality]


class Quantizer:
    def __init__(
        self,
        graph: Graph,
        target: Target,
        dataset: Dataset,
        request: QuantizeOptions,
        progress: Progress,
        stats: tuple[Path, int] | None,
    ) -> None:
        self._request, self._target, self._effort = request, target, EFFORTS[request.effort]
        self._dataset, self._progress = dataset, progress
        self._method = request.method or self._effort.method
        self._given_precision = parse(request.precision or {})
        self._searches = request.max_16bit is not None or request.min_sqnr is not None
        self._exact, graph = graph, copy_of(graph)
        self._rescues = not self._searches and EVERY_TENSOR not in self._given_precision
        unflatten_softmaxes(graph)
        self._placement = Placement(graph, target)
        if not self._placement.groups:
            raise QoptError(
                "the target takes no float32 layer of this model, so there is nothing to quantize",
                "`qopt check` says why",
            )
        self._widths = Widths(self._placement)
        # 8 bits are the default, so asking for them everywhere does not bar the search.
        self._precision = {
            n: kind
            for n, kind in self._given_precision.items()
            if (n, kind) != (EVERY_TENSOR, INT8)
        }
        self._asked = self._widths.asked(self._precision)
        if set(self._widths.bits(self._asked).values()) == {16}:
            self._target = replace(target, scheme=target.scheme.for_16_bits(graph))
        # Refuses a model that cannot be written, before the long work.
        copy_for_pairs(graph, self._searches or INT16 in self._asked.values())
        self._stored = None
        if stats:
            self._stored = stored.read(stats[0], self._placement, stats[1])
            dataset.prepare_with(stored.steps_for(self._stored, dataset.steps))
        self._inputs = dataset if dataset.count != 0 or dataset.has_data else None
        self._reference: quality.FloatReference | None = None
        self._notes: list[str] = []
        self._measured_by = ""

    def run(self) -> Quantization:
        request, placement, effort = self._request, self._placement, self._effort
        memory = expected_bytes(placement, self._inputs, effort.refits)
        self._progress(f"expecting to use about {memory / 1e9:.1f} GB of memory", 0, None)
        release_freed()  # by the rewrite and its verification
        calibration = self._calibration()
        if self._inputs:
            self._progress("running the float model", 0, None)
            self._reference = quality.FloatReference(self._exact, self._inputs)
        self._progress("choosing scales", 0, None)
        statistics = dict(calibration.statistics)
        host = self._keep_extremes_in_float(statistics)
        self._widths.keep_saturating_softmaxes_narrow(statistics)
        placement, bits = self._placement, self._widths.bits(self._asked)
        gains, factors = gains_of(placement, statistics), dict[str, EqualizationRecord]()
        if effort.equalizes:
            care = _LEFT_BY_REFIT if effort.refits else 1
            statistics, factors = equalize(placement, statistics, gains, bits, care)
        ranges = Ranges(placement, statistics, gains, self._method)
        basis = Basis(placement, statistics, ranges, effort.searches_weights, effort.corrects_bias)
        asked, built, curve = (
            self._searched(basis, request.min_sqnr)
            if self._searches
            else (self._asked, self._build(basis, self._asked, True), [])
        )
        if self._rescues and any(output.problem for output in built.outputs):
            self._notes.append("8 bits left an output unusable, so some tensors got 16")
            asked, built, curve = self._searched(basis, _RESCUED_DB)

        graph, problems = built.quantized.graph, _problems(built.outputs, request.min_sqnr)
        in_float16 = [
            v.name for group, kind in asked.items() if kind == FLOAT16 for v in group.tensors
        ]
        self._remember(graph, calibration, factors, in_float16, host)
        report = QuantizeReport(
            ok=not problems,
            effort=request.effort,
            method=self._method,
            inputs=calibration.inputs,
            trial=calibration.trial,
            tensors=len(built.plan.params),
            layers=len(built.plan.rounded),
            equalized=len(factors),
            refitted=built.refitted,
            wide=self._widths.describe(asked, curve),
            float16=in_float16,
            float_nodes=[node.label for node in host],
            outputs=built.outputs,
            arithmetic=self._target.scheme.arithmetic,
            problems=problems,
            checked_against=self._checked_against(),
            expected_bytes=memory,
            warnings=calibration.warnings,
            notes=[
                *self._dataset.notes,
                *self._widths.notes(asked),
                *built.plan.notes,
                *self._notes,
            ],
            rewrite=None,
            check=survey(Judge(write_qdq(built.quantized), self._target)),
        )
        return Quantization(built.quantized, placement.graph, calibration, report)

    def _keep_extremes_in_float(self, statistics: Statistics) -> list[Node]:
        """Soften the masks, and find the nodes that the chip takes and integers would ruin."""
        graph, taken = self._placement.graph, self._placement.layer_of
        masked, host = Masks(graph).soften(statistics)
        if not self._request.decode_on_npu:
            host |= decoding_nodes(graph, statistics)
            host |= even_out_channels(graph, statistics, self._placement.axes)
        names = frozenset(value.name for node in host for value in node.results)
        placement = Placement(
            graph, replace(self._target, on_host=self._target.on_host | names), masked
        )
        if not placement.groups:  # the model is all decoding, and there is nothing else to quantize
            placement, host = Placement(graph, self._target, masked), set()
        in_float = {n for node in host for n in (node.name, *(v.name for v in node.results))}
        if named := [name for name in self._precision if name and name in in_float]:
            self._notes.append(f"{some_names(named)} stays in float on the host, with the decoding")
        self._placement, self._widths = placement, Widths(placement)
        self._asked = self._widths.asked(
            {n: k for n, k in self._precision.items() if n not in named}
        )
        return [n for n in placement.nodes if n in host and (n in taken or n.origin)]

    def _calibration(self) -> stored.Calibration:
        dataset = self._dataset
        if self._stored:
            for _ in self._streamed("reading the data"):
                pass
            recorded = self._preprocessing() | self._stored.preprocessing
            return replace(self._stored, preprocessing=recorded)
        statistics = calibrate(self._placement, self._streamed("calibrating"))
        trial = [value.name for value in dataset.ranges]
        warnings = list(sanity.data_warnings(self._placement, statistics, dataset))
        return stored.Calibration(
            statistics, dataset.size(), trial, self._preprocessing(), warnings
        )

    def _preprocessing(self) -> dict[str, InputRecord]:
        return {
            name: step.record
            for name, step in self._dataset.steps.items()
            if name in self._dataset.prepared or step != Preprocessing()
        }

    def _streamed(self, what: str) -> Iterator[Tensors]:
        for done, feed in enumerate(self._dataset, 1):
            yield feed
            self._progress(what, done, self._dataset.count)

    def _searched(self, basis: Basis, goal: float | None) -> tuple[Asked, _Built, list[CurvePoint]]:
        request, widths, asked = self._request, self._widths, self._asked
        plan, tick = (
            Plan(basis, widths.bits(asked)),
            partial(self._progress, "rounding each tensor alone"),
        )
        share, before = request.max_16bit, widths.describe(asked, [])
        if share is not None and (taken := max(before.mac_share, before.tensor_share)) > share:
            self._notes.append(f"--precision alone takes a share of {taken:.1%}, above --max-16bit")
        found = noises(basis, plan, open_causes(widths, asked), self._reference, tick)
        order = best_order(widths, asked, found, 1 if share is None else share)
        self._notes += left_out(widths, found, order)
        self._progress("trying sets of 16-bit tensors", 0, None)
        search = Search(widths, asked, order, partial(self._build, basis))
        count = search.worthwhile() if goal is None else search.reaching(goal)
        if not self._effort.refits:
            plan = Plan(basis, widths.bits(search.chosen(count)))
            built = _Built(plan, assemble(plan), 0, search.outputs(count))
        elif goal is not None:
            count, built = search.refitted(count, goal)
        else:
            built = self._build(basis, search.chosen(count), True)
        return search.chosen(count), built, search.curve()

    def _build(self, basis: Basis, asked: Asked, whole: bool) -> _Built:
        """Only the `whole` effort refits the weights."""
        plan, refitted = Plan(basis, self._widths.bits(asked)), 0
        if whole and self._effort.refits and self._inputs:
            refitted = refit.refit(plan, self._inputs, partial(self._progress, "fitting layer"))
        quantized = assemble(plan)
        if whole and self._reference:
            self._progress("measuring the result", 0, None)
        outputs: list[OutputQuality] = []
        if self._reference:
            outputs, self._measured_by = self._reference.measure(quantized, self._target)
        return _Built(plan, quantized, refitted, outputs)

    def _checked_against(self) -> str:
        if self._reference is None:
            return "nothing, since there were no data"
        count = len(self._reference.feeds)
        return f"the float model on {count} of the calibration inputs, in {self._measured_by}"

    def _remember(
        self,
        graph: Graph,
        calibration: stored.Calibration,
        factors: dict[str, EqualizationRecord],
        in_float16: Iterable[str],
        host: Iterable[Node],
    ) -> None:
        request = self._request
        record = QuantizationRecord(
            effort=request.effort,
            precision=self._given_precision,
            max_16bit=request.max_16bit and float(request.max_16bit),
            min_sqnr=request.min_sqnr and float(request.min_sqnr),
            trial=tuple(calibration.trial),
            float16=tuple(in_float16),
            host=tuple(value.name for node in host for value in node.results),
        )
        preprocessing = calibration.preprocessing | graph.info.folded
        update_info(
            graph.header, preprocessing=preprocessing, equalization=factors, quantization=record
        )


def _problems(outputs: list[OutputQuality], goal: float | None) -> list[str]:
    texts = {
        "noise": "is mostly noise ({:.1f} dB)",
        "constant": "is constant, and in the float model it is not",
        "not_finite": "holds NaN or infinity where the float model has numbers",
    }
    found = [f"{q.part!r} {texts[q.problem].format(q.sqnr_db)}" for q in outputs if q.problem]
    reached = quality.worst(outputs)
    if goal is not None and (reached is None or reached < goal):
        found.append(f"{goal:g} dB was not reached; this is the best that 16 bits give")
    return found
