"""Move a large array from a file to a file quickly, with little of it in memory."""

from __future__ import annotations

import math
import mmap
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from parity.chunks import meanwhile
from parity.records import Array, Shape

_SLAB = 1 << 22
"""The fewest elements in a slab. A larger array is cut into `_SLABS`."""
_SLABS = 8
_TILE = (256, 256)
_PADDING = 16
_STAYS_MAPPED = 48 << 20
_WAITING = 24 << 20
"""How many bytes may wait to be written. A larger piece waits alone."""


def mapped(path: Path, start: int, dtype: DTypeLike, shape: Shape) -> Array:
    """Part of a file. Its pages leave memory when the last view of it is dropped."""
    if not (count := math.prod(shape)):
        return np.empty(shape, dtype)
    skip = start % mmap.ALLOCATIONGRANULARITY
    length = skip + count * np.dtype(dtype).itemsize
    with path.open("rb") as file:
        pages = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=start - skip)
    return np.frombuffer(pages, dtype, count, skip).reshape(shape)


def slabs(array: Array) -> Iterator[Array]:
    """The array's values in order, as flat arrays. Where they are cut depends only on its shape."""
    array = np.atleast_1d(array.squeeze())
    if not array.size:
        return
    step = max(1, max(_SLAB, array.size // _SLABS) * len(array) // array.size)
    for start in range(0, len(array), step):
        yield contiguous(array[start : start + step]).reshape(-1)
        _release(array)


def contiguous(array: Array) -> Array:
    if array.flags.c_contiguous:
        return array
    result = np.empty(array.shape, array.dtype)
    copy(array, result)
    return result


def copy(source: Array, target: Array) -> None:
    """``target[...] = source``, which NumPy does up to ten times slower if one is transposed."""
    axes = _fastest_axis(source), _fastest_axis(target)
    if axes[0] == axes[1] or source.shape[axes[0]] * source.shape[axes[1]] < math.prod(_TILE) // 8:
        target[...] = source
        _release(source)
        return
    source, target = (np.moveaxis(array, axes, (-1, -2)) for array in (source, target))
    tops = iter(range(0, source.shape[-2], _TILE[0]))  # two threads take them in turn
    helper = meanwhile(partial(_copy_bands, source, target, tops))
    _copy_bands(source, target, tops)
    if not helper.cancel():
        helper.result()


def _copy_bands(source: Array, target: Array, tops: Iterator[int]) -> None:
    # Rows a power of two apart evict one another from the cache, so each tile is first copied to
    # rows that are not.
    height, width = _TILE
    scratch = np.empty((height, width + _PADDING), source.dtype)
    for top in tops:
        for plane in np.ndindex(source.shape[:-2]):
            for left in range(0, source.shape[-1], width):
                place = (*plane, slice(top, top + height), slice(left, left + width))
                tile = scratch[tuple(map(slice, source[place].shape))]
                tile[...] = source[place]
                target[place] = tile
        _release(source)


def write_all(file: BinaryIO, pieces: Iterable[bytes | Array]) -> None:
    """Write the pieces while the next ones are being made."""
    pending: deque[tuple[Future[int], int]] = deque()
    with ThreadPoolExecutor(1, "parity") as writer:
        for piece in pieces:
            content = memoryview(piece)
            while pending and sum(size for _, size in pending) + content.nbytes > _WAITING:
                pending.popleft()[0].result()
            while pending and pending[0][0].done():
                pending.popleft()[0].result()
            pending.append((writer.submit(file.write, content), content.nbytes))
        for written, _ in pending:
            written.result()


def _fastest_axis(array: Array) -> int:
    """The axis along which neighbours are nearest in memory."""
    long = [axis for axis, length in enumerate(array.shape) if length > 1]
    return min(long, key=lambda axis: abs(array.strides[axis]), default=0)


def _release(array: Array) -> None:
    """Drop the pages of a large `mapped` array from this process. Reading brings them back."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if isinstance(owner, mmap.mmap) and len(owner) > _STAYS_MAPPED and hasattr(owner, "madvise"):
        with memoryview(owner) as view:
            if view.readonly:  # a private writable mapping would lose what was written to it
                owner.madvise(mmap.MADV_DONTNEED)
