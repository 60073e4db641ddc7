"""TIDL's detection layer as ONNX nodes, built from a meta-architecture file and nothing else.

The importer drops every node behind the tensors that the file names, and runs its own layer in
their place. So these nodes only run on a PC, where they give the same outputs.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from qopt.errors import QoptError
from qopt.graph.build import Builder
from qopt.graph.core import Graph, Value
from qopt.tasks.detections import Thresholds
from qopt.vendors.common.endings import end_with
from qopt.vendors.ti import prototxt
from qopt.vendors.ti.prototxt import Message

SSD, DISTANCES = "CENTER_SIZE", "CODE_TYPE_DIST2BBOX"
YOLOV5, YOLOX = "CODE_TYPE_YOLO_V5", "CODE_TYPE_YOLO_X"
BINS = 16  # for each side of a box that is given as distances
LEAST_OPSET = 11
_UNUSED_ROW = (-1.0, -1.0, -1.0, -1.0, 0.0, -1.0)
Pair = tuple[float, float]  # x and y, or width and height


@dataclass(frozen=True)
class Stride:
    boxes: str
    classes: str  # the same tensor for a YOLO
    anchors: Sequence[Pair] = ()  # in input pixels
    step: Pair | None = None  # only an SSD states it; otherwise it is the input over the grid
    offset: float = 0.5
    variances: Sequence[float] = ()


@dataclass(frozen=True)
class DetectionLayer:
    code_type: str
    input_size: Pair
    strides: Sequence[Stride]
    classes: int
    background: int
    softmax: bool
    thresholds: Thresholds
    top_k: int  # the candidates of each class that NMS gets
    outputs: Sequence[str]
    keypoints: int  # each is an x, a y and a confidence

    @property
    def tensors(self) -> list[str]:
        return list(dict.fromkeys(name for s in self.strides for name in (s.boxes, s.classes)))


def prior_boxes(
    smallest: Sequence[float], largest: Sequence[float], ratios: Sequence[float], flip: bool
) -> list[Pair]:
    """An SSD's anchors in one cell, by Caffe's rules. TIDL truncates the largest sizes."""
    distinct = [1.0]
    for ratio in ratios:
        if all(abs(ratio - seen) >= 1e-6 for seen in distinct):
            distinct += [ratio, 1 / ratio] if flip else [ratio]
    anchors = []
    for index, size in enumerate(smallest):
        sides = [size, math.sqrt(size * int(largest[index]))] if largest else [size]
        anchors += [(side, side) for side in sides]
        anchors += [(size * math.sqrt(ratio), size / math.sqrt(ratio)) for ratio in distinct[1:]]
    return anchors


def read(text: str, file: str) -> DetectionLayer:
    """For the fields that qopt writes, whose values a user may have changed."""
    fix = "undo your changes to it, or export again"
    try:
        layer = _read(prototxt.parse(text, file, fix))
    except (ValueError, LookupError, ArithmeticError):
        layer = None
    if layer is None or not _makes_sense(layer):
        raise QoptError(f"{file} does not describe a detection layer that qopt knows", fix)
    return layer


def _makes_sense(layer: DetectionLayer) -> bool:
    limits = layer.thresholds
    return (
        layer.code_type in (SSD, DISTANCES, YOLOV5, YOLOX)
        and (not layer.keypoints or layer.code_type in (YOLOV5, YOLOX))
        and len(layer.outputs) == (2 if layer.code_type == SSD else 1)
        and min(limits.most, layer.top_k, layer.classes, len(layer.strides)) > 0
        and all(0 <= share <= 1 for share in (limits.score, limits.iou))
        and all(stride.anchors or layer.code_type == DISTANCES for stride in layer.strides)
        and all(len(stride.variances) == 4 * (layer.code_type == SSD) for stride in layer.strides)
    )


def _read(top: Message) -> DetectionLayer:
    (block,) = top.messages.get("tidl_yolo") or top.messages["caffe_ssd"]
    (output,) = block.messages["detection_output_param"]
    (nms,) = output.messages["nms_param"]
    strides = []
    for param in block.messages.get("yolo_param", []):
        anchors = zip(param.numbers("anchor_width"), param.numbers("anchor_height"), strict=True)
        strides.append(Stride(param.text("input"), param.text("input"), list(anchors)))
    pairs = zip(block.texts("box_input"), block.texts("class_input"), strict=True)
    priors = block.messages.get("prior_box_param")
    for index, pair in enumerate(pairs):
        strides.append(_with_priors(*pair, priors[index]) if priors else Stride(*pair))
    return DetectionLayer(
        code_type=output.text("code_type"),
        input_size=(int(block.text("in_width")), int(block.text("in_height"))),
        strides=strides,
        classes=int(output.text("num_classes")),
        background=int(output.text("background_label_id") or 0),
        softmax="caffe_ssd" in top.messages and block.text("score_converter") != "SIGMOID",
        thresholds=Thresholds(
            float(output.text("confidence_threshold")),
            float(nms.text("nms_threshold")),
            int(output.text("keep_top_k")),
        ),
        top_k=int(nms.text("top_k")),
        outputs=block.texts("output"),
        keypoints=int(output.text("num_keypoint") or 0),
    )


def _with_priors(boxes: str, classes: str, prior: Message) -> Stride:
    sizes, ratios = map(prior.numbers, ("min_size", "max_size")), prior.numbers("aspect_ratio")
    anchors = prior_boxes(next(sizes), next(sizes), ratios, prior.text("flip") != "false")
    across, down = (float(prior.text(key) or prior.text("step")) for key in ("step_w", "step_h"))
    offset = float(prior.text("offset") or 0.5)
    return Stride(boxes, classes, anchors, (across, down), offset, prior.numbers("variance"))


def append(graph: Graph, layer: DetectionLayer, select: bool = True) -> None:
    """Make the layer's outputs the graph's; without `select`, what `_candidates` gives."""
    builder, tensors = Builder(graph, layer.outputs[0]), graph.values()
    decoded = [_candidates(builder, layer, stride, tensors) for stride in layer.strides]
    outputs = [builder.one("Concat", *parts, axis=0) for parts in zip(*decoded, strict=True)]
    if select:
        outputs = _as_outputs(builder, layer, _selected(builder, layer, *outputs))
        for value, name in zip(outputs, layer.outputs, strict=True):
            value.name = name
    end_with(builder, outputs)


def _candidates(
    b: Builder, layer: DetectionLayer, stride: Stride, tensors: Mapping[str, Value]
) -> list[Value]:
    """Corners in input pixels, the classes' scores and any keypoints, with a row for each."""
    rows, columns = map(int, (tensors[stride.boxes].shape or ())[2:])
    anchors = np.array(stride.anchors or [(1.0, 1.0)])[:, None]
    cell = np.indices((rows, columns))[::-1].reshape(2, -1).T
    step = np.array(stride.step or np.divide(layer.input_size, (columns, rows)))

    def table(name: str) -> Value:
        by_anchor = b.one("Reshape", tensors[name], [len(anchors), -1, rows * columns])
        return b.one("Transpose", by_anchor, perm=[0, 2, 1])

    def affine(x: Value, factor: Any, shift: Any) -> Value:
        return b.one("Add", b.one("Mul", x, factor), shift)

    t = raw = table(stride.boxes)
    if layer.code_type in (YOLOV5, YOLOX):
        chances = b.one("Sigmoid", t)
        objectness = _columns(b, chances, 4, 5)
        scores = b.one("Mul", _columns(b, chances, 5, 5 + layer.classes), objectness)
        t = chances if layer.code_type == YOLOV5 else t
    elif layer.softmax:
        scores = b.one("Softmax", table(stride.classes), axis=2)
    else:
        scores = b.one("Sigmoid", table(stride.classes))

    if layer.code_type == DISTANCES:
        weights = b.one("Softmax", b.one("Reshape", t, [-1, 4, BINS]), axis=2)
        sides = b.one("MatMul", weights, np.arange(float(BINS)))
        centre = (cell + stride.offset) * step
        boxes = affine(sides, np.hstack([-step, step]), np.hstack([centre, centre]))
        return [boxes, b.one("Reshape", scores, [-1, layer.classes])]
    xy, wh = _columns(b, t, 0, 2), _columns(b, t, 2, 4)
    if layer.code_type == YOLOV5:
        middle = affine(xy, 2 * step, (cell - 0.5) * step)
        half = b.one("Mul", b.one("Mul", wh, wh), 2 * anchors)
    elif layer.code_type == YOLOX:
        middle, half = affine(xy, step, cell * step), b.one("Mul", b.one("Exp", wh), anchors / 2)
    else:
        middle = affine(xy, stride.variances[:2] * anchors, (cell + stride.offset) * step)
        half = b.one("Mul", b.one("Exp", b.one("Mul", wh, stride.variances[2:])), anchors / 2)
    boxes = b.one("Concat", b.one("Sub", middle, half), b.one("Add", middle, half), axis=2)
    tables = [b.one("Reshape", boxes, [-1, 4]), b.one("Reshape", scores, [-1, layer.classes])]
    if count := layer.keypoints:
        points = _columns(b, raw, 5 + layer.classes, 5 + layer.classes + 3 * count)
        origin = np.pad((cell - 0.5) * step, [(0, 0), (0, 1)])
        places = affine(points, np.tile([*2 * step, 0], count), np.tile(origin, count))
        points = affine(b.one("Sigmoid", points), np.tile([0, 0, 1.0], count), places)
        tables.append(b.one("Reshape", points, [-1, 3 * count]))
    return tables


