"""COCO's mean average precision, by pycocotools, for boxes, masks, keypoints and oriented boxes."""

import contextlib
import io
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from qopt.errors import QoptError
from qopt.graph.core import Array
from qopt.tasks.geometry import areas, outline_iou, outlines
from qopt.tasks.predictions import Detections, Raster, pixel_centres
from qopt.tasks.scoring.uncertainty import Score, bootstrapped

Kind = Literal["box", "mask", "keypoint", "oriented"]
_IOU_TYPES = {"box": "bbox", "mask": "segm", "keypoint": "keypoints", "oriented": "bbox"}
_COCO_SIGMAS = (26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89)
_BODY_IN_BOX = 0.53  # the share of its box that a person covers, where no area is given


def keypoint_sigmas(count: int) -> Array:
    """How far each keypoint may stray: COCO's figures for its 17, or else the same for all."""
    return np.array(_COCO_SIGMAS) / 1000 if count == len(_COCO_SIGMAS) else np.full(count, 0.05)


def object_areas(objects: Detections) -> Array:
    return areas(objects.boxes) * _BODY_IN_BOX if objects.areas is None else objects.areas


def mean_average_precision(
    kind: Kind, found: Sequence[Detections], truth: Sequence[Detections]
) -> tuple[Score, Score]:
    """Over the IoU thresholds 0.5 to 0.95, and at 0.5 alone."""
    from pycocotools.cocoeval import COCOeval

    classes = sorted({int(number) for objects in truth for number in objects.classes})
    with contextlib.redirect_stdout(io.StringIO()):  # it reports its progress
        labels, answers = _dataset(kind, truth, classes), _dataset(kind, found, classes)
        run = COCOeval(labels, answers, _IOU_TYPES[kind])
        run.params.areaRng, run.params.areaRngLbl = [[0, 1e18]], ["all"]
        run.params.maxDets = run.params.maxDets[-1:]
        if kind == "keypoint":
            assert found[0].keypoints is not None
            run.params.kpt_oks_sigmas = keypoint_sigmas(found[0].keypoints.shape[1])
        if kind == "oriented":
            run.computeIoU = partial(_oriented_ious, run)
        run.evaluate()
        matches: list[Any] = [match for match in run.evalImgs if match]
        if not any((np.asarray(match["gtIgnore"]) == 0).any() for match in matches):
            raise QoptError(
                f"the labels hold no object on which {kind} mAP can be measured",
                "give inputs that show some of the model's classes",
            )
        run.accumulate()
    precision = np.asarray(run.eval["precision"])
    curves, name = _Curves(matches, len(truth)), "mAP" if kind == "box" else f"{kind} mAP"

    def score(metric: str, thresholds: slice) -> Score:
        values = precision[thresholds]
        weighted = partial(curves.mean_area, thresholds)
        return bootstrapped(metric, len(truth), weighted, float(values[values >= 0].mean()))

    return score(name, slice(None)), score(f"{name}50", slice(1))


def _dataset(kind: Kind, images: Sequence[Detections], classes: list[int]) -> Any:
    from pycocotools.coco import COCO

    annotations = [
        _annotation(kind, objects, row) | {"image_id": number}
        for number, objects in enumerate(images)
        for row in np.flatnonzero(np.isin(objects.classes, classes)).tolist()
    ]
    dataset: Any = COCO()
    dataset.dataset = {
        "images": [
            {"id": n, "height": o.size[0], "width": o.size[1]} for n, o in enumerate(images)
        ],
        "categories": [{"id": number} for number in classes],
        "annotations": [entry | {"id": n} for n, entry in enumerate(annotations, 1)],
    }
    dataset.createIndex()
    return dataset


def _annotation(kind: Kind, objects: Detections, row: int) -> dict[str, Any]:
    x1, y1, x2, y2 = objects.boxes[row].tolist()
    entry: dict[str, Any] = {
        "category_id": int(objects.classes[row]),
        "score": float(objects.scores[row]),
        "bbox": [x1, y1, x2 - x1, y2 - y1],
        "area": abs(float(object_areas(objects)[row])),
        "iscrowd": int(objects.crowds is not None and objects.crowds[row]),
    }
    if kind == "keypoint":
        assert objects.keypoints is not None
        entry["keypoints"] = objects.keypoints[row].ravel().tolist()
        entry["num_keypoints"] = int((objects.keypoints[row, :, 2] > 0).sum())
    elif kind == "mask":
        entry["segmentation"] = _run_lengths(objects, row)
    elif kind == "oriented":
        assert objects.angles is not None
        entry["outline"] = outlines(objects.boxes[[row]], objects.angles[[row]])[0]
    return entry


def _run_lengths(objects: Detections, row: int) -> Mapping[str, Any]:
    from pycocotools.mask import encode

    assert objects.masks is not None
    if not isinstance(mask := objects.masks[row], Raster):
        return mask
    pixels = objects.mask(row, *pixel_centres(objects.size))
    return dict(encode(np.asfortranarray(pixels, np.uint8)))


def _oriented_ious(run: Any, image: int, category: int) -> Any:
    """In place of `COCOeval.computeIoU`: the detections, best first, against the labels."""
    found = sorted(run._dts[image, category], key=lambda entry: -entry["score"])
    truth = run._gts[image, category]
    if not found or not truth:
        return []
    a, b = (np.array([entry["outline"] for entry in side]) for side in (found, truth))
    return outline_iou(a[: run.params.maxDets[-1], None], b[None])


class _Curves:
    """The matches of each class, kept so that images can be resampled without matching again."""

    def __init__(self, matches: Sequence[Mapping[str, Any]], images: int) -> None:
        by_class: dict[int, list[Mapping[str, Any]]] = {}
        for match in matches:
            by_class.setdefault(match["category_id"], []).append(match)
        self._classes = []
        for group in by_class.values():
            order = np.argsort(-np.concatenate([m["dtScores"] for m in group]), kind="stable")
            image = np.concatenate([np.full(len(m["dtScores"]), m["image_id"]) for m in group])
            counted = ~np.hstack([m["dtIgnore"] for m in group]).astype(bool)
            hits = np.hstack([m["dtMatches"] > 0 for m in group]) & counted
            objects = np.zeros(images)
            for match in group:
                objects[match["image_id"]] = (np.asarray(match["gtIgnore"]) == 0).sum()
            self._classes.append((image[order], hits[:, order], counted[:, order], objects))

    def mean_area(self, thresholds: slice, weights: Array) -> Array:
        total, present = np.zeros(len(weights)), np.zeros(len(weights))
        for image, hits, counted, objects in self._classes:
            positives, each = weights @ objects, weights[:, image]
            for hit, count in zip(hits[thresholds], counted[thresholds], strict=True):
                present += positives > 0
                if hit.any():
                    end = np.flatnonzero(hit)[-1] + 1
                    seen = np.cumsum(each[:, :end] * count[:end], axis=1)[:, hit[:end]]
                    gains = each[:, hit]
                    precision = np.cumsum(gains, axis=1) / np.maximum(seen, 1)
                    envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
                    total += (gains * envelope).sum(1) / np.maximum(positives, 1)
        result: Array = total / np.maximum(present, 1)
        return result
