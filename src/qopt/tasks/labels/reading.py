"""Choose the reader for a set of labels, by the model's task and by what the path holds."""

import os
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qopt.data.listing import is_hidden
from qopt.data.spool import Spool
from qopt.errors import QoptError, some_names
from qopt.files import read_text
from qopt.graph.core import Array
from qopt.tasks.framing import photo_size
from qopt.tasks.geometry import outlines
from qopt.tasks.head import DETECTION_TASKS, Head
from qopt.tasks.labels import classes, maps, yolo
from qopt.tasks.labels.coco import read_coco
from qopt.tasks.labels.matching import SPLIT, ByName, check_order, files_under, unlabelled
from qopt.tasks.labels.objects import LabelledObject, gathered
from qopt.tasks.labels.tables import bare_list, read_list, read_table
from qopt.tasks.labels.voc import read_voc
from qopt.tasks.predictions import DenseMap, Detections, Embedding, Keypoints, Label, Segments
from qopt.tasks.scoring.scores import check_scorable

Labels = str | os.PathLike[str] | Sequence[Any] | Array
_GIVEN = Path("the list of labels")
# What editors put in place of a typed space or quote.
_AS_TYPED = {"\xa0": " ", "\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"'}


def read_labels(labels: Labels, inputs: Sequence[Path] | int, head: Head) -> Sequence[Label]:
    """A label for each input, in its order. Inputs that are not files are given by their count."""
    check_scorable(head)
    images = None if isinstance(inputs, int) else [Path(image) for image in inputs]
    count = inputs if isinstance(inputs, int) else len(inputs)
    if not isinstance(labels, str | os.PathLike):
        return _from_python(list(labels), images, count, head)
    path = Path(labels)
    if not path.exists():
        raise QoptError(f"the labels {path} do not exist", "check the path")
    if path.suffix.lower() == ".npy":
        check_order(path, images or ())
        return _from_python(list(np.atleast_1d(maps.read_array(path, head))), images, count, head)
    if images is None:
        is_list = head.task in ("classification", "text") and path.is_file()
        if is_list and (lines := bare_list(read_list(path), count)):
            return _from_python(lines, None, count, head)
        raise QoptError(
            f"the labels in {path} are matched by file name, and the inputs are not files",
            "give a file for each input, or one label for each in a .npy file or a Python sequence",
        )
    if head.task in DETECTION_TASKS:
        return list(_objects(path, images, head))
    if head.task == "keypoints":
        return list(map(_only_object, _objects(path, images, head), images))
    if head.task == "classification":
        return list(_class_numbers(path, images, head))
    if head.task == "text":
        return list(_checked_text(head, _transcriptions(path, images), path))
    if not path.is_dir():
        raise QoptError(f"{path} is not a folder", "give a folder with a label file for each image")
    pairs = zip(maps.label_files(path, images), images, strict=True)
    return Spool(_from_value(head, maps.read_array(f, head), image, str(f)) for f, image in pairs)


def _objects(path: Path, images: Sequence[Path], head: Head) -> list[Detections]:
    if path.is_dir():
        files = files_under(path, [".xml", ".json", ".yaml", ".yml", ".txt"])
        if any(file.suffix.lower() == ".xml" for file in files):
            return read_voc(path, images, head)
        if (path / "data.yaml").is_file():
            return yolo.read_data_yaml(path / "data.yaml", images, head)
        documents = [file for file in files if file.suffix.lower() == ".json"]
        stems = {image.stem for image in images}
        if not documents or any(f.stem in stems and f.suffix.lower() == ".txt" for f in files):
            return yolo.read_folder(path, images, head)
        if len(documents) > 1:
            names = some_names([file.name for file in documents], 3)
            raise QoptError(
                f"{path} holds several JSON files: {names}", "give one in COCO's format"
            )
        path = documents[0]
    if path.suffix.lower() == ".json":
        return read_coco(path, images, head)
    if path.suffix.lower() in (".yaml", ".yml"):
        return yolo.read_data_yaml(path, images, head)
    raise QoptError(
        f"{path} cannot hold the labels of {head.description}",
        "give a COCO JSON file, a data.yaml, or a folder of YOLO text or VOC XML files",
    )


def _only_object(objects: Detections, image: Path) -> Keypoints:
    assert objects.keypoints is not None
    rows = np.flatnonzero((objects.keypoints[..., 2] > 0).any(1))
    if len(rows) != 1:
        raise QoptError(
            f"{image.name} has {len(rows)} objects with keypoints, and the model reads exactly one",
            "give images that are cropped to one object each, with their labels",
        )
    box = objects.boxes[rows[0]]
    return Keypoints(objects.keypoints[rows[0]], float((box[2:] - box[:2]).max()))


def _class_numbers(path: Path, images: Sequence[Path], head: Head) -> list[int]:
    others: list[str] = []
    if path.is_dir():
        words, others = _class_folders(path, images)
    else:
        words = read_table(path, images)
        if missing := [image for image, word in zip(images, words, strict=True) if not word]:
            raise unlabelled(path, missing, len(images))
    numbers = classes.from_words(head, path, set(words), others)
    return [numbers[word] for word in words]


def _class_folders(root: Path, images: Sequence[Path]) -> tuple[list[str], list[str]]:
    """The folder of each image, or of its namesake, and all such folders."""
    folders = _subfolders(root)
    if all(SPLIT.fullmatch(folder.name) for folder in folders):  # as in train/cat and val/cat
        folders = [inner for folder in folders for inner in _subfolders(folder)] or folders
    suffixes = {image.suffix.lower() for image in images}
    entries = [(str(f.absolute()), one.name) for one in folders for f in files_under(one, suffixes)]
    return ByName(root, entries).each(images), [folder.name for folder in folders]


def _subfolders(folder: Path) -> list[Path]:
    return sorted(one for one in folder.iterdir() if one.is_dir() and not is_hidden(one.name))


def _transcriptions(path: Path, images: Sequence[Path]) -> list[str]:
    if not path.is_dir():
        return read_table(path, images)
    files = files_under(path, [".txt"])
    entries = ((str(file.absolute().with_suffix("")).removesuffix(".gt"), file) for file in files)
    return [read_text(file).strip() for file in ByName(path, entries).each(images)]


def _checked_text(head: Head, lines: list[str], source: Path) -> list[str]:
    """A few characters that the model lacks are its own errors; many are the wrong labels."""
    known = set("".join(head.class_names))
    typed = str.maketrans({a: b for a, b in _AS_TYPED.items() if a not in known})
    lines = [
        line if known >= set(line) else unicodedata.normalize("NFC", line).translate(typed)
        for line in lines
    ]
    if not (text := "".join(lines)):
        raise QoptError(f"every text in {source} is empty", "give the text that each image shows")
    strangers = [character for character in text if character not in known]
    if 2 * len(strangers) > len(text):
        raise QoptError(
            f"most characters in {source} are not the model's: "
            + some_names(sorted(set(strangers))),
            "check the labels, their letter case, and the model's character list",
        )
    return lines


def _from_python(
    values: list[Any], images: Sequence[Path] | None, count: int, head: Head
) -> list[Label]:
    if len(values) != count:
        raise QoptError(
            f"there are {len(values):,} labels for {count:,} inputs",
            "give one label for each input",
        )
    if head.task == "classification":
        if all(isinstance(value, str) for value in values):
            numbers = classes.from_words(head, _GIVEN, set(values))
            return [numbers[value] for value in values]
        given = np.array([a.item() if a.size == 1 else 0.5 for a in map(np.asarray, values)])
        if given.dtype.kind not in "biuf" or (given % 1 != 0).any():
            raise QoptError("the labels are not classes", "give each input's class number or name")
        classes.from_numbers(head, _GIVEN, set(given.astype(int).tolist()))
        return list(given.astype(int).tolist())
    if head.task == "text":
        return list(_checked_text(head, [str(value).strip() for value in values], _GIVEN))
    labels = []
    for number, value in enumerate(values):
        try:
            labels.append(
                _from_value(head, value, images[number] if images else None, f"label {number}")
            )
        except (TypeError, ValueError, KeyError, IndexError) as error:
            raise QoptError(
                f"label {number} does not suit {head.description}: {error}",
                "give a mapping with `boxes` and `classes` for a detector, and otherwise an array",
            ) from None
    return labels


def _from_value(head: Head, value: Any, image: Path | None, place: str) -> Label:
    if isinstance(value, Detections | Keypoints | Segments | DenseMap | Embedding):
        return value
    if head.task in ("segmentation", "depth"):
        return maps.map_label(head, np.asarray(value), image, place)
    if head.task == "embedding":
        vectors = np.asarray(value, np.float32)
        return Embedding(vectors.reshape(-1, vectors.shape[-1]))
    size = photo_size(image) if image else head.input_size
    if size is None:
        raise QoptError("the input's size is free", "fix it with --shape")
    if head.task == "keypoints":
        assert head.keypoint_shape
        return Keypoints(_with_visibility(value, head.keypoint_shape[0]), max(size))
    return gathered(head, size, _given_objects(head, value, place))


def _with_visibility(value: Any, count: int) -> Array:
    points = np.asarray(value, float)
    if points.shape not in ((count, 2), (count, 3)):
        raise ValueError(f"keypoints have the shape {list(points.shape)}, not [{count}, 2 or 3]")
    return np.column_stack([points, np.ones(count)])[:, :3]


def _given_objects(head: Head, value: Mapping[str, Any], place: str) -> list[LabelledObject]:
    """Classes are the model's own numbers here."""
    from pycocotools.mask import encode

    boxes = np.asarray(value["boxes"], float).reshape(-1, 4)
    numbers = np.asarray(value["classes" if "classes" in value else "labels"], int).tolist()
    objects = []
    for row, (box, number) in enumerate(zip(boxes, numbers, strict=True)):
        if not 0 <= number < head.classes:
            raise ValueError(f"it has the class {number}")
        outline: Any = None
        keypoints = None
        if "angles" in value:
            outline = [outlines(box[None], np.array([value["angles"][row]])).ravel().tolist()]
        if "masks" in value:
            runs = encode(np.asfortranarray(np.asarray(value["masks"][row]) > 0, np.uint8))
            outline = {"size": runs["size"], "counts": bytes(runs["counts"]).decode()}
        if "keypoints" in value and head.keypoint_shape:
            keypoints = _with_visibility(value["keypoints"][row], head.keypoint_shape[0])
        objects.append(LabelledObject(place, number, box.tolist(), outline, keypoints))
    return objects
