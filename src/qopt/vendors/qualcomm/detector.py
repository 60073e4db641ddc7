"""Rebuild a detector's head into the outputs that DepthAI's parsers read, one for each stride.

The parsers want the sigmoids and the DFL in the model, and find each tensor by its name.
"""

from dataclasses import dataclass, replace

import numpy as np

from qopt.graph.build import Builder
from qopt.graph.core import Graph, Value
from qopt.graph.extract import extract
from qopt.graph.opsets import move_to_opset
from qopt.graph.spelling import Unbuildable
from qopt.quant.widths import FLOAT16
from qopt.tasks.detections import Thresholds
from qopt.tasks.head import Coding, Columns, Head, Layout, Level, Role
from qopt.vendors.common import decoder
from qopt.vendors.common.endings import end_with
from qopt.vendors.common.exported import float_runner
from qopt.vendors.common.handover import Handover
from qopt.vendors.qualcomm import parser
from qopt.vendors.qualcomm.parser import PROTOTYPES, YoloMetadata

_USUAL = Thresholds(score=0.5, iou=0.5, most=300)
_OPSET_OF_AXIS_SOFTMAX = 13


@dataclass(frozen=True)
class Detector:
    metadata: YoloMetadata
    head: Head  # how to read the new outputs


def rebuild(handover: Handover) -> Detector | None:
    """Give the graph the parser's outputs, if the parser then gives the model's boxes."""
    return decoder.offer(handover, parser.NAME, _rebuild)


def _rebuild(handover: Handover) -> Detector:
    head, graph = handover.head, handover.graph
    _check_head(head)
    if head.prototypes:
        _check_prototypes(head, graph.values()[head.prototypes])
    metadata, values = _metadata(handover), graph.values()
    raws = [values[name] for name in head.raw_tensors]
    trial, as_they_are = extract(graph, raws, raws), _raw_outputs(head, metadata)
    taken = handover.whole.values().keys() - as_they_are.keys()
    for name in taken.intersection(as_they_are.values()):
        raise Unbuildable(f"the name {name!r}, which another tensor has")
    _add_outputs(trial, head, metadata)
    move_to_opset(graph, trial.opset)
    run = float_runner(trial)
    decoder.prove(handover, parser.NAME, lambda raw: parser.candidates(metadata, run(dict(raw))))
    handover.end_at(raws)
    new = _add_outputs(graph, head, metadata)
    # In 8 bits, distances and scores would share a scale that leaves the scores 16 steps.
    handover.precisions |= dict.fromkeys(new, FLOAT16)
    for old, name in as_they_are.items():
        handover.rename(old, name)
    if handover.options.max_detections is not None:
        handover.notes.append(
            f"{parser.NAME} ignores --max-detections; take the first ones, as photo.py does"
        )
    if metadata.subtype == "yolov6r1" or metadata.strides != parser.DEFAULT_STRIDES:
        handover.notes.append(
            "use DepthAI 3.12 or later, since earlier parsers may misread this head"
        )
    return Detector(metadata, _as_rebuilt(head, metadata))


def _check_head(head: Head) -> None:
    assert head.coding
    if head.coding.box == "ssd":
        raise decoder.Unfit("it knows no SSD's anchors")
    if head.levels[0].tensor("angle"):
        raise decoder.Unfit("it ignores the angles of oriented boxes")
    if (head.prototypes or head.keypoint_shape) and head.coding.box != "distances":
        raise decoder.Unfit("it reads masks and keypoints only beside YOLOv8-style boxes")
    if head.prototypes and head.keypoint_shape:
        raise decoder.Unfit("it reads masks or keypoints, and not both")
    if head.keypoint_shape and head.keypoint_shape[1] != 3:
        raise decoder.Unfit("it needs a visibility for each keypoint")
    if head.coding.box == "yolov5" and len({level.per_cell for level in head.levels}) > 1:
        raise decoder.Unfit("it needs as many anchors at every stride")
    if head.coding.box == "yolov5" and len(head.levels[0].tensors) > 1:
        raise decoder.Unfit("it needs one tensor for each stride")


