"""A few fixed elements of a tensor, by which it is recognised without reading all of it."""

from functools import lru_cache

import numpy as np

from parity.chunks import row_chunks
from parity.records import Array

PROBES = 64
_FEW_BYTES = 1 << 16
_FRACTIONS = np.sort(np.random.default_rng(0).random(PROBES))


@lru_cache(maxsize=4096)
def probe_indices(size: int) -> Array:
    return np.asarray(_FRACTIONS * size, np.intp)


def signature(array: Array) -> bytes:
    """Equal for equal arrays, and seldom otherwise."""
    return array.take(probe_indices(array.size)).tobytes()


def identical(first: Array, second: Array) -> bool:
    """Whether two contiguous arrays hold the same bits, NaNs included."""
    if first.dtype != second.dtype or first.size != second.size:
        return False
    if first.nbytes <= _FEW_BYTES:
        return first.tobytes() == second.tobytes()
    word = np.uint64 if first.nbytes % 8 == 0 else np.uint8
    ours, theirs = first.reshape(-1).view(word), second.reshape(-1).view(word)
    return all((ours[part] == theirs[part]).all() for part in row_chunks(ours.size))
