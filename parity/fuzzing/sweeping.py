"""A few cases that between them have every choice, and both ends of every size."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from parity.fuzzing.space import INPUT, Axis, Space, Values, distinct

_MOST = 8
_NONE = object()


def telling(axis: Axis) -> list[Any]:
    options = list(axis.options)
    if axis.is_size:
        numbers = [option for option in options if type(option) is int]
        ends = [*numbers[:1], *numbers[-1:]]
        options = [*ends, *(option for option in options if type(option) is not int)]
    return [value for value in distinct(options) if value != axis.declared][:_MOST]


def groups(space: Space) -> Iterator[Values]:
    """Changes to the declared case. Kinds stay apart: on one token, most choices show nothing."""
    config = [axis for axis in space.varying if not axis.name.startswith(INPUT)]
    inputs = [axis for axis in space.varying if axis.name.startswith(INPUT)]
    # A switch may leave another field with nothing to do, and one width with nothing to divide.
    switches = [axis for axis in config if type(axis.declared) is bool]
    yield from _side_by_side(space, switches)
    yield from _side_by_side(space, [a for a in config if not a.is_size and a not in switches])
    yield from _side_by_side(space, [axis for axis in config if axis.is_size])
    yield from _side_by_side(space, inputs)


def _side_by_side(space: Space, axes: list[Axis]) -> Iterator[Values]:
    """A value that the rules do not allow beside the others is left to the drawn cases."""
    for row in zip_longest(*map(telling, axes), fillvalue=_NONE):
        changes: Values = {}
        for axis, value in zip(axes, row, strict=True):
            if value is not _NONE and space.changed(space.declared, changes | {axis.name: value}):
                changes[axis.name] = value
        if changes:
            yield changes
