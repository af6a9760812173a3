"""Memory for recorded activations."""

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
        self._free: Array = np.empty(0, np.uint8)

    def keep(self, array: Array) -> Array:
        """A copy of a contiguous array, valid until `release`."""
        if not 1 << 18 <= array.nbytes <= _BLOCK // 4:
            return array.copy()
        if array.nbytes > self._free.size:
            self._free = _spare.pop() if _spare else np.empty(_BLOCK, np.uint8)
            self._blocks.append(self._free)
        kept = self._free[: array.nbytes].view(array.dtype).reshape(array.shape)
        self._free = self._free[-(-array.nbytes // 64) * 64 :]
        kept[...] = array
        return kept

    def release(self) -> None:
        _spare.extend(self._blocks[: _MOST_SPARE - len(_spare)])
        self._blocks.clear()
        self._free = np.empty(0, np.uint8)
