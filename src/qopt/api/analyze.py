"""`analyze`: compare a quantized model with its original."""

import os
from dataclasses import replace
from functools import partial

from qopt.analysis.advice import Judging
from qopt.analysis.analyzer import Invocation, analyze_graphs, check_options
from qopt.analysis.fixes import Options
from qopt.analysis.reports import AnalyzeReport
from qopt.api.defaults import completed, open_with_shapes, store_class_names
from qopt.api.evaluated_models import Simulation
from qopt.api.quantize import for_quantizing
from qopt.data.dataset import Dataset
from qopt.data.feeds import Data
from qopt.graph.core import Graph
from qopt.graph.load import Shapes, load
from qopt.graph.source import ModelLike, open_model
from qopt.options import (
    DataOptions,
    HeadOptions,
    PathLike,
    Progress,
    RewriteOptions,
    check_keep,
    flat_options,
    no_progress,
)
from qopt.quant.quantizer import quantize_plainly
from qopt.rewriter.rewriting import no_collections, rewrite_graph
from qopt.rulelang.library import shipped_folder
from qopt.sim.simulator import load_quantized
from qopt.sources import GivenModel
from qopt.targets.choice import TargetRequest
from qopt.targets.target import Target
from qopt.tasks import Labels

__all__ = ["AnalyzeReport", "analyze"]


@flat_options
def analyze(
    model: ModelLike,
    quantized: ModelLike | None = None,
    *,
    data: Data,
    labels: Labels | None = None,
    keep: float | None = None,
    target: PathLike | None = None,
    sdk: str | None = None,
    soc: str | None = None,
    arithmetic: str | None = None,
    shapes: Shapes | None = None,
    pixels: DataOptions,
    task: HeadOptions,
    sensitivity: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> AnalyzeReport:
    """Say where `quantized` loses the accuracy of the float `model`, why, and what fixes it.

    Without `quantized`, the model is quantized plainly, in 8 bits and in 16. Sensitivities come
    from `sensitivity` of the inputs, by default from as many as the model's size affords.
    Fixes are tried if less than `keep` of the score is left, which `labels` make the real one.
    """
    tell = progress or no_progress
    graph, request = load(open_model(model)), TargetRequest(target, sdk, soc)
    check_options(graph, sensitivity, threads)
    check_keep(keep)
    last = model if quantized is None else quantized
    source, shapes, data, notes = open_with_shapes(last, shapes, data)
    notes += store_class_names(graph, model, task)

    if quantized is None:
        given = GivenModel(model, request, shapes, source)
        told = completed(given.graph, model, data, pixels)
        # The comparison with the original is what verifies the rewrite.
        rewritten = rewrite_graph(given, for_quantizing(given.graph, RewriteOptions(verify=False)))
        feeds = Dataset.for_model(rewritten.graph, told.data, told.pixels)
        tell("quantizing to int8 and int16", 0, None)
        with no_collections():
            narrow, wide = quantize_plainly(rewritten.graph, given.target, feeds, tell)
    else:
        with no_collections():
            narrow, wide = load_quantized(source, shapes), None
        told = completed(narrow.graph, model, data, pixels)
        feeds = Dataset.for_model(narrow.graph, told.data, told.pixels)
    chosen, profile = Simulation(request, arithmetic, 1).chip(narrow.graph)
    report = analyze_graphs(
        graph,
        narrow,
        feeds,
        chosen,
        Judging(feeds, task, partial(rewritten_for_trial, model), labels, keep),
        arithmetic=profile,
        at_16_bits=wide,
        sensitivity=sensitivity,
        threads=threads,
        progress=tell,
        invocation=Invocation(_path(model), _path(quantized), _path(target), feeds.steps),
    )
    return replace(report, notes=[*told.notes, *notes, *feeds.notes, *report.notes])


def rewritten_for_trial(
    model: ModelLike, target: Target, shapes: Shapes, options: Options
) -> tuple[Graph, Graph | None]:
    """Unverified, since its score is then compared with the original's."""
    name = target.name if target.folder.is_relative_to(shipped_folder()) else target.folder
    request = TargetRequest(name, target.patch or target.sdk or None, target.soc or None)
    given = GivenModel(model, request, shapes)
    asked = RewriteOptions(verify=False, **options)
    done = rewrite_graph(given, for_quantizing(given.graph, asked))
    return done.graph, done.tail


def _path(model: ModelLike | None) -> str | None:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else None
