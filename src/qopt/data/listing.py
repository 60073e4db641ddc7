"""Find the files that a path stands for: itself, those in a folder, or those in a list file."""

import glob
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from qopt.data.images import IMAGE_SUFFIXES
from qopt.data.video import VIDEO_SUFFIXES
from qopt.errors import QoptError, some_names
from qopt.files import read_text

IMAGES, VIDEOS, ARRAYS, RAW = "images", "videos", "arrays", "raw files"
_KINDS = {
    **dict.fromkeys(IMAGE_SUFFIXES, IMAGES),
    **dict.fromkeys(VIDEO_SUFFIXES, VIDEOS),
    **dict.fromkeys((".npy", ".npz"), ARRAYS),
    **dict.fromkeys((".raw", ".bin"), RAW),
}
_LIST_SUFFIXES = (".txt", ".lst", ".list")
_WHAT_DATA_IS = (
    "give images, videos, .npy, .npz, .raw or .bin files, their folder, or a .txt list of them"
)
_LABEL = re.compile(r"[\s,;]+-?\d+$")
# What data sets add to the name of an image to name its label, and call the folders of those.
LABEL_ENDINGS = ("_mask", "_label", "_gt", "_seg", "_depth", "_gtfine_labeltrainids")
_LABEL_FOLDERS = {"masks", "labels", "annotations", "segmentationclass", "segmentationobject"}
_EXPORT_MARK = "qopt.json"


def kind_of(path: Path | str) -> str | None:
    return _KINDS.get(os.path.splitext(path)[1].lower())


def find_files(
    path: Path, inputs: Collection[str], notes: list[str]
) -> dict[str | None, list[Path]]:
    """By input name where a list file gives names, and otherwise under None."""
    if os.path.isdir(path):
        return {None: _of_one_kind(path, _without_exports(path, files_in(path)), notes)}
    if not os.path.isfile(path):
        if matches := [Path(name) for name in glob.glob(str(path), recursive=True)]:
            return {None: _of_one_kind(path, sorted(filter(Path.is_file, matches)), notes)}
        raise QoptError(f"cannot read {path}: no such file or folder", "check the path")
    if path.suffix.lower() in _LIST_SUFFIXES:
        return _in_list(path, inputs)
    if path.suffix.lower() in (".yaml", ".yml"):
        raise QoptError(
            f"{path} describes a data set, and is not its images",
            "give their folder, such as images/val, as --data, and this file as --labels",
        )
    if kind_of(path) is None:
        raise QoptError(f"{path} holds no data that qopt reads", _WHAT_DATA_IS)
    return {None: [path]}


def _without_exports(top: Path, files: list[Path]) -> list[Path]:
    """An earlier result inside the folder has calibration data and drawn photos of its own."""
    exports = {file.parent for file in files if file.name == _EXPORT_MARK} - {top}
    return [file for file in files if exports.isdisjoint(file.parents)] if exports else files


def _masks_among(images: list[Path]) -> set[Path]:
    """Images that are named or placed as labels are, and whose photo is there too."""

    def photo_of(file: Path) -> str | None:
        stem = file.stem.casefold()
        if ending := next(filter(stem.endswith, LABEL_ENDINGS), None):
            return stem.removesuffix(ending)
        is_placed = not _LABEL_FOLDERS.isdisjoint(map(str.casefold, file.parts[-3:-1]))
        # Photos of a class that is called "masks" are more likely JPEG files.
        return stem if is_placed and file.suffix.lower() not in (".jpg", ".jpeg") else None

    photos = {file.stem.casefold() for file in images if photo_of(file) is None}
    return {file for file in images if photo_of(file) in photos}