def _check_prototypes(head: Head, prototypes: Value) -> None:
    """Otherwise DepthAI 3.12 aborts at a box that reaches the input's edge."""
    assert head.input_size
    (height, width), (rows, columns) = head.input_size, map(int, (prototypes.shape or ())[2:])
    if height % rows or width % columns:
        raise decoder.Unfit(
            f"it crashes unless the input's size is a multiple of the masks' {columns}x{rows}"
        )


def _metadata(handover: Handover) -> YoloMetadata:
    head = handover.head
    assert head.coding
    if head.coding.box == "yolov5":
        subtype = suffix = "yolov5"
    elif head.coding.box == "yolox":
        subtype, suffix = "yolov6r1", "yolov6"
    elif head.prototypes or head.keypoint_shape:
        subtype = suffix = "yolov8"
    elif head.selection == "topk":
        subtype = suffix = "yolov10"
    else:
        subtype, suffix = "yolov8", "yolov6r2"
    limits = decoder.thresholds(handover, _USUAL)
    numbers, masked = range(1, len(head.levels) + 1), bool(head.prototypes)
    return YoloMetadata(
        subtype=subtype,
        classes=[head.class_name(number) for number in range(head.classes)],
        n_classes=head.classes,
        conf_threshold=limits.score,
        iou_threshold=limits.iou,
        max_det=limits.most,
        yolo_outputs=[f"output{n}_{suffix}" for n in numbers],
        strides=head.strides,
        anchors=[list(level.anchors) for level in head.levels] if subtype == "yolov5" else None,
        keypoints_outputs=[f"kpt_output{n}" for n in numbers] if head.keypoint_shape else None,
        n_keypoints=head.keypoint_shape[0] if head.keypoint_shape else None,
        mask_outputs=[f"output{n}_masks" for n in numbers] if masked else None,
        protos_outputs=PROTOTYPES if masked else None,
        n_prototypes=head.mask_coefficients if masked else None,
        is_softmax=True if masked else None,
    )


def _raw_outputs(head: Head, metadata: YoloMetadata) -> dict[str, str]:
    """The raw tensors that the parser reads as they are, with the names that it needs."""
    if not head.prototypes or not metadata.mask_outputs:
        return {}
    levels = zip(head.levels, metadata.mask_outputs, strict=True)
    whole = {
        raw.name: name
        for level, name in levels
        for raw in level.tensors
        if [role for role, _ in raw.roles] == ["coefficients"]
    }
    return whole | {head.prototypes: PROTOTYPES}


def _add_outputs(graph: Graph, head: Head, metadata: YoloMetadata) -> list[Value]:
    """To a graph that ends at the raw tensors. Returns the tensors that are new."""
    assert head.coding
    if head.coding.bins > 1:
        move_to_opset(graph, max(graph.opset, _OPSET_OF_AXIS_SOFTMAX))
    values, builder, outputs = graph.values(), Builder(graph, "head"), dict[str, Value]()
    for number, level in enumerate(head.levels):
        parts = _LevelBuilder(builder, values, head, head.coding, level)
        outputs[metadata.yolo_outputs[number]] = parts.boxes_and_scores()
        if metadata.keypoints_outputs:
            outputs[metadata.keypoints_outputs[number]] = parts.keypoints()
        if metadata.mask_outputs:
            outputs[metadata.mask_outputs[number]] = parts.raw("coefficients")
    if head.prototypes:
        outputs[PROTOTYPES] = values[head.prototypes]
    for name, value in outputs.items():
        if value.name not in values:
            if name in values:
                raise Unbuildable(f"the name {name!r}, which another tensor has")
            value.name = name
    graph.names.update(outputs)
    end_with(builder, list(outputs.values()))
    return [value for node in builder.nodes for value in node.results]


