"""Judge a kernel's output and gradients against float64."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from parity.attention.cases import AttentionCase
from parity.attention.samples import by_head, laid_out
from parity.precision.formats import UNITS
from parity.records import Array

LIMITS = {"float32": 1e-5, **{dtype: 8 * unit for dtype, unit in UNITS.items()}}
_TENSORS = ("output", "queries' gradient", "keys' gradient", "values' gradient")


@dataclass(frozen=True)
class Judgement:
    error: float | None = None
    gradient_error: float | None = None
    fault: str = ""


def judge(
    found: Sequence[Array], exact: Sequence[Array], case: AttentionCase, layout: str
) -> Judgement:
    """Both hold the output, then any gradients. ``exact`` is in BNSD."""
    errors, faults, limit = [], [], LIMITS[case.dtype]
    real = [case.real_queries()] * 2 + [case.real_keys()] * 2
    # The gradients of a query or key that meets few others cancel, to nothing if it meets one, and
    # their rounding does not. On inputs of size 1, their terms are as large as the same position's
    # output and values' gradient.
    terms = [exact[0]] * 2 + [exact[-1]] * 2
    for name, array, truth, size, judged in zip(_TENSORS, found, exact, terms, real, strict=False):
        if array.shape != (shape := laid_out(truth, layout).shape):
            return Judgement(fault=f"the {name} has shape {array.shape}, not {shape}")
        rows = _row_errors(by_head(array, layout, case.head_size), truth, size, judged[:, None])
        errors.append(worst := float(rows.max()))
        if worst > limit:
            sample, head, position = np.unravel_index(rows.argmax(), rows.shape)
            how = (
                f"is off by {worst:.1e} (limit {limit:.1e})" if worst < np.inf else "is not finite"
            )
            faults.append(
                f"the {name} {how} in sample {sample}, head {head}, position {position}; "
                f"{(rows > limit).sum()} of {judged.sum() * rows.shape[1]} rows are wrong"
            )
    worsts = errors[0], max(errors[1:], default=np.inf)
    value, gradient = (error if error < np.inf else None for error in worsts)
    return Judgement(value, gradient, faults[0] if faults else "")


def _row_errors(array: Array, truth: Array, uncancelled: Array, judged: Array) -> Array:
    """Each row's L2 error, relative to the largest of three sizes: its own, a typical row's, and
    that of its terms."""
    judged = np.broadcast_to(judged, truth.shape[:-1])
    own, terms = (np.linalg.norm(each, axis=-1) for each in (truth, uncancelled))
    sizes = np.maximum(np.maximum(own, terms), np.sqrt(np.mean(own[judged] ** 2)))
    with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
        errors = np.linalg.norm(array - truth, axis=-1) / sizes
    return np.where(judged, np.where(np.isfinite(errors), errors, np.inf), 0)
