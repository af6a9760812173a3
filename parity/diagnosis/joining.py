"""The steps of a value that was cut or joined from recorded ones."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from parity.records import Array, Shape, Value
from parity.steps import Step


def contents_of(values: Iterable[Value]) -> set[int]:
    """Of the recorded values that these are made of."""
    found: set[int] = set()
    for value in values:
        found |= contents_of(value.parts) if value.parts else {value.content}
    return found - {-1}


def assembled(values: Collection[Value], found: Mapping[int, Step]) -> dict[Value, Step]:
    """``found`` has the last step of each recorded content."""
    steps = {value: _assembled(value, found) for value in values}
    return {value: step for value, step in steps.items() if step}


def _assembled(value: Value, found: Mapping[int, Step]) -> Step | None:
    if value.assemble:
        steps = [_assembled(part, found) for part in value.parts]
        parts, assemble = [step for step in steps if step], value.assemble
        if len(parts) < len(steps):
            return None
        whole = Step("assemble", {"parts": parts}, lambda given: assemble(given["parts"]))
        whole.origin = frozenset().union(*(part.origin for part in parts))
        return whole
    step = found.get(value.content)
    if step is None or step.shape == value.shape:
        return step
    return Step("reshape", {"self": step}, partial(_reshaped, value.shape), origin=step.origin)


def _reshaped(shape: Shape, given: dict[str, Any]) -> Array:
    return np.reshape(given["self"], shape)
