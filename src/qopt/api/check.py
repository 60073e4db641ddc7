"""`check`: what the target takes of a model."""

from dataclasses import replace

from qopt.graph.load import Shapes
from qopt.graph.source import ModelLike
from qopt.options import PathLike
from qopt.reports import (
    CheckReport,
)
from qopt.rewriter.edits.chip_part import needed_cut
from qopt.rewriter.engine import Engine
from qopt.rewriter.rewriting import no_collections
from qopt.rewriter.selection import available_rules, select
from qopt.sources import GivenModel
from qopt.targets.choice import TargetRequest
from qopt.targets.judge import Judge
from qopt.targets.survey import survey
from qopt.vendors import ask_compiler, name_layers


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
        report = name_layers(survey(Judge(graph, chosen)), graph, chosen, har)
        if compiler:
            report = ask_compiler(report, graph, chosen)
        if report.cpu_nodes and not chosen.cpu_fallback:
            # Parsers fold shape computations, which would otherwise reach across every cut.
            Engine(graph, chosen, select(chosen, available_rules(chosen, ()), (), ())).fold()
            report = replace(report, cut=needed_cut(graph, chosen))
        return report
