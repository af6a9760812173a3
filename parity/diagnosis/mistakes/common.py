"""Words and walks that several diagnosers need."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from parity.records import Array
from parity.steps import Step

GROSS = 0.05
"""No rounding makes so large an error."""

MOVES = frozenset(
    {"reshape", "transpose", "permute", "contiguous", "clone", "to", "expand", "unsqueeze"}
    | {"squeeze", "flatten", "unflatten", "alias", "detach", "movedim", "mT", "t", "dropout"}
    | {"repeat", "repeat_interleave", "expand_as", "view_as", "reshape_as"}
)
"""Steps that rearrange numbers and change none."""

WAVES = ("cos", "sin", "polar")
SLIDING = tuple(f"{kind}{n}d" for kind in ("conv", "max_pool", "avg_pool") for n in (1, 2, 3))


def last[T](candidates: Iterable[T], most: int = 8) -> list[T]:
    """Those nearest to the wrong tensor. Each one that is tried costs a run of the later steps."""
    return list(candidates)[-most:]


def each(setting: Any, rank: int) -> list[int]:
    """A window's setting for each of its axes."""
    return list(np.broadcast_to(setting, rank).tolist())


def spelt(setting: Any) -> str:
    sides = [setting] if isinstance(setting, str) else np.ravel(setting).tolist()
    return repr(sides[0] if len(set(sides)) == 1 else tuple(sides))


def number(value: float) -> str:
    return f"{value:.4g}"


def ratio(value: float) -> str:
    """As a porter would have written it: 1/8, 1/sqrt(12), sqrt(768)."""
    if not 0 < value < math.inf or abs(value - 1) < 1e-4:
        return number(value)
    whole, sign = (1 / value, "1/") if value < 1 else (value, "")
    if abs(whole - round(whole)) < 2e-4 * whole < 0.05:
        return f"{sign}{round(whole)}"
    if abs(whole**2 - round(whole**2)) < min(4e-4 * whole**2, 0.02):
        return f"{sign}sqrt({round(whole**2)})"
    return number(value)


def scalar(argument: Any) -> float | None:
    """The number that an argument is, if it is one."""
    if isinstance(argument, Step):
        is_one = argument.value.size == 1 and not argument.origin
        return float(argument.value.real.item()) if is_one else None
    is_number = isinstance(argument, int | float) and not isinstance(argument, bool)
    return float(argument) if is_number else None


def with_scalar(step: Step) -> tuple[Step, str, float] | None:
    """For a step on a tensor and a number: the tensor, the number's argument and the number."""
    for tensor, key in (("self", "other"), ("other", "self"), ("self", "exponent")):
        operand, value = step.arguments.get(tensor), scalar(step.arguments.get(key))
        if isinstance(operand, Step) and value is not None and scalar(operand) is None:
            return operand, key, value
    return None


def factor_of(step: Step) -> float | None:
    """By what the step multiplies, if it does only that."""
    found = with_scalar(step) if step.name in ("mul", "div") else None
    if not found or not found[2] or (step.name == "div" and found[1] == "self"):
        return None
    return found[2] if step.name == "mul" else 1 / found[2]


def unmoved(step: Step) -> Step:
    while step.name in MOVES and step.operands:
        step = step.operands[0]
    return step


def is_float(step: Step) -> bool:
    return step.value.dtype.kind in "fc"


def is_positional(step: Step) -> bool:
    """It depends on no token, yet differs from place to place."""
    if step.is_data or step.weight or not is_float(step) or step.value.ndim < 2:
        return False
    array = step.value
    return bool((array != array[..., :1, :]).any() or (array != array[:1]).any())


def close(first: Array, second: Array, within: float = 1e-5) -> bool:
    if first.shape != second.shape:
        return False
    return bool(np.abs(first - second).max(initial=0) <= within * np.abs(second).max(initial=0))


def like(array: Any, step: Step) -> Array:
    """In the step's shape and dtype."""
    return np.broadcast_to(array, step.shape).astype(step.value.dtype)
