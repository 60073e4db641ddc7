"""The public call that quantizes."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import onnx

from qopt.data.feeds import Data, PathLike, Progress
from qopt.data.preprocessing import PerInput, Resize, feeding_steps
from qopt.errors import QoptError, unknown_name
from qopt.files import refuse_to_replace, staging
from qopt.graph.core import Graph
from qopt.graph.float_ports import has_other_floats, other_float_ports, restore_ports
from qopt.graph.load import Shapes, load
from qopt.graph.replacing import replace_model
from qopt.graph.runtime import RunError
from qopt.graph.save import to_model
from qopt.graph.source import ModelLike, open_model
from qopt.quant import stored, widths
from qopt.quant.inputs import Inputs
from qopt.quant.quantizer import EFFORTS, Quantizer, Request
from qopt.quant.ranges import METHODS
from qopt.quant.reports import QuantizeReport
from qopt.quant.sanity import refuse_unfit
from qopt.reports import RewriteReport
from qopt.rewriter import job as rewriting
from qopt.sources import data_files, rule_files
from qopt.targets.choice import TargetRequest
from qopt.targets.target import Target

__all__ = ["QuantizeReport", "QuantizeResult", "quantize"]

_MOST_PROBED = 1 << 24  # fewer inner tensors than `rewrite` compares, to keep the memory low


class QuantizeResult:
    """What `quantize` gives. `save` writes the model without building `model`."""

    def __init__(
        self,
        graph: Graph,
        report: QuantizeReport,
        calibration: stored.Calibration,
        fingerprint: int,
        sources: list[Path],
    ) -> None:
        self._graph, self._sources = graph, sources
        self._calibration, self._fingerprint = calibration, fingerprint
        self.report = report

    @cached_property
    def model(self) -> onnx.ModelProto:
        return to_model(self._graph)

    def save(self, path: PathLike, stats: PathLike | None = None) -> list[Path]:
        """Write the model, and the calibration's statistics if `stats` says where."""
        refuse_to_replace(Path(path), self._sources)
        if stats is not None and Path(stats).resolve() == Path(path).resolve():
            raise QoptError("the model and its statistics would be one file", "give them two names")
        with staging() as stage:
            replace_model(self._graph, Path(path), stage, self._sources)
            if stats is not None:
                refuse_to_replace(Path(stats), self._sources)
                stage.write(Path(stats), [stored.to_bytes(self._calibration, self._fingerprint)])
        return [Path(file) for file in (path, stats) if file is not None]


def quantize(
    model: ModelLike,
    data: Data | None = None,
    target: PathLike | None = None,
    *,
    sdk: str | None = None,
    soc: str | None = None,
    shapes: Shapes | None = None,
    mean: PerInput = None,
    std: PerInput = None,
    swap_rb: bool = False,
    resize: Resize = None,
    ranges: Mapping[str, Sequence[float]] | None = None,
    stats: PathLike | None = None,
    effort: str = "fast",
    method: str | None = None,
    precision: widths.Precision | None = None,
    max_16bit: float | None = None,
    min_sqnr: float | None = None,
    decode_on_npu: bool = False,
    verify: bool = True,
    progress: Progress | None = None,
) -> QuantizeResult:
    """Rewrite the model for the target, and quantize it as the target's scheme says.

    `progress` is called with what is being done, how much of it is done, and the total or None.
    """
    if effort not in EFFORTS:
        raise unknown_name("effort", str(effort), EFFORTS)
    if method is not None and method not in METHODS:
        raise unknown_name("method", str(method), METHODS)
    _check_goals(max_16bit, min_sqnr)
    if ranges is not None and not isinstance(ranges, Mapping):
        raise QoptError(f"the ranges cannot be {ranges!r}", "give {input name: (low, high)}")
    if stats is not None and data is None and (effort == "best" or min_sqnr is not None or ranges):
        raise QoptError(
            "--effort best, --min-sqnr and --range need more than statistics", "add --data PATH"
        )
    wanted, source = TargetRequest(target, sdk, soc), open_model(model)
    graph = load(source, shapes)
    chosen = wanted.resolve(graph)
    sources = source.files() + data_files(data, (value.name for value in graph.inputs))
    sources += rule_files((), chosen.folder)
    stats_file = [] if stats is None else [Path(stats).absolute()]
    refuse_unfit(graph)
    request = Request(
        effort=effort,
        method=method or EFFORTS[effort].method,
        data=data,
        steps=feeding_steps(graph, mean, std, swap_rb, resize),
        spans=ranges or {},
        precision=widths.parse(precision or {}),
        max_16bit=max_16bit,
        min_sqnr=min_sqnr,
        float_decoding=not decode_on_npu,
        stats=None if stats is None else Path(os.fspath(stats)),
        fingerprint=stored.fingerprint(graph),
        progress=progress or (lambda *_: None),
    )
    rewrite: RewriteReport | None = None
    # Weights that are also inputs cannot be quantized while a caller may feed others.
    frozen = ["freeze_defaults"] * bool(graph.defaults)
    retypes = has_other_floats(graph)
    port_types = other_float_ports(graph) if retypes else {}
    if shapes or frozen or retypes or not _is_rewritten(graph, chosen):
        if data is not None or stats is None:
            Inputs(graph, data, request.steps, request.spans, 0)  # bad data are refused at once
        del graph, source
        request.progress("rewriting" + " and verifying" * verify, 0, None)
        with rewriting.no_collections():
            order = rewriting.Request(
                model=model,
                target=wanted,
                enable=frozen,
                shapes=shapes,
                float32=retypes,
                verify=verify,
                most_probed=_MOST_PROBED,
            )
            graph, _, rewrite = rewriting.Job(order).run()
    try:
        quantized, calibration, report = Quantizer(graph, chosen, request).run(rewrite)
    except RunError as error:
        raise QoptError(
            f"onnxruntime cannot run the model while it is quantized: {error}",
            "cut off that part with `qopt rewrite --end`",
        ) from None
    restore_ports(quantized, port_types)
    if rewrite and rewrite.unverified_changes:
        report = replace(report, ok=False)
    return QuantizeResult(quantized, report, calibration, request.fingerprint, sources + stats_file)


def _check_goals(max_16bit: float | None, min_sqnr: float | None) -> None:
    if max_16bit is not None and not (isinstance(max_16bit, int | float) and 0 <= max_16bit <= 1):
        raise QoptError(f"--max-16bit cannot be {max_16bit!r}", "give a share from 0 to 1, as 0.2")
    if min_sqnr is not None and not (isinstance(min_sqnr, int | float) and math.isfinite(min_sqnr)):
        raise QoptError(f"--min-sqnr cannot be {min_sqnr!r}", "give decibels, as 25")


def _is_rewritten(graph: Graph, target: Target) -> bool:
    """A second rewrite would bring back the rules that the user switched off in the first."""
    if graph.info.target is None:
        return False
    try:
        earlier = TargetRequest(None, None, None).resolve(graph)
    except QoptError:
        return False
    return (earlier.folder, earlier.sdk, earlier.soc) == (target.folder, target.sdk, target.soc)
