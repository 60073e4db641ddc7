"""What needs a vendor's own files or compiler. A target names its vendor in target.toml."""

import os
from dataclasses import replace

from qopt.errors import QoptError, unknown_name
from qopt.graph.core import Graph
from qopt.reports import CheckReport
from qopt.targets.target import SETTINGS_FILE, Target
from qopt.vendors.hailo.shortcuts import with_shortcuts
from qopt.vendors.qualcomm.compiler import compiler_verdict

VENDORS = ("hailo", "qualcomm", "ti")


def name_layers(
    report: CheckReport, graph: Graph, target: Target, har: str | os.PathLike[str] | None
) -> CheckReport:
    """The report with the lines that its remedies need in the vendor's script."""
    if vendor_of(target) == "hailo":
        return with_shortcuts(report, graph, har)
    if har is not None:
        raise QoptError(f"--har is for Hailo's files, and the target is {target.name}", "drop it")
    return report


def ask_compiler(report: CheckReport, graph: Graph, target: Target) -> CheckReport:
    if vendor_of(target) != "qualcomm":
        raise QoptError(
            f"qopt cannot ask the compiler of {target.name}", "--compiler works with --target rvc4"
        )
    verdict = compiler_verdict(graph, {node.name for node in report.cpu_nodes})
    return replace(report, ok=report.ok and verdict.ok, compiler=verdict)


def vendor_of(target: Target) -> str:
    if target.vendor and target.vendor not in VENDORS:
        error = unknown_name("vendor", target.vendor, VENDORS, "(or leave the setting out)")
        raise QoptError(f"{target.folder / SETTINGS_FILE}: {error.message}", error.help)
    return target.vendor
