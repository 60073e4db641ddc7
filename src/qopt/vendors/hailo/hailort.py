"""What HailoRT makes of a detector's outputs, given only the NMS file.

These formulas follow HailoRT 4.23's `net_flow/ops`, and on purpose share nothing with the model's
own in `qopt.tasks`: each export compares the two. `yolov6` runs on the chip, whose code is not
public, so it has the formulas of the model that the Model Zoo uses it for.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qopt.graph.core import Array
from qopt.tasks.detections import Thresholds
from qopt.tasks.formulas import sigmoid, softmax
from qopt.tasks.geometry import suppress
from qopt.tasks.predictions import Detections
from qopt.vendors.common.decoder import Decoded
from qopt.vendors.hailo.nms import BOXES, CLASSES, COMBINED, ENCODED, OBJECTNESS

Config = Mapping[str, Any]
Maps = Mapping[str, Array]  # a level's [channels, rows, columns] tensors, by their keys in the file

NEED_SIGMOID = (ENCODED, OBJECTNESS, CLASSES)  # HailoRT applies none


def activated(key: str, raw: Array) -> Array:
    """What the chip gives for a last convolution's result."""
    return sigmoid(raw) if key in NEED_SIGMOID else raw


def candidates(meta_arch: str, config: Config, levels: Sequence[Maps]) -> Decoded:
    pairs = zip(config["bbox_decoders"], levels, strict=True)
    boxes, scores = zip(
        *(_level(meta_arch, config, entry, maps) for entry, maps in pairs), strict=True
    )
    return Decoded(np.concatenate(boxes), np.concatenate(scores))


def _level(meta_arch: str, config: Config, entry: Config, maps: Maps) -> tuple[Array, Array]:
    """Boxes in input pixels and scores, with a row for each anchor of each cell."""
    classes, image = config["classes"], np.array(config["image_dims"][::-1], float)
    anchors = np.array([entry.get("w", [1]), entry.get("h", [1])], float).T
    _, rows, columns = next(iter(maps.values())).shape
    anchor, row, column = np.indices((len(anchors), rows, columns)).reshape(3, -1)
    cell, grid_step = np.stack([column, row], 1), image / (columns, rows)
    t = {
        key: array.reshape(len(anchors), -1, rows * columns).swapaxes(1, 2).reshape(len(cell), -1)
        for key, array in maps.items()
    }
    if COMBINED in t:  # the compiler is taken to split it, and to add the sigmoid
        t = {CLASSES: sigmoid(t[COMBINED][:, :classes]), BOXES: t[COMBINED][:, classes:]}

    if meta_arch == "yolov5":
        xy, wh, objectness, scores = np.split(t[ENCODED], [2, 4, 5], axis=1)
        centre, size = (2 * xy - 0.5 + cell) * grid_step, (2 * wh) ** 2 * np.trunc(anchors)[anchor]
        scores = scores * objectness
    elif meta_arch == "yolox":
        centre, size = (t[BOXES][:, :2] + cell) * grid_step, np.exp(t[BOXES][:, 2:]) * grid_step
        scores = t[CLASSES] * t[OBJECTNESS]
    elif meta_arch == "ssd":
        xy, wh, prior = t[BOXES][:, [1, 0]], t[BOXES][:, [3, 2]], anchors[anchor] * image
        centre = (cell + 0.5) * grid_step + xy / config["centers_scale_factor"] * prior
        size, scores = np.exp(wh / config["bbox_dimensions_scale_factor"]) * prior, t[CLASSES]
    else:
        sides, scores = t[BOXES], t[CLASSES]
        if meta_arch == "yolov8":
            bins = sides.reshape(len(cell), 4, -1)
            sides = softmax(bins) @ np.arange(bins.shape[2])
        centre = (cell + 0.5 + (sides[:, 2:] - sides[:, :2]) / 2) * entry["stride"]
        size = (sides[:, :2] + sides[:, 2:]) * entry["stride"]
    return np.hstack([centre - size / 2, centre + size / 2]), scores


def thresholds_in(config: Config) -> Thresholds:
    score, iou = float(config["nms_scores_th"]), float(config["nms_iou_th"])
    return Thresholds(score, iou, int(config["max_proposals_per_class"]))


def detections(config: Config, found: Decoded, limits: Thresholds) -> Detections:
    """NMS goes class by class, and so does the limit on the number of boxes."""
    rows, classes = np.nonzero(found.scores >= limits.score)
    best_first = np.argsort(-found.scores[rows, classes], kind="stable")
    rows, classes = rows[best_first], classes[best_first]
    boxes, kept = found.boxes[rows], np.zeros(len(rows), bool)
    iou = float(np.nextafter(limits.iou, -1))  # an overlap of just the threshold suppresses too
    for number in np.unique(classes):
        own = np.flatnonzero(classes == number)
        kept[own[suppress(boxes[own], classes[own], None, iou, limits.most)]] = True
    height, width = config["image_dims"]
    return Detections(
        (height, width), boxes[kept], classes[kept], found.scores[rows, classes][kept]
    )
