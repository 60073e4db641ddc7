"""Labels in COCO's JSON format."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qopt.errors import QoptError
from qopt.files import read_text
from qopt.tasks.framing import photo_size
from qopt.tasks.head import Head
from qopt.tasks.labels.classes import from_categories
from qopt.tasks.labels.matching import ByName
from qopt.tasks.labels.objects import LabelledObject, gathered
from qopt.tasks.predictions import Detections

_MOST_BYTES = 1 << 30
_FIX = "give a file with COCO's `images`, `annotations` and `categories`"


def read_coco(path: Path, images: Sequence[Path], head: Head) -> list[Detections]:
    try:
        return _read(path, json.loads(read_text(path, _MOST_BYTES)), images, head)
    except json.JSONDecodeError as error:
        raise QoptError(f"{path}:{error.lineno}: this is not JSON: {error.msg}", _FIX) from None
    except KeyError as error:
        raise QoptError(f"{path} lacks the field {error}", _FIX) from None
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise QoptError(f"{path} is not in COCO's format: {error}", _FIX) from None


def _read(path: Path, data: Any, images: Sequence[Path], head: Head) -> list[Detections]:
    entries = ByName(path, ((entry["file_name"], entry) for entry in data["images"])).each(images)
    owners = {str(entry["id"]): entry["file_name"] for entry in entries}
    for entry in data["images"]:
        if (owner := owners.get(str(entry["id"]), entry["file_name"])) != entry["file_name"]:
            raise QoptError(
                f"{path} gives {owner} and {entry['file_name']} the same id, {entry['id']}",
                "when you merge files, give each image a new id, in its annotations too",
            )
    annotations: dict[str, list[Any]] = {number: [] for number in owners}
    for annotation in data["annotations"]:
        annotations.get(str(annotation["image_id"]), []).append(annotation)
    categories = {int(entry["id"]): str(entry.get("name", "")) for entry in data["categories"]}
    used = {int(one["category_id"]) for group in annotations.values() for one in group}
    numbers = from_categories(head, path, categories, used) if head.classes else {}

    labels = []
    for image, entry in zip(images, entries, strict=True):
        size = photo_size(image)
        stated = int(entry.get("height") or size[0]), int(entry.get("width") or size[1])
        if stated != size:
            raise QoptError(
                f"{path} labels {image.name} at {stated[1]}x{stated[0]} pixels, "
                f"and the image has {size[1]}x{size[0]}",
                "give the images that were labelled, at their own size",
            )
        objects = [_object(path, one, numbers) for one in annotations[str(entry["id"])]]
        labels.append(gathered(head, size, objects))
    return labels


def _object(path: Path, annotation: Any, numbers: dict[int, int]) -> LabelledObject:
    x, y, width, height = map(float, annotation["bbox"])
    points = annotation.get("keypoints")
    return LabelledObject(
        place=f"{path}, annotation {annotation.get('id', '')}".strip(),
        category=numbers.get(int(annotation["category_id"]), 0),
        box=(x, y, x + width, y + height),
        outline=annotation.get("segmentation"),
        keypoints=np.array(points, float).reshape(-1, 3) if points else None,
        crowd=bool(int(annotation.get("iscrowd") or 0)),
        area=float(annotation.get("area") or 0),
    )
