"""Pair two models' detections on one input, and say how well each pair agrees."""

import numpy as np

from qopt.graph.core import Array
from qopt.tasks.geometry import box_iou, outline_iou, outlines
from qopt.tasks.head import Head
from qopt.tasks.predictions import Detections
from qopt.tasks.scoring.coco import keypoint_sigmas, object_areas

_LEAST_IOU = 0.3
_MASK_POINTS = 32  # on each side of the grid on which two masks are compared
_MASKS_COMPARED = 20  # the best ones; for the others the boxes stand in


def pair(head: Head, reference: Detections, candidate: Detections) -> tuple[Array, Array]:
    """For each of the candidate's detections: the reference's row or -1, and their overlap.

    The best detection chooses first. The overlap is what the task's mAP uses: IoU or OKS.
    """
    rows, overlaps = np.full(len(candidate), -1), np.zeros(len(candidate))
    if not len(reference) or not len(candidate):
        return rows, overlaps
    ious = _ious(reference, candidate)
    for mine in np.flatnonzero(ious.max(1) > _LEAST_IOU):
        best = ious[mine].argmax()
        if ious[mine, best] > _LEAST_IOU:
            rows[mine], overlaps[mine] = best, ious[mine, best]
            ious[:, best] = 0
    paired = np.flatnonzero(rows >= 0)
    if head.task == "pose":
        overlaps[paired] = _keypoint_similarity(
            reference.take(rows[paired]), candidate.take(paired)
        )
    elif head.task == "instance-segmentation":
        for mine in paired[:_MASKS_COMPARED]:
            overlaps[mine] = _mask_iou(reference, rows[mine], candidate, mine)
    return rows, overlaps


def _ious(reference: Detections, candidate: Detections) -> Array:
    ious = np.zeros((len(candidate), len(reference)))
    mine, theirs = np.nonzero(candidate.classes[:, None] == reference.classes)
    if reference.angles is None or candidate.angles is None:
        ious[mine, theirs] = box_iou(candidate.boxes[mine], reference.boxes[theirs])
    else:
        a, b = (
            outlines(candidate.boxes, candidate.angles),
            outlines(reference.boxes, reference.angles),
        )
        ious[mine, theirs] = outline_iou(a[mine], b[theirs])
    # A box without area overlaps nothing, not even itself.
    same = (candidate.boxes[mine] == reference.boxes[theirs]).all(1) & (ious[mine, theirs] <= 0)
    ious[mine[same], theirs[same]] = 1
    return ious


def _keypoint_similarity(reference: Detections, candidate: Detections) -> Array:
    """COCO's OKS, with each keypoint weighed by how visible the reference finds it."""
    assert reference.keypoints is not None
    assert candidate.keypoints is not None
    a, b = reference.keypoints, candidate.keypoints
    reach = 8 * keypoint_sigmas(a.shape[1]) ** 2 * np.abs(object_areas(reference))[:, None]
    closeness = np.exp(-((a - b)[..., :2] ** 2).sum(-1) / np.maximum(reach, 1e-9))
    weights = a[..., 2].clip(1e-6)
    result: Array = np.nan_to_num((closeness * weights).sum(1) / weights.sum(1))
    return result


def _mask_iou(reference: Detections, theirs: int, candidate: Detections, mine: int) -> float:
    boxes = np.stack([reference.boxes[theirs], candidate.boxes[mine]])
    low, high = boxes[:, :2].min(0), boxes[:, 2:].max(0)
    xs, ys = (low + (np.arange(_MASK_POINTS)[:, None] + 0.5) / _MASK_POINTS * (high - low)).T
    a, b = reference.mask(theirs, xs, ys), candidate.mask(mine, xs, ys)
    return float((a & b).sum() / (a | b).sum()) if (a | b).any() else 1.0
