"""Time a call without pytest, and wait for idle threads to stop spinning."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

Timer = Callable[[Callable[[], object]], Sequence[float]]
"""Takes a call that waits for its device, and returns each round's seconds, if it timed any."""

_NAP = 0.02


def repeating(seconds: float, rounds: int) -> Timer:
    """One warm-up, then at least so many rounds and about so many seconds."""

    def timer(call: Callable[[], object]) -> list[float]:
        call()
        times: list[float] = []
        end = time.perf_counter() + seconds
        while len(times) < rounds or time.perf_counter() < end:
            started = time.perf_counter()
            call()
            times.append(time.perf_counter() - started)
        return times

    return timer


def settle(patience: float = 0.5) -> None:
    """Both frameworks' workers spin for a while after a call, on cores that the other needs."""
    for _ in range(round(patience / _NAP)):
        before = time.process_time()
        time.sleep(_NAP)
        if time.process_time() - before < _NAP / 10:
            return
