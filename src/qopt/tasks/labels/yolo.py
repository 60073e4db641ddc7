"""Labels as YOLO text files: a file for each image, and a line for each object.

A line holds the class, and then as shares of the image: a box's centre and size, that box and
its keypoints, or the points of a polygon. An oriented box is a polygon of four points.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from qopt.errors import QoptError
from qopt.files import read_text
from qopt.graph.core import Array
from qopt.tasks.framing import photo_size
from qopt.tasks.head import Head
from qopt.tasks.labels.classes import from_categories, from_numbers
from qopt.tasks.labels.matching import SPLIT, by_file_name, files_under
from qopt.tasks.labels.objects import LabelledObject, gathered
from qopt.tasks.predictions import Detections, Size
from qopt.tasks.recognition.names import given_names, listed, read_yaml

_NAME_FILES = ("classes.txt", "obj.names", "_darknet.labels", "data.yaml", "dataset.yaml")
_INNER_FOLDER = re.compile(rf"labels|obj_\w+_data|{SPLIT.pattern}", re.IGNORECASE)
_LARGEST_SHARE = 1.5  # labels may reach a little over the edge; pixels would reach far beyond
_FORMAT = "write the class number, then x, y, width and height as shares of the image"


def read_data_yaml(path: Path, images: Sequence[Path], head: Head) -> list[Detections]:
    """The text files are where YOLO looks: under `labels` in place of `images`, or beside them."""
    names, keypoints = _described(path)
    if not names:
        raise QoptError(
            f"{path} does not list its classes", "add `names`, or give the labels' folder"
        )
    folders = dict.fromkeys(_label_folder(image.absolute().parent) for image in images)
    files = [file for folder in folders for file in files_under(folder, [".txt"])]
    if not any(map(by_file_name(path, set(files)).get, images)):
        files = files_under(path.parent, [".txt"])
    return _read(path, sorted(set(files)), images, head, names, keypoints)


def read_folder(folder: Path, images: Sequence[Path], head: Head) -> list[Detections]:
    lists = (place / name for place in _up_to_the_root(folder) for name in _NAME_FILES)
    file = next(filter(Path.is_file, lists), None)
    names, keypoints = _described(file) if file else ((), None)
    return _read(folder, files_under(folder, [".txt"]), images, head, names, keypoints)


def _up_to_the_root(folder: Path) -> Iterator[Path]:
    """A data set lists its classes above folders such as labels/val."""
    for place in (folder.absolute(), *folder.absolute().parents):
        yield place
        if not _INNER_FOLDER.fullmatch(place.name):
            return


def _described(file: Path) -> tuple[Sequence[str], int | None]:
    """The names of the classes, and the number of keypoints."""
    if file.suffix.lower() not in (".yaml", ".yml"):
        return given_names(file), None
    data = read_yaml(file)
    shape = [int(size) for size in data.get("kpt_shape", ()) if str(size).isdecimal()]
    return listed(data.get("names")), shape[0] if shape else None


def _label_folder(folder: Path) -> Path:
    parts = list(folder.parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return Path(*parts) if Path(*parts).is_dir() else folder


def _read(
    source: Path,
    files: Sequence[Path],
    images: Sequence[Path],
    head: Head,
    names: Sequence[str],
    keypoints: int | None,
) -> list[Detections]:
    by_name = by_file_name(source, files)
    found = list(map(by_name.get, images))
    # An image without objects need not have a file, but most images have objects.
    missing = [image for image, file in zip(images, found, strict=True) if file is None]
    if 2 * len(missing) > len(images):
        raise by_name.lacking(missing, len(images))
    keypoints = keypoints or (head.keypoint_shape[0] if head.keypoint_shape else None)
    sizes = [photo_size(image) for image in images]
    objects = [
        _objects(file, size, keypoints) if file else []
        for file, size in zip(found, sizes, strict=True)
    ]
    used = {one.category for group in objects for one in group}
    if not head.classes:
        numbers = dict.fromkeys(used, 0)
    elif names:
        numbers = from_categories(head, source, dict(enumerate(names)), used)
    else:
        numbers = from_numbers(head, source, used)
    return [
        gathered(head, size, [replace(one, category=numbers[one.category]) for one in group])
        for size, group in zip(sizes, objects, strict=True)
    ]


def _objects(file: Path, size: Size, keypoints: int | None) -> list[LabelledObject]:
    objects = []
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if words := re.findall(r"[^\s;]+", line.partition("#")[0]):
            place = f"{file}:{number}"
            objects.append(_object(place, _numbers(place, words), size, keypoints))
    return objects


def _numbers(place: str, words: list[str]) -> Array:
    if len(words) == 1 or words[0].endswith(","):
        words = " ".join(words).split(",")
    try:
        values = np.array([float(word.replace(",", ".")) for word in words])
    except ValueError:
        values = np.zeros(0)
    if len(values) < 5 or not np.isfinite(values).all() or values[0] % 1:
        raise QoptError(f"{place}: this is not a YOLO label: {' '.join(words)[:60]!r}", _FORMAT)
    return values


def _object(place: str, numbers: Array, size: Size, keypoints: int | None) -> LabelledObject:
    category, values, scale = int(numbers[0]), numbers[1:], np.array(size[::-1])
    posed = keypoints is not None and len(values) - 4 in (2 * keypoints, 3 * keypoints)
    if len(values) % 2 and not posed:
        raise QoptError(
            f"{place}: {len(values)} numbers make no box, polygon or set of the model's keypoints",
            f"{_FORMAT}; for labels with keypoints, give their data.yaml",
        )
    if np.abs(values[:4] if posed else values).max() > _LARGEST_SHARE:
        raise QoptError(f"{place}: the coordinates are not between 0 and 1", _FORMAT)
    if len(values) > 4 and not posed:
        polygon = values.reshape(-1, 2) * scale
        box = [*polygon.min(0), *polygon.max(0)]
        return LabelledObject(place, category, box, [polygon.ravel().tolist()])
    centre, half = values[:2] * scale, values[2:4] * scale / 2
    points = None
    if keypoints and posed:
        given = values[4:].reshape(keypoints, -1)
        visible = given[:, 2] if given.shape[1] == 3 else (given > 0).any(1)
        points = np.column_stack([given[:, :2] * scale, visible])
    return LabelledObject(place, category, [*(centre - half), *(centre + half)], keypoints=points)
