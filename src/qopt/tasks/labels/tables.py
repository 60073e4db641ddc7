"""Labels as a list, with an image's file name and its class or text on each line."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from qopt.errors import QoptError
from qopt.files import read_text
from qopt.tasks.labels.matching import ByName, names_a_file, stem, unlabelled

_MOST_BYTES = 256 << 20
_SEPARATORS = ("\t", ";", ",", "|", " ")
_LABEL_HEADINGS = (
    *("label", "labels", "text", "transcription", "words", "classid", "class", "classname"),
    *("target", "category", "groundtruth", "gt"),
)
Row = tuple[int, list[str]]  # the line's number, and its cells


def read_table(path: Path, images: Sequence[Path]) -> list[str]:
    text, stems = read_text(path, _MOST_BYTES), {stem(image) for image in images}

    def matches(rows: list[Row], column: int) -> tuple[int, int]:
        # A class number may equal a file's stem, so names with a suffix count for more.
        cells = {c[column] for _, c in rows if len(c) > max(column, 1) and stem(c[column]) in stems}
        return sum(map(names_a_file, cells)), len(cells)

    tables = {separator: _rows(text, separator, path, stems) for separator in _SEPARATORS}
    choices = [(separator, column) for separator in tables for column in range(8)]
    separator, column = max(choices, key=lambda choice: matches(tables[choice[0]], choice[1]))
    rows = tables[separator]
    if not matches(rows, column)[1]:
        return _bare_list(path, text, images)

    def is_entry(cells: list[str]) -> bool:
        return len(cells) > column and (names_a_file(cells[column]) or stem(cells[column]) in stems)

    first = next(index for index, (_, cells) in enumerate(rows) if is_entry(cells))
    entries = [row for row in rows[first:] if is_entry(row[1])]
    label = _label_column(path, [cells for _, cells in rows[:first]], entries, column)
    if label is None:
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


def _label_column(path: Path, above: list[list[str]], rows: list[Row], names: int) -> int | None:
    """None where the label is the rest of the line, separators and all."""
    filled = sorted(
        {i for _, cells in rows for i, cell in enumerate(cells) if cell.strip()} - {names}
    )
    for cells in above[::-1]:
        headings = ["".join(filter(str.isalpha, cell.casefold())) for cell in cells]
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


def _bare_list(path: Path, text: str, images: Sequence[Path]) -> list[str]:
    """One label on each line, in the order of the images."""
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    words = (word for line in lines for word in line.replace(",", " ").replace(";", " ").split())
    if len(lines) != len(images) or any(map(names_a_file, words)):
        raise unlabelled(path, images, len(images))
    return lines
