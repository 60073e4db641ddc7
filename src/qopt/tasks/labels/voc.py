"""Labels as Pascal VOC XML files, one for each image."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from qopt.errors import QoptError
from qopt.files import read_text
from qopt.tasks.framing import photo_size
from qopt.tasks.head import Head
from qopt.tasks.labels.classes import from_words
from qopt.tasks.labels.matching import by_file_name, files_under
from qopt.tasks.labels.objects import LabelledObject, gathered
from qopt.tasks.predictions import Detections, Size

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_FIX = "give each <object> a <name>, and a <bndbox> with xmin, ymin, xmax and ymax"


def read_voc(folder: Path, images: Sequence[Path], head: Head) -> list[Detections]:
    files = by_file_name(folder, files_under(folder, [".xml"])).each(images)
    sizes = [photo_size(image) for image in images]
    groups = [_objects(file, size) for file, size in zip(files, sizes, strict=True)]
    numbers = from_words(head, folder, {name for group in groups for name, _ in group})
    return [
        gathered(head, size, [replace(one, category=numbers[name]) for name, one in group])
        for size, group in zip(sizes, groups, strict=True)
    ]


def _objects(file: Path, size: Size) -> list[tuple[str, LabelledObject]]:
    try:
        root = ElementTree.fromstring(read_text(file).strip())
    except ElementTree.ParseError as error:
        raise QoptError(f"{file} is not valid XML: {error}", "fix the file") from None
    if root.tag != "annotation":
        raise QoptError(f"{file} is not a Pascal VOC file", "give files with an <annotation>")
    objects = []
    try:
        stated = [float(root.findtext(f"size/{side}") or 0) for side in ("height", "width")]
        for element in root.findall("object"):
            name = (element.findtext("name") or "").strip()
            box = [float(element.findtext(f"bndbox/{corner}") or "") for corner in _CORNERS]
            # VOC counts neither a hit nor a miss on an object that is marked as difficult.
            difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
            objects.append((name, LabelledObject(str(file), 0, box, crowd=difficult)))
    except ValueError:
        raise QoptError(f"{file}: a box or the image's size is not a number", _FIX) from None
    if all(stated) and tuple(stated) != size:
        raise QoptError(
            f"{file} labels an image of {stated[1]:g}x{stated[0]:g} pixels, "
            f"and the image has {size[1]}x{size[0]}",
            "give the images that were labelled, at their own size",
        )
    return objects
