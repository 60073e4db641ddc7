"""The public calls that compare: a quantized model with its original, and two traces."""

import os
from collections.abc import Iterator
from dataclasses import asdict, replace

from qopt.analysis.analyzer import Invocation, analyze_graphs, check_options
from qopt.analysis.reports import AnalyzeReport, TracesReport
from qopt.analysis.trace_comparison import traces
from qopt.api.quantize import quantize
from qopt.data.dataset import Dataset
from qopt.data.feeds import Data
from qopt.data.preprocessing import feeding_steps
from qopt.graph.load import Shapes, load
from qopt.graph.source import ModelLike, open_model
from qopt.options import DataOptions, PathLike, Progress, flat_options, no_progress
from qopt.sim.profiles import arithmetic_of, choose_arithmetic
from qopt.sim.simulator import load_quantized
from qopt.targets.choice import TargetRequest

__all__ = ["AnalyzeReport", "TracesReport", "analyze", "traces"]


@flat_options
def analyze(
    model: ModelLike,
    quantized: ModelLike | None = None,
    *,
    data: Data,
    target: PathLike | None = None,
    sdk: str | None = None,
    soc: str | None = None,
    arithmetic: str | None = None,
    shapes: Shapes | None = None,
    pixels: DataOptions,
    sensitivity: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> AnalyzeReport:
    """Say where `quantized` loses the accuracy of the float `model`, why, and what fixes it.

    Without `quantized`, the model is quantized plainly, in 8 bits and in 16. Sensitivities are
    measured on `sensitivity` of the inputs, by default on as many as the model's size affords.
    """
    tell = progress or no_progress
    graph, request = load(open_model(model)), TargetRequest(target, sdk, soc)
    check_options(graph, sensitivity, threads)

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
            effort="plain",
            precision=precision,
            verify=False,
            progress=lambda what, done, total: tell(what, done, total) if done else None,
        ).model

    wide, narrow = None, quantized
    if narrow is None:
        if isinstance(data, Iterator):
            fed = load(open_model(model), shapes).inputs
            data = Dataset(data, fed, feeding_steps(graph, pixels), optional=list(graph.defaults))
        narrow = plainly("int8")
        wide = load_quantized(open_model(plainly("int16")), shapes)
    read = load_quantized(open_model(narrow), shapes)
    has_target = target is not None or read.graph.info.target is not None
    chosen = request.resolve(read.graph) if has_target else None
    if chosen:
        profile = arithmetic_of(chosen, arithmetic)
    else:
        profile = choose_arithmetic(arithmetic, sdk, soc, read.graph.header)
    steps = feeding_steps(read.graph, pixels)
    inputs = [value for value in read.graph.inputs if value.const is None]
    feeds = Dataset(data, inputs, steps, one_by_one=True, once=True)
    report = analyze_graphs(
        graph,
        read,
        feeds,
        chosen,
        arithmetic=profile,
        at_16_bits=wide,
        count=feeds.count,
        sensitivity=sensitivity,
        threads=threads,
        progress=progress,
        invocation=Invocation(_path(model), _path(quantized), _path(target), steps),
    )
    return replace(report, notes=[*feeds.notes, *report.notes])


def _path(model: ModelLike | None) -> str | None:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else None