@dataclass
class _LevelBuilder:
    builder: Builder
    values: dict[str, Value]
    head: Head
    coding: Coding
    level: Level

    def raw(self, role: Role) -> Value:
        """Of a head with one box for each cell."""
        columns = self.level.raw_layout()[role]
        tensor = self.values[columns.tensor]
        if columns.stop - columns.start == columns.width:
            return tensor
        return self.builder.one("Slice", tensor, [columns.start], [columns.stop], [1])

    def boxes_and_scores(self) -> Value:
        op = self.builder.one
        if self.coding.box == "yolov5":
            return op("Sigmoid", self.values[self.level.tensors[0].name])
        scores = op("Sigmoid", self.raw("classes"))
        if self.level.tensor("objectness"):  # the parser would leave it out of the score
            scores = op("Mul", scores, op("Sigmoid", self.raw("objectness")))
        box = self.raw("box") if self.coding.box == "yolox" else self._distances()
        return op("Concat", box, op("ReduceMax", scores, axes=[1]), scores, axis=1)

    def _distances(self) -> Value:
        """From the centre of the cell."""
        op, bins, sides = self.builder.one, self.coding.bins, self.raw("box")
        if bins > 1:
            binned = op("Reshape", sides, [1, 4, bins, self.level.cells])
            shares = op("Softmax", op("Transpose", binned, perm=[0, 2, 1, 3]), axis=1)
            mean = op("Conv", shares, np.arange(bins, dtype=np.float32).reshape(1, -1, 1, 1))
            sides = op("Reshape", mean, [1, 4, *self.level.grid])
        if shift := 0.5 - self.coding.cell_offset:
            sides = op("Add", sides, np.reshape([shift, shift, -shift, -shift], (1, 4, 1, 1)))
        return sides

    def keypoints(self) -> Value:
        """[1, 3 x keypoints, cells]: x and y in pixels, and the raw visibility."""
        assert self.head.keypoint_shape
        op, level, count = self.builder.one, self.level, self.head.keypoint_shape[0]
        y, x = np.indices(level.grid).reshape(2, -1) + self.coding.keypoint_offset
        gains = [self.coding.keypoint_gain * step for step in level.step]
        places = np.stack([x * level.step[0], y * level.step[1], np.zeros(level.cells)])
        flat = op("Reshape", self.raw("keypoints"), [1, 3 * count, level.cells])
        scaled = op("Mul", flat, np.tile([*gains, 1.0], count).reshape(1, -1, 1))
        return op("Add", scaled, np.tile(places, (count, 1))[None])


def _as_rebuilt(head: Head, metadata: YoloMetadata) -> Head:
    assert head.coding
    width, layouts = 5 + head.classes, list[Layout]()
    form = {"yolov5": "sigmoid", "yolox": "raw"}.get(head.coding.box, "distances")
    for number, name in enumerate(metadata.yolo_outputs):
        layout = {
            "box": Columns(name, "akc", width, 0, 4, form),
            "classes": Columns(name, "akc", width, 5, width, "sigmoid"),
        }
        if head.coding.box == "yolov5":
            layout["objectness"] = Columns(name, "akc", width, 4, 5, "sigmoid")
        if (names := metadata.keypoints_outputs) and head.keypoint_shape:
            count = 3 * head.keypoint_shape[0]
            layout["keypoints"] = Columns(names[number], "akc", count, 0, count, "pixels and logit")
        if names := metadata.mask_outputs:
            count = head.mask_coefficients
            layout["coefficients"] = Columns(names[number], "akc", count, 0, count)
        layouts.append(layout)
    return replace(
        head,
        coding=replace(head.coding, bins=1, cell_offset=0.5),
        layouts=tuple(layouts),
        prototypes=metadata.protos_outputs,
        selection=None,
    )
