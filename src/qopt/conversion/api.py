"""The public call that joins the other four."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx

from qopt.api.analyze import AnalyzeReport, analyze
from qopt.api.quantize import quantize
from qopt.api.rewrite import rewrite
from qopt.conversion.feeding import Feeding
from qopt.data.dataset import Dataset
from qopt.data.feeds import Data
from qopt.data.preprocessing import feeding_steps
from qopt.errors import QoptError
from qopt.graph.float_ports import has_other_floats
from qopt.graph.load import Shapes, load
from qopt.graph.source import ModelLike, open_model
from qopt.options import NO_PREPROCESSING, DataOptions, PathLike, PerInput, Progress, Resize
from qopt.quant import widths
from qopt.quant.reports import QuantizeReport
from qopt.quant.widths import FLOAT16
from qopt.reports import RewriteReport, _Report
from qopt.sources import data_files
from qopt.targets.choice import TargetRequest
from qopt.vendors import exporting
from qopt.vendors.common.folder import check_destination, drafting
from qopt.vendors.reports import ExportReport

__all__ = ["ConvertReport", "convert"]

REWRITTEN, QUANTIZED, PAGE, REPORT = (
    "rewritten.onnx",
    "quantized.onnx",
    "report.html",
    "report.json",
)
_ANALYZED = 16  # inputs; each goes through the simulator with every tensor kept
_ONLY_OF_ARRAYS = "only images are prepared"


@dataclass(frozen=True, kw_only=True)
class ConvertReport(_Report):
    ok: bool  # the target takes the exported model, and `min_sqnr` was reached
    rewrite: RewriteReport
    quantize: QuantizeReport | None
    analyze: AnalyzeReport | None
    export: ExportReport


def convert(
    model: ModelLike,
    folder: PathLike,
    target: PathLike | None = None,
    *,
    data: Data | None = None,
    sdk: str | None = None,
    soc: str | None = None,
    shapes: Shapes | None = None,
    mean: PerInput = None,
    std: PerInput = None,
    swap_rb: bool = False,
    resize: Resize = None,
    enable: str | Iterable[str] = (),
    disable: str | Iterable[str] = (),
    rules: PathLike | Iterable[PathLike] = (),
    unshare: str | Iterable[str] = (),
    verify: bool = True,
    fold_preprocessing: bool = False,
    nhwc: bool = False,
    uint8: bool = False,
    float32: bool = False,
    int32_inputs: bool = False,
    two_bytes: str | Iterable[str] = (),
    start: str | Iterable[str] = (),
    end: str | Iterable[str] = (),
    cut_tail: bool = False,
    ranges: Mapping[str, Sequence[float]] | None = None,
    effort: str = "fast",
    method: str | None = None,
    precision: str | Mapping[str, str] | None = None,
    max_16bit: float | None = None,
    min_sqnr: float | None = None,
    decode_on_npu: bool = False,
    analysis: bool = True,
    sensitivity: int | None = None,
    deny: str | Iterable[str] = (),
    nms: bool = True,
    progress: Progress | None = None,
) -> ConvertReport:
    """From a float model to the vendor's folder, which also gets the two models and the report.

    `data` is for the given model's inputs, also with `start` or `two_bytes`.
    """
    tell: Progress = progress or (lambda *_: None)
    request = exporting.Request(
        model=model,
        folder=Path(folder),
        target=TargetRequest(target, sdk, soc),
        deny=[deny] if isinstance(deny, str) else list(deny),
        nms=nms,
        verify=verify,
        progress=tell,
    )
    in_halves = widths.parse(precision or {}) == {widths.EVERY_TENSOR: FLOAT16}
    if data is None and not (in_halves or ranges):
        raise QoptError("there are no calibration data", "add --data PATH")
    pixels: dict[str, Any] = {"mean": mean, "std": std, "swap_rb": swap_rb}
    source = open_model(model)
    original = load(source, shapes)
    chosen = request.target.resolve(original)
    exporting.writer_of(chosen, request)
    exporting.require_fixed_inputs(original)
    check_destination(
        request.folder, source.files() + data_files(data, (v.name for v in original.inputs))
    )
    steps = feeding_steps(original, DataOptions(mean=mean, std=std, swap_rb=swap_rb, resize=resize))

    tell("rewriting" + " and verifying" * verify, 0, None)
    rewritten = rewrite(
        model,
        target,
        sdk=sdk,
        soc=soc,
        shapes=shapes,
        enable=enable,
        disable=disable,
        rules=rules,
        unshare=unshare,
        verify=verify,
        fold_preprocessing=fold_preprocessing,
        nhwc=nhwc,
        uint8=uint8,
        float32=float32 or has_other_floats(original),
        int32_inputs=int32_inputs,
        two_bytes=two_bytes,
        start=start,
        end=end,
        cut_tail=cut_tail,
        **(pixels if fold_preprocessing else {}),
    )
    plain = rewritten.model
    feeding = Feeding(original, load(open_model(plain)), steps, ranges or ())
    with TemporaryDirectory(prefix="qopt-") as scratch:
        data = None if data is None or in_halves else feeding.data(data, Path(scratch))
        pixels = feeding.pixels
        del source, original, feeding
        quantized = analyzed = None
        request = replace(request, model=plain, tail=rewritten.tail)
        if in_halves:
            request = replace(request, precision=FLOAT16, **pixels)
        else:
            quantized = quantize(
                plain,
                data,
                ranges=ranges,
                effort=effort,
                method=method,
                precision=precision,
                max_16bit=max_16bit,
                min_sqnr=min_sqnr,
                decode_on_npu=decode_on_npu,
                progress=tell,
                **pixels,
            )
            # Where a range stood in for an input, the data do not run the model.
            request = replace(request, model=quantized.model, data=None if ranges else data)
            if exporting.takes_float_weights(chosen):
                request = replace(request, weights=plain)
            if analysis and request.data is not None:
                analyzed = _analyzed(plain, quantized.model, request, sensitivity)
        tell("exporting", 0, None)
        job = exporting.Export(request)
        with drafting(request.folder) as draft:
            exported, facts = job.write(draft)
            draft.file(REWRITTEN).write_bytes(plain.SerializeToString())
            if quantized:
                quantized.save(draft.file(QUANTIZED))
            draft.text(PAGE, (analyzed or rewritten.report).to_html())
            report = ConvertReport(
                ok=exported.ok
                and not rewritten.report.unverified_changes
                and (quantized is None or quantized.report.ok),
                rewrite=rewritten.report,
                quantize=quantized.report if quantized else None,
                analyze=analyzed,
                export=replace(exported, files=sorted([*draft.listing(), REPORT])),
            )
            draft.json(REPORT, report.to_dict())
            draft.seal(**facts)
    return report


def _analyzed(
    plain: onnx.ModelProto,
    quantized: onnx.ModelProto,
    request: exporting.Request,
    sensitivity: int | None,
) -> AnalyzeReport:
    """On a few inputs, spread over the data."""
    assert request.data is not None
    request.progress("analyzing", 0, None)
    graph = load(open_model(quantized))
    feeds = Dataset.for_model(graph, request.data, NO_PREPROCESSING)
    stride = max((feeds.count or 0) // _ANALYZED, 1)
    some = list(islice(feeds, 0, stride * _ANALYZED, stride))
    report = analyze(
        plain, quantized, data=some, sensitivity=sensitivity, progress=request.progress
    )
    kept = str(request.folder / REWRITTEN), str(request.folder / QUANTIZED)
    findings = [
        replace(
            f, command=f.command and f.command.replace(" IN OUT", f" {shlex.quote(kept[0])} OUT", 1)
        )
        for f in report.findings
    ]
    notes = [note for note in report.notes if not note.endswith(_ONLY_OF_ARRAYS)]
    return replace(report, model=kept[0], quantized=kept[1], findings=findings, notes=notes)
