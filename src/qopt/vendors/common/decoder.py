"""Decide whether a vendor's decoder may stand in for a detector's own decoding.

A writer gives `offer` a function that chooses a decoder by `Head.coding`, and has `prove` check it.
Where none fits, that raises `Unfit`, and a note tells the user why.
`handover.end_at(raw_tensors_from_layers(handover))` then cuts the model for the decoder.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from qopt.graph.core import Array, Graph, Value
from qopt.graph.extract import extract
from qopt.graph.protos import numpy_dtype
from qopt.graph.runtime import RunError, Session
from qopt.graph.save import to_model
from qopt.graph.spelling import Unbuildable
from qopt.qgraph.weighted import weighted_layer
from qopt.quant.widths import INT16
from qopt.tasks.decoding import decode
from qopt.tasks.detections import Thresholds
from qopt.tasks.head import DETECTION_TASKS, Head, Tensors
from qopt.tasks.predictions import Detections
from qopt.vendors.common.agreement import probes
from qopt.vendors.common.handover import Handover

T = TypeVar("T")
_COMPARED = Thresholds(score=0.0, iou=1.0, most=100)  # the best of each probe, without NMS
_SCORE_TOLERANCE = 2e-3
_PLACE_TOLERANCE = 1e-3  # as a share of the input's longer side, or of a larger coordinate
_SILENT = -20.0  # a raw value that gives no score


@dataclass(frozen=True)
class Decoded:
    """A row for every anchor of every cell, in any order, before thresholds and NMS."""

    boxes: Array  # [rows, 4]: x1, y1, x2, y2 in input pixels
    scores: Array  # [rows, the head's classes], times any objectness
    keypoints: Array | None = None  # [rows, keypoints, 2 or 3]


class Unfit(Exception):
    """Says why a vendor's decoder cannot stand in for the model's own decoding."""


def offer(handover: Handover, decoder: str, hand_over: Callable[[Handover], T]) -> T | None:
    """What `hand_over` gives, for a detector whose raw tensors a decoder can get at all."""
    head, has_host_part = handover.head, handover.host or handover.tails
    if handover.options.nms and head.task == "unknown" and has_host_part:
        handover.notes.append(
            f"qopt does not recognise the model's last steps, so they are not left to {decoder}"
        )
    if not handover.options.nms or head.task not in DETECTION_TASKS:
        return None
    try:
        _check_raw_tensors(head, handover.graph)
        return hand_over(handover)
    except Unfit as reason:
        why = str(reason)
    except Unbuildable as lack:
        why = f"its outputs need {lack}"
    who = "the model itself" if head.decoded and not has_host_part else "the host"
    handover.notes.append(f"{who} decodes the boxes, and not {decoder}, since {why}")
    return None


def _check_raw_tensors(head: Head, graph: Graph) -> None:
    values = graph.values()
    if not head.levels:
        raise Unfit("the model has no grid of boxes for each stride")
    if head.anchors_missing:
        raise Unfit("the model does not hold its anchors; give them with --anchors")
    if not values.keys() >= set(head.raw_tensors):
        raise Unfit("the model was cut before its last convolutions")
    if any((values[name].shape or ())[:1] != (1,) for name in head.raw_tensors):
        raise Unfit("the model takes a batch of several images")


def thresholds(handover: Handover, usual: Thresholds) -> Thresholds:
    """A head that picks its best boxes gives each object once, and NMS at 1 drops nothing."""
    needs_no_nms = handover.head.selection == "topk"
    return handover.thresholds(replace(usual, iou=1.0) if needs_no_nms else usual)


def prove(handover: Handover, decoder: str, formulas: Callable[[Tensors], Decoded]) -> None:
    """Raises `Unfit` unless `formulas`, on the NCHW raw tensors, give the model's own boxes."""
    head, count = handover.head, sum(level.cells * level.per_cell for level in handover.head.levels)
    try:
        for raw, wanted in _examples(handover):
            with np.errstate(all="ignore"):
                found = formulas(raw)
            if what := _difference(head, wanted, found) if len(found.boxes) == count else "boxes":
                raise Unfit(f"its formulas give other {what} than the model's{_size_hint(head)}")
    except RunError as error:
        raise Unfit(f"onnxruntime cannot run the model to compare the two: {error}") from None
    if head.proved:
        handover.notes.append(f"the formulas of {decoder} gave the model's own boxes and scores")
    else:
        handover.notes.append(
            f"the model does not decode its boxes, so {decoder} was only compared with the usual "
            f"formulas for its layout; if yours differ, export with --no-nms"
        )


def _size_hint(head: Head) -> str:
    """Some decoders take a stride for the input's size over the grid's."""
    stride = max(head.strides)
    is_whole = all(side % stride == 0 for side in head.input_size or ())
    return "" if is_whole else f"; an input whose sides are multiples of {stride} may fix that"


