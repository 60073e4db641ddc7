"""Make SIGTERM and SIGHUP unwind the program as Ctrl-C does, so that drafts are cleaned up."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Terminated(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


@contextmanager
def terminating_cleanly() -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    # A signal that is ignored, as under nohup, stays so.
    taken = [n for n in _SIGNALS if in_main_thread and signal.getsignal(n) == signal.SIG_DFL]

    def terminate(number: int, _: FrameType | None) -> None:
        # `timeout` sends its signal twice, and the second must not cut the clean-up short.
        for other in taken:
            signal.signal(other, lambda *_: None)
        raise Terminated(number)

    for number in taken:
        signal.signal(number, terminate)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
