"""Texas Instruments: the files for edgeai-tidl-tools."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from qopt.vendors.vendor import Vendor

if TYPE_CHECKING:
    from qopt.analysis.trace_files import TraceFormat
    from qopt.graph.core import Graph
    from qopt.reports import CheckReport
    from qopt.vendors.common.exported import ExportedFolder, Predictor
    from qopt.vendors.common.folder import Draft
    from qopt.vendors.common.handover import Handover, Written
    from qopt.vendors.common.recorded import RecordedFolder
    from qopt.vendors.common.results import Observed, Results
    from qopt.vendors.reports import FinishReport


class TexasInstruments(Vendor):
    flags = ("--deny",)
    records = True

    def write(self, handover: Handover, draft: Draft) -> Written:
        from qopt.vendors.ti.export import write

        return write(handover, draft)

    def finish(self, folder: Path, plan: Any, file: Path) -> FinishReport:
        from qopt.vendors.ti.finish import Plan, finish

        return finish(folder, msgspec.convert(plan, Plan), file)

    def predictor(self, folder: ExportedFolder, plan: Any) -> Predictor:
        from qopt.vendors.ti.detector import predictor
        from qopt.vendors.ti.finish import Plan

        raw_tensors = msgspec.convert(plan, Plan).raw_tensors
        return predictor(folder, raw_tensors) if raw_tensors else folder.own_predictor()

    def observe(self, folder: RecordedFolder, plan: Any, results: Results) -> Observed:
        from qopt.vendors.ti.finish import Plan
        from qopt.vendors.ti.results import observe

        return observe(folder, msgspec.convert(plan, Plan).raw_tensors, results)

    def trace_format(self) -> TraceFormat:
        from qopt.vendors.ti.traces import TidlTraces

        return TidlTraces()

    def review(
        self, report: CheckReport, graph: Graph, har: Path | None, compiler: bool
    ) -> CheckReport:
        remedy = (
            "TIDL splits it evenly, unless advanced_options:max_num_subgraph_nodes is raised, "
            "as `qopt export` does."
        )
        risks = [
            replace(risk, remedy=remedy) if risk.rule == "too_many_nodes" else risk
            for risk in report.warnings
        ]
        return replace(report, warnings=risks)


VENDOR = TexasInstruments()
