"""Labels as a list, with an image's file name and its class or text on each line."""

import csv
import io
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from qopt.errors import QoptError
from qopt.files import read_text
from qopt.tasks.labels.matching import ByName, check_order, names_a_file, stem, unlabelled

_MOST_BYTES = 256 << 20
_SEPARATORS = ("\t", ";", ",", "|", " ")
_LABEL_HEADINGS = (
    *("label", "labels", "text", "transcription", "words", "classid", "class", "classname"),
    *("target", "category", "groundtruth", "gt"),
)
Row = tuple[int, list[str]]  # the line's number, and its cells


def read_list(path: Path) -> str:
    """JSON becomes CSV, from {file: label}, a list of labels, or a record for each file."""
    text = read_text(path, _MOST_BYTES)
    if path.suffix.lower() not in (".json", ".jsonl"):
        return text
    if path.suffix.lower() == ".jsonl":
        text = "[" + ",".join(filter(str.strip, text.split("\n"))) + "]"
    try:
        data = json.loads(text)
        rows: list[Any] = list(data.items() if isinstance(data, dict) else data)
        if rows and isinstance(rows[0], dict):
            rows = [list(rows[0]), *([record.get(key) for key in rows[0]] for record in rows)]
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise QoptError(
            f"{path} is not a list of labels: {error}", 'write it as {"FILE": LABEL, ...}'
        ) from None
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    writer.writerows(row if isinstance(row, list | tuple) else [row] for row in rows)
    return table.getvalue()


def read_table(path: Path, images: Sequence[Path]) -> list[str]:
    text, stems = read_list(path), {stem(image) for image in images}

    def matches(rows: list[Row], column: int) -> tuple[int, int]:
        # A class number may equal a file's stem, so names with a suffix count for more.
        cells = {c[column] for _, c in rows if len(c) > max(column, 1) and stem(c[column]) in stems}
        return sum(map(names_a_file, cells)), len(cells)

    tables = {separator: _rows(text, separator, path, stems) for separator in _SEPARATORS}
    choices = [(separator, column) for separator in tables for column in range(8)]
    separator, column = max(choices, key=lambda choice: matches(tables[choice[0]], choice[1]))
    rows = tables[separator]
    if not matches(rows, column)[1]:
        lines = bare_list(text, len(images))
        if lines is None:
            raise unlabelled(path, images, len(images))
        check_order(path, images)
        return lines

    def is_entry(cells: list[str]) -> bool:
        return len(cells) > column and (names_a_file(cells[column]) or stem(cells[column]) in stems)

    first = next(index for index, (_, cells) in enumerate(rows) if is_entry(cells))
    entries = [row for row in rows[first:] if is_entry(row[1])]
    above = [cells for _, cells in rows[:first]]
    if above and (marked := _one_hot(above[-1], entries, column)):
        pairs = marked
    elif (label := _label_column(path, above, entries, column)) is None:
        pairs = [(cells[0], separator.join(cells[1:])) for _, cells in entries]
    else:
        pairs = [(c[column], c[label] if label < len(c) else "") for _, c in entries]
    return ByName(path, ((name, value.strip()) for name, value in pairs)).each(images)


def _rows(text: str, separator: str, path: Path, stems: set[str]) -> list[Row]:
    """Without empty rows. Quotes are plain text in a list that no spreadsheet wrote."""
    lines = list(enumerate(text.split("\n"), 1))
    if separator == " ":
        rows = [(number, _name_and_rest(line, stems)) for number, line in lines]
    else:
        rows = [(number, line.split(separator)) for number, line in lines]
        if path.suffix.lower() != ".txt" or separator != "\t":
            stream = io.StringIO(text)
            reader = csv.reader(stream, delimiter=separator, skipinitialspace=True, strict=True)
            with suppress(csv.Error):
                rows = [(reader.line_num, cells) for cells in reader]
    return [(number, cells) for number, cells in rows if any(map(str.strip, cells))]


def _name_and_rest(line: str, stems: set[str]) -> list[str]:
    """An image's name may hold spaces, and then ends with its suffix."""
    for word in re.finditer(r"\S+(?=\s+\S)", line):
        if names_a_file(word[0]) and stem(name := line[: word.end()].strip()) in stems:
            return [name, line[word.end() :].lstrip()]
    return line.split(None, 1)


def _one_hot(header: list[str], rows: list[Row], names: int) -> list[tuple[str, str]] | None:
    """For a table with a column for each class, and a single 1 among the 0s of each row."""
    if len(header) < 3 or any(_heading(cell) in _LABEL_HEADINGS for cell in header):
        return None
    pairs = []
    for _, cells in rows:
        marks = [cell.strip().removesuffix(".0") for cell in cells]
        marks[names] = "0"
        if sorted(marks) != ["0"] * (len(header) - 1) + ["1"]:
            return None
        pairs.append((cells[names], header[marks.index("1")]))
    return pairs


def _heading(cell: str) -> str:
    return "".join(filter(str.isalpha, cell.casefold()))


def _label_column(path: Path, above: list[list[str]], rows: list[Row], names: int) -> int | None:
    """None where the label is the rest of the line, separators and all."""
    filled = sorted(
        {i for _, cells in rows for i, cell in enumerate(cells) if cell.strip()} - {names}
    )
    for cells in above[::-1]:
        headings = list(map(_heading, cells))
        known = [headings.index(heading) for heading in _LABEL_HEADINGS if heading in headings]
        known = [column for column in known if column != names]
        if known and len(cells) > 1 and all(len(row) <= len(cells) for _, row in rows):
            return next((column for column in known if column in filled), known[0])
    if len(filled) <= 1:
        return filled[0] if filled else names + 1
    if names == 0 and any(len(cells) == 2 for cells in (*above, *(row for _, row in rows))):
        return None
    raise QoptError(
        f"{path}:{rows[0][0]}: there are {len(filled)} columns beside the file's name",
        "add a header that calls one of them `label`",
    )


def bare_list(text: str, count: int) -> list[str] | None:
    """One label on each line, in the order of the inputs; None if the text is not that."""
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    words = (word for line in lines for word in line.replace(",", " ").replace(";", " ").split())
    return lines if len(lines) == count and not any(map(names_a_file, words)) else None
