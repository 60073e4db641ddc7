"""`quantize`: rewrite a model if it needs that, and write it in the target's integers."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import onnx

from qopt.api.defaults import completed, open_with_shapes, store_class_names
from qopt.data.dataset import Dataset
from qopt.data.feeds import Data
from qopt.errors import QoptError
from qopt.files import refuse_to_replace, staging
from qopt.graph.core import Graph
from qopt.graph.float_ports import has_other_floats, other_float_ports, restore_ports
from qopt.graph.load import Shapes
from qopt.graph.replacing import replace_model
from qopt.graph.save import to_model
from qopt.graph.source import ModelLike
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
from qopt.qgraph.writer import write_qdq
from qopt.quant import stored
from qopt.quant.quantizer import check_request, quantize_graph
from qopt.quant.reports import QuantizeReport
from qopt.rewriter.rewriting import rewrite_graph
from qopt.sources import GivenModel
from qopt.targets.choice import TargetRequest
from qopt.targets.target import Target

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

    def _repr_html_(self) -> str:
        return self.report._repr_html_()

    @cached_property
    def model(self) -> onnx.ModelProto:
        return to_model(self._graph)

    def save(self, path: PathLike, stats: PathLike | None = None) -> list[Path]:
        """Write the model, and the calibration's statistics if `stats` says where."""
        refuse_to_replace(Path(path), self._sources)
        with staging() as stage:
            replace_model(self._graph, Path(path), stage, self._sources)
            if stats is not None:
                refuse_to_replace(Path(stats), self._sources)
                stage.write(Path(stats), [stored.to_bytes(self._calibration, self._fingerprint)])
        return [Path(file) for file in (path, stats) if file is not None]


@flat_options
def quantize(
    model: ModelLike,
    data: Data | None = None,
    target: PathLike | None = None,
    *,
    sdk: str | None = None,
    soc: str | None = None,
    shapes: Shapes | None = None,
    pixels: DataOptions,
    task: HeadOptions,
    options: QuantizeOptions,
    stats: PathLike | None = None,
    verify: bool = True,
    progress: Progress | None = None,
) -> QuantizeResult:
    """Rewrite the model for the target, and quantize it as the target's scheme says.

    `progress` is called with what is being done, how much of it is done, and the total or None.
    """
    progress = progress or no_progress
    source, shapes, data, notes = open_with_shapes(model, shapes, data)
    given = GivenModel(model, TargetRequest(target, sdk, soc), shapes, source)
    graph, rewrite = given.graph, None
    read = given.files_read(data, labels=(options.labels, task.class_names))
    read += [] if stats is None else [Path(stats).absolute()]
    if stats is None:  # which remember their own preprocessing
        told = completed(graph, model, data, pixels)
        data, pixels, notes, read = told.data, told.pixels, notes + told.notes, read + told.files
    dataset = Dataset.for_model(graph, data, pixels, options.ranges)
    check_request(graph, dataset, options, has_stats=stats is not None)
    fingerprint = stored.fingerprint(graph)
    needed = for_quantizing(graph, RewriteOptions(verify=verify))
    port_types = other_float_ports(graph) if needed.float32 else {}
    if shapes or needed.enable or needed.float32 or not _is_rewritten(graph, given.target):
        progress("rewriting" + " and verifying" * verify, 0, None)
        rewriting = rewrite_graph(given, needed, most_probed=_MOST_PROBED)
        graph, rewrite = rewriting.graph, rewriting.report
    if needed.float32:
        dataset = Dataset.for_model(graph, data, pixels, options.ranges)
    notes += store_class_names(graph, model, task)
    saved = None if stats is None else (Path(stats), fingerprint)
    result = quantize_graph(graph, given.target, dataset, options, progress, saved, task)
    qdq = write_qdq(result.quantized)
    restore_ports(qdq, port_types)
    ok = result.report.ok and not (rewrite and rewrite.unverified_changes)
    report = replace(result.report, ok=ok, rewrite=rewrite, notes=notes + result.report.notes)
    return QuantizeResult(qdq, report, result.calibration, fingerprint, read)


def for_quantizing(graph: Graph, options: RewriteOptions) -> RewriteOptions:
    """With the edits without which this model cannot be quantized."""
    # Weights that are also inputs cannot be quantized while a caller may feed others.
    enable = [*options.enable, *["freeze_defaults"] * bool(graph.defaults)]
    return replace(options, enable=enable, float32=options.float32 or has_other_floats(graph))


def _is_rewritten(graph: Graph, target: Target) -> bool:
    if graph.info.target is None:
        return False
    try:
        earlier = TargetRequest(None, None, None).resolve(graph)
    except QoptError:
        return False
    return (earlier.folder, earlier.sdk, earlier.soc) == (target.folder, target.sdk, target.soc)
