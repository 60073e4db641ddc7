"""The public calls that compare: a quantized model with its original, and two traces."""

import os
from collections.abc import Iterator
from functools import partial

import numpy as np

from qopt.analysis.cures import Cure, earlier_options, feeding_options
from qopt.analysis.findings import Writer
from qopt.analysis.job import Analysis, start
from qopt.analysis.original import load_float
from qopt.analysis.outputs import cost_of
from qopt.analysis.reports import AnalyzeReport, TracesReport
from qopt.analysis.survey import Survey
from qopt.analysis.trace_comparison import traces
from qopt.api.quantize import quantize
from qopt.data.dataset import Dataset
from qopt.data.feeds import Data
from qopt.data.preprocessing import feeding_steps
from qopt.errors import QoptError
from qopt.graph.info import read_info
from qopt.graph.load import Shapes, load
from qopt.graph.source import ModelLike, open_model
from qopt.options import DataOptions, PathLike, PerInput, Progress, Resize
from qopt.reports import TargetChoice
from qopt.sim.profiles.onnx import Onnx
from qopt.sim.profiles.tidl import Tidl
from qopt.sim.simulator import Engine, check_threads
from qopt.targets.choice import TargetRequest
from qopt.targets.target import Target
from qopt.tasks.sqnr import decibels

__all__ = ["AnalyzeReport", "TracesReport", "analyze", "traces"]

_MOST_THREADS = 8  # by default; each holds the tensors of a run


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
    mean: PerInput = None,
    std: PerInput = None,
    swap_rb: bool = False,
    resize: Resize = None,
    sensitivity: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> AnalyzeReport:
    """Say where `quantized` loses the accuracy of the float `model`, why, and what cures it.

    Without `quantized`, the model is quantized plainly, in 8 bits and in 16. Sensitivities are
    measured on `sensitivity` of the inputs, by default on as many as the model's size affords.
    """
    threads = min(os.cpu_count() or 1, _MOST_THREADS) if threads is None else threads
    check_threads(threads)
    if sensitivity is not None and not (
        isinstance(sensitivity, int | np.integer) and sensitivity >= 0
    ):
        raise QoptError(f"--sensitivity cannot be {sensitivity!r}", "give 0 or more")
    pixels = DataOptions(mean=mean, std=std, swap_rb=swap_rb, resize=resize)
    tell = progress or (lambda *_: None)
    graph, request = load_float(model), TargetRequest(target, sdk, soc)
    chosen = request.resolve(graph) if quantized is None else _target_of(quantized, request)
    if arithmetic is None:
        arithmetic = chosen.scheme.arithmetic if chosen else Onnx.name
    chip = sdk, soc
    if chosen:
        knows_chips = str(arithmetic).strip().lower() == Tidl.name == chosen.scheme.arithmetic
        chip = (chosen.patch or chosen.sdk, chosen.soc) if knows_chips else (None, None)

    def survey_of(
        given: ModelLike,
    ) -> tuple[Engine, Dataset, Survey, Iterator[dict[str, np.ndarray]]]:
        engine = Engine(given, arithmetic, 1, *chip, shapes)
        steps = feeding_steps(engine.graph, pixels)
        feeds = Dataset(data, engine.inputs, steps, one_by_one=True, once=True)
        return engine, feeds, *start(model, graph, engine, feeds)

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
            mean=mean,
            std=std,
            swap_rb=swap_rb,
            resize=resize,
            effort="plain",
            precision=precision,
            verify=False,
            progress=lambda what, done, total: tell(what, done, total) if done else None,
        ).model

    def surveyed(given: ModelLike) -> Survey:
        _, feeds, survey, inputs = survey_of(given)
        for done, feed in enumerate(inputs, 1):
            survey.add_run(survey.original.exact(feed))
            tell("ran at 16 bits", done, feeds.count)
        return survey

    with np.errstate(all="ignore"):
        wide, narrow = None, quantized
        if narrow is None:
            if isinstance(data, Iterator):
                fed = load(open_model(model), shapes).inputs
                steps = feeding_steps(graph, pixels)
                data = Dataset(data, fed, steps, optional=list(graph.defaults))
            narrow = plainly("int8")
            wide = surveyed(plainly("int16"))
        engine, feeds, survey, inputs = survey_of(narrow)
        analysis = Analysis(survey, int(threads), tell)
        analysis.run(
            inputs, feeds.count, sensitivity, chosen.scheme.most_multiplier if chosen else 0
        )
    probed = len(analysis.sensitivity.feeds)
    # FLOAT is no model to start from if that would undo a cut, or folded preprocessing.
    edited = survey.original.was_edited
    command = partial(
        Cure.shell_line,
        model=None if edited else _path(model),
        target=_options(request, chosen) + ([] if edited else _pinned(survey)),
        feeding=feeding_options(feeding_steps(engine.graph, pixels)),
        earlier=earlier_options(engine.graph),
    )
    findings = Writer(survey, analysis.costs, bool(probed), command).findings(analysis.cases, wide)
    at_16 = {(output.output, output.name): output for output in (wide.outputs if wide else ())}
    return AnalyzeReport(
        ok=not findings,
        model=_path(model),
        quantized=_path(quantized),
        quantized_here=quantized is None,
        target=_choice(chosen) if chosen else None,
        arithmetic=engine.arithmetic.kind.name,
        exact_with=engine.arithmetic.kind.exact_with,
        inputs=survey.inputs,
        sensitivity_inputs=probed,
        sqnr_db=decibels(cost_of(survey.errors)) if any(e.signal for e in survey.errors) else None,
        findings=findings,
        outputs=[o.figures(at_16.get((o.output, o.name))) for o in survey.outputs],
        tensors=analysis.tensors(wide),
        notes=[*feeds.notes, *survey.original.notes, *_caveats(engine, survey, chosen)],
    )


