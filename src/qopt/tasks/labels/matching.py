"""Find each image's label by its file name."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Generic, TypeVar

from qopt.data.listing import files_in, kind_of
from qopt.errors import QoptError, some_names

T = TypeVar("T")

# The folders into which a data set is split.
SPLIT = re.compile(r"(train(ing)?|val(id(ation)?)?|test(ing)?)\d*", re.IGNORECASE)


def _key(name: str) -> list[str]:
    """The file's name without an image's suffix, then its folders from the inside out."""
    name = unicodedata.normalize("NFC", name)
    last, *folders = name.strip().replace("\\", "/").casefold().split("/")[::-1]
    return [last.rpartition(".")[0] if names_a_file(last) else last, *folders]


def _split(folders: list[str]) -> str | None:
    return next((folder[:3] for folder in folders[:2] if SPLIT.fullmatch(folder)), None)


def stem(name: str | Path) -> str:
    return _key(str(name))[0]


def names_a_file(text: str) -> bool:
    return kind_of(text.strip()) is not None


def out_of_numeric_order(names: Sequence[str]) -> tuple[str, str] | None:
    """Two neighbours such as a10 and a2, which people and programs sort differently."""

    def counted(name: str) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)

    return next(((a, b) for a, b in pairwise(names) if a < b and counted(a) > counted(b)), None)


class ByName(Generic[T]):
    """Entries by file name. Where several share one, the folders above it decide."""

    def __init__(self, source: Path, entries: Iterable[tuple[str, T]]) -> None:
        self._source = source
        self._entries: dict[str, list[tuple[list[str], T]]] = {}
        self._splits: set[str | None] = set()
        for name, entry in entries:
            key = _key(name)
            self._splits.add(_split(key[1:]))
            self._entries.setdefault(key[0], []).append((key[1:], entry))

    def get(self, image: Path) -> T | None:
        name, *folders = _key(str(image.absolute()))
        entries = self._entries.get(name, [])
        # An image of val/ that has no label must not get that of its namesake in train/.
        if (split := _split(folders)) and split in self._splits:
            entries = [entry for entry in entries if _split(entry[0]) in (split, None)]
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
            raise self.lacking(missing, len(images))
        return [entry for entry in found if entry is not None]

    def lacking(self, missing: Sequence[Path], total: int) -> QoptError:
        return unlabelled(self._source, missing, total, list(self._entries))


def _closeness(folders: list[str], others: list[str]) -> list[bool]:
    return [a == b for a, b in zip(folders, others + [""] * len(folders), strict=False)]


def unlabelled(
    source: Path, missing: Sequence[Path], total: int, known: Sequence[str] = ()
) -> QoptError:
    names = some_names([image.name for image in missing], 3)
    others = (
        f"; it has labels for {some_names(known, 2)}" if known and len(missing) == total else ""
    )
    return QoptError(
        f"{source} has no label for {len(missing):,} of the {total:,} images: {names}{others}",
        "give the labels of these images, or leave the images out; they are matched by file name",
    )


def check_order(source: Path, images: Sequence[Path]) -> None:
    """For labels that name no files, and so must be in the order of the images."""
    if list(images) == sorted(images) and (pair := out_of_numeric_order(list(map(str, images)))):
        raise QoptError(
            f"{source} names no files, and its order is unclear: {pair[0]} sorts before {pair[1]}",
            "give a list with each file's name and its label",
        )


def files_under(folder: Path, suffixes: Collection[str]) -> list[Path]:
    return [path for path in files_in(folder) if path.suffix.lower() in suffixes]


def by_file_name(source: Path, files: Iterable[Path]) -> ByName[Path]:
    return ByName(source, ((str(file.absolute().with_suffix("")), file) for file in files))
