"""Memory for recorded activations, and past a budget a temporary file."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import partial
from typing import IO, Any

import numpy as np

from parity.errors import StorageError
from parity.records import Array, Shape

MEMORY = 4 * 10**9
"""The default budget of a comparison, beyond the two models."""
_SHARE = 0.5
"""How much of it the activations get. The rest is for the passes' own tensors."""

_BLOCK = 32 << 20
_MOST_SPARE = 16
_spare: list[Array] = []
"""Blocks kept for the next comparison: touching fresh memory costs more than all the copying."""


class Store:
    """Copies arrays into large blocks, which the system can back with huge pages."""

    def __init__(self, memory: int) -> None:
        self._blocks: list[Array] = []
        self._used = _BLOCK
        self._left = memory * _SHARE
        self._file: IO[bytes] | None = None
        del _spare[int(self._left // _BLOCK) :]

    def keep(self, array: Array) -> Callable[[], Array]:
        """Copy a contiguous array. The result gives that copy, until `release`."""
        is_pooled = 1 << 18 <= array.nbytes <= _BLOCK // 4
        is_full = self._used + array.nbytes > _BLOCK
        cost = _BLOCK * is_full if is_pooled else array.nbytes
        if cost > self._left:
            return self._spill(array)
        self._left -= cost
        if not is_pooled:
            copy = array.copy()
            return lambda: copy
        if is_full:
            self._blocks.append(_spare.pop() if _spare else np.empty(_BLOCK, np.uint8))
            self._used = 0
        # No array object is kept: its few bytes on the heap, left between torch's freed tensors,
        # would stop glibc from reusing them.
        load = partial(np.ndarray, array.shape, array.dtype, self._blocks[-1], self._used)
        self._used += -(-array.nbytes // 64) * 64
        load()[...] = array
        return load

    def release(self) -> None:
        _spare.extend(self._blocks[: _MOST_SPARE - len(_spare)])
        self._blocks.clear()
        self._used = _BLOCK
        if self._file:
            self._file.close()

    def _spill(self, array: Array) -> Callable[[], Array]:
        """The file has no name, so not even a kill leaves it behind."""
        try:
            self._file = file = self._file or tempfile.TemporaryFile(prefix="parity-")  # noqa: SIM115
            start = file.seek(-(-file.seek(0, 2) // 64) * 64)
            file.write(array.reshape(-1).view(np.uint8).data)
            file.flush()
        except OSError as error:
            raise StorageError(
                f"The activations are over the memory budget, and cannot be written to "
                f"{tempfile.gettempdir()}: {error.strerror}. Point TMPDIR at a disk with room, "
                "raise the budget with memory= or --memory, or give a smaller input."
            ) from None
        return partial(_mapped, file, array.dtype, start, array.shape)


def _mapped(file: Any, dtype: Any, start: int, shape: Shape) -> Array:
    """Its pages leave memory when the array is dropped."""
    return np.asarray(np.memmap(file, dtype, "r", start, shape or 1)).reshape(shape)
