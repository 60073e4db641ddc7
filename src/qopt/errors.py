"""The errors that qopt raises on purpose."""

import difflib
from collections.abc import Iterable, Sequence


class QoptError(Exception):
    """Bad input. The message names the cause, and `help` the fix."""

    def __init__(self, message: str, help: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.help = help

    def __str__(self) -> str:
        return f"{self.message}\n  help: {self.help}" if self.help else self.message


def unknown_name(kind: str, name: str, known: Iterable[str], hint: str = "") -> QoptError:
    """The error for a mistyped name, with the nearest right one or else the choices."""
    choices = sorted(set(known))
    by_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(name.lower(), by_case, n=1)
    if close:
        fix = f"did you mean {by_case[close[0]]!r}?"
    elif choices and len(choices) <= 12:
        fix = "choose from " + ", ".join(choices)
    else:
        fix = ""
    return QoptError(f"unknown {kind} {name!r}", " ".join(filter(None, [fix, hint])) or None)


def some_names(names: Sequence[str], most: int = 5) -> str:
    """For a message: the first few, quoted, and how many more there are."""
    more = len(names) - most
    return ", ".join(map(repr, names[:most])) + (f" and {more:,} more" if more > 0 else "")
