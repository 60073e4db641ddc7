"""Decode one input's detections. Scores come first, so that few boxes are ever computed."""

from dataclasses import dataclass

import numpy as np

from qopt.graph.core import Array
from qopt.tasks import formulas
from qopt.tasks.geometry import suppress
from qopt.tasks.head import Head, Layout, Level, Tensors
from qopt.tasks.predictions import Detections, Raster, Size

_MOST_BEFORE_NMS = 3000
Rows = dict[str, Array]  # by field, with a row for each detection


@dataclass(frozen=True)
class Thresholds:
    """The defaults are those for measuring mAP."""

    score: float = 0.001
    iou: float = 0.6
    most: int = 100


def from_levels(head: Head, tensors: Tensors, thresholds: Thresholds) -> Detections:
    levels = [
        _level(head, level, layout, tensors, thresholds.score)
        for level, layout in zip(head.levels, head.layouts, strict=True)
    ]
    rows = _best({name: np.concatenate([level[name] for level in levels]) for name in levels[0]})
    if head.selection != "topk":  # a head that is trained to give each object once
        boxes, classes, angles = rows["boxes"], rows["classes"], rows.get("angle")
        rows = _take(rows, suppress(boxes, classes, angles, thresholds.iou, thresholds.most))
    return _finished(head, rows, tensors, thresholds.most)


def from_list(head: Head, tensors: Tensors, thresholds: Thresholds) -> Detections:
    """For outputs that hold each object once: after NMS or TopK, or from a DETR."""
    assert head.input_size
    (layout,) = head.layouts
    table = {role: columns.read(tensors)[0].astype(np.float32) for role, columns in layout.items()}
    scores = table.pop("classes")
    if "label" in table:
        kept = np.flatnonzero(scores[:, 0] > thresholds.score)
        classes, scores = table.pop("label")[kept, 0].round().astype(np.intp), scores[kept, 0]
    else:
        if head.activation == "none":
            scores = (formulas.sigmoid if head.background is None else formulas.softmax)(scores)
        kept, classes, scores = _above(head, scores, thresholds.score)
    boxes = formulas.to_corners(table.pop("box")[kept], layout["box"].form, head.input_size)
    rows = _take(table, kept) | {"boxes": boxes, "classes": classes, "scores": scores}
    return _finished(head, _best(rows), tensors, thresholds.most)


def _level(head: Head, level: Level, layout: Layout, tensors: Tensors, least: float) -> Rows:
    assert head.coding
    assert head.input_size
    coding, form = head.coding, {role: columns.form for role, columns in layout.items()}
    table = {role: c.read(tensors, level.per_cell, level.cells) for role, c in layout.items()}

    weighted = "objectness" in table and form["classes"] != "product"
    if weighted:
        bound = table["objectness"][..., 0].astype(np.float32)
        bound = formulas.sigmoid(bound) if form["objectness"] == "raw" else bound
    elif form["classes"] == "raw" and coding.scores == "softmax":
        bound = np.ones((level.per_cell, level.cells), np.float32)
    else:
        bound = table["classes"].max(-1).astype(np.float32)
        bound = formulas.class_scores(coding, bound, form["classes"])
    anchor, cell = np.nonzero(bound > least)
    scores = table["classes"][anchor, cell].astype(np.float32)
    scores = formulas.class_scores(coding, scores, form["classes"])
    if weighted:
        scores = scores * bound[anchor, cell, None]
    kept, classes, scores = _above(head, scores, least)

    chosen = formulas.Candidates(coding, level, anchor[kept], cell[kept])
    rows = {
        role: values[chosen.anchor, chosen.cell].astype(np.float32)
        for role, values in table.items()
        if role not in ("classes", "objectness")
    }
    if "angle" in rows:
        rows["angle"] = formulas.angles(coding, rows["angle"], form["angle"])
    if head.keypoint_shape and form["keypoints"] == "raw":
        rows["keypoints"] = chosen.keypoints(rows["keypoints"], head.keypoint_shape)
    if form["box"] in formulas.BOX_FORMS:
        boxes = formulas.to_corners(rows.pop("box"), form["box"], head.input_size)
    else:
        boxes = chosen.boxes(rows.pop("box"), form["box"], rows.get("angle"))
    return rows | {"boxes": boxes, "classes": classes, "scores": scores}


def _above(head: Head, scores: Array, least: float) -> tuple[Array, Array, Array]:
    """The rows, classes and scores of the best entries of a [rows, classes] table."""
    passing = scores > least
    if head.background is not None:
        passing[:, head.background] = False
    found = np.flatnonzero(passing)
    values = scores.ravel()[found]
    if len(found) > _MOST_BEFORE_NMS:
        best = np.sort(np.argpartition(-values, _MOST_BEFORE_NMS)[:_MOST_BEFORE_NMS])
        found, values = found[best], values[best]
    rows, classes = np.divmod(found, scores.shape[1])
    return rows, classes, values


def _take(rows: Rows, which: Array | slice) -> Rows:
    return {name: values[which] for name, values in rows.items()}


def _best(rows: Rows) -> Rows:
    order = np.argsort(-rows["scores"], kind="stable")[:_MOST_BEFORE_NMS]
    return _take(rows, order[np.isfinite(rows["boxes"][order]).all(1)])


def _finished(head: Head, rows: Rows, tensors: Tensors, most: int) -> Detections:
    assert head.input_size
    rows = _take(rows, slice(most))
    keypoints = masks = None
    if head.keypoint_shape:
        keypoints = np.ones((len(rows["boxes"]), head.keypoint_shape[0], 3), np.float32)
        keypoints[..., : head.keypoint_shape[1]] = rows["keypoints"].reshape(
            -1, *head.keypoint_shape
        )
    if head.prototypes:
        prototypes = tensors[head.prototypes].astype(np.float32, copy=False)
        prototypes = prototypes.reshape(prototypes.shape[-3:])
        masks = tuple(
            _mask(prototypes, weights, box, head.input_size)
            for weights, box in zip(rows["coefficients"], rows["boxes"], strict=True)
        )
    angles = rows["angle"].ravel() if "angle" in rows else None
    return Detections(
        head.input_size, rows["boxes"], rows["classes"], rows["scores"], angles, keypoints, masks
    )


def _mask(prototypes: Array, weights: Array, box: Array, input_size: Size) -> Raster:
    """The logits under the box, with a margin of one cell to interpolate from."""
    grid = np.array(prototypes.shape[:0:-1])
    step = np.array(input_size[::-1]) / grid
    low = np.clip(np.floor(box[:2] / step) - 1, 0, grid - 1).astype(int)
    high = np.clip(np.ceil(box[2:] / step) + 1, low + 1, grid).astype(int)
    logits = np.einsum("k,khw->hw", weights, prototypes[:, low[1] : high[1], low[0] : high[0]])
    x1, y1, x2, y2 = np.concatenate([low * step, high * step]).tolist()
    return Raster(logits, (x1, y1, x2, y2))