def raw_tensors_from_layers(handover: Handover) -> list[Value]:
    """The head's raw tensors, once each that the host would rescale is a layer's own result.

    The quantizer may have evened out a last layer's channels, with a Mul on the host to undo it.
    That Mul goes back into the weights, and the uneven result gets 16 bits. So does the Add of a
    masked class into the bias, if the vendor's tool finds the ranges itself.
    """
    graph, values = handover.graph, handover.graph.values()
    raws = [values[name] for name in handover.head.raw_tensors]
    kinds = ("Mul", "Add") if handover.was_quantized and not handover.params else ("Mul",)
    for raw in raws:
        node = raw.producer
        if node is None or node.kind not in kinds or node not in handover.host:
            continue
        evened, constant = node.reads
        layer = evened.producer and weighted_layer(graph, evened.producer)
        if not layer or layer.node.kind != "Conv" or constant.const is None:
            continue
        if (constant.shape or ())[-3:] != (layer.bias.size, 1, 1) or not graph.sole_reader(evened):
            continue
        old, per_channel = layer.node.reads[1:], constant.const.reshape(layer.bias.shape)
        if node.kind == "Add":
            layer.replace(graph, layer.weights, layer.bias + per_channel)
        else:
            weights = layer.weights * per_channel[:, :, None, None]
            layer.replace(graph, weights, layer.bias * per_channel)
        for before, after in zip(old, layer.node.reads[1:], strict=False):
            if codes := handover.constants.pop(before, None):
                along = per_channel.reshape(-1, *[1] * (codes.codes.ndim - 1))
                handover.constants[after] = replace(codes, scale=codes.scale * along)
        if params := handover.params.pop(evened, None):
            handover.params[raw] = params if params.bits == 16 else params.widened(16)
        elif handover.was_quantized:
            handover.precisions.pop(evened, None)
            handover.precisions[raw] = INT16
        graph.remove(node)
        graph.assign(layer.node, outputs=(raw,))
        handover.host.remove(node)
    graph.journal.clear()
    return raws


def _session(graph: Graph) -> Session:
    return Session(to_model(graph).SerializeToString())


def _examples(handover: Handover) -> Iterator[tuple[Tensors, Detections]]:
    """The probes' raw tensors, then random ones that give each level in turn the best boxes."""
    head, whole = handover.head, handover.whole
    values = whole.values()
    raws = [values[name] for name in head.raw_tensors]
    body, decoding = extract(whole, [], raws), extract(whole, raws, whole.outputs)
    run_body, run_decoding = _session(body), _session(decoding)
    feeds = probes(handover).feeds
    examples = [
        run_body.run({v.name: feed[v.name].astype(numpy_dtype(v.dtype)) for v in body.inputs})
        for feed in feeds
    ]
    random = np.random.default_rng(0)
    for level in head.levels if examples else ():
        own = {raw.name for raw in level.tensors} | {head.prototypes}
        examples.append(
            {
                name: random.standard_normal(a.shape, np.float32) + _SILENT * (name not in own)
                for name, a in examples[0].items()
            }
        )
    if not examples:
        raise RunError("the inputs are too large to make up")
    for raw in examples:
        known = feeds[0] | raw
        outputs = run_decoding.run({value.name: known[value.name] for value in decoding.inputs})
        (wanted,) = decode(head, outputs, _COMPARED)
        assert isinstance(wanted, Detections)
        yield raw, wanted


def _difference(head: Head, wanted: Detections, found: Decoded) -> str:
    """What differs, if one of the model's detections is not among the decoder's rows."""
    assert head.input_size
    side, boxes, own = max(head.input_size), found.boxes, wanted.boxes
    if wanted.angles is not None:
        return "angles"
    if head.selection:  # the graph may have clipped its own
        boxes, own = (b.clip(0, np.tile(head.input_size[::-1], 2)) for b in (boxes, own))

    def near(rows: Array, one: Array) -> Array:
        allowed = _PLACE_TOLERANCE * max(side, np.abs(one).max())
        result: Array = np.abs(rows - one).reshape(len(rows), -1).max(1) <= allowed
        return result

    for row, (number, score) in enumerate(zip(wanted.classes, wanted.scores, strict=True)):
        rows = np.flatnonzero(near(boxes, own[row]))
        if not rows.size:
            return "boxes"
        rows = rows[np.abs(found.scores[rows, number] - score) <= _SCORE_TOLERANCE]
        if not rows.size:
            return "scores"
        if wanted.keypoints is not None and head.task == "pose":
            if found.keypoints is None:
                return "keypoints"
            scale = np.array([1, 1, side])[: found.keypoints.shape[2]]
            points = wanted.keypoints[row, :, : len(scale)]
            if not near(found.keypoints[rows] * scale, points * scale).any():
                return "keypoints"
    return ""