def _of_one_kind(folder: Path, files: list[Path], notes: list[str]) -> list[Path]:
    """Files of the commonest kind, so that a labels.npy among photos is a stray."""
    counts = Counter(filter(None, map(kind_of, files)))
    if 2 * counts[VIDEOS] <= counts.total():  # phones keep a clip beside each photo
        del counts[VIDEOS]
    if not (kinds := counts.most_common()):
        others = f", only {some_names([file.name for file in files], 2)}" if files else ""
        raise QoptError(f"{folder} holds no data{others}", _WHAT_DATA_IS)
    kind, count = kinds[0]
    if len(kinds) > 1 and kinds[1][1] == count:
        raise QoptError(
            f"{folder} holds as many {kind} as {kinds[1][0]}",
            "keep each kind in a folder of its own, or give a .txt list of the files",
        )
    taken = {file for file in files if kind_of(file) == kind}
    if kind == IMAGES:
        taken -= _masks_among(list(taken))
    if strays := [file for file in files if file not in taken]:
        more = f" and {len(strays) - 1:,} more" if len(strays) > 1 else ""
        notes.append(f"read the {kind} in {folder}, and skipped {strays[0].name}{more}")
    return [file for file in files if file in taken]


def files_in(top: Path) -> list[Path]:
    """Sorted, with those in subfolders, and without hidden ones."""

    def refuse(error: OSError) -> None:
        raise QoptError(f"cannot read {error.filename}: {error.strerror}", "check its permissions")

    found, seen = [], set()
    for folder, subfolders, names in os.walk(top, onerror=refuse, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:  # a link that leads back
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not is_hidden(name))
        found += [Path(folder, name) for name in names if not is_hidden(name)]
    return sorted(found)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _in_list(path: Path, inputs: Collection[str]) -> dict[str | None, list[Path]]:
    """A line is a path, perhaps with a class number after it, or NAME:=PATH for each input."""
    names = "|".join(map(re.escape, sorted(inputs, key=len, reverse=True)))
    marker = re.compile(rf"(?:^|\s)({names})\s*:?=\s*")
    files: dict[str | None, list[Path]] = {}
    for number, text in enumerate(read_text(path).split("\n"), 1):
        line, where = text.strip(), f"{path}:{number}"
        if not line or (line[0] in "#%" and _existing(line, path.parent) is None):
            continue
        before, *parts = marker.split(line)
        entries: dict[str | None, str] = {None: line}
        if not before and _existing(line, path.parent) is None:
            entries = dict(zip(parts[::2], parts[1::2], strict=True))
        if (files and entries.keys() != files.keys()) or len(parts) > 2 * len(entries):
            raise QoptError(
                f"{where}: this line does not name the same inputs as the first",
                "write NAME:=PATH once for each input on every line",
            )
        for name, entry in entries.items():
            files.setdefault(name, []).append(_listed_file(entry, path.parent, where))
    if not files:
        raise QoptError(f"{path} lists no files", "write one path on each line")
    return files


def _listed_file(entry: str, folder: Path, where: str) -> Path:
    trimmed = entry.strip().rstrip(",;\t ")
    found = _existing(trimmed, folder) or _existing(_LABEL.sub("", trimmed), folder)
    if found is None:
        raise QoptError(
            f"{where}: there is no file {entry.strip()!r}",
            "write one path on each line, from the list's folder, or NAME:=PATH for each input",
        )
    if kind_of(found) is None:
        raise QoptError(f"{where}: {found} holds no data that qopt reads", _WHAT_DATA_IS)
    return found


def _existing(text: str, folder: Path) -> Path | None:
    """As written, or as it would be without its quotes, its backslashes or macOS's accents."""
    plain = text.strip("\"'\u201c\u201d\u2018\u2019").strip().replace("\\", "/")
    spellings = [text, plain, *(unicodedata.normalize(form, plain) for form in ("NFC", "NFD"))]
    spellings.append(os.fsdecode(plain.encode()))  # names are UTF-8 whatever the locale says
    paths = (base / os.path.expanduser(name) for base in (folder, Path()) for name in spellings)
    return next((path for path in paths if os.path.isfile(path)), None)
