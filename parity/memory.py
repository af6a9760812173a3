"""A memory budget, as users write it."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ByteSize, TypeAdapter, ValidationError

from parity.errors import UsageError


def check_memory(memory: object) -> int | None:
    """In bytes. None stays None."""
    if memory is None:
        return None
    try:
        return max(int(TypeAdapter(ByteSize).validate_python(memory)), 1)
    except ValidationError:
        raise UsageError(
            f"{memory!r} is not a memory budget. Give bytes, or a size such as '16GB' or '512MiB'."
        ) from None


@contextmanager
def collector_paused() -> Iterator[None]:
    """Many new records would set off a full collection, which takes a third of a second."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
