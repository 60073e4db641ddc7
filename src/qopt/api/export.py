"""`export` and `finish`: the folder for a vendor's compiler."""

import os
from pathlib import Path

from qopt.api.defaults import completed, open_with_shapes, store_class_names
from qopt.data.dataset import Dataset
from qopt.data.feeds import Data
from qopt.errors import QoptError
from qopt.files import check_takes_files
from qopt.graph.core import Graph
from qopt.graph.float_ports import has_other_floats
from qopt.graph.load import Shapes, load
from qopt.graph.source import ModelLike, open_model
from qopt.graph.tails import is_tail_of_another, stray_tail, tail_path
from qopt.options import (
    DataOptions,
    ExportOptions,
    HeadOptions,
    PathLike,
    Progress,
    flat_options,
    no_progress,
)
from qopt.quant.widths import Precision
from qopt.rewriter.edits.retype import to_float32
from qopt.sources import GivenModel
from qopt.targets.choice import TargetRequest
from qopt.vendors.common.folder import (
    check_destination,
    check_writable_folder,
    drafting,
    read_manifest,
)
from qopt.vendors.common.inputs import refuse_other_preprocessing
from qopt.vendors.exporting import exporting_vendor, write_folder
from qopt.vendors.preparing import prepare
from qopt.vendors.reports import ExportReport, FinishReport
from qopt.vendors.vendor import vendor_of_folder


@flat_options
def export(
    model: ModelLike,
    folder: PathLike,
    target: PathLike | None = None,
    *,
    sdk: str | None = None,
    soc: str | None = None,
    shapes: Shapes | None = None,
    data: Data | None = None,
    pixels: DataOptions,
    task: HeadOptions,
    options: ExportOptions,
    precision: Precision | None = None,
    tail: ModelLike | None = None,
    weights: ModelLike | None = None,
    verify: bool = True,
    progress: Progress | None = None,
) -> ExportReport:
    """Write a folder that is ready for the vendor's compiler, from a float or a QDQ model."""
    check_writable_folder(Path(folder))
    source, shapes, data, notes = open_with_shapes(model, shapes, data, must_be_fixed=True)
    given = GivenModel(model, TargetRequest(target, sdk, soc), shapes, source)
    graph, warnings = given.graph, list[str]()
    vendor = exporting_vendor(graph, given.target, options, has_weights=weights is not None)
    host_part = _tail_beside(given, notes, warnings) if tail is None else _given_tail(given, tail)
    plain = None if weights is None else _load_beside(given, weights)
    retyped = to_float32(graph) if has_other_floats(graph) else []
    notes += [f"{edit}, since the vendor's tool reads only that" for edit in retyped]
    refuse_other_preprocessing(graph, pixels)
    told = completed(graph, model, data, pixels)
    notes += told.notes + store_class_names(graph, model, task)
    dataset = Dataset.for_model(graph, told.data, told.pixels)
    check_destination(Path(folder), given.files_read(data, labels=[task.class_names]))
    handover = prepare(
        graph,
        given,
        dataset,
        options,
        task=task,
        precision=precision,
        tail=host_part,
        weights=plain,
        progress=progress or no_progress,
    )
    handover.notes += notes
    handover.warnings += warnings
    with drafting(Path(folder)) as draft:
        return write_folder(vendor, handover, draft, model, verify)


def _load_beside(given: GivenModel, model: ModelLike) -> Graph:
    source = open_model(model)
    graph = load(source)
    given.files += source.files()
    return graph


def _tail_beside(given: GivenModel, notes: list[str], warnings: list[str]) -> Graph | None:
    """The one that `rewrite` left beside the model."""
    model = given.model
    if not isinstance(model, str | os.PathLike) or not (beside := tail_path(Path(model))).is_file():
        return None
    if not stray_tail(Path(model)) and not _unfed(given.graph, tail := _load_beside(given, beside)):
        notes.append(f"took {beside} as the host's tail")
        return tail
    warnings.append(
        f"{beside} was left out, since nothing shows that it was cut off this model; "
        "if it is the model's tail, pass it with --tail"
    )
    return None


def _given_tail(given: GivenModel, model: ModelLike) -> Graph:
    tail, fix = _load_beside(given, model), "give the tail that `qopt rewrite` cut off this model"
    for name in _unfed(given.graph, tail):
        raise QoptError(f"the tail takes {name!r}, which the model does not give", fix)
    if is_tail_of_another(given.graph.header, tail.header):
        raise QoptError("the tail was cut off another model", fix)
    return tail


def _unfed(graph: Graph, tail: Graph) -> list[str]:
    at_hand = {value.name for value in (*graph.inputs, *graph.outputs)} | tail.defaults.keys()
    return [value.name for value in tail.inputs if value.name not in at_hand]


def finish(folder: PathLike, file: PathLike) -> FinishReport:
    """Complete an exported folder with a file that the vendor's tool has made from it."""
    folder, file = Path(folder), Path(file)
    manifest = read_manifest(folder)
    with vendor_of_folder(folder, str(manifest.get("vendor"))) as vendor:
        if not file.is_file():
            raise QoptError(f"cannot read {file}: no such file", "check the path")
        check_takes_files(folder, folder)
        return vendor.finish(folder, manifest.get("plan"), file)
