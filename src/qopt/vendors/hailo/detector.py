"""End a detector where the Model Zoo does, and give Hailo its decoding if that is proved right."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qopt.graph.build import Builder
from qopt.graph.core import Array, Graph, Node, Value
from qopt.graph.extract import extract
from qopt.quant.widths import INT8
from qopt.rewriter.edits.chip_part import needed_cut
from qopt.tasks.head import Head, Tensors
from qopt.vendors.common.decoder import Decoded, Unfit, offer, prove, raw_tensors_from_layers
from qopt.vendors.common.endings import add_nodes
from qopt.vendors.common.handover import Handover, keep_on_host
from qopt.vendors.hailo import hailort, nms

_YXHW = [1, 0, 3, 2]  # from x, y, w, h, and back
_FINE_ROLES = {"keypoints", "coefficients", "angle"}


@dataclass(frozen=True)
class End:
    raw: Value  # a last convolution's result
    output: Value  # that, or its Sigmoid


@dataclass(frozen=True)
class Detector:
    levels: list[list[End]]
    wide: list[Value]  # the outputs that the host needs in 16 bits
    decoder: nms.Decoder | None = None
    config: dict[str, Any] | None = None

    @property
    def lacking_sigmoid(self) -> list[Value]:
        keys = self.decoder.keys if self.decoder else ()
        return [
            end.raw
            for level in self.levels
            for key, end in zip(keys, level, strict=False)
            if key in hailort.NEED_SIGMOID and end.output is end.raw
        ]

    @property
    def with_sigmoid(self) -> list[End]:
        """In the graph, or from the model script."""
        ends = (end for level in self.levels for end in level)
        return [end for end in ends if end.output is not end.raw or end.raw in self.lacking_sigmoid]

    @property
    def of_one_width(self) -> list[list[End]]:
        """HailoRT reads these as one type."""
        if self.decoder == nms.SSD:
            return [[end for level in self.levels for end in level]]
        return self.levels if self.decoder else []


def cut_detector(handover: Handover) -> Detector | None:
    """Makes a tail of the decoding. None if the chip's part is not a detector up to its heads."""
    if (detector := offer(handover, "Hailo's decoder", _with_decoder)) is None:
        if not (levels := _levels_on_the_chip(handover)):
            return None
        detector = Detector(levels, _wide_for_the_host(handover, levels))
    handover.host = _left_to_the_host(handover, detector.levels)
    handover.end_at(_outputs(handover, detector.levels))
    return detector


def _with_decoder(handover: Handover) -> Detector:
    raw_tensors_from_layers(handover)
    if not (levels := _levels_on_the_chip(handover)):
        raise Unfit("the chip cannot run all that comes before the heads")
    if (decoder := nms.decoder_for(handover.head)) == nms.YOLOV6:
        _check_yolov6(handover, levels)
    config = nms.config(decoder, handover.head, handover.thresholds(decoder.usual))
    _prove(handover, decoder, config)
    for level in levels if decoder == nms.SSD else ():
        level[0] = _reordered(handover, level[0].raw)
    return Detector(levels, [], decoder, config)


def _levels_on_the_chip(handover: Handover) -> list[list[End]]:
    """Empty unless the chip runs all that comes before these ends."""
    head, graph, values = handover.head, handover.graph, handover.graph.values()
    if not head.levels or not values.keys() >= set(head.raw_tensors):
        return []
    levels = [[_end(graph, values[raw.name]) for raw in level.tensors] for level in head.levels]
    target = keep_on_host(handover.target, _left_to_the_host(handover, levels))
    return [] if needed_cut(extract(graph, [], _outputs(handover, levels)), target) else levels


def _outputs(handover: Handover, levels: list[list[End]]) -> list[Value]:
    ends, prototypes = [end.output for level in levels for end in level], handover.head.prototypes
    return [*ends, handover.graph.values()[prototypes]] if prototypes else ends


