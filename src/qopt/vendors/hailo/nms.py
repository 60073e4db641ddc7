"""Which of Hailo's decoders fits a detector's head, and its NMS file.

The keys and the usual thresholds are those of the Model Zoo's files in `postprocess_config/`.
"""

from dataclasses import dataclass
from typing import Any

from qopt.tasks.detections import Thresholds
from qopt.tasks.head import Head, Level
from qopt.vendors.common.decoder import Unfit

BOXES, OBJECTNESS, CLASSES = "reg_layer", "objectness_layer", "cls_layer"
ENCODED, COMBINED = "encoded_layer", "combined_layer"
_MOST_ANCHOR_ROUNDING = 0.1  # pixels; a box may be four times as large as its anchor


@dataclass(frozen=True)
class Decoder:
    meta_arch: str
    keys: tuple[str, ...]  # that name a level's layers, in the order of its raw tensors
    usual: Thresholds
    engine: str = "cpu"  # HailoRT on the host, or else nn_core, the chip itself

    @property
    def title(self) -> str:
        return f"Hailo's {self.meta_arch} decoder"


YOLOV5 = Decoder("yolov5", (ENCODED,), Thresholds(0.2, 0.6, 100))
YOLOX = Decoder("yolox", (BOXES, OBJECTNESS, CLASSES), Thresholds(0.2, 0.45, 100))
YOLOV6 = Decoder("yolov6", (BOXES, CLASSES), Thresholds(0.2, 0.65, 100), "nn_core")
YOLOV8 = Decoder("yolov8", (BOXES, CLASSES), Thresholds(0.2, 0.7, 100))
NANODET = Decoder("yolov8", (COMBINED,), Thresholds(0.2, 0.6, 100))
SSD = Decoder("ssd", (BOXES, CLASSES), Thresholds(0.3, 0.6, 100))


def decoder_for(head: Head) -> Decoder:
    """The one with the head's formulas. Raises `Unfit`."""
    coding, tensors = head.coding, head.levels[0].tensors
    assert coding
    if any(role not in ("box", "objectness", "classes") for t in tensors for role, _ in t.roles):
        raise Unfit("it gives no masks, keypoints or angles")
    if coding.scores == "softmax":
        raise Unfit("it takes no softmax over the classes")
    if coding.box == "yolov5":
        sides = [side for level in head.levels for anchor in level.anchors for side in anchor]
        if any(abs(side - round(side)) > _MOST_ANCHOR_ROUNDING for side in sides):
            raise Unfit("it takes anchors of whole pixels only, and the model's have fractions")
        return YOLOV5
    if coding.box != "distances":
        return {"yolox": YOLOX, "ssd": SSD}[coding.box]
    if coding.cell_offset != 0.5:
        raise Unfit("it measures a box from its cell's centre, and the model from the corner")
    if coding.bins == 1:
        return YOLOV6
    return NANODET if len(tensors) == 1 else YOLOV8


def config(decoder: Decoder, head: Head, thresholds: Thresholds) -> dict[str, Any]:
    """The layers' names are left empty, for `finish` to fill in."""
    assert head.coding
    assert head.input_size
    centres, sizes = (round(1 / variance) for variance in head.coding.variances)
    no_background = {"background_removal": False, "background_removal_index": 0}
    own: dict[str, dict[str, Any]] = {
        "yolov5": {"background_removal": False},
        "yolox": {"number_of_detection_heads": len(head.levels)},
        "yolov6": {},
        "yolov8": {"regression_length": head.coding.bins, **no_background},
        "ssd": {
            "centers_scale_factor": centres,
            "bbox_dimensions_scale_factor": sizes,
            **no_background,
        },
    }
    return {
        "nms_scores_th": thresholds.score,
        "nms_iou_th": thresholds.iou,
        "image_dims": list(head.input_size),
        "max_proposals_per_class": thresholds.most,
        "classes": head.classes,
        **own[decoder.meta_arch],
        "bbox_decoders": [
            {"name": f"bbox_decoder_{number}"}
            | _geometry(decoder, level, head.input_size)
            | dict.fromkeys(decoder.keys, "")
            for number, level in enumerate(head.levels, 1)
        ],
    }


def _geometry(decoder: Decoder, level: Level, input_size: tuple[int, int]) -> dict[str, Any]:
    widths, heights = ([anchor[axis] for anchor in level.anchors] for axis in (0, 1))
    if decoder == SSD:
        return {"h": [h / input_size[0] for h in heights], "w": [w / input_size[1] for w in widths]}
    if decoder == YOLOV5:
        return {
            "w": list(map(round, widths)),
            "h": list(map(round, heights)),
            "stride": level.stride,
        }
    return {"stride": level.stride}
