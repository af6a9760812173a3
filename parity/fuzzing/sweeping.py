"""A few cases that between them have every choice, and both ends of every size."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from parity.fuzzing.explaining import ignores
from parity.fuzzing.space import INPUT, Axis, Space, Values, distinct, key_of
from parity.fuzzing.trials import GROSS, Outcome, Trials

_MOST = 8
_NONE = object()


@dataclass(frozen=True)
class Fault:
    values: Values
    outcome: Outcome
    axis: Axis | None = None
    """The one that was changed, if one was enough."""
    is_ignored: bool = False

    @property
    def is_apart(self) -> bool:
        """One fault may show along several sizes, which then all have to shrink."""
        return self.is_ignored or bool(self.axis and not self.axis.is_size)


class Sweep:
    """Many values at once, and singly where that fails. It shows the fields that the port ignores,
    and takes the values that a model declines out of the space."""

    def __init__(self, trials: Trials, usual: Outcome, count: Callable[[Outcome], Outcome]) -> None:
        self._trials, self._usual, self._count = trials, usual, count
        self._space = trials.subject.space
        self.notes: list[str] = []

    def run(self) -> list[Fault]:
        space, together = self._space, []
        singly: dict[str, list[Any]] = {}
        for changes in groups(space):
            values = space.changed(space.declared, changes)
            if (outcome := self._glance(values)).status == "agrees":
                self._count(outcome)
                continue
            together += [values] * outcome.failed
            for name, value in changes.items():
                singly.setdefault(name, []).append(value)
        found = (self._singly(space.axes[name], options) for name, options in singly.items())
        if faults := [fault for fault in found if fault]:
            return faults
        judged = (Fault(values, self._count(self._trials.judge(values))) for values in together)
        return next(([fault] for fault in judged if fault.outcome.failed), [])

    def _glance(self, values: Values) -> Outcome:
        """A gross error needs no `compare` until it is reported."""
        outcome = self._trials.screen(values)
        is_slight = outcome.status == "differs" and outcome.error < GROSS
        return self._trials.judge(values) if is_slight else outcome

    def _singly(self, axis: Axis, options: list[Any]) -> Fault | None:
        space, declared = self._space, self._space.declared
        cases = list(filter(None, (space.changed(declared, {axis.name: v}) for v in options)))
        tried = [(case, self._glance(case)) for case in cases]
        ends = (self._inwards(axis, case[axis.name], o) for case, o in tried if o.discarded)
        tried += [(case, self._glance(case)) for case in list(filter(None, ends))]
        alone = [o for case, o in tried if case == declared | {axis.name: case[axis.name]}]
        is_ignored = INPUT not in axis.name and ignores([self._usual, *alone])
        if is_ignored and len(options) < len(telling(axis)):  # the others passed in their groups
            rest = (
                space.changed(declared, {axis.name: v}) for v in telling(axis) if v not in options
            )
            is_ignored = ignores(
                [self._usual, *alone, *map(self._trials.screen, filter(None, rest))]
            )
        fault = None
        for case, outcome in tried:
            if not fault and outcome.failed and not is_ignored and outcome.result is None:
                outcome = self._trials.judge(case)
            if self._count(outcome).failed:
                fault = fault or Fault(case, outcome, axis, is_ignored)
        unfit = [(case[axis.name], outcome) for case, outcome in tried if outcome.discarded]
        self._leave_out(axis, unfit, len(unfit) == len(tried))
        return fault

    def _inwards(self, axis: Axis, end: Any, outcome: Outcome) -> Values:
        """In place of an end that is declined, a case with a size near it that is taken."""
        if not axis.is_size or type(end) is not int or type(axis.declared) is not int:
            return {}
        space, (low, high) = self._space, sorted((end, axis.declared))
        sizes = [n for n in axis.options if type(n) is int and low < n < high]
        sizes.sort(key=lambda size: abs(size - end))
        cases = list(filter(None, (space.changed(space.declared, {axis.name: n}) for n in sizes)))
        place = bisect_left(cases, True, key=lambda case: self._trials.takes(case, outcome))
        return cases[place] if place < len(cases) else {}

    def _leave_out(self, axis: Axis, unfit: list[tuple[Any, Outcome]], are_all: bool) -> None:
        if not unfit:
            return
        values = [value for value, _ in unfit]
        options = [option for option in axis.options if option not in values]
        if are_all and len(unfit) == len(telling(axis)) and axis.declared in axis.options:
            options = [axis.declared]
        self._space.axes[axis.name] = replace(axis, options=options or axis.options)
        if refused := [(value, o.reason) for value, o in unfit if o.status == "refused"]:
            value, reason = refused[0]
            more = f" and {len(refused) - 1} more" * (len(refused) > 1)
            self.notes.append(f"The port refuses {axis.name}={key_of(value)}{more}: {reason}")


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
