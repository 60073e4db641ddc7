"""Describe a detector's head in TIDL's meta-architecture file.

The file names the raw tensors, and TIDL puts its own detection layer behind them. The layer is
chosen by the head's formulas, never by its family.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from qopt.graph.core import Array
from qopt.tasks.detections import Thresholds
from qopt.tasks.head import Head, Level, Role
from qopt.vendors.common.decoder import Unfit
from qopt.vendors.ti import prototxt
from qopt.vendors.ti.detection_layer import BINS, DISTANCES, SSD, YOLOV5, YOLOX, prior_boxes
from qopt.vendors.ti.prototxt import Fields, Word

USUAL_THRESHOLDS = Thresholds(score=0.3, iou=0.45, most=200)
_USUAL_TOP_K = 200
# The layer packs a candidate's level, anchor, class and cell into 32 bits.
_MOST_LEVELS, _MOST_ANCHORS, _MOST_CLASSES, _MOST_CELLS = 16, 16, 256, 65536
_TYPES = {SSD: 3, YOLOV5: 6, YOLOX: 6, DISTANCES: 8}
_CODE_TYPES = {"ssd": SSD, "yolov5": YOLOV5, "yolox": YOLOX, "distances": DISTANCES}
_YOLO_ROLES: list[Role] = ["box", "objectness", "classes", "keypoints"]
_MOST_KEYPOINTS = 32
_EXTRAS = {"keypoints": "keypoints", "coefficients": "masks", "angle": "angles"}
_PRIOR_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Joined:
    """Raw tensors, one after the other along the channels."""

    raws: list[str]


@dataclass(frozen=True)
class Rescaled:
    """A raw tensor with a factor and then a shift for each channel."""

    raw: str
    factors: Array
    shifts: Array


Made = dict[str, Joined | Rescaled]


@dataclass(frozen=True)
class MetaArch:
    text: str
    type: int  # for the option meta_arch_type
    made: Made  # the tensors that the file names, and that the model does not have yet


def describe(head: Head, thresholds: Thresholds, unused_name: Callable[[str], str]) -> MetaArch:
    """Raises `Unfit`. `unused_name` gives a name for a new tensor, like the one it is given."""
    assert head.coding
    assert head.input_size
    points = _keypoints(head)
    _check_limits(head, points)
    code_type, made = _CODE_TYPES[head.coding.box], Made()
    if code_type in (YOLOV5, YOLOX):
        block, fields = "tidl_yolo", _yolo(head, made, unused_name)
    elif code_type == SSD:
        block, fields = "caffe_ssd", _ssd(head, made, unused_name)
    else:
        block, fields = "caffe_ssd", _distances(head)
    outputs = ["boxes", "labels"] if code_type == SSD else ["detections"]
    fields |= {
        "detection_output_param": {
            "num_classes": head.classes,
            "share_location": True,
            "background_label_id": -1 if head.background is None else head.background,
            "nms_param": {
                "nms_threshold": thresholds.iou,
                "top_k": max(_USUAL_TOP_K, thresholds.most),
            },
            "code_type": Word(code_type),
            "keep_top_k": thresholds.most,
            "confidence_threshold": thresholds.score,
            **({"num_keypoint": points, "keypoint_confidence": True} if points else {}),
        },
        "name": head.family,
        "in_width": head.input_size[1],
        "in_height": head.input_size[0],
        "output": list(map(unused_name, outputs)),
    }
    return MetaArch(prototxt.write({"name": head.family, block: fields}), _TYPES[code_type], made)


def _keypoints(head: Head) -> int:
    """How many the layer gives. It reads them only behind a YOLO's classes, with a confidence."""
    count, values = head.keypoint_shape or (0, 0)
    return count if values == 3 and head.levels[0].tensor("objectness") else 0


def _check_limits(head: Head, keypoints: int) -> None:
    for role in head.levels[0].raw_layout().keys() & _EXTRAS.keys():
        if role != "keypoints" or not keypoints:
            raise Unfit(f"it would give no {_EXTRAS[role]} for this head")
    for what, count, most in (
        ("strides", len(head.levels), _MOST_LEVELS),
        ("anchors in a cell", max(level.per_cell for level in head.levels), _MOST_ANCHORS),
        ("classes", head.classes, _MOST_CLASSES),
        ("keypoints", keypoints, _MOST_KEYPOINTS),
        ("cells at one stride", max(level.cells for level in head.levels), _MOST_CELLS),
    ):
        if count > most:
            raise Unfit(f"it takes at most {most:,} {what}, and the model has {count:,}")


