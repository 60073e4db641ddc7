"""Interpret what record.py saved from Qualcomm's emulator or from an RVC4."""

import re

import msgspec

from qopt.vendors.common.recorded import RecordedFolder
from qopt.vendors.common.results import Observed, Results
from qopt.vendors.qualcomm import archive
from qopt.vendors.qualcomm.record_script import PARTITION

_COPY = re.compile(r"(_token_\d+)+$")  # what onnxruntime adds to the name of a node's copy


class _Part(msgspec.Struct):
    on_npu: bool
    nodes: list[str]


def observe(folder: RecordedFolder, results: Results) -> Observed:
    chip, seen = folder.chip, Observed(layers=results.arrays(results.about.layers))
    if parts := results.json(PARTITION, list[_Part]):
        seen.on_npu = {_COPY.sub("", name): part.on_npu for part in parts for name in part.nodes}
        seen.subgraphs = sum(part.on_npu for part in parts)
    seen.add_runs(results, chip)
    shapes = {value.name: value.shape for value in chip.outputs}
    fit = all({name: a.shape for name, a in run.items()} == shapes for run in seen.outputs)
    if seen.outputs and fit and archive.yolo_heads(folder.path):
        parse = archive.predictor(folder, from_outputs=True)
        seen.decoded = [parse(outputs)[0] for outputs in seen.outputs]
    return seen
