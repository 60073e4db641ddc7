"""Texas Instruments: the files for edgeai-tidl-tools."""

from dataclasses import replace
from pathlib import Path

from qopt.graph.core import Graph
from qopt.reports import CheckReport
from qopt.vendors.vendor import Vendor, deferred


class TexasInstruments(Vendor):
    flags = ("--deny",)
    records = True
    write = deferred("export", "write")
    finish = deferred("finish", "finish")
    predictor = deferred("detector", "predictor")
    observe = deferred("results", "observe")
    trace_format = deferred("traces", "TidlTraces")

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
