"""Interpret what record.py saved of TIDL's artifacts and runs."""

import re

import numpy as np

from qopt.errors import QoptError
from qopt.graph.core import Array, Graph
from qopt.tasks.decoding import decode
from qopt.tasks.predictions import Prediction
from qopt.vendors.common.recorded import RecordedFolder
from qopt.vendors.common.results import Observed, Results
from qopt.vendors.ti import detector
from qopt.vendors.ti.finish import Plan

_ALLOWED, _NODES = "allowedNode.txt", "tempDir/graphvizInfo.txt"
_NODE = re.compile(r"\s*(\d{1,9})\s+(\S+)\s.*?\bdiagInfo\b(.*)", re.ASCII)
_TOTAL_TIME = re.compile(r"total network time \(us\)\s*=\s*(\d{1,12}(?:\.\d*)?)", re.ASCII | re.I)


def observe(folder: RecordedFolder, results: Results) -> Observed:
    chip, files = folder.chip, results.about.files
    seen = Observed(
        trace_files=[name for name in files if name.startswith("traces/")],
        estimated_milliseconds=_estimate(results),
    )
    allowed, nodes = results.text(_ALLOWED), results.text(_NODES)
    if allowed is not None:
        subgraphs = _subgraphs(results, allowed)
        seen.subgraphs = len(subgraphs)
        if nodes is not None:
            _place(seen, results, nodes, {index for part in subgraphs for index in part})
    if seen.on_npu is None:
        seen.notes.append(f"The artifacts lacked {_ALLOWED} or {_NODES}, which hold the partition.")
    seen.add_runs(results, chip)
    if folder.plan(Plan).raw_tensors and seen.outputs:
        if not all(_fit(chip, outputs) for outputs in seen.outputs):
            raise results.damaged("its outputs are not the rows of TIDL's detection layer")
        seen.outputs, seen.decoded = [], _detections(folder, seen.outputs)
    return seen


def _cut_off(results: Results, name: str) -> QoptError:
    return QoptError(
        f"TIDL's {name} in {results.path} is cut off, or in a form that qopt does not know",
        "compile again with room on the disk, and record again; if it stays so, report the SDK",
    )


def _subgraphs(results: Results, text: str) -> list[list[int]]:
    """The file has their number, and then for each the number of its nodes and their indices."""
    try:
        numbers = map(int, text.split())
        return [[next(numbers) for _ in range(next(numbers))] for _ in range(next(numbers))]
    except (StopIteration, ValueError):
        raise _cut_off(results, _ALLOWED) from None


def _place(seen: Observed, results: Results, text: str, allowed: set[int]) -> None:
    """The indices are those of the graph that onnxruntime passed on, so nodes go by name."""
    count, *lines = text.strip().splitlines() or [""]
    seen.on_npu, indices, name = {}, set(), ""
    for line in lines:
        if match := _NODE.match(line):
            index, name, line = int(match[1]), match[2], match[3]
            indices.add(index)
            seen.on_npu[name] = index in allowed
        seen.reasons[name] = " ".join([seen.reasons.get(name, ""), *line.split()]).strip()
    if count.strip() != str(len(indices)) or not allowed <= indices:
        raise _cut_off(results, _NODES)


def _estimate(results: Results) -> float | None:
    """The sum over the subgraphs, each of which has a folder with the compiler's table."""
    microseconds = {
        name.rpartition("/")[0]: float(match[1])
        for name in results.about.files
        if name.endswith(".csv") and (match := _TOTAL_TIME.search(results.text(name) or ""))
    }
    return sum(microseconds.values()) / 1000 or None


def _fit(chip: Graph, outputs: dict[str, Array]) -> bool:
    """The model's own shapes depend on its NMS, so only their widths are held to."""
    widths = {value.name: (value.shape or ())[1:] for value in chip.outputs}
    return all(
        name in outputs and (not width or outputs[name].shape[-1:] == width[-1:])
        for name, width in widths.items()
    )


def _detections(folder: RecordedFolder, runs: list[dict[str, Array]]) -> list[Prediction]:
    layer = detector.layer_in(folder)
    head = detector.head_of_outputs(folder.head, layer)
    ranks = {value.name: len(value.shape or ()) for value in folder.chip.outputs}

    def rows(name: str, array: Array) -> Array:
        return np.reshape(array, (-1, array.shape[-1]) if ranks[name] > 1 else -1)

    return [
        decode(head, {name: rows(name, a) for name, a in outputs.items()}, layer.thresholds)[0]
        for outputs in runs
    ]
