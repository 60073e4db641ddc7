"""Get an ONNX model onto an edge NPU whole, and check that its results are unchanged.

The names in `__all__` and the package `qopt.kernels` are public; all else may change.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from qopt.errors import QoptError

if TYPE_CHECKING:
    from qopt.analysis.api import AnalyzeReport, TracesReport, analyze, traces
    from qopt.api import (
        RewriteResult,
        check,
        check_rules,
        list_rules,
        list_targets,
        rewrite,
        verify,
    )
    from qopt.conversion.api import ConvertReport, convert
    from qopt.quant.api import QuantizeReport, QuantizeResult, quantize
    from qopt.reports import CheckReport, RewriteReport, VerifyReport
    from qopt.sim.api import SimulateReport, Simulator, simulate
    from qopt.vendors.api import (
        ExportReport,
        FinishReport,
        ScriptReport,
        check_alls,
        export,
        finish,
    )

# onnxruntime reads this once, on import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "AnalyzeReport",
    "CheckReport",
    "ConvertReport",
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
    "convert",
    "export",
    "finish",
    "list_rules",
    "list_targets",
    "quantize",
    "rewrite",
    "simulate",
    "traces",
    "verify",
]


def __getattr__(name: str) -> Any:
    # Loading onnx takes longer than all of `qopt --help`.
    if name in ("SimulateReport", "Simulator", "simulate"):  # only these load the kernels
        return getattr(importlib.import_module("qopt.sim.api"), name)
    if name in ("QuantizeReport", "QuantizeResult", "quantize"):
        return getattr(importlib.import_module("qopt.quant.api"), name)
    if name in ("AnalyzeReport", "TracesReport", "analyze", "traces"):
        return getattr(importlib.import_module("qopt.analysis.api"), name)
    if name in ("ExportReport", "FinishReport", "ScriptReport", "check_alls", "export", "finish"):
        return getattr(importlib.import_module("qopt.vendors.api"), name)
    if name in ("ConvertReport", "convert"):
        return getattr(importlib.import_module("qopt.conversion.api"), name)
    if name in __all__:
        return getattr(importlib.import_module("qopt.api"), name)
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("qopt-npu")
    raise AttributeError(f"module 'qopt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
