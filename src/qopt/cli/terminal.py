"""Print to the terminal. Names come from models, so control characters never get through."""

import json
import os
import sys
from typing import Any

import click


def say(text: str = "", colour: str | None = None, err: bool = False) -> None:
    shown = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
    encoding = (sys.stderr if err else sys.stdout).encoding or "utf-8"
    shown = shown.encode(encoding, "backslashreplace").decode(encoding)
    coloured = colour and not os.environ.get("NO_COLOR")
    click.echo(click.style(shown, fg=colour) if coloured else shown, err=err)


def progress(text: str) -> None:
    if sys.stderr.isatty():
        say(text, "bright_black", err=True)


def say_json(content: dict[str, Any]) -> None:
    click.echo(json.dumps(content, indent=2))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(rows: list[tuple[str, ...]], indent: str = "") -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say(indent + "  ".join(c.ljust(w) for c, w in zip(row, widths, strict=True)).rstrip())
