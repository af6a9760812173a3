"""Judge a kernel's output and gradients against float64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from parity.attention.cases import AttentionCase
from parity.attention.samples import by_head, laid_out
from parity.precision.formats import UNITS
from parity.records import Array

LIMITS = {"float32": 1e-5, **{dtype: 8 * unit for dtype, unit in UNITS.items()}}
_TIMES_TORCH = 3
_TENSORS = ("output", "queries' gradient", "keys' gradient", "values' gradient")


@dataclass(frozen=True)
class Judgement:
    error: float | None = None
    gradient_error: float | None = None
    limit: float | None = None
    fault: str = ""


def judge(
    found: Sequence[Array],
    exact: Sequence[Array],
    case: AttentionCase,
    layout: str,
    torch_s: Callable[[], Sequence[Array]],
) -> Judgement:
    """Each holds the output, then any gradients; only ``found`` is in the kernel's layout.

    ``torch_s`` gives plain torch's in the case's dtype. That is slow, so only a near miss asks.
    """
    for name, array, truth in zip(_TENSORS, found, exact, strict=False):
        if array.shape != (shape := laid_out(truth, layout).shape):
            return Judgement(fault=f"the {name} has shape {array.shape}, not {shape}")
    errors = _errors([by_head(array, layout, case.head_size) for array in found], exact, case)
    worsts, limit = [float(rows.max()) for rows in errors], LIMITS[case.dtype]
    if case.dtype in UNITS and limit < max(worsts) <= _TIMES_TORCH * limit:
        own = max(float(rows.max()) for rows in _errors(torch_s(), exact, case))
        limit = max(limit, _TIMES_TORCH * min(limit, own))
    wrong = (pair for pair in zip(_TENSORS, errors, strict=False) if pair[1].max() > limit)
    fault = next((_describe(name, rows, limit) for name, rows in wrong), "")
    both = worsts[0], max(worsts[1:], default=np.inf)
    value, gradient = (error if error < np.inf else None for error in both)
    return Judgement(value, gradient, limit, fault)


def _describe(name: str, rows: Array, limit: float) -> str:
    sample, head, position = np.unravel_index(rows.argmax(), rows.shape)
    worst = rows.max()
    how = f"is off by {worst:.1e} (limit {limit:.1e})" if worst < np.inf else "is not finite"
    return (
        f"the {name} {how} in sample {sample}, head {head}, position {position}; "
        f"{(rows > limit).sum()} of {rows.size} rows are wrong"
    )


def _errors(found: Sequence[Array], exact: Sequence[Array], case: AttentionCase) -> list[Array]:
    real = [case.real_queries()[:, None]] * 2 + [case.real_keys()[:, None]] * 2
    # The gradients of a query or key that meets few others cancel, to nothing if it meets one, and
    # their rounding does not. On inputs of size 1, their terms are as large as the same position's
    # output and values' gradient.
    terms = [exact[0]] * 2 + [exact[-1]] * 2
    return list(map(_row_errors, found, exact, terms, real))


def _row_errors(array: Array, truth: Array, uncancelled: Array, judged: Array) -> Array:
    """Each row's L2 error, relative to the largest of three sizes: its own, a typical row's, and
    that of its terms."""
    judged = np.broadcast_to(judged, truth.shape[:-1])
    own, terms = (np.linalg.norm(each, axis=-1) for each in (truth, uncancelled))
    sizes = np.maximum(np.maximum(own, terms), np.sqrt(np.mean(own[judged] ** 2)))
    with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
        errors = np.linalg.norm(array - truth, axis=-1) / sizes
    return np.where(judged, np.where(np.isfinite(errors), errors, np.inf), 0)