def _columns(b: Builder, table: Value, start: int, stop: int) -> Value:
    return b.one("Slice", table, starts=[start], ends=[stop], axes=[len(table.shape or ()) - 1])


def _selected(
    b: Builder, layer: DetectionLayer, boxes: Value, scores: Value, *points: Value
) -> Value:
    """The best rows of x1, y1, x2, y2, score, class and keypoints, after NMS within each class."""
    limits, count = layer.thresholds, min(layer.top_k, int((boxes.shape or ())[0]))
    if layer.background >= 0:
        scores = b.one("Mul", scores, 1.0 * (np.arange(layer.classes) != layer.background))
    scores, which = b.op("TopK", [b.one("Transpose", scores, perm=[1, 0]), [count]], {"axis": 1})
    boxes, *extras = (b.one("Gather", table, which, axis=0) for table in (boxes, *points))
    # Each class has its own candidates, so it is an image of the batch to ONNX's operator.
    batched = b.one("Reshape", scores, [layer.classes, 1, count])
    kept = b.one("NonMaxSuppression", boxes, batched, [count], [limits.iou], [limits.score])
    label, place = (b.one("Gather", kept, column, axis=1) for column in (0, 2))
    flat = b.one("Add", b.one("Mul", label, count), place)
    label = b.one("Cast", b.one("Reshape", label, [-1, 1]), to=TensorProto.FLOAT)

    def found(values: Value, width: int) -> Value:
        return b.one("Gather", b.one("Reshape", values, [-1, width]), flat, axis=0)

    extras = [found(extra, 3 * layer.keypoints) for extra in extras]
    rows = b.one("Concat", found(boxes, 4), found(scores, 1), label, *extras, axis=1)
    unused = np.tile([*_UNUSED_ROW, *[-1] * 3 * layer.keypoints], (limits.most, 1))
    rows = b.one("Concat", rows, unused, axis=0)
    _, best = b.op("TopK", [b.one("Gather", rows, 4, axis=1), [limits.most]], {"axis": 0})
    best.shape = (limits.most,)  # ONNX infers none from rows of a free length
    return b.one("Gather", rows, best, axis=0)


def _as_outputs(b: Builder, layer: DetectionLayer, rows: Value) -> list[Value]:
    if len(layer.outputs) == 1:
        return [rows]
    labels = b.one("Cast", b.one("Gather", rows, 5, axis=1), to=TensorProto.INT64)
    return [_columns(b, rows, 0, 5), labels]
