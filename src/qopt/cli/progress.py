"""Show on stderr how far long work has come: a bar on a terminal, a line now and then in a log."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from qopt.cli.terminal import say

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def showing_progress() -> Iterator[Callable[[str, int, int | None], None]]:
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True, force_terminal=sys.stderr.isatty())
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(compact=True),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=5,
        speed_estimate_period=math.inf,  # one step may take minutes
        get_time=time.monotonic,
    )
    step, shown = bar.add_task("", visible=False), 0.0
    (task,) = bar.tasks

    def clear() -> None:
        if bar.live.is_started:
            bar.stop()

    def report(what: str, done: int, total: int | None) -> None:
        """With nothing done and no total, `what` is a remark, and stays on the screen."""
        nonlocal shown
        if not done and total is None:
            clear()
            return say(what, "bright_black", err=True)
        if what != task.description or done < task.completed:
            # From -1, so that this call is rich's first sample, and setting up does not count.
            bar.reset(step, completed=-1, description=what, visible=True)
            shown = time.monotonic()
        task.total = total
        bar.update(step, completed=done)
        if console.is_interactive:
            bar.start()
        elif time.monotonic() - shown >= _SECONDS_BETWEEN_LINES:
            shown, left = time.monotonic(), round(task.time_remaining or 0)
            rest = f" of {total:,}, {left // 60}:{left % 60:02} left" if total else ""
            say(f"{what} {done:,}{rest}", err=True)

    try:
        yield report
    finally:
        clear()
