"""The ways in which a weight of one shape can become one of another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from operator import mul

from parity.migration.operations import Reshape, Squeeze, Step, Transpose, Unsqueeze
from parity.records import Shape


@dataclass(frozen=True)
class Fit:
    order: str
    """What happens to the axes: ``kept``, ``transposed``, or another order's name."""
    steps: tuple[Step, ...]
    reshaped: bool


@lru_cache(maxsize=1 << 12)
def squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def regroups(first: Shape, second: Shape) -> bool:
    """Whether one shape comes from the other by merging neighbouring axes."""
    ours, theirs = ({1, *accumulate(shape, mul)} for shape in (first, second))
    return max(ours) == max(theirs) and (ours <= theirs or theirs <= ours)


@lru_cache(maxsize=1 << 12)
def fits(have: Shape, want: Shape) -> tuple[Fit, ...]:
    if math.prod(have) != math.prod(want):
        return ()
    old, new = squeezed(have), squeezed(want)
    rest = tuple(range(2, len(old)))
    orders = {"kept": tuple(range(len(old)))}
    if len(old) > 1:
        orders["transposed"] = (*rest, 1, 0)
    if len(old) > 2:
        orders |= {"channels last": (0, *rest, 1), "outputs last": (1, *rest, 0)}
        orders["stack transposed"] = (*range(len(old) - 2), len(old) - 1, len(old) - 2)
    found: dict[tuple[int, ...], Fit] = {}
    for name, axes in orders.items():
        moved = tuple(old[axis] for axis in axes)
        if moved != new and (len(old) == len(new) or not regroups(moved, new)):
            continue
        steps: list[Step] = [*_unit_axes(Squeeze, have)]
        if name != "kept":
            steps.append(Transpose(axes if len(axes) > 2 else None))
        steps += _unit_axes(Unsqueeze, want) if moved == new else [Reshape(moved, want)]
        if name == "kept" and (have == want or moved != new):
            steps = [] if have == want else [Reshape(have, want)]
        found.setdefault(axes, Fit(name, tuple(steps), moved != new))
    return tuple(found.values())


def _unit_axes(step: type[Squeeze | Unsqueeze], shape: Shape) -> list[Step]:
    axes = tuple(axis for axis, length in enumerate(shape) if length == 1)
    return [step(axes)] if axes else []
