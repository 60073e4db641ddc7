"""What DepthAI's own DetectionParser makes of a YOLO head's outputs.

The formulas are those of depthai 3.12, and `make test-luxonis` holds them to it.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from qopt.errors import unknown_name
from qopt.graph.core import Array
from qopt.tasks.detections import Thresholds
from qopt.tasks.formulas import sigmoid
from qopt.tasks.geometry import corners_from, suppress
from qopt.tasks.head import Tensors
from qopt.tasks.predictions import Detections, Raster, Size, pixel_centres
from qopt.vendors.common.decoder import Decoded

NAME = "DepthAI's parser"
PROTOTYPES = "protos_output"
DEFAULT_STRIDES = (8, 16, 32)
_MOST_SCORED = 300  # the parser ignores max_det, and gives every object
_BOX_CODINGS = {
    **dict.fromkeys(("yolov5", "yolov7"), "yolov5"),
    **dict.fromkeys(("yolov6", "yolov6r1"), "yolox"),
    **dict.fromkeys(("yolov6r2", "yolov8", "yolov10", "yolov11"), "distances"),
}
Share = Annotated[float, Meta(ge=0, le=1)]


class YoloMetadata(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The `metadata` of a YOLO head in config.json."""

    subtype: str
    classes: list[str]
    n_classes: int
    conf_threshold: Share
    iou_threshold: Share
    max_det: int
    yolo_outputs: list[str]
    strides: tuple[int, ...] = DEFAULT_STRIDES
    anchors: list[list[tuple[float, float]]] | None = None
    keypoints_outputs: list[str] | None = None
    n_keypoints: int | None = None
    mask_outputs: list[str] | None = None
    protos_outputs: str | None = None
    n_prototypes: int | None = None
    is_softmax: bool | None = None  # the schema wants it with masks, and no parser reads it

    @property
    def thresholds(self) -> Thresholds:
        return Thresholds(self.conf_threshold, self.iou_threshold, self.max_det)


def rules(metadata: YoloMetadata) -> Iterator[str]:
    yield f"{NAME} gives only the best class of each box."
    if (iou := metadata.iou_threshold) < 1:
        yield f"Its NMS ignores the classes, and drops a box that overlaps a better one by {iou:g}."
    yield "It clips boxes and keypoints to the model's input."
    if metadata.mask_outputs:
        yield "It gives each pixel to the best of the masks that cover it."


def candidates(metadata: YoloMetadata, outputs: Tensors) -> Decoded:
    if (coding := _BOX_CODINGS.get(metadata.subtype.lower())) is None:
        raise unknown_name("subtype of a YOLO head", metadata.subtype, _BOX_CODINGS)
    boxes, scores, width = [], [], 5 + metadata.n_classes
    levels = zip(sorted(metadata.yolo_outputs), metadata.strides, strict=True)
    for number, (name, stride) in enumerate(levels):
        _, channels, rows, columns = outputs[name].shape
        table = outputs[name].reshape(channels // width, width, -1).swapaxes(1, 2)
        first, second, gate, classes = np.split(table.reshape(-1, width), [2, 4, 5], axis=1)
        anchor, y, x = np.indices((channels // width, rows, columns)).reshape(3, -1)
        cell = np.stack([x, y], axis=1)
        if coding == "yolov5":
            sizes = 4 * second**2 * np.array(metadata.anchors or [])[number][anchor]
            boxes.append(corners_from((2 * first - 0.5 + cell) * stride, sizes))
        elif coding == "yolox":
            boxes.append(corners_from(first + cell, np.exp(second)) * stride)
        else:
            boxes.append(np.hstack([cell + 0.5 - first, cell + 0.5 + second]) * stride)
        scores.append(classes * gate if coding == "yolov5" else classes)
    keypoints = None
    if metadata.keypoints_outputs:
        points = _by_cell(outputs, metadata.keypoints_outputs)
        points = points.reshape(len(points), -1, 3)
        keypoints = np.concatenate([points[..., :2], sigmoid(points[..., 2:])], axis=2)
    return Decoded(np.concatenate(boxes), np.concatenate(scores), keypoints)


def _by_cell(outputs: Tensors, names: list[str]) -> Array:
    arrays = (outputs[name][0] for name in sorted(names))
    return np.concatenate([array.reshape(len(array), -1).T for array in arrays])


def parse(
    metadata: YoloMetadata, outputs: Tensors, size: Size, thresholds: Thresholds
) -> Detections:
    found, limits = candidates(metadata, outputs), np.array(size[::-1])
    boxes, scores = found.boxes.clip(0, np.tile(limits, 2)), found.scores.max(1)
    rows = np.flatnonzero((scores >= thresholds.score) & (boxes[:, 2:] > boxes[:, :2]).all(1))
    rows = rows[np.argsort(-scores[rows], kind="stable")]
    rows = rows[suppress(boxes[rows], np.zeros(len(rows)), None, thresholds.iou, _MOST_SCORED)]
    keypoints = None if found.keypoints is None else found.keypoints[rows].clip(0, [*limits, 1])
    classes = found.scores[rows].argmax(1)
    objects = Detections(size, boxes[rows], classes, scores[rows], keypoints=keypoints)
    if not metadata.mask_outputs:
        return objects
    weights = _by_cell(outputs, metadata.mask_outputs)[rows]
    return _with_masks(objects, np.tensordot(weights, outputs[PROTOTYPES][0], 1))


def _with_masks(objects: Detections, logits: Array) -> Detections:
    height, width = objects.size
    overlapping = replace(objects, masks=tuple(Raster(m, (0, 0, width, height)) for m in logits))
    free, masks = np.ones(objects.size, bool), []
    xs, ys = pixel_centres(objects.size)
    for row, box in enumerate(objects.boxes):
        x1, y1, x2, y2 = map(int, (*np.floor(box[:2]), *np.ceil(box[2:])))
        own = overlapping.mask(row, xs[x1:x2], ys[y1:y2]) & free[y1:y2, x1:x2]
        free[y1:y2, x1:x2] &= ~own
        masks.append(Raster(np.where(own, 1, -1).astype(np.int8), (x1, y1, x2, y2)))
    return replace(objects, masks=tuple(masks))
