"""`analyze`: compare a quantized model with its original."""

import os
from dataclasses import asdict, replace
from functools import partial

from qopt.analysis.advice import Judging
from qopt.analysis.analyzer import Invocation, analyze_graphs, check_options
from qopt.analysis.fixes import Options
from qopt.analysis.reports import AnalyzeReport
from qopt.api.defaults import completed, completed_shapes, store_class_names
from qopt.api.evaluated_models import Simulation
from qopt.api.quantize import for_quantizing, quantize
from qopt.data.dataset import Dataset
from qopt.data.feeds import Data
from qopt.data.forms import repeatable
from qopt.data.preprocessing import feeding_steps
from qopt.graph.core import Graph
from qopt.graph.load import Shapes, load
from qopt.graph.source import ModelLike, open_model
from qopt.options import (
    DataOptions,
    HeadOptions,
    PathLike,
    Progress,
    QuantizeOptions,
    RewriteOptions,
    flat_options,
    no_progress,
)
from qopt.rewriter.rewriting import rewrite_graph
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

    Without `quantized`, the model is quantized plainly, in 8 bits and in 16. Sensitivities are
    measured on `sensitivity` of the inputs, by default on as many as the model's size affords.
    Fixes are tried if less than `keep` of the score is left, which `labels` make the real one.
    """
    tell = progress or no_progress
    graph, request = load(open_model(model)), TargetRequest(target, sdk, soc)
    check_options(graph, sensitivity, threads)
    QuantizeOptions(keep=keep)  # checks it
    shapes, data, notes = completed_shapes(model if quantized is None else quantized, shapes, data)
    notes += store_class_names(graph, model, task)

    def plainly(precision: str) -> ModelLike:
        tell(f"quantizing to {precision}", 0, None)
        # The comparison with the original is its verification.
        return quantize(
            model,
            data,
            target,
            sdk=sdk,
            soc=soc,
            shapes=shapes,
            **asdict(pixels),
            **asdict(task),
            effort="plain",
            precision=precision,
            verify=False,
            progress=lambda what, done, total: tell(what, done, total) if done else None,
        ).model

    wide, narrow = None, quantized
    if narrow is None:
        told = completed(load(open_model(model), shapes), model, repeatable(data), pixels)
        data, pixels, notes = told.data, told.pixels, told.notes + notes
        narrow = plainly("int8")
        wide = load_quantized(open_model(plainly("int16")), shapes)
    read = load_quantized(open_model(narrow), shapes)
    chosen, profile = Simulation(request, arithmetic, 1).chip(read.graph)
    if quantized is not None:
        told = completed(read.graph, model, data, pixels)
        data, pixels, notes = told.data, told.pixels, told.notes + notes
    steps = feeding_steps(read.graph, pixels)
    inputs = [value for value in read.graph.inputs if value.const is None]
    feeds = Dataset(data, inputs, steps, one_by_one=True)
    report = analyze_graphs(
        graph,
        read,
        feeds,
        chosen,
        Judging(feeds, task, partial(rewritten_for_trial, model), labels, keep),
        arithmetic=profile,
        at_16_bits=wide,
        sensitivity=sensitivity,
        threads=threads,
        progress=tell,
        invocation=Invocation(_path(model), _path(quantized), _path(target), steps),
    )
    return replace(report, notes=[*notes, *feeds.notes, *report.notes])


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
