"""Interpret what record.py saved from Qualcomm's emulator or from an RVC4."""

import re

import msgspec

from qopt.vendors.common.recorded import RecordedFolder
from qopt.vendors.common.results import Observed, Results, checked_feed, in_shape_of
from qopt.vendors.qualcomm import archive
from qopt.vendors.qualcomm.record_script import PARTITION

_COPY = re.compile(r"(_token_\d+)+$")  # what onnxruntime adds to the name of a node's copy


class _Part(msgspec.Struct):
    on_npu: bool
    nodes: list[str]


def observe(folder: RecordedFolder, results: Results) -> Observed:
    chip = folder.chip
    seen, values = Observed(layers=results.arrays(results.about.layers)), chip.values()
    if parts := results.json(PARTITION, list[_Part]):
        seen.on_npu = {_COPY.sub("", name): part.on_npu for part in parts for name in part.nodes}
        seen.subgraphs = sum(part.on_npu for part in parts)
    for inputs, outputs in results.runs():
        seen.feeds.append(checked_feed(results, chip.inputs, inputs))
        seen.outputs.append(
            {name: in_shape_of(values[name], a) for name, a in outputs.items() if name in values}
        )
    shapes = {value.name: value.shape for value in chip.outputs}
    fit = all({name: a.shape for name, a in run.items()} == shapes for run in seen.outputs)
    if seen.outputs and fit and archive.yolo_heads(folder.path):
        parse = archive.predictor(folder, from_outputs=True)
        seen.decoded = [parse(outputs)[0] for outputs in seen.outputs]
    return seen
