"""Find each image's label by its file name."""

import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from qopt.errors import QoptError, some_names

T = TypeVar("T")

_IMAGE_SUFFIXES = {"jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "webp", "tif", "tiff"}
_IMAGE_SUFFIXES |= {"pbm", "pgm", "pnm", "ppm", "npy", "npz", "raw", "bin"}


def _key(name: str) -> list[str]:
    """The file's name without an image's suffix, then its folders from the inside out."""
    name = unicodedata.normalize("NFC", name)
    last, *folders = name.strip().replace("\\", "/").casefold().split("/")[::-1]
    stem, dot, suffix = last.rpartition(".")
    return [stem if dot and suffix in _IMAGE_SUFFIXES else last, *folders]


def stem(name: str | Path) -> str:
    return _key(str(name))[0]


def names_a_file(text: str) -> bool:
    return "." in text and text.strip().rpartition(".")[2].casefold() in _IMAGE_SUFFIXES


class ByName(Generic[T]):
    """Entries by file name. Where several share one, the folders above it decide."""

    def __init__(self, source: Path, entries: Iterable[tuple[str, T]]) -> None:
        self._source = source
        self._entries: dict[str, list[tuple[list[str], T]]] = {}
        for name, entry in entries:
            key = _key(name)
            self._entries.setdefault(key[0], []).append((key[1:], entry))

    def get(self, image: Path) -> T | None:
        name, *folders = _key(str(image.absolute()))
        entries = self._entries.get(name, [])
        if len(entries) > 1:
            ranks = [_closeness(folders, other) for other, _ in entries]
            entries = [e for e, rank in zip(entries, ranks, strict=True) if rank == max(ranks)]
        if any(entry != entries[0][1] for _, entry in entries[1:]):
            raise QoptError(
                f"{self._source} has {len(entries)} different labels for {image.name}",
                "keep one of them, or give the labels of only these images",
            )
        return entries[0][1] if entries else None

    def each(self, images: Sequence[Path]) -> list[T]:
        found = [self.get(image) for image in images]
        if missing := [i for i, entry in zip(images, found, strict=True) if entry is None]:
            raise unlabelled(self._source, missing, len(images))
        return [entry for entry in found if entry is not None]


def _closeness(folders: list[str], others: list[str]) -> list[bool]:
    return [a == b for a, b in zip(folders, others + [""] * len(folders), strict=False)]


def unlabelled(source: Path, missing: Sequence[Path], total: int) -> QoptError:
    names = some_names([image.name for image in missing], 3)
    return QoptError(
        f"{source} has no label for {len(missing):,} of the {total:,} images: {names}",
        "give the labels of these images, or leave the images out; they are matched by file name",
    )


def files_under(folder: Path, suffixes: Iterable[str]) -> list[Path]:
    """Without hidden files, such as those that macOS leaves beside each real one."""
    wanted = set(suffixes)
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in wanted
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def by_file_name(source: Path, files: Iterable[Path]) -> ByName[Path]:
    return ByName(source, ((str(file.absolute().with_suffix("")), file) for file in files))
