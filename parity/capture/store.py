"""Memory for recorded activations."""

from collections.abc import Callable
from functools import partial

import numpy as np

from parity.records import Array

_BLOCK = 32 << 20
_MOST_SPARE = 16
_spare: list[Array] = []
"""Blocks kept for the next comparison: touching fresh memory costs more than all the copying."""


class Store:
    """Copies arrays into large blocks, which the system can back with huge pages."""

    def __init__(self) -> None:
        self._blocks: list[Array] = []
        self._used = _BLOCK

    def keep(self, array: Array) -> Callable[[], Array]:
        """Copy an array. The result gives that copy, until `release`."""
        if not 1 << 18 <= array.nbytes <= _BLOCK // 4:
            copy = array.copy()
            return lambda: copy
        if self._used + array.nbytes > _BLOCK:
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
