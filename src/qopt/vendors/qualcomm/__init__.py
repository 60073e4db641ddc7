"""Qualcomm: the files for Luxonis's modelconverter, and the QNN compiler's verdict."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qopt.vendors.vendor import Vendor

if TYPE_CHECKING:
    from qopt.graph.core import Graph
    from qopt.reports import CheckReport
    from qopt.vendors.common.exported import ExportedFolder, Predictor
    from qopt.vendors.common.folder import Draft
    from qopt.vendors.common.handover import Handover, Written
    from qopt.vendors.common.recorded import RecordedFolder
    from qopt.vendors.common.results import Observed, Results
    from qopt.vendors.reports import FinishReport


class Qualcomm(Vendor):
    flags = ("--compiler",)
    records = True

    def write(self, handover: Handover, draft: Draft) -> Written:
        from qopt.vendors.qualcomm.export import write

        return write(handover, draft)

    def finish(self, folder: Path, plan: Any, file: Path) -> FinishReport:
        from qopt.vendors.qualcomm.finish import finish

        return finish(folder, file)

    def predictor(self, folder: ExportedFolder, plan: Any) -> Predictor:
        from qopt.vendors.qualcomm.archive import predictor

        return predictor(folder)

    def inputs_fed_bgr(self, folder: ExportedFolder) -> list[str]:
        from qopt.vendors.qualcomm.archive import bgr_inputs

        return bgr_inputs(folder.path)

    def observe(self, folder: RecordedFolder, plan: Any, results: Results) -> Observed:
        from qopt.vendors.qualcomm.results import observe

        return observe(folder, results)

    def review(
        self, report: CheckReport, graph: Graph, har: Path | None, compiler: bool
    ) -> CheckReport:
        if not compiler:
            return report
        from qopt.vendors.qualcomm.compiler import compiler_verdict

        verdict = compiler_verdict(graph, {node.name for node in report.cpu_nodes})
        return replace(report, ok=report.ok and verdict.ok, compiler=verdict)


VENDOR = Qualcomm()
