"""Recognize the ends of a YOLOv8-style detector, whose decoding HailoRT can do with its NMS."""

from typing import Any, NamedTuple

import numpy as np

from qopt.graph.core import Graph, Value
from qopt.graph.extract import extract
from qopt.graph.operands import read
from qopt.graph.protos import numpy_dtype
from qopt.graph.runtime import RunError, Session
from qopt.graph.save import to_model

USUAL_BINS = 16
_SIDES = 4


class Head(NamedTuple):
    stride: int
    box: Value
    classes: Value


class Detector(NamedTuple):
    size: tuple[int, int]
    bins: int
    heads: list[Head]

    @property
    def classes(self) -> int:
        return _sizes(self.heads[0].classes)[1]

    def config(self) -> dict[str, Any]:
        """With the Model Zoo's thresholds, and with the layers left for the compiler to find."""
        return {
            "nms_scores_th": 0.2,
            "nms_iou_th": 0.7,
            "image_dims": list(self.size),
            "max_proposals_per_class": 100,
            "classes": self.classes,
            "regression_length": self.bins,
            "background_removal": False,
            "background_removal_index": 0,
            "bbox_decoders": [
                {
                    "name": f"bbox_decoder{h.stride}",
                    "stride": h.stride,
                    "reg_layer": "",
                    "cls_layer": "",
                }
                for h in self.heads
            ],
        }


def _sizes(value: Value) -> list[int]:
    return [size for size in value.shape or () if isinstance(size, int)]


def find_detector(part: Graph, size: tuple[int, int], tail: Graph | None) -> Detector | None:
    """Each stride has two Convs: 4 x bins channels for the boxes, and the classes' logits."""
    levels: dict[tuple[int, ...], list[Value]] = {}
    for value in part.outputs:
        if len(_sizes(value)) != 4 or value.producer is None or value.producer.kind != "Conv":
            return None
        levels.setdefault(tuple(_sizes(value)[2:]), []).append(value)
    bins, binned = (USUAL_BINS, None) if tail is None else _decoding(tail)
    heads = []
    for (height, width), pair in sorted(levels.items(), reverse=True):
        boxes = [
            v
            for v in pair
            if _sizes(v)[1] == _SIDES * bins and (binned is None or v.name in binned)
        ]
        stride = size[0] // height
        if len(pair) != 2 or len(boxes) != 1 or (height * stride, width * stride) != size:
            return None
        heads.append(Head(stride, boxes[0], pair[pair[0] is boxes[0]]))
    alike = len({_sizes(head.classes)[1] for head in heads}) == 1
    return Detector(size, bins, heads) if len(heads) > 1 and alike else None


def _decoding(tail: Graph) -> tuple[int, set[str]]:
    """The number of bins in the tail's one Softmax, and the tensors that this depends on."""
    softmaxes = [node for node in tail if node.kind == "Softmax"]
    operands = read(softmaxes[0], tail.opset) if len(softmaxes) == 1 else None
    if (
        operands is None
        or not softmaxes[0].reads[0].is_fixed
        or all(n.kind != "Sigmoid" for n in tail)
    ):
        return 0, set()
    bins = _sizes(softmaxes[0].reads[0])[operands.values["axis"]]
    return bins, _sources(tail, softmaxes[0].reads[0])


def _sources(tail: Graph, tensor: Value) -> set[str]:
    """The tail's inputs whose elements reach the tensor.

    Boxes and classes may be joined and split again, so each input is tried: only those that
    matter change the tensor.
    """
    part = extract(tail, [], [tensor])
    if not all(value.is_fixed for value in part.inputs):
        return set()
    zeros = {v.name: np.zeros(_sizes(v), numpy_dtype(v.dtype)) for v in part.inputs}
    try:
        session = Session(to_model(part).SerializeToString())
        at_rest = session.run(zeros)[tensor.name]
        return {
            name
            for name, array in zeros.items()
            if not np.array_equal(session.run(zeros | {name: array + 1})[tensor.name], at_rest)
        }
    except RunError:
        return set()
