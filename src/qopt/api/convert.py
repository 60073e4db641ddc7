"""`convert`: from a float model to the vendor's folder, through all the steps."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from qopt.analysis.advice import Judging, Searched
from qopt.analysis.analyzer import Invocation, analyze_graphs
from qopt.analysis.fixes import Options
from qopt.analysis.reports import AnalyzeReport
from qopt.api.analyze import rewritten_for_trial
from qopt.api.defaults import completed, open_with_shapes, store_class_names
from qopt.api.edited_inputs import dataset_after_edits
from qopt.api.quantize import for_quantizing
from qopt.api.recipe import RECIPE, recipe_text
from qopt.data.dataset import Dataset
from qopt.data.feeds import Data
from qopt.data.preprocessing import feeding_steps
from qopt.errors import QoptError
from qopt.graph.core import Graph
from qopt.graph.extract import copy_of
from qopt.graph.info import update_info
from qopt.graph.load import Shapes
from qopt.graph.save import to_model
from qopt.graph.source import ModelLike
from qopt.options import (
    FITTED,
    NEAREST,
    NO_PREPROCESSING,
    DataOptions,
    ExportOptions,
    HeadOptions,
    PathLike,
    Progress,
    QuantizeOptions,
    RewriteOptions,
    flat_options,
    no_progress,
)
from qopt.qgraph.writer import write_qdq
from qopt.quant.quantizer import Quantization, quantize_graph
from qopt.quant.reports import QuantizeReport
from qopt.quant.widths import EVERY_TENSOR, FLOAT16, parse
from qopt.reports import RewriteReport, _Report
from qopt.rewriter.rewriting import Rewriting, rewrite_graph
from qopt.sources import GivenModel
from qopt.targets.choice import TargetRequest
from qopt.targets.target import Target
from qopt.tasks.head import Head
from qopt.vendors.common.folder import QUANTIZED, REWRITTEN, Draft, check_destination, drafting
from qopt.vendors.common.handover import keep_on_host
from qopt.vendors.common.heads import find_head
from qopt.vendors.exporting import exporting_vendor, write_folder
from qopt.vendors.preparing import denied_nodes, prepare
from qopt.vendors.reports import ExportReport
from qopt.vendors.vendor import Vendor

PAGE, REPORT = "report.html", "report.json"
_ANALYZED = 16  # inputs; each goes through the simulator with every tensor kept


@dataclass(frozen=True, kw_only=True)
class ConvertReport(_Report):
    ok: bool  # the target takes the exported model, and `min_sqnr` was reached
    rewrite: RewriteReport
    quantize: QuantizeReport | None
    analyze: AnalyzeReport | None
    export: ExportReport


@flat_options
def convert(
    model: ModelLike,
    folder: PathLike,
    target: PathLike | None = None,
    *,
    data: Data | None = None,
    sdk: str | None = None,
    soc: str | None = None,
    shapes: Shapes | None = None,
    pixels: DataOptions,
    rewriting: RewriteOptions,
    quantizing: QuantizeOptions,
    task: HeadOptions,
    exporting: ExportOptions,
    analysis: bool = True,
    sensitivity: int | None = None,
    progress: Progress | None = None,
) -> ConvertReport:
    """From a float model to the vendor's folder, which also gets two models, a report and a recipe.

    `data` is for the given model's inputs, also with `start` or `two_bytes`.
    """
    in_float16 = parse(quantizing.precision or {}) == {EVERY_TENSOR: FLOAT16}
    if data is None and not (in_float16 or quantizing.ranges):
        raise QoptError("there are no calibration data", "add --data PATH")
    source, shapes, data, notes = open_with_shapes(model, shapes, data, must_be_fixed=True)
    given = GivenModel(model, TargetRequest(target, sdk, soc), shapes, source)
    vendor = exporting_vendor(given.graph, given.target, exporting)
    labels = quantizing.labels, task.class_names
    check_destination(Path(folder), given.files_read(data, rewriting.rules, labels))
    told = completed(given.graph, model, None if in_float16 else data, pixels)
    data, pixels = data if in_float16 else told.data, told.pixels
    notes += told.notes + store_class_names(given.graph, model, task)
    steps = _Steps(given, vendor, Path(folder), task, exporting, progress or no_progress)

    rewritten, dataset = steps.rewrite(rewriting, None if in_float16 else data, pixels, quantizing)
    store_class_names(rewritten.graph, model, task)  # if the rewrite began again from the file
    noted = replace(rewritten.report, notes=notes + rewritten.report.notes)
    rewritten = replace(rewritten, report=noted)
    head = steps.head(rewritten)  # before the long work, since `task` may not fit
    quantization = None if in_float16 else steps.quantize(rewritten, dataset, quantizing)
    analyzed = None
    if quantization and analysis and not dataset.ranges:
        analyzed = steps.analyze(rewritten, head, quantization, dataset, quantizing, sensitivity)
    if quantization:
        weights = FITTED if quantization.is_fitted else NEAREST
        quantizing = replace(quantizing, chosen_16bit=quantization.widened, chosen_weights=weights)
    others: dict[str, object] = {"target": target, "sdk": sdk, "soc": soc, "shapes": shapes}
    others |= {"data": data, "analysis": None if analysis else False, "sensitivity": sensitivity}
    recipe = recipe_text(Path(folder), others, pixels, rewriting, task, exporting, quantizing)
    with drafting(Path(folder)) as draft:
        exported = steps.export(rewritten, head, quantization, dataset, draft, rewriting.verify)
        draft.text(RECIPE, recipe)
        return _report(draft, rewritten.report, quantization, analyzed, exported)


@dataclass
class _Steps:
    """Gives each step what `convert` has in memory."""

    given: GivenModel
    vendor: Vendor
    folder: Path
    task: HeadOptions
    exporting: ExportOptions
    progress: Progress

    def rewrite(
        self,
        options: RewriteOptions,
        data: Data | None,
        pixels: DataOptions,
        quantizing: QuantizeOptions,
    ) -> tuple[Rewriting, Dataset]:
        original = copy_of(self.given.graph)
        steps = feeding_steps(original, pixels)
        folded = replace(pixels, resize=None) if options.fold_preprocessing else NO_PREPROCESSING
        self.progress("rewriting" + " and verifying" * options.verify, 0, None)
        done = rewrite_graph(self.given, for_quantizing(original, options), folded)
        after = self.vendor.review(done.report.after, done.graph, None, False)
        dataset = dataset_after_edits(original, done.graph, data, steps, quantizing.ranges or {})
        return replace(done, report=replace(done.report, after=after)), dataset

    def head(self, rewritten: Rewriting) -> Head:
        parts = [rewritten.graph, rewritten.tail] if rewritten.tail else [rewritten.graph]
        return find_head(parts, self.task)[0]

    def quantize(
        self, rewritten: Rewriting, dataset: Dataset, options: QuantizeOptions
    ) -> Quantization:
        graph, tail = rewritten.graph, rewritten.tail
        return quantize_graph(
            graph, self._target(graph), dataset, options, self.progress, head=self.task, tail=tail
        )

    def analyze(
        self,
        rewritten: Rewriting,
        head: Head,
        quantization: Quantization,
        dataset: Dataset,
        options: QuantizeOptions,
        sensitivity: int | None,
    ) -> AnalyzeReport:
        self.progress("analyzing", 0, None)
        graph, named = rewritten.graph, self.given.request.name
        paths = str(self.folder / REWRITTEN), str(self.folder / QUANTIZED)

        def rewrite(target: Target, shapes: Shapes, asked: Options) -> tuple[Graph, Graph | None]:
            if not asked:
                return graph, None
            return rewritten_for_trial(to_model(graph), target, shapes, asked)

        searched = Searched(quantization.report, head, rewritten.tail)
        return analyze_graphs(
            graph,
            quantization.quantized,
            dataset.sample(_ANALYZED),
            self._target(graph),
            Judging(dataset, self.task, rewrite, options.labels, options.keep, searched),
            sensitivity=sensitivity,
            progress=self.progress,
            invocation=Invocation(*paths, os.fspath(named) if named else None, dataset.steps),
        )

    def export(
        self,
        rewritten: Rewriting,
        head: Head,
        quantization: Quantization | None,
        dataset: Dataset,
        draft: Draft,
        verify: bool,
    ) -> ExportReport:
        self.progress("exporting", 0, None)
        graph, weights = rewritten.graph, None
        draft.model(REWRITTEN, graph)
        if quantization:
            graph = write_qdq(quantization.quantized)
            draft.model(QUANTIZED, graph)
        if quantization and "--weights" in self.vendor.flags:
            weights = quantization.prepared
            update_info(weights.header, equalization=graph.info.equalization)
        if dataset.ranges:  # the vendor's tool must not calibrate on noise
            dataset = Dataset(None, graph.inputs, dataset.steps)
        handover = prepare(
            graph,
            self.given,
            dataset,
            self.exporting,
            task=self.task,
            unrounded=head,
            precision=None if quantization else FLOAT16,
            tail=rewritten.tail,
            weights=weights,
            progress=self.progress,
        )
        saved = draft.path / (QUANTIZED if quantization else REWRITTEN)
        return write_folder(self.vendor, handover, draft, saved, verify)

    def _target(self, graph: Graph) -> Target:
        target = self.given.target
        return keep_on_host(target, denied_nodes(graph, target, self.exporting.deny, []))


def _report(
    draft: Draft,
    rewritten: RewriteReport,
    quantization: Quantization | None,
    analyzed: AnalyzeReport | None,
    exported: ExportReport,
) -> ConvertReport:
    draft.text(PAGE, (analyzed or rewritten).to_html())
    quantized = quantization.report if quantization else None
    report = ConvertReport(
        ok=exported.ok and not rewritten.unverified_changes and (not quantized or quantized.ok),
        rewrite=rewritten,
        quantize=quantized,
        analyze=analyzed,
        export=replace(exported, files=sorted([*draft.listing(), REPORT])),
    )
    draft.json(REPORT, report.to_dict())
    return report
