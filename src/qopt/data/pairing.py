"""Pair the files of several inputs' folders, so that each feed holds one frame."""

import os
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path

from qopt.data.listing import ARRAYS, kind_of
from qopt.errors import QoptError

_Words = tuple[str | int, ...]


def paired(folders: Mapping[str, list[Path]], notes: list[str]) -> dict[str, list[Path]]:
    """Each folder's files, in the order of their partners in an earlier folder."""
    done: dict[str, list[Path]] = {}
    for name, files in folders.items():
        matches = (_in_order_of(other, theirs, name, files) for other, theirs in done.items())
        found = next(filter(None, matches), None)
        for other, theirs in list(done.items())[:1] if found is None else ():
            if len(theirs) == len(files):
                notes.append(
                    f"the files for {other!r} and {name!r} share no names or frame numbers, and "
                    f"are paired in sorted order, from {theirs[0].name} with {files[0].name}"
                )
        done[name] = found or files
    return done


def _in_order_of(other: str, theirs: list[Path], name: str, ours: list[Path]) -> list[Path] | None:
    if len(ours) != len(theirs) and ARRAYS in (kind_of(ours[0]), kind_of(theirs[0])):
        return None  # stacks of inputs, whose names say nothing
    lonely: list[tuple[Path, str]] = []
    for keys_of in _KEYS:
        a, b = (dict(zip(keys_of(files), files, strict=True)) for files in (theirs, ours))
        if len(a) < len(theirs) or len(b) < len(ours) or a.keys().isdisjoint(b):
            continue
        if a.keys() == b.keys():
            return [b[key] for key in a]
        lonely = lonely or [
            *[(file, other) for key, file in a.items() if key not in b][:1],
            *[(file, name) for key, file in b.items() if key not in a][:1],
        ]
    if lonely:
        files = " and ".join(f"{file} for {owner!r}" for file, owner in lonely)
        raise QoptError(
            f"there is no partner of the same name or frame number for {files}",
            "give both folders the same frames, or pair them in .txt lists",
        )
    return None


def _names(files: list[Path]) -> list[str]:
    top = os.path.commonpath([file.parent for file in files])
    return [str(file.relative_to(top).with_suffix("")) for file in files]


def _varying_words(files: list[Path]) -> list[_Words]:
    """Without what all names have in the same place, such as `left` or `cam0`."""
    names = [
        [int(w) if w.isdecimal() else w for w in re.findall(r"\d+|[^\W\d_]+", name.casefold())]
        for name in _names(files)
    ]
    shortest = min(map(len, names))
    fixed = {i for i in range(-shortest, shortest) if len({words[i] for words in names}) == 1}
    return [
        tuple(word for i, word in enumerate(words) if fixed.isdisjoint((i, i - len(words))))
        for words in names
    ]


def _frame_numbers(files: list[Path]) -> list[_Words]:
    return [tuple(w for w in words if isinstance(w, int)) for words in _varying_words(files)]


_KEYS: list[Callable[[list[Path]], Sequence[Hashable]]] = [
    _names,
    lambda files: [file.stem for file in files],
    _varying_words,
    _frame_numbers,
]