def _yolo(head: Head, made: Made, unused_name: Callable[[str], str]) -> Fields:
    params = []
    for level in head.levels:
        raws = sorted(level.tensors, key=lambda raw: _YOLO_ROLES.index(raw.roles[0][0]))
        roles = [role for raw in raws for role, _ in raw.roles]
        in_order = roles in (_YOLO_ROLES, _YOLO_ROLES[:-1])
        if not in_order or (len(raws) > 1 and level.per_cell > 1):
            raise Unfit("it needs each anchor's box, objectness and classes side by side")
        name = raws[0].name
        if len(raws) > 1:
            name = unused_name(f"head_stride_{level.stride}")
            made[name] = Joined([raw.name for raw in raws])
        widths, heights = np.array(level.anchors or [level.step], float).T.tolist()
        if min(widths + heights) <= 1:
            raise Unfit("it reads an anchor of at most one pixel as a share of the input")
        params.append({"input": name, "anchor_width": widths, "anchor_height": heights})
    return {"yolo_param": params}


def _boxes_and_classes(head: Head) -> Fields:
    for level in head.levels:
        roles = sorted([role for role, _ in raw.roles] for raw in level.tensors)
        if roles != [["box"], ["classes"]]:
            raise Unfit("it needs one tensor of boxes and one of classes for each stride")
    return {
        "box_input": [level.tensor("box") for level in head.levels],
        "class_input": [level.tensor("classes") for level in head.levels],
    }


def _distances(head: Head) -> Fields:
    assert head.coding
    if head.coding.bins != BINS:
        raise Unfit(
            f"it takes {BINS} bins for each side of a box, and the model has {head.coding.bins}"
        )
    return _boxes_and_classes(head) | {"score_converter": Word(head.coding.scores.upper())}


def _ssd(head: Head, made: Made, unused_name: Callable[[str], str]) -> Fields:
    assert head.coding
    (centre, size), fields, priors = head.coding.variances, _boxes_and_classes(head), []
    for index, level in enumerate(head.levels):
        if (sizes := _prior_sizes(level)) is None:  # as where anchors are clipped to the image
            name = unused_name(f"boxes_stride_{level.stride}")
            sizes, made[name] = _for_squares(fields["box_input"][index], level, size)
            fields["box_input"][index] = name
        variances = [centre, centre, size, size]
        priors.append(sizes | {"clip": False, "variance": variances} | _step(level))
    return fields | {
        "score_converter": Word(head.coding.scores.upper()),
        "prior_box_param": priors,
        "framework": "MMDetection",  # for boxes in pixels, with their scores beside them
    }


def _step(level: Level) -> Fields:
    across, down = map(float, level.step)
    return {"step": across} if across == down else {"step_w": across, "step_h": down}


def _prior_sizes(level: Level) -> Fields | None:
    """The sizes and ratios from which TIDL makes this level's anchors, in their order."""
    for smallest, largest, ratios, flip in _prior_guesses(level):
        made = prior_boxes(smallest, largest, ratios, flip)
        if len(made) == level.per_cell and np.allclose(made, level.anchors, _PRIOR_TOLERANCE):
            return _sizes(smallest, largest, ratios, flip)
    return None


def _sizes(smallest: list[float], largest: list[float], ratios: list[float], flip: bool) -> Fields:
    # The importer needs room for one ratio, and skips a ratio of 1.
    return {
        "min_size": smallest,
        "max_size": largest,
        "aspect_ratio": ratios or [1.0],
        "flip": flip,
    }


def _for_squares(raw: str, level: Level, size_variance: float) -> tuple[Fields, Rescaled]:
    """Square anchors, and the box values that give the same boxes with those."""
    sides = [float(max(round(math.sqrt(width * height)), 1)) for width, height in level.anchors]
    stretch = np.array(level.anchors) / np.array(sides)[:, None]
    factors = np.hstack([stretch, np.ones_like(stretch)])
    shifts = np.hstack([np.zeros_like(stretch), np.log(stretch) / size_variance])
    return _sizes(sides, [], [], False), Rescaled(raw, factors.ravel(), shifts.ravel())


def _prior_guesses(level: Level) -> Iterator[tuple[list[float], list[float], list[float], bool]]:
    """Each `min_size` has a group of anchors: its square, maybe a larger one, then the ratios."""
    anchors = level.anchors
    sides = [math.sqrt(width * height) for width, height in anchors]
    for group in (n for n in range(len(anchors), 0, -1) if len(anchors) % n == 0):
        smallest = [float(f"{side:.5g}") for side in sides[::group]]
        for squares in (2, 1)[group == 1 :]:
            pairs = zip(smallest, sides[1::group], strict=False) if squares == 2 else ()
            largest = [float(round(second**2 / first)) for first, second in pairs]
            ratios = [float(f"{w / h:.5g}") for w, h in anchors[squares:group]]
            yield smallest, largest, ratios[::2], True
            yield smallest, largest, ratios, False
