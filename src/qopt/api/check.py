"""`check`: what the target takes of a model, and what is wrong in a script for its compiler."""

import os
from dataclasses import replace
from pathlib import Path

from qopt.graph.load import Shapes, load
from qopt.graph.source import ModelLike, open_model
from qopt.options import PathLike
from qopt.reports import CheckReport
from qopt.rewriter.edits.chip_part import needed_cut
from qopt.rewriter.engine import Engine
from qopt.rewriter.rewriting import no_collections
from qopt.rewriter.selection import available_rules, select
from qopt.sources import GivenModel
from qopt.targets.choice import TargetRequest
from qopt.targets.judge import Judge
from qopt.targets.survey import survey
from qopt.targets.target import load_target
from qopt.vendors.reports import ScriptReport
from qopt.vendors.vendor import all_vendors, vendor_of


def check(
    model: ModelLike,
    target: PathLike | None = None,
    *,
    sdk: str | None = None,
    soc: str | None = None,
    shapes: Shapes | None = None,
    compiler: bool = False,
    har: PathLike | None = None,
) -> CheckReport:
    """Say which nodes of the model, as it is, the target would leave off the NPU, and why."""
    with no_collections():
        given = GivenModel(model, TargetRequest(target, sdk, soc), shapes)
        graph, chosen = given.graph, given.target
        report = survey(Judge(graph, chosen))
        if vendor := vendor_of(chosen, {"--har": har is not None, "--compiler": compiler}):
            report = vendor.review(report, graph, None if har is None else Path(har), compiler)
        if report.cpu_nodes and not chosen.cpu_fallback:
            # Parsers fold shape computations, which would otherwise reach across every cut.
            Engine(graph, chosen, select(chosen, available_rules(chosen, ()), (), ())).fold()
            report = replace(report, cut=needed_cut(graph, chosen))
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
    """Explain the traps in an .alls model script. Each further argument lets it find more."""
    named = None if target is None else vendor_of(load_target(target), {"--alls": True})
    vendor = named or next(found for found in all_vendors().values() if "--alls" in found.flags)
    graph = None if model is None else load(open_model(model), shapes)
    count = Path(images) if isinstance(images, str | os.PathLike) else images
    return vendor.check_script(Path(script), graph, None if har is None else Path(har), count)
