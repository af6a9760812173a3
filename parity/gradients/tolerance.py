"""When a gradient counts as right."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from parity.capture.probes import identical
from parity.gradients.flows import Flows
from parity.judging.limits import LimitTable
from parity.judging.measure import exact, measure
from parity.records import Array, Node, Value
from parity.result import Bound, Measurement

OWN, ACCUMULATED = Bound(1e-4), Bound(1e-3)

_OF_TERMS = 0.1
"""A sum is as exact as its terms are, to this share of the limit, however small it comes out."""
_OF_NOISE = 10
_OF_LARGEST = 1e-6
"""Of the largest gradient in the model: what may stand where the reference's is exactly 0."""
_CANCELS = "Its terms cancel, and leave their rounding."
_SENSITIVE = "The reference's own gradient moves about as far when its last bits are changed."


@dataclass(eq=False)
class Due:
    """A gradient of the reference that the port must have."""

    flows: Flows
    make: Callable[[Flows], Array]
    """Builds it from any backward pass of the reference."""
    terms: Callable[[], float] | None = None
    """For a sum over positions, how large it would be if nothing cancelled."""
    met: Measurement | None = field(default=None, repr=False)

    @cached_property
    def value(self) -> Value:
        return Value.of(np.asarray(self.make(self.flows), np.float32, order="C"))

    def measure(self, found: Array) -> Measurement:
        if self.met and identical(found, self.value.load()):  # a cell has only handed it on
            return exact(self.met)
        measured = measure(found, self.value)
        if not measured.scale and measured.max_abs:  # beside 0, nothing is small
            measured = replace(measured, error=max(measured.error, 1.0))
        self.met = self.met if measured.non_finite else measured
        return measured


@dataclass(frozen=True)
class Reading:
    due: Due
    measurement: Measurement
    limit: Bound
    found: Array | None = None
    """The port's gradient, if it is wrong."""
    is_void: bool = False
    """The reference's is 0, or what rounding has left of 0."""

    @property
    def is_wrong(self) -> bool:
        return self.found is not None

    @property
    def gap(self) -> float:
        """The length of the error, if it is wrong."""
        return 0.0 if self.found is None else length(self.found - self.due.value.load())

    @property
    def excess(self) -> float:
        return self.limit.judged(self.measurement) / (self.limit.value or 1e-300)


class Tolerance:
    def __init__(self, rules: LimitTable, accumulated: bool = False) -> None:
        self._rules, self._accumulated = rules, accumulated
        self._usual = ACCUMULATED if accumulated else OWN
        self.shaken: Flows | None = None
        """The reference's backward pass with other rounding, once that has been needed."""

    def limit(self, node: Node | None, found: Measurement | None = None) -> Bound:
        """A rule that was written for the forward pass never tightens the gradients' limit."""
        rule = (self._rules.accumulated if self._accumulated else self._rules.own)(node)
        if rule.absolute:
            return rule if found and rule.admits(found) else self._usual
        return rule if rule.value > self._usual.value else self._usual

    def read(self, due: Due, found: Array, node: Node | None) -> Reading:
        found = np.asarray(found, np.float32, order="C")
        measured = due.measure(found)
        limit = self.limit(node, measured)
        if limit.admits(measured):
            return Reading(due, measured, limit, is_void=not measured.scale)
        floor = (
            Bound(_OF_TERMS * self._usual.value * due.terms(), True, _CANCELS)
            if due.terms
            else None
        )
        cancels = bool(floor and measured.scale <= floor.value)
        if not (floor and floor.admits(measured)):
            floor = self._noise(due, found, measured)
        if floor and floor.admits(measured):
            return Reading(due, measured, floor, is_void=measured.scale <= floor.value)
        return Reading(due, measured, limit, found.copy(), is_void=cancels)

    def _noise(self, due: Due, found: Array, measured: Measurement) -> Bound | None:
        if not self.shaken or measured.non_finite:
            return None
        wanted = due.value.load()
        noise = np.nan_to_num(due.make(self.shaken) - wanted, posinf=0, neginf=0)
        if not measured.scale and not noise.any():
            return Bound(_OF_LARGEST * self._largest, True, _CANCELS)
        # One element that the reference moves far, at a kink, excuses no error in all the others.
        if length(found - wanted) > _OF_NOISE * length(noise):
            return None
        return Bound(_OF_NOISE * float(np.abs(noise).max()), True, _SENSITIVE)

    @cached_property
    def _largest(self) -> float:
        assert self.shaken
        shares = (share for group in self.shaken.shares.values() for _, share in group)
        return max((_peak(share) for share in shares), default=0.0)


def length(array: Array) -> float:
    return float(np.sqrt(np.square(array, dtype=np.float64).sum()))


def _peak(array: Array) -> float:
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))
