"""`traces`: compare two runs layer by layer."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qopt.analysis.reports import TracesReport
from qopt.analysis.trace_comparison import compare_runs
from qopt.analysis.trace_files import read_run
from qopt.errors import QoptError
from qopt.options import PathLike
from qopt.vendors.vendor import trace_formats

__all__ = ["TracesReport", "traces"]


def traces(
    a: PathLike,
    b: PathLike,
    *,
    layer_info: PathLike | Sequence[PathLike] = (),
    min_sqnr: float | None = None,
) -> TracesReport:
    """Compare the trace folder `b` with `a`, which is the one that is trusted.

    Runs in the same integer types must be identical, and others reach 20 dB, unless `min_sqnr`
    is given. `layer_info` is the vendor's list of layers, or its folder: one for both
    runs, or one for each.
    """
    infos = [layer_info] if isinstance(layer_info, str | os.PathLike) else list(layer_info)
    if len(infos) > 2:
        raise QoptError(
            "--layer-info is given over twice", "give one for both, or A's and then B's"
        )
    if min_sqnr is not None and not (isinstance(min_sqnr, int | float) and math.isfinite(min_sqnr)):
        raise QoptError(f"--min-sqnr cannot be {min_sqnr!r}", "give decibels, as 20")
    formats = trace_formats()
    ours = read_run(Path(a), Path(infos[0]) if infos else None, formats)
    theirs = read_run(Path(b), Path(infos[-1]) if infos else None, formats)
    return replace(compare_runs(ours, theirs, min_sqnr), a=os.fspath(a), b=os.fspath(b))
