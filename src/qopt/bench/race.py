"""Time calls against each other on a machine whose speed changes from moment to moment."""

import math
import time
from collections.abc import Callable, Sequence

_BURST_SECONDS = 0.012  # of each call's time in a round
_BURSTS_ON_ONE_THREAD = 3


class Race:
    """Calls take turns, so that all meet the same conditions. `best` has their shortest times."""

    def __init__(self, calls: Sequence[Callable[[], object]], threads: int) -> None:
        self._calls, self._threaded = calls, threads > 1
        self.best = [math.inf] * len(calls)

    def run_round(self) -> None:
        # Short turns are the fairest, but with threads each costs a wait for the last one's.
        turns = 1 if self._threaded else _BURSTS_ON_ONE_THREAD
        for turn in range(turns):
            for index in range(len(self._calls)):
                if turn == 0 or self.best[index] < _BURST_SECONDS:
                    self._burst(index, _BURST_SECONDS / turns)

    def _burst(self, index: int, seconds: float) -> None:
        call, repeats = self._calls[index], 0
        began = now = time.perf_counter()
        # The first calls find the caches cold, which matters little if they are slow.
        while now - began < seconds or (repeats < 3 and now - began < 3 * _BURST_SECONDS):
            before = now
            call()
            now, repeats = time.perf_counter(), repeats + 1
            self.best[index] = min(self.best[index], now - before)
        if self._threaded:
            _wait_until_idle()


def _wait_until_idle() -> None:
    """A runtime's workers spin for a while after a call, and would slow the next runtime."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.005)
        if time.process_time() - used < 0.001:
            return
