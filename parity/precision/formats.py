"""The two 16-bit formats, on NumPy's float32."""

from __future__ import annotations

import numpy as np

from parity.records import Array

UNITS = {"bfloat16": 2.0**-8, "float16": 2.0**-11}
"""The largest relative error of one rounding, for the coarser format first."""
LARGEST_FLOAT16 = 65504.0
FLOAT16_MASK = -1e4
"""It blocks a score, and several of it can be added without overflow."""

_ROUND_NUMBER_BITS = (1 << 19) - 1


def rounded(array: Array, dtype: str | None) -> Array:
    """Float32 with the numbers that this dtype would hold, rounded to even as the frameworks do."""
    array = np.asarray(array, np.float32)
    if dtype == "float16":
        with np.errstate(over="ignore"):
            return array.astype(np.float16).astype(np.float32)
    if dtype == "bfloat16":
        bits = np.atleast_1d(array).view(np.uint32)
        nearest = (bits + (((bits >> 16) & 1) + np.uint32(0x7FFF))) & np.uint32(0xFFFF0000)
        return np.where(np.isnan(array), array, nearest.view(np.float32).reshape(array.shape))
    return array


def overflows(array: Array, dtype: str) -> bool:
    """Whether finite numbers of the array would become infinite."""
    if dtype != "float16":
        return False
    sizes = np.abs(array)
    return bool(((sizes > LARGEST_FLOAT16) & (sizes < np.inf)).any())


def narrowed(array: Array, dtype: str) -> Array:
    """Like `rounded`, but what would overflow stays as it is, and so do complex numbers."""
    if array.dtype.kind != "f":
        return array
    narrow = rounded(array, dtype)
    return np.where(np.isinf(narrow), array, narrow) if overflows(array, dtype) else narrow


def is_round(array: Array) -> Array:
    """Which elements have so few digits, as 0, 1 and 0.75 do, that no rounding is likely."""
    bits: Array = np.ascontiguousarray(array, np.float32).view(np.uint32)
    return ((bits & _ROUND_NUMBER_BITS) == 0).reshape(np.shape(array))  # type: ignore[no-any-return]


def format_of(array: Array) -> str | None:
    """The coarsest format that holds a sample of these numbers. None if they are all round."""
    sample = np.asarray(array.flat[:: max(array.size // 509, 1)], np.float32)
    sample = sample[np.isfinite(sample) & ~is_round(sample)]
    if not sample.size:
        return None
    return next((name for name in UNITS if (rounded(sample, name) == sample).all()), "float32")


def nudged(table: Array, dtype: str) -> Array:
    """What a table may have held before it was rounded to this dtype."""
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), table.shape)
    return np.where(is_round(table), table, table * (1 + signs * np.float32(0.7 * UNITS[dtype])))
