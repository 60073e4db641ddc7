"""Get an ONNX model onto an edge NPU whole, and check that its results are unchanged.

The names in `__all__` and the package `qopt.kernels` are public; all else may change.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from qopt.errors import QoptError

if TYPE_CHECKING:
    from qopt.api.analyze import AnalyzeReport, analyze
    from qopt.api.catalog import check_rules, list_rules, list_targets
    from qopt.api.check import check, check_alls
    from qopt.api.confirm import confirm
    from qopt.api.convert import ConvertReport, convert
    from qopt.api.evaluate import EvaluateReport, evaluate
    from qopt.api.export import export, finish
    from qopt.api.quantize import QuantizeResult, quantize
    from qopt.api.rewrite import RewriteResult, rewrite, verify
    from qopt.api.simulate import simulate
    from qopt.api.traces import TracesReport, traces
    from qopt.cli import read_recipe
    from qopt.quant.reports import QuantizeReport
    from qopt.reports import CheckReport, RewriteReport, VerifyReport
    from qopt.sim.reports import SimulateReport
    from qopt.sim.simulator import Simulator
    from qopt.vendors.reports import ConfirmReport, ExportReport, FinishReport, ScriptReport

# onnxruntime reads this once, on import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "AnalyzeReport",
    "CheckReport",
    "ConfirmReport",
    "ConvertReport",
    "EvaluateReport",
    "ExportReport",
    "FinishReport",
    "QoptError",
    "QuantizeReport",
    "QuantizeResult",
    "RewriteReport",
    "RewriteResult",
    "ScriptReport",
    "SimulateReport",
    "Simulator",
    "TracesReport",
    "VerifyReport",
    "analyze",
    "check",
    "check_alls",
    "check_rules",
    "confirm",
    "convert",
    "evaluate",
    "export",
    "finish",
    "list_rules",
    "list_targets",
    "quantize",
    "read_recipe",
    "rewrite",
    "simulate",
    "traces",
    "verify",
]


_MODULES = {
    "api.analyze": ("AnalyzeReport", "analyze"),
    "api.catalog": ("check_rules", "list_rules", "list_targets"),
    "api.check": ("check", "check_alls"),
    "api.confirm": ("confirm",),
    "api.convert": ("ConvertReport", "convert"),
    "api.evaluate": ("EvaluateReport", "evaluate"),
    "api.export": ("export", "finish"),
    "api.quantize": ("QuantizeReport", "QuantizeResult", "quantize"),
    "api.rewrite": ("RewriteResult", "rewrite", "verify"),
    "api.simulate": ("simulate",),
    "api.traces": ("TracesReport", "traces"),
    "cli": ("read_recipe",),
    "reports": ("CheckReport", "RewriteReport", "VerifyReport"),
    "sim.reports": ("SimulateReport",),
    "sim.simulator": ("Simulator",),
    "vendors.reports": ("ConfirmReport", "ExportReport", "FinishReport", "ScriptReport"),
}


def __getattr__(name: str) -> Any:
    # Loading onnx takes longer than all of `qopt --help`, and `rewrite` needs no kernels.
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"qopt.{module}"), name)
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("qopt-npu")
    raise AttributeError(f"module 'qopt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
