"""Judge a kernel's numbers against float64 torch's, beside torch's own at the same dtype."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from parity.operators.records import EXACT, INEXACT, WRONG
from parity.records import Array

_LIMITS = {"float32": (1e-5, 1e-2), "float16": (2**-8, 2**-4), "bfloat16": (2**-5, 2**-2)}
"""Up to the first a kernel is exact enough, and beyond the second it is wrong."""
_TIMES_TORCH = 3


@dataclass(frozen=True)
class Expected:
    """One tensor as torch computes it."""

    exact: Array
    rounded: Array
    """The same in the dtype, where it may have overflowed."""
    own: Array | None
    """Computed in the dtype, if torch can."""
    judged: Array
    unit: float = 1.0
    """Errors in rows smaller than this are relative to it."""


@dataclass(frozen=True)
class Judgement:
    verdict: str
    error: float | None = None
    torch_error: float | None = None
    limit: float | None = None
    detail: str = ""


def judge(found: Sequence[Array], expected: Sequence[Expected], dtype: str) -> Judgement:
    pairs = list(zip(found, expected, strict=True))
    for array, truth in pairs:
        if array.shape != truth.exact.shape:
            return Judgement(WRONG, detail=f"has shape {array.shape}, not {truth.exact.shape}")
    errors = [_errors(array, truth) for array, truth in pairs]
    error = max(float(each.max()) for each in errors)
    owns = [float(_errors(truth.own, truth).max()) for truth in expected if truth.own is not None]
    torch_error = max(owns, default=None)
    floor, ceiling = _LIMITS[dtype]
    limit = max(floor, _TIMES_TORCH * (torch_error or 0))
    strays = [_strays(array, truth) for array, truth in pairs]
    if any(stray.any() for stray in strays):
        verdict = WRONG
    else:
        verdict = EXACT if error <= limit else INEXACT if error <= max(ceiling, limit) else WRONG
    detail = ""
    if verdict != EXACT:
        scores = [np.where(s, np.inf, e) for s, e in zip(strays, errors, strict=True)]
        worst = max(range(len(pairs)), key=lambda index: scores[index].max())
        detail = _describe(found[worst], expected[worst], scores[worst], limit)
    return Judgement(verdict, error, torch_error, limit, detail)


def _errors(array: Array, truth: Expected) -> Array:
    """Each position's error, relative to the largest value in its row."""
    finite = np.isfinite(truth.rounded) & truth.judged
    exact = np.atleast_1d(np.where(finite, truth.exact, 0))
    size = np.maximum(np.abs(exact).max(axis=-1, keepdims=True), truth.unit)
    errors: Array = np.abs(np.where(finite & np.isfinite(array), array, exact) - exact) / size
    return errors


def _strays(array: Array, truth: Expected) -> Array:
    """Where a NaN or an infinity is gained or lost, unless torch does the same in that dtype."""
    strays = truth.judged & _differ_in_kind(array, truth.rounded)
    return np.atleast_1d(
        strays if truth.own is None else strays & _differ_in_kind(array, truth.own)
    )


def _differ_in_kind(one: Array, other: Array) -> Array:
    same = (np.isfinite(one) & np.isfinite(other)) | (np.isnan(one) & np.isnan(other))
    differ: Array = ~(same | (one == other))
    return differ


def _describe(array: Array, truth: Expected, scores: Array, limit: float) -> str:
    place = int(scores.argmax())
    text = f"gives {array.flat[place]:.7g} for {truth.rounded.flat[place]:.7g}"
    rows = scores.reshape(-1, scores.shape[-1]).max(axis=-1)
    return f"{text}; off in {(rows > limit).sum()} of {len(rows)} rows" if len(rows) > 1 else text
