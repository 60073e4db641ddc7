"""Recognize the ends of a YOLOv8-style detector, whose decoding HailoRT can do with its NMS."""

from typing import Any, NamedTuple

from qopt.graph.core import Graph, Node, Value
from qopt.graph.operands import read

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
    names, pending = set[str](), list[Node](softmaxes)
    while pending:
        new = [value for value in pending.pop().reads if value.name not in names]
        names.update(value.name for value in new)
        pending += [value.producer for value in new if value.producer]
    return _sizes(softmaxes[0].reads[0])[operands.values["axis"]], names