def _target_of(quantized: ModelLike, request: TargetRequest) -> Target | None:
    source = open_model(quantized)
    if request.name is None and read_info(source.model).target is None:
        return None
    return request.resolve(load(source))


def _caveats(engine: Engine, survey: Survey, chosen: Target | None) -> Iterator[str]:
    name = engine.arithmetic.kind.name
    if chosen and not (engine.arithmetic.chip and chosen.scheme.arithmetic == name):
        yield f"the {name} arithmetic only approximates that of {chosen.name}"
    for output in survey.outputs:
        if output.error and not output.error.signal:
            yield f"the float model's {output.name!r} is 0 on all these inputs, and untested"
    if floats := [layer for layer, form in survey.stepper.forms.items() if form == "float"]:
        kinds = ", ".join(dict.fromkeys(layer.ops[0] for layer in floats))
        yield f"{len(floats)} of the layers ran in float32, and a chip may lose more there: {kinds}"


def _choice(target: Target) -> TargetChoice:
    return TargetChoice(
        name=target.name,
        sdk=target.sdk,
        soc=target.soc,
        assumed=list(target.assumed),
        basis=target.basis,
    )


def _path(model: ModelLike | None) -> str | None:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else None


def _pinned(survey: Survey) -> list[str]:
    words, values = [], survey.original.values
    for tensor in survey.stepper.inputs:
        if tensor.name in values and not values[tensor.name].is_fixed:
            words += ["--shape", f"{tensor.name}={','.join(map(str, tensor.shape))}"]
    return words


def _options(request: TargetRequest, chosen: Target | None) -> list[str]:
    if chosen is None:
        return ["--target", "TARGET"]
    words = ["--target", os.fspath(request.name or chosen.name)]
    for option, value in (("sdk", chosen.patch or chosen.sdk), ("soc", chosen.soc)):
        words += [f"--{option}", value] if value and option not in chosen.assumed else []
    return words
