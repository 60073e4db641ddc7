"""A model's scores against labels, or its agreement with another model where there are none."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qopt.data.spool import Computed
from qopt.errors import QoptError
from qopt.tasks.head import DETECTION_TASKS, Head
from qopt.tasks.predictions import Classes, Detections, Keypoints, Label, Prediction, Text
from qopt.tasks.scoring import metrics
from qopt.tasks.scoring.coco import Kind, mean_average_precision
from qopt.tasks.scoring.similarity import similarity
from qopt.tasks.scoring.uncertainty import Score, bootstrapped

CONFIDENT = 0.25  # the score from which detectors' answers are usually shown
_KINDS: dict[str, Kind] = {
    "detection": "box",
    "instance-segmentation": "mask",
    "pose": "keypoint",
    "oriented-detection": "oriented",
}


def check_scorable(head: Head) -> None:
    """Raise an error if labels could not be compared with this head's answers."""
    if head.task in ("unknown", "map"):
        raise QoptError(
            f"the model is {head.description}, so its outputs cannot be compared with labels",
            "say what it does with --task, or leave out --labels",
        )
    if head.anchors_missing:
        raise QoptError(
            "the model does not hold its anchors, so its boxes cannot be compared with labels",
            "add --anchors, export the model with its decoding, or leave out --labels",
        )
    if head.task == "text" and not head.class_names:
        raise QoptError(
            "the model does not say which characters it reads",
            "add --class-names FILE, with one character on each line",
        )


def score(head: Head, predictions: Sequence[Prediction], labels: Sequence[Label]) -> list[Score]:
    """The task's scores, the main one first. Both sides are in the photos' pixels."""
    check_scorable(head)
    return _scores(head, predictions, labels, real=True)


def agreement(
    head: Head, reference: Sequence[Prediction], candidate: Sequence[Prediction]
) -> list[Score]:
    """The task's scores with the reference's answers as labels; an identical model gets 100."""
    if head.task in ("unknown", "map"):
        _check_lengths(candidate, reference)
        worst = similarity(head, reference, candidate)
        return [bootstrapped("agreement of the worst channel", len(reference), worst)]
    scores = _scores(head, candidate, _as_labels(head, reference), real=False)
    return [replace(one, metric=_agreement_name(one)) for one in scores]


def _agreement_name(one: Score) -> str:
    if not one.higher_is_better or one.metric == "cosine":
        return one.metric
    return f"{one.metric.removesuffix(' accuracy')} agreement"


def confident_score(detections: Sequence[Detections]) -> float:
    """The score that counts as confident: lower for a model that is never sure on these inputs."""
    best = max((float(one.scores.max(initial=0)) for one in detections), default=0.0)
    return min(CONFIDENT, best / 2)


def _as_labels(head: Head, reference: Sequence[Any]) -> Sequence[Label]:
    if head.task in DETECTION_TASKS:
        least = confident_score(reference)
        if not least:
            raise QoptError(
                "the first model finds nothing in these inputs, so there is nothing to agree with",
                "give inputs that show its classes, and check --mean, --std and --swap-rb",
            )
        return Computed(len(reference), lambda row: _objects(reference[row], least))
    return Computed(len(reference), lambda row: _as_label(reference[row]))


def _objects(detections: Detections, least: float) -> Detections:
    found = detections.take(np.flatnonzero(detections.scores >= least))
    if found.keypoints is None:
        return found
    visibility = found.keypoints[..., 2:]
    visible = visibility >= np.minimum(0.5, visibility.max(1, keepdims=True))
    return replace(found, keypoints=np.concatenate([found.keypoints[..., :2], visible], axis=2))


def _as_label(prediction: Any) -> Any:
    match prediction:
        case Classes():
            return int(prediction.top(1)[0])
        case Text():
            return prediction.symbols
        case Keypoints(points):
            # The place of a keypoint that the model cannot see is arbitrary.
            best = points[:, 2].max()
            visible = points[:, 2] >= best - abs(best) * (1 - CONFIDENT)
            return replace(prediction, points=np.column_stack([points[:, :2], visible]))
    return prediction


def _check_lengths(predictions: Sequence[object], labels: Sequence[object]) -> None:
    if not predictions or len(predictions) != len(labels):
        raise QoptError(
            f"there are {len(labels):,} labels for {len(predictions):,} inputs",
            "give at least one input, and one label for each",
        )


def _scores(head: Head, found: Sequence[Any], truth: Sequence[Any], real: bool) -> list[Score]:
    _check_lengths(found, truth)
    match head.task:
        case "classification":
            return metrics.top_k(found, truth)
        case "text":
            lines = [one.text if real else one.symbols for one in found]
            return metrics.text_accuracy(lines, truth)
        case "keypoints":
            return metrics.keypoint_accuracy(found, truth)
        case "segmentation":
            return metrics.mean_iou(found, truth)
        case "embedding":
            return metrics.cosine(found, truth)
        case "depth":
            return metrics.depth_accuracy(found, truth, align=real)
    scores = list(mean_average_precision(_KINDS[head.task], found, truth))
    if head.task in ("instance-segmentation", "pose"):
        scores += mean_average_precision("box", found, truth)
    return scores
