"""The `heads` of an NN Archive, by which DepthAI chooses a parser for the model's outputs."""

from typing import Any

import msgspec
import numpy as np

from qopt.vendors.common.handover import Handover
from qopt.vendors.qualcomm.detector import Detector

YOLO_PARSERS = PLAIN_YOLO, EXTENDED_YOLO = "YOLO", "YOLOExtendedParser"
_PARSERS = {"classification": "ClassificationParser", "segmentation": "SegmentationParser"}
_MOST_SEGMENT_CLASSES = 255  # a pixel's class is a byte, and 255 means none


def archive_heads(handover: Handover, detector: Detector | None) -> list[dict[str, Any]]:
    """Once the graph has its last outputs."""
    head, outputs = handover.head, [value.name for value in handover.graph.outputs]
    if detector:
        is_plain = outputs == detector.metadata.yolo_outputs
        parser = PLAIN_YOLO if is_plain else EXTENDED_YOLO
        metadata = msgspec.to_builtins(detector.metadata)
        return [{"parser": parser, "outputs": outputs, "metadata": metadata}]
    if head.task not in _PARSERS:
        return []
    if why := _obstacle(handover):
        handover.notes.append(f"the archive has no head for DepthAI's parsers, since {why}")
        return []
    metadata = {
        "classes": [head.class_name(number) for number in range(head.classes)],
        "n_classes": head.classes,
        "is_softmax": head.activation == "softmax",
    }
    if head.task == "segmentation":  # without it, the schema takes this for a classifier's head
        metadata["background_class"] = False
    if head.activation == "argmax":
        metadata["classes_in_one_layer"] = True
    return [{"parser": _PARSERS[head.task], "outputs": [head.outputs[0]], "metadata": metadata}]


def _obstacle(handover: Handover) -> str:
    head = handover.head
    output = next((v for v in handover.graph.outputs if v.name == head.outputs[0]), None)
    if output is None:
        return "the host computes the model's result"
    shape = output.shape or ()
    if head.batch_axis is not None and shape[head.batch_axis] != 1:
        return "the model takes a batch of several images"
    if head.task == "classification":
        return "they take no scores from a sigmoid" if head.activation == "sigmoid" else ""
    if not head.classes:
        return "the model does not show its classes; name them with --class-names"
    if head.classes > _MOST_SEGMENT_CLASSES:
        return f"they take at most {_MOST_SEGMENT_CLASSES} classes"
    if head.activation != "argmax" and shape[-1 if head.channels_last else -3 :][0] != head.classes:
        return "they need a map for each class, and the model gives one for both"
    if head.channels_last:
        return "the model's maps have their channels last, which SNPE may reorder"
    if len(shape) > 2 and np.argmin(np.array(shape[-3:], int)) == 2:
        return "one of them takes the shortest axis for the classes, and here that is the width"
    return ""
