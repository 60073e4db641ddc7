"""Hailo: the files for the Dataflow Compiler, and its model scripts."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from qopt.vendors.vendor import Vendor

if TYPE_CHECKING:
    from qopt.graph.core import Graph
    from qopt.reports import CheckReport
    from qopt.vendors.common.exported import ExportedFolder, Predictor
    from qopt.vendors.common.folder import Draft
    from qopt.vendors.common.handover import Handover, Written
    from qopt.vendors.common.recorded import RecordedFolder
    from qopt.vendors.common.results import Observed, Results
    from qopt.vendors.reports import FinishReport, ScriptReport


class Hailo(Vendor):
    flags = ("--alls", "--har", "--weights")
    records = True

    def write(self, handover: Handover, draft: Draft) -> Written:
        from qopt.vendors.hailo.export import write

        return write(handover, draft)

    def finish(self, folder: Path, plan: Any, file: Path) -> FinishReport:
        from qopt.vendors.hailo.finish import Plan, finish

        return finish(folder, msgspec.convert(plan, Plan), file)

    def predictor(self, folder: ExportedFolder, plan: Any) -> Predictor:
        from qopt.vendors.hailo.finish import Plan
        from qopt.vendors.hailo.predictor import predictor

        return predictor(folder, msgspec.convert(plan, Plan))

    def observe(self, folder: RecordedFolder, plan: Any, results: Results) -> Observed:
        from qopt.vendors.hailo.finish import Plan
        from qopt.vendors.hailo.results import observe

        return observe(folder.chip, msgspec.convert(plan, Plan), results)

    def review(
        self, report: CheckReport, graph: Graph, har: Path | None, compiler: bool
    ) -> CheckReport:
        from qopt.vendors.hailo.shortcuts import with_shortcuts

        return with_shortcuts(report, graph, har)

    def check_script(
        self, script: Path, graph: Graph | None, har: Path | None, images: int | Path | None
    ) -> ScriptReport:
        from qopt.vendors.hailo.traps import check_script

        return check_script(script, graph, har, images)


VENDOR = Hailo()
