"""`traces`: compare two runs layer by layer."""

from qopt.analysis.reports import TracesReport
from qopt.analysis.trace_comparison import traces

__all__ = ["TracesReport", "traces"]