def _left_to_the_host(handover: Handover, levels: list[list[End]]) -> list[Node]:
    fused = {end.output.producer for level in levels for end in level if end.output is not end.raw}
    return [node for node in handover.host if node not in fused]


def _end(graph: Graph, raw: Value) -> End:
    """The chip fuses a Sigmoid that follows at once, so that is the end, as in the Model Zoo."""
    readers = graph.readers(raw)
    fused = [node.kind for node in readers] == ["Sigmoid"]
    return End(raw, readers[0].results[0] if fused and not raw.is_output else raw)


def _check_yolov6(handover: Handover, levels: list[list[End]]) -> None:
    """Boxes without bins have only a decoder in the chip, which the zoo uses in just one way."""
    head = handover.head
    if head.selection == "topk":
        raise Unfit("the model picks its boxes without NMS")
    if head.family == "yolo26" and any(scores.output is scores.raw for _, scores in levels):
        raise Unfit("the Model Zoo decodes such a head on the host, from 16-bit outputs")
    if handover.target.soc == "hailo15l":
        raise Unfit("the Model Zoo does not use yolov6 on a Hailo-15L")
    if any(handover.is_16_bit(v) for ends in levels for end in ends for v in (end.raw, end.output)):
        raise Unfit("yolov6 runs in the chip, and is not known to take the head's 16-bit outputs")


def _prove(handover: Handover, decoder: nms.Decoder, config: dict[str, Any]) -> None:
    def from_the_chip(key: str, raw: Tensors, name: str) -> Array:
        array = raw[name][0]
        if decoder == nms.SSD and key == nms.BOXES:
            array = array[_reordering(len(array))]
        return hailort.activated(key, array)

    def formulas(raw: Tensors) -> Decoded:
        levels = [
            {
                key: from_the_chip(key, raw, tensor.name)
                for key, tensor in zip(decoder.keys, level.tensors, strict=True)
            }
            for level in handover.head.levels
        ]
        return hailort.candidates(decoder.meta_arch, config, levels)

    prove(handover, decoder.title, formulas)


def _reordering(channels: int) -> list[int]:
    return [first + index for first in range(0, channels, 4) for index in _YXHW]


def _reordered(handover: Handover, boxes: Value) -> End:
    """Give the boxes as y, x, h, w by a 1x1 Conv. A Gather puts them back, for the tail."""
    graph, layer, shape = handover.graph, boxes.producer, boxes.shape
    assert layer
    assert shape
    order = _reordering(int(shape[1]))
    inner = replace(boxes, name=graph.fresh_name(boxes.name, "xywh"), is_output=False)
    graph.assign(layer, outputs=(inner,))
    build = Builder(graph, boxes.name)
    weights = np.eye(len(order), dtype=np.float32)[order][..., None, None]
    plain = {"kernel_shape": [1, 1], "strides": [1, 1], "dilations": [1, 1], "pads": [0] * 4}
    moved = build.one("Conv", inner, weights, group=1, **plain)
    build.one("Gather", moved, order, axis=1)
    build.nodes[-1].change(outputs=(boxes,))
    add_nodes(build, layer)
    handover.precisions |= dict.fromkeys((inner, moved), handover.precision(boxes))
    return End(moved, moved)


def _wide_for_the_host(handover: Handover, levels: list[list[End]]) -> list[Value]:
    """As in the Model Zoo: what places a keypoint, a mask or a box without bins loses too much."""
    return [
        end.output
        for ends, level in zip(levels, handover.head.levels, strict=True)
        for end, raw in zip(ends, level.tensors, strict=True)
        if _has_no_bins(handover.head) or not _FINE_ROLES.isdisjoint(dict(raw.roles))
        if handover.precisions.get(end.output) != INT8  # unless the user has asked for 8 bits
    ]


def _has_no_bins(head: Head) -> bool:
    return head.coding is not None and (head.coding.box, head.coding.bins) == ("distances", 1)
