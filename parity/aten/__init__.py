"""torch's aten operators on NumPy, under their own names and with their own arguments.

They run a recorded reference's steps where torch is not installed. A recording can name only these.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any

import numpy as np

from parity.aten import elementwise, layers, reductions, resampling, shapes
from parity.records import Array

_OPERATORS: dict[str, Callable[..., Any]] = {
    **elementwise.OPERATORS,
    **layers.OPERATORS,
    **reductions.OPERATORS,
    **resampling.OPERATORS,
    **shapes.OPERATORS,
}
_WITHOUT_EFFECT = frozenset(
    {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "copy", "implicit"}
    | {"cudnn_enable", "cudnn_enabled", "sparse", "sparse_grad", "scale_grad_by_freq", "momentum"}
    | {"padding_idx", "half_to_float", "output_size", "path", "stable", "sorted"}
)
"""Arguments that leave the numbers as they are, once the result has been cast."""


@cache
def _parameters(name: str) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(_OPERATORS[name]).parameters


def supports(name: str, arguments: Collection[str]) -> bool:
    if name not in _OPERATORS:
        return False
    known = _parameters(name)
    is_whole = all(key in arguments or p.default is not p.empty for key, p in known.items())
    return is_whole and all(key in known or key in _WITHOUT_EFFECT for key in arguments)


def compute(name: str, arguments: Mapping[str, Any], part: int | None = None) -> Array:
    """``part`` picks one of several results. Raises NotImplementedError for what is not here."""
    if not supports(name, arguments):
        raise NotImplementedError(name)
    known = _parameters(name)
    with np.errstate(all="ignore"):
        result = _OPERATORS[name](**{k: given for k, given in arguments.items() if k in known})
    return np.asarray(result if part is None else result[part])
