"""Find where the chip's numbers are further from the float model's than qopt foresaw.

No vendor's tool is expected to match the simulator bit for bit, so both are measured against the
float model, and the chip departs where it has much more noise than the simulator.
"""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from qopt.analysis.findings import POOR_DB
from qopt.analysis.trace_comparison import compare_runs
from qopt.analysis.trace_files import Formats, read_run, run_in_memory
from qopt.data.feeds import Feed
from qopt.errors import QoptError
from qopt.graph.core import Array
from qopt.graph.traits import is_activation
from qopt.tasks.head import Tensors
from qopt.vendors.common.agreement import error_sums
from qopt.vendors.common.recorded import RecordedFolder
from qopt.vendors.common.results import Observed, Results
from qopt.vendors.reports import ComparedTensor

_MARGIN_DB = 6  # twice the error, or one bit less
# By width. An 8-bit tensor that is off by one step everywhere still has about 35 dB.
_HARMLESS_DB = {8: 30, 16: 40}
_LEAST_OUTPUT_DB = 10  # without a forecast; a detector can keep its score at 12 dB
_LEAST_TO_FIT = 32  # elements, on which a fitted factor and offset cannot hide a fault


def compare_outputs(
    folder: RecordedFolder, feeds: Sequence[Feed], outputs: Sequence[Tensors], names: Sequence[str]
) -> list[ComparedTensor]:
    wanted = list(map(folder.in_float.runner(names), feeds))
    found = _decibels(wanted, outputs, names)
    foreseen = {}
    if folder.simulated:
        foreseen = _decibels(wanted, map(folder.simulated.runner(names), feeds), names)
    return _judged(folder, found, foreseen, _LEAST_OUTPUT_DB)


def compare_layers(
    folder: RecordedFolder, results: Results, seen: Observed, formats: Formats
) -> list[ComparedTensor]:
    """In the model's order, for the first input."""
    tensors = [v.name for node in folder.chip.ordered() for v in node.results if is_activation(v)]
    layers = {_name_in_float(folder, name): array for name, array in seen.layers.items()}
    if not (names := [name for name in tensors if seen.trace_files or name in layers]):
        seen.notes.append("No saved layer has the name of one of the model's tensors.")
        return []
    wanted = folder.in_float.runner(names)(seen.feeds[0])
    if seen.layers_are_rescaled:
        layers = {name: _rescaled(layers[name], wanted[name]) for name in names}
    ours = run_in_memory(Path("the model"), {name: wanted[name] for name in names})
    with tempfile.TemporaryDirectory(prefix="qopt-", ignore_cleanup_errors=True) as scratch:
        for name in seen.trace_files:
            Path(scratch, Path(name).name).write_bytes(results.content(name))
        try:
            if seen.trace_files:
                theirs = read_run(Path(scratch), None, formats)
            else:
                theirs = run_in_memory(Path(scratch), {name: layers[name] for name in names})
            report = compare_runs(ours, theirs, POOR_DB)
        except QoptError as error:  # the rest of the results is still worth a report
            cause = error.message.replace(scratch, "the trace")
            seen.notes.append(f"The layers were not compared: {cause}.")
            return []
    seen.notes += [f.message for f in report.findings if f.kind in ("truncated", "sizes_differ")]
    found = {
        layer.name: layer.sqnr_db
        for layer in report.layers
        if layer.name in wanted and layer.sqnr_db is not None
    }
    foreseen = {}
    if folder.simulated and found:
        simulated = folder.simulated.runner(list(found))(seen.feeds[0])
        foreseen = _decibels([wanted], [simulated], list(found))
    return _judged(folder, found, foreseen, POOR_DB)


def _name_in_float(folder: RecordedFolder, name: str) -> str:
    """A QDQ model has a second name for each tensor, behind its pair."""
    return folder.in_integers[0].aliases.get(name, name) if folder.in_integers else name


def _decibels(
    wanted: Iterable[Tensors], found: Iterable[Tensors], names: Sequence[str]
) -> dict[str, float]:
    return {name: error.sqnr for name, error in error_sums(wanted, found, names).items()}


def _judged(
    folder: RecordedFolder, found: dict[str, float], foreseen: dict[str, float], least: float
) -> list[ComparedTensor]:
    """`least` is the SQNR that a tensor needs where nothing was foreseen."""
    params = folder.in_integers[0].params if folder.in_integers else {}
    bits = {value.name: held.bits for value, held in params.items()}
    limits = {
        name: min(sqnr - _MARGIN_DB, _HARMLESS_DB[bits.get(name, 16)])
        for name, sqnr in foreseen.items()
    }
    return [
        ComparedTensor(
            name=name,
            sqnr_db=round(sqnr, 1),
            foreseen_db=round(foreseen[name], 1) if name in foreseen else None,
            departs=sqnr < limits.get(name, least),
        )
        for name, sqnr in found.items()
    ]


def _rescaled(found: Array, like: Array) -> Array:
    """With the mean and the spread that each channel has in `like`, or else the whole tensor."""
    if found.shape != like.shape or like.size < _LEAST_TO_FIT:
        return found
    per_channel = like.ndim == 4 and like[:, 0].size >= _LEAST_TO_FIT
    axes, found = (0, 2, 3) if per_channel else None, found.astype(np.float64)
    with np.errstate(all="ignore"):
        spread = found.std(axes, keepdims=True)
        factor = np.where(spread > 0, like.std(axes, keepdims=True) / spread, 0)
        centred = found - found.mean(axes, keepdims=True)
        return np.asarray(centred * factor + like.mean(axes, keepdims=True))
