"""The public calls that hand a model to a vendor's compiler."""

import importlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from qopt.data.feeds import Data
from qopt.errors import QoptError
from qopt.files import check_takes_files
from qopt.graph.load import Shapes, load
from qopt.graph.source import ModelLike, open_model
from qopt.options import PathLike, PerInput, Progress, Resize
from qopt.targets.choice import TargetRequest
from qopt.targets.target import load_target
from qopt.vendors import VENDORS, vendor_of
from qopt.vendors.common.folder import damaged, drafting, read_manifest
from qopt.vendors.exporting import Export
from qopt.vendors.hailo.traps import check_script
from qopt.vendors.reports import ExportReport, FinishReport, ScriptReport
from qopt.vendors.request import Request

__all__ = ["ExportReport", "FinishReport", "ScriptReport", "check_alls", "export", "finish"]


def export(
    model: ModelLike,
    folder: PathLike,
    target: PathLike | None = None,
    *,
    sdk: str | None = None,
    soc: str | None = None,
    shapes: Shapes | None = None,
    data: Data | None = None,
    mean: PerInput = None,
    std: PerInput = None,
    swap_rb: bool = False,
    resize: Resize = None,
    precision: str | Mapping[str, str] | None = None,
    tail: ModelLike | None = None,
    deny: str | Iterable[str] = (),
    weights: ModelLike | None = None,
    nms: bool = True,
    verify: bool = True,
    progress: Progress | None = None,
) -> ExportReport:
    """Write a folder that is ready for the vendor's compiler, from a float or a QDQ model."""
    job = Export(
        Request(
            model=model,
            folder=Path(folder),
            target=TargetRequest(target, sdk, soc),
            shapes=shapes,
            data=data,
            mean=mean,
            std=std,
            swap_rb=swap_rb,
            resize=resize,
            precision=precision,
            tail=tail,
            deny=[deny] if isinstance(deny, str) else list(deny),
            weights=weights,
            nms=nms,
            verify=verify,
            progress=progress or (lambda *_: None),
        )
    )
    with drafting(Path(folder)) as draft:
        report, facts = job.write(draft)
        draft.seal(**facts)
    return report


def finish(folder: PathLike, file: PathLike) -> FinishReport:
    """Complete an exported folder with a file that the vendor's tool has made from it."""
    folder, file = Path(folder), Path(file)
    manifest = read_manifest(folder)
    if manifest.get("vendor") not in VENDORS:
        raise damaged(folder)
    if not file.is_file():
        raise QoptError(f"cannot read {file}: no such file", "check the path")
    check_takes_files(folder, folder)
    finisher = importlib.import_module(f"qopt.vendors.{manifest['vendor']}.finish")
    try:
        plan = finisher.Plan.read(manifest["plan"])
    except (KeyError, TypeError, ValueError, AttributeError):
        raise damaged(folder) from None
    report: FinishReport = finisher.finish(folder, plan, file)
    return report


def check_alls(
    script: PathLike,
    model: ModelLike | None = None,
    target: PathLike | None = None,
    *,
    shapes: Shapes | None = None,
    har: PathLike | None = None,
    images: int | PathLike | None = None,
) -> ScriptReport:
    """Explain the traps in a Hailo model script. Each further argument lets it find more."""
    if target is not None and vendor_of(chosen := load_target(target)) != "hailo":
        raise QoptError(
            f"--alls is for Hailo's scripts, and the target is {chosen.name}", "drop it"
        )
    graph = None if model is None else load(open_model(model), shapes)
    count = Path(images) if isinstance(images, str | os.PathLike) else images
    return check_script(Path(script), graph, None if har is None else Path(har), count)
