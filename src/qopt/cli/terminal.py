"""Print through rich, which is loaded late so that --help does without it.

Names come from models, so they are never read as markup, and control characters are escaped.
"""

import json
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.text import Text

_WIDEST_PARAGRAPH = 100
_NO_LIMIT = 10**6  # a name or a command must stay in one piece


def _console(err: bool = False, coloured: bool = False) -> "Console":
    from rich.console import Console

    colours: Any = "standard" if coloured else None
    return Console(stderr=err, color_system=colours, width=_NO_LIMIT, height=_NO_LIMIT)


def _text(text: str, colour: str | None = None, keep: str = "\n") -> "Text":
    from rich.text import Text

    shown = "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)
    return Text(shown, colour or "")


def _print(content: "RenderableType", err: bool = False, coloured: bool = False) -> None:
    console = _console(err, coloured)
    with console.capture() as captured:
        console.print(content)
    shown = captured.get().encode(console.encoding, "backslashreplace").decode(console.encoding)
    # click leaves the colours out of a pipe.
    click.echo("\n".join(map(str.rstrip, shown.splitlines())), err=err)


def say(text: str = "", colour: str | None = None, err: bool = False) -> None:
    _print(_text(text, colour), err, coloured=bool(colour))


def warn(*warnings: str) -> None:
    for warning in warnings:
        say(f"warning: {warning}", "yellow", err=True)


def say_error(cause: str, fix: str | None = None) -> None:
    say(f"error: {cause}", "red", err=True)
    if fix:
        say(f"  help: {fix}", err=True)


def say_notes(notes: Iterable[str]) -> None:
    for note in notes:
        paragraph(f"note: {note}", 6)


def say_json(content: dict[str, Any]) -> None:
    click.echo(json.dumps(content, indent=2))


def paragraph(text: str, indent: int, colour: str | None = None) -> None:
    """Wrapped in a terminal only, so that a search of a log finds a whole sentence."""
    width = min(shutil.get_terminal_size().columns, _WIDEST_PARAGRAPH) - indent
    if sys.stdout.isatty() and width > indent:
        lines = _text(text).wrap(_console(), width)
        text = ("\n" + " " * indent).join(line.plain.rstrip() for line in lines)
    say(text, colour)


def table(rows: Sequence[Sequence[str]], indent: int = 0, right: bool = False) -> None:
    """With `right`, the columns after the first are aligned as numbers are."""
    from rich.table import Table

    grid = Table.grid(padding=(0, 2))
    # In rich's Padding, a table with an empty column is measured too small, and names are cut.
    for first, *others in rows:
        grid.add_row(*(_text(cell, keep="") for cell in (" " * indent + first, *others)))
    for column in grid.columns[1:] if right else ():
        column.justify = "right"
    if rows:
        _print(grid)


def heading(text: str) -> None:
    say(f"\n{text}", "bold")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
