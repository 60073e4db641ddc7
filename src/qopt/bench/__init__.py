"""Time the kernels, alone or beside other runtimes."""

from qopt.bench.run import Report, Row, run_bench

__all__ = ["Report", "Row", "run_bench"]
