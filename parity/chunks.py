"""Working on large arrays: a cache's worth at a time, and while the port runs."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

T = TypeVar("T")

CHUNK = 1 << 17
"""Elements worked on at a time: few enough for the processor's cache, enough to outweigh Python."""


def row_chunks(rows: int, width: int = 1) -> list[slice]:
    step = max(1, CHUNK // width)
    return [slice(start, start + step) for start in range(0, rows, step)]


def meanwhile(work: Callable[[], T]) -> Future[T]:
    """Do this while the port runs. MindSpore leaves a core idle often enough to make it cheap."""
    return _worker(os.getpid()).submit(work)


@cache
def _worker(process: int) -> ThreadPoolExecutor:
    """One for each process: a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(1, "parity")
