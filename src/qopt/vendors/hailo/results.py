"""Interpret what record.py saved from Hailo's parser, emulator or chip."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qopt.graph.core import Array, Graph, Value
from qopt.graph.cost import elements
from qopt.graph.protos import numpy_dtype
from qopt.tasks.predictions import Detections, Prediction
from qopt.vendors.common.recorded import RecordedFolder
from qopt.vendors.common.results import Observed, Results, checked_feed, in_shape_of
from qopt.vendors.hailo.export import axis_order
from qopt.vendors.hailo.finish import Input, Plan
from qopt.vendors.hailo.network import Layer, layers_in
from qopt.vendors.hailo.record_script import NETWORK, SOURCES

_REFUSAL = re.compile(r"(\w+Error) in op (\S+?):(?: +(.*))?$", re.MULTILINE)
_NMS_ROW = 5  # y1, x1, y2, x2 as shares of the input, and a score


def observe(folder: RecordedFolder, results: Results) -> Observed:
    chip, plan, seen = folder.chip, folder.plan(Plan), Observed(layers_are_rescaled=True)
    if NETWORK in results.about.files:
        layers = layers_in(results.content(NETWORK), Path(results.path, NETWORK))
        seen.on_npu = {name: True for layer in layers.values() for name in layer.original_names}
        # The parser folds many nodes away, and optimizing may merge even those with weights.
        for name in (name for name in plan.weighted if not results.about.runs):
            seen.on_npu.setdefault(name, False)
            seen.reasons[name] = "no layer of the parsed network comes from it"
        seen.layers = _layers(chip, plan, layers, results.arrays(results.about.layers))
    for kind, name, reason in _REFUSAL.findall(results.about.error or ""):
        seen.on_npu = (seen.on_npu or {}) | {name: False}
        seen.reasons[name] = f"{kind}: {reason.strip()}"
    if results.about.runs and any((value.shape or (1,))[0] != 1 for value in chip.inputs):
        seen.notes.append("Hailo runs one input at a time, and the model takes a larger batch.")
        return seen
    values, ends = chip.values(), [value for value in chip.outputs if value.producer]
    runs, sources = list(results.runs()), results.json(SOURCES, list[set[str]]) or []
    for inputs, outputs in runs:
        feed = {
            entry.name: _as_the_model_takes_it(chip, values[entry.name], entry, inputs[entry.name])
            for entry in plan.inputs
            if entry.name in inputs and list(inputs[entry.name].shape) == entry.shape
        }
        seen.feeds.append(checked_feed(results, chip.inputs, feed))
        # Without NMS, such a network's outputs may or may not have had the script's sigmoids.
        seen.outputs.append({} if plan.heads else _named(ends, list(outputs.values()), sources))
    arrays = [array for _, outputs in runs for array in outputs.values()]
    is_nms = len(arrays) == len(runs) and all(
        a.ndim == 3 and a.shape[1] == _NMS_ROW for a in arrays
    )
    if plan.heads and runs and is_nms:
        height, width, _ = plan.inputs[0].shape
        seen.outputs, seen.decoded = [], [_detections(array, height, width) for array in arrays]
    elif plan.heads and runs:
        seen.notes.append("The network gave no NMS results; use one of the folder's model scripts.")
    return seen


def _named(
    ends: Sequence[Value], arrays: Sequence[Array], sources: Sequence[set[str]]
) -> dict[str, Array]:
    """Each output is found by its node, else by its size, else by its place, as in photo.py."""
    if len(arrays) != len(ends):
        return {}
    nodes, named = [value.producer.name for value in ends if value.producer], {}
    listed = dict(enumerate(sources))
    left = {place: listed.get(place, set()) & {*nodes} for place in range(len(arrays))}
    for value, node in zip(ends, nodes, strict=True):
        ranks = {
            place: (node in own, not own, arrays[place].size == elements(value))
            for place, own in left.items()
        }
        del left[place := max(ranks, key=ranks.__getitem__)]
        named[value.name] = in_shape_of(value, arrays[place], channels_last=True)
    return named


def _as_the_model_takes_it(chip: Graph, value: Value, entry: Input, fed: Array) -> Array:
    """Do what the model script does to an input, and undo Hailo's layout."""
    if entry.swap_rb:
        fed = fed[..., [2, 1, 0, *range(3, fed.shape[-1])]]
    if entry.mean:
        fed = (fed - np.array(entry.mean)) / np.array(entry.std)
    order, shape = axis_order(chip, value), tuple(map(int, value.shape or ()))
    array = fed.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
    return array.astype(numpy_dtype(value.dtype), order="C")


def _layers(
    chip: Graph, plan: Plan, layers: dict[str, Layer], arrays: dict[str, Array]
) -> dict[str, Array]:
    """A layer includes its activation, so it gives the result of the last of its nodes."""
    nodes = {node.name: node for node in chip}
    places = {node: place for place, node in enumerate(chip.ordered())}
    last = {
        name: max(own, key=places.__getitem__)
        for name, layer in layers.items()
        if layer.type != "output_layer"
        and (own := [nodes[node] for node in layer.original_names if node in nodes])
    }
    # A Softmax becomes several layers, and the script may give a detector's last ones a sigmoid.
    claims, ends = Counter(last.values()), {name for level in plan.heads for name in level}
    return {
        node.results[0].name: in_shape_of(node.results[0], arrays[name], channels_last=True)
        for name, node in last.items()
        if name in arrays and claims[node] == 1 and node.name not in ends
    }


def _detections(by_class: Array, height: int, width: int) -> Prediction:
    """From [classes, 5, rows], in which an unused row has the score 0."""
    classes, rows = np.nonzero(by_class[:, 4] > 0)
    found = by_class[classes, :, rows]
    boxes = found[:, [1, 0, 3, 2]] * [width, height, width, height]
    best = np.argsort(-found[:, 4], kind="stable")
    return Detections((height, width), boxes, classes, found[:, 4]).take(best)
