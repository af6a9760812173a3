"""A case's numbers, and the layouts that kernels take them in."""

from __future__ import annotations

import zlib

import numpy as np

from parity.attention.cases import AttentionCase
from parity.precision.formats import rounded
from parity.records import Array

_AXES = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (2, 0, 1, 3)}
_EDGE_SCORE = 3.0


def draw(case: AttentionCase) -> list[Array]:
    """Queries, keys, values and, for a backward pass, the output's gradient.

    They are float32 numbers that the dtype holds. Padding holds ordinary numbers, so that a leak
    shows, and sends no gradient back.
    """
    generator = np.random.default_rng(zlib.crc32(case.name.encode()))
    queries = (case.batch, case.heads, case.queries, case.head_size)
    keys = (case.batch, case.key_heads, case.length, case.head_size)
    shapes = [queries, keys, keys] + [queries] * case.backward
    arrays: list[Array] = [generator.standard_normal(shape, np.float32) for shape in shapes]
    if case.phase == "decode":
        _stress_edges(case, *arrays[:2])
    if case.backward:
        arrays[3] *= case.real_queries()[:, None, :, None]
    return [rounded(array, case.dtype) for array in arrays]


def _stress_edges(case: AttentionCase, query: Array, key: Array) -> None:
    """One key too many or too few among thousands would be lost in half precision's rounding."""
    seen = np.broadcast_to(case.allowed()[:, 0, 0], (case.batch, case.length))
    leaders = query[:, :: case.heads // case.key_heads]
    for sample, row in enumerate(seen):
        first, last = np.flatnonzero(row)[[0, -1]]
        edges = [at for at in {first - 1, first, last, last + 1} if 0 <= at < case.length]
        key[sample][:, edges] += _EDGE_SCORE * case.scale * leaders[sample]


def laid_out(array: Array, layout: str) -> Array:
    """From BNSD."""
    moved = array.transpose(_AXES[layout])
    return moved.reshape(*moved.shape[:2], -1) if len(layout) == 3 else moved


def by_head(array: Array, layout: str, head_size: int) -> Array:
    """Back to BNSD."""
    split = array.reshape(*array.shape[:2], -1, head_size)
    return split.transpose(np.argsort(_AXES[layout]))
