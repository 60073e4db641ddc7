"""Show on stderr how far long work has come."""

import sys
import time

import click

from qopt.cli.terminal import say

_SECONDS_BETWEEN = {True: 0.2, False: 10}


class Progress:
    """One line that is redrawn on a terminal, and a line now and then in a log."""

    def __init__(self) -> None:
        self._redraws = sys.stderr.isatty()
        self._what, self._first_done = "", 0
        self._first = self._shown = 0.0

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._clear()

    def __call__(self, what: str, done: int, total: int | None) -> None:
        """With nothing done and no total, `what` is a remark, and stays on the screen."""
        now = time.monotonic()
        if not done and total is None:
            self._clear()
            say(what, "bright_black", err=True)
        elif what != self._what or done <= self._first_done:
            # The time before the first step went into setting up.
            self._what, self._first_done, self._first, self._shown = what, done, now, now
        elif now - self._shown >= _SECONDS_BETWEEN[self._redraws]:
            self._shown, text = now, f"{what} {done:,}"
            if total:
                left = round((now - self._first) / (done - self._first_done) * (total - done))
                text += f" of {total:,}, {left // 60}:{left % 60:02} left"
            click.echo(f"\r{text}\x1b[K" if self._redraws else text, err=True, nl=not self._redraws)

    def _clear(self) -> None:
        if self._redraws:
            click.echo("\r\x1b[K", err=True, nl=False)
