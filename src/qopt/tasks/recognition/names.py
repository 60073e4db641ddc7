"""The names of a model's classes, or a text model's characters: from its metadata or a file."""

import ast
import csv
import json
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from qopt.errors import QoptError
from qopt.files import read_text
from qopt.graph.core import Graph
from qopt.tasks.head import Head

Names = str | os.PathLike[str] | Sequence[str]
_NUMBERED = re.compile(r'"?(\d+)"?(\s*[:,;=|\t]\s*|\.? +)(\S.*)')
_NAME_HEADING = re.compile(r"\W*((class|display|label)[ _]?)?(name|label)\W*", re.IGNORECASE)
_MOST_HEADINGS = 2  # a title and a header


def metadata(graph: Graph, key: str) -> str:
    return next((entry.value for entry in graph.header.metadata_props if entry.key == key), "")


def stored_names(graph: Graph) -> tuple[str, ...]:
    """PP-OCR stores `character`, a line for each; Ultralytics stores `names`, a Python dict."""
    if characters := metadata(graph, "character"):
        return _lines(characters)
    return _literal(metadata(graph, "names"))


def _literal(text: str) -> tuple[str, ...]:
    try:
        return listed(ast.literal_eval(text))
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return ()


def listed(names: Any) -> tuple[str, ...]:
    """From a list, or a mapping to or from numbers that count from 0; otherwise none."""
    if isinstance(names, dict):
        by_number = {str(key): name for key, name in names.items()}
        if not all(map(str.isdigit, by_number)):
            by_number = {str(number): name for name, number in names.items()}
        names = [by_number.get(str(number)) for number in range(len(names))]
        # ImageNet's index gives each class as [synset, name].
        names = [name[-1] if name and isinstance(name, list) else name for name in names]
    if not isinstance(names, list | tuple) or not all(
        isinstance(n, str | int | float) for n in names
    ):
        return ()
    return tuple(map(str, names))


def read_yaml(path: Path) -> dict[str, Any]:
    """Every value stays text, so that a class called "no" does not become False."""
    import yaml

    try:
        data = yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise QoptError(f"{path} is not valid YAML: {problem}", "fix the file") from None
    return data if isinstance(data, dict) else {"names": data}


def _read_json(path: Path) -> dict[str, Any]:
    """YAML's parser would refuse tabs, and split an escaped emoji in two."""
    try:
        data = json.loads(read_text(path), parse_int=str, parse_float=str)
    except (ValueError, RecursionError) as error:
        raise QoptError(f"{path} is not valid JSON: {error}", "fix the file") from None
    return data if isinstance(data, dict) else {"names": data}


def given_names(names: Names, characters: bool = False) -> tuple[str, ...]:
    """From a sequence, a text file, or the `names` of a YAML or JSON file."""
    if not isinstance(names, str | os.PathLike):
        return tuple(map(str, names))
    path = Path(names)
    if (suffix := path.suffix.lower()) in (".yaml", ".yml", ".json"):
        data = _read_json(path) if suffix == ".json" else read_yaml(path)
        if not (found := listed(data.get("names", data.get("id2label", data)))):
            raise QoptError(
                f"{path} holds no class names, or lacks one",
                "give a list of names, or a name for each number from 0, alone or under `names`",
            )
    elif characters:
        found = tuple(line.strip(" \t") or line[0] for line in _lines(read_text(path)))
    else:
        found = _in_text(read_text(path).strip())
    if not found:
        raise QoptError(f"{path} holds no class names", "write one name on each line")
    return found


def _in_text(text: str) -> tuple[str, ...]:
    """A name on each line, with or without its number; all on one line; or a Python literal."""
    if text.startswith(("{", "[")) and (found := _literal(text)):
        return found
    lines = [line.strip() for line in _lines(text) if line.strip(" \t,;")]
    if len(lines) == 1:
        return tuple(filter(None, map(str.strip, re.split(r"[,;\t]", lines[0]))))
    lines = _in_table(lines) or lines
    return next(filter(None, (_numbered(lines[n:]) for n in range(_MOST_HEADINGS + 1))), (*lines,))


def _in_table(lines: list[str]) -> list[str]:
    """The column that a header calls the names, each after its number if a column has those."""
    for separator in ",;\t":
        rows = [
            row for line in lines if len(row := next(csv.reader([line], delimiter=separator))) > 1
        ]
        for at, header in enumerate(rows[:-2]):
            column = next((n for n, cell in enumerate(header) if _NAME_HEADING.fullmatch(cell)), -1)
            body = rows[at + 1 :]
            if column >= 0 and min(map(len, body)) > column:
                cells = list(zip(*([cell.strip() for cell in row] for row in body), strict=False))
                ids = ([cell.removesuffix(".0") for cell in own] for own in cells)
                numbers = next((own for own in ids if all(map(str.isdigit, own))), [])
                numbered = [f"{n}: {name}" for n, name in zip(numbers, cells[column], strict=False)]
                return numbered if _numbered(numbered) else list(cells[column])
    return []


def _numbered(lines: list[str]) -> tuple[str, ...]:
    """None if the numbers may be part of the names, as in "1 euro" or "20 km/h"."""
    rows = [row for line in lines if (row := _NUMBERED.fullmatch(line))]
    names = {int(row[1]): row[3] for row in rows}
    if len(names) < max(len(lines), 2) or len(set(names.values())) * 2 <= len(names):
        return ()
    first, last = min(names), max(names)
    if first > (rows[0][2].strip(" ") != "") or last >= 2 * len(names):
        return ()
    # A list may leave out the numbers that its data set does not use.
    cells = (names.get(number, str(number)) for number in range(first, last + 1))
    return tuple(next(csv.reader([cell]))[0] if cell[0] == '"' else cell for cell in cells)


def _lines(text: str) -> tuple[str, ...]:
    # Not splitlines or strip: a space or a line separator can be one of the characters.
    return tuple(line for line in text.replace("\r\n", "\n").split("\n") if line)


def with_names(head: Head, names: Sequence[str]) -> Head | None:
    """None if their number does not fit the model's classes."""
    full = list(names)
    if head.background is not None and len(full) < head.classes:
        full.insert(head.background, "" if head.task == "text" else "background")
        if head.task == "text" and len(full) == head.classes - 1:
            full.append(" ")  # PP-OCR leaves the space out of its list
    if head.task == "segmentation" and not head.classes:
        head = replace(head, classes=len(full))
    return replace(head, class_names=tuple(full)) if len(full) == head.classes else None
