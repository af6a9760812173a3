"""Working on large arrays: a cache's worth at a time, and while the port runs."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

CHUNK = 1 << 17
"""Elements worked on at a time: few enough for the processor's cache, enough to outweigh Python."""
_WORTH_SHARING = 3


def row_chunks(rows: int, width: int = 1, size: int = CHUNK) -> list[slice]:
    step = max(1, size // width)
    return [slice(start, start + step) for start in range(0, rows, step)]


def meanwhile[T](work: Callable[[], T]) -> Future[T]:
    """Do this while the port runs. MindSpore leaves a core idle often enough to make it cheap."""
    return _worker(os.getpid()).submit(work)


def shared_out[Part, T](work: Callable[[Part], T], parts: Sequence[Part]) -> list[T]:
    """``map``, with a second thread's help if there are enough parts and it is free in time."""
    if len(parts) < _WORTH_SHARING:
        return list(map(work, parts))
    waiting, results = enumerate(parts), dict[int, T]()

    def take_turns() -> None:
        for number, part in waiting:
            results[number] = work(part)

    helper = meanwhile(take_turns)
    take_turns()
    if not helper.cancel():
        helper.result()
    return [results[number] for number in range(len(parts))]


@cache
def _worker(process: int) -> ThreadPoolExecutor:
    """One for each process: a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(1, "parity")
