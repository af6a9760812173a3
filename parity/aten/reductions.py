"""Operators that work along axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from parity.formulas import axes_of, log_softmax, softmax


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, dim=None, keepdim=False: function(self, axes_of(dim), keepdims=keepdim)


def _wide(array: Any) -> Any:
    """NumPy sums in the array's own precision, and along most axes one element after another."""
    return array.astype(np.float64) if array.dtype == np.float32 else array


def _var(
    self: Any, dim: Any = None, unbiased: bool = True, correction: Any = None, keepdim: bool = False
) -> Any:
    lost = int(unbiased) if correction is None else correction
    return _wide(self).var(axes_of(dim), ddof=lost, keepdims=keepdim)


def _of_variance(result: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def operator(
        self: Any,
        dim: Any = None,
        unbiased: bool = True,
        correction: Any = None,
        keepdim: bool = False,
    ) -> Any:
        mean = _wide(self).mean(axes_of(dim), keepdims=keepdim)
        return result(_var(self, dim, unbiased, correction, keepdim), mean)

    return operator


def _norm(self: Any, order: float, dim: Any, keepdim: bool) -> Any:
    sizes, axes = np.abs(_wide(self)), axes_of(dim)
    if order == np.inf:
        return sizes.max(axes, keepdims=keepdim)
    return (sizes**order).sum(axes, keepdims=keepdim) ** (1 / order)


def _extreme(of_two: Any, place: Any) -> Callable[..., Any]:
    def operator(self: Any, other: Any = None, dim: Any = None, keepdim: bool = False) -> Any:
        if other is not None:
            return of_two(self, other)
        found = of_two.reduce(self, dim, keepdims=keepdim)
        return found if dim is None else (found, place(self, dim, keepdims=keepdim))

    return operator


def _topk(self: Any, k: int | None, dim: int = -1, largest: bool = True) -> Any:
    order = np.argsort(-self if largest else self, dim, kind="stable")
    order = order if k is None else order.take(range(k), dim)
    return np.take_along_axis(self, order, dim), order


OPERATORS: dict[str, Callable[..., Any]] = {
    "mean": _reduction(lambda x, axes, keepdims: _wide(x).mean(axes, keepdims=keepdims)),
    "sum": _reduction(lambda x, axes, keepdims: _wide(x).sum(axes, keepdims=keepdims)),
    "prod": _reduction(np.prod),
    "amax": _reduction(np.amax),
    "amin": _reduction(np.amin),
    "all": _reduction(np.all),
    "any": _reduction(np.any),
    "logsumexp": _reduction(special.logsumexp),
    "var": _var,
    "std": _of_variance(lambda variance, mean: np.sqrt(variance)),
    "var_mean": _of_variance(lambda variance, mean: (variance, mean)),
    "std_mean": _of_variance(lambda variance, mean: (np.sqrt(variance), mean)),
    "norm": lambda self, p=2, dim=None, keepdim=False: _norm(self, p or 2, dim, keepdim),
    "linalg_vector_norm": lambda self, ord, dim, keepdim: _norm(self, ord, dim, keepdim),
    "max": _extreme(np.maximum, np.argmax),
    "min": _extreme(np.minimum, np.argmin),
    "argmax": lambda self, dim=None, keepdim=False: np.argmax(self, dim, keepdims=keepdim),
    "argmin": lambda self, dim=None, keepdim=False: np.argmin(self, dim, keepdims=keepdim),
    "topk": _topk,
    "sort": lambda self, dim=-1, descending=False: _topk(self, None, dim, descending),
    "cumsum": lambda self, dim: np.cumsum(self, dim),
    "softmax": lambda self, dim: softmax(self, dim),
    "log_softmax": lambda self, dim: log_softmax(self, dim),
}
