"""What a diagnoser is shown, and what it answers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from parity.diagnosis.rows import FewRows
from parity.errors import UsageError
from parity.judging.measure import BLOCKED, measure
from parity.records import Array, Value, Weight
from parity.steps import Changes, Step, rerun

_SAMPLE = 4096
_ROUNDS = 10
_FEWEST_TO_FIT = 6
_CLEARLY = 4
"""A mistake must account for all but this fraction of the error."""


@dataclass(frozen=True)
class Mistake:
    """A way in which the port may differ. It is reported only if it gives the port's numbers."""

    cause: str
    evidence: str
    """What the port does, and what the reference does."""
    fix: str
    changes: Changes
    """The results that these steps of the reference would have under the mistake."""

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) for text in (self.cause, self.evidence, self.fix)):
            raise UsageError("A Mistake's cause, evidence and fix must be text.")
        if not isinstance(self.changes, Mapping) or not all(
            isinstance(s, Step) for s in self.changes
        ):
            raise UsageError("A Mistake's changes must map steps of the scene to arrays.")


@dataclass(eq=False)
class Scene:
    """One wrong tensor of the port, and the reference's steps from the last right ones to it."""

    target: Step
    port: Array
    """The port's tensor, laid out as the target is if it has that size."""
    value: Value
    limit: float
    at_hand: Sequence[tuple[str, Array]] = ()
    """The reference's recent tensors with their names, the latest first."""
    weights: Sequence[tuple[Weight, Weight | None]] = ()
    """The culprit's weights, each with the reference's that has the same numbers."""
    padding: dict[tuple[int, ...], Array] = field(default_factory=dict)
    """By shape, (batch, length): true at padding tokens."""
    scores: Sequence[Array] = ()
    """What the port's softmax took, if the culprit ran one."""
    batch: int = 1
    constants: list[float] = field(default_factory=list)
    """Those that have fitted, here or for the same layer of another block. They are tried first."""
    _found: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def steps(self) -> list[Step]:
        """In their order, ending with the target."""
        return self.target.upstream()

    def named(self, *names: str) -> list[Step]:
        return [step for step in self.steps if step.name in names]

    @cached_property
    def users(self) -> dict[Step, list[Step]]:
        """The steps that take each one's result."""
        users = defaultdict(list)
        for step in self.steps:
            for operand in dict.fromkeys(step.operands):
                users[operand].append(step)
        return users

    def downstream(self, step: Step) -> list[Step]:
        reached = {step: None}
        for later in self.steps:
            if any(operand in reached for operand in later.operands):
                reached[later] = None
        return list(reached)[1:]

    def shared[T](self, find: Callable[[Scene], T]) -> T:
        """What that function finds, worked out once for all diagnosers."""
        if find not in self._found:
            self._found[find] = find(self)
        return self._found[find]  # type: ignore[no-any-return]

    def under(self, changes: Changes, step: Step | None = None) -> Array:
        """The result of the target, or of another step, with these changes."""
        step = step or self.target
        earlier = (other for other in self.steps if other.order <= step.order)
        return rerun(earlier, changes).get(step, step.value)

    @cached_property
    def error(self) -> float:
        same = self.port.shape == self.value.shape
        return measure(self.port, self.value).error if same else math.inf

    @cached_property
    def tolerance(self) -> float:
        """The port's kernels may add their own inexactness to a gross mistake."""
        return min(max(self.limit, min(self.error / 1000, 3e-4)), self.error / _CLEARLY)

    def reproduces(self, changes: Changes, spills: bool = False) -> bool:
        """``spills``: the mistake moves padding, where the two sides may differ, to real tokens."""
        if (result := self._outcome(changes, roughly=True)) is None:
            return False
        residual, hidden = self._residual(result), self.value.hidden
        if not _size(residual) <= 3 * self.tolerance:
            if not spills or (hidden := self._padded_samples) is None:
                return False
            is_padded = np.broadcast_to(hidden, result.shape).flat[self._places]
            if not _size(residual[~is_padded]) <= 3 * self.tolerance:
                return False
        if self._few_rows and (result := self._outcome(changes)) is None:
            return False
        fits = result.shape == self.value.shape
        return self._distance(result, hidden if fits else None) <= self.tolerance

    def _distance(self, result: Array, hidden: Array | None) -> float:
        made = Value(lambda: result, result.shape, self.value.floating, None, 0, -1, hidden=hidden)
        return measure(self.port, made).error

    @cached_property
    def _padded_samples(self) -> Array | None:
        """If the others are wrong too."""
        hidden = self.value.hidden
        if hidden is None or self.port.shape != self.value.shape or self.batch not in hidden.shape:
            return None
        others = tuple(set(range(hidden.ndim)) - {hidden.shape.index(self.batch)})
        padded = np.broadcast_to(hidden.any(others, keepdims=True), hidden.shape)
        is_telling = self._distance(self.value.load(), padded) > _CLEARLY * self.tolerance
        return padded if is_telling else None

    def fit(
        self, changes: Callable[[float], Changes], starts: Iterable[float], log: bool = False
    ) -> float:
        """The constant with which the changes come nearest to the port, or NaN if none is near.

        With ``log`` it is sought among positive numbers, by factors. A round number is preferred.
        """

        def residual(place: float) -> Array:
            result = self._outcome(changes(math.exp(place) if log else place), roughly=True)
            return np.array([np.inf]) if result is None else self._residual(result)

        if len(self._places) < _FEWEST_TO_FIT:
            return math.nan
        for known in (known for known in self.constants if known > 0 or not log):
            if _size(residual(math.log(known) if log else known)) <= self.tolerance / 3:
                return known
        places = dict.fromkeys(math.log(start) if log else start for start in starts)
        tried = sorted(((place, residual(place)) for place in places), key=lambda t: _size(t[1]))
        (place, off), stalls = tried[0], 0
        for _ in range(_ROUNDS):
            if not self.tolerance / 30 < _size(off) < math.inf or stalls > 1:
                break
            nudge = 0.02 * (1 if log else abs(place) or 1)
            slope = (residual(place + nudge) - residual(place - nudge)) / (2 * nudge)
            if not 0 < (steepness := float(np.sum(slope * slope))) < math.inf:
                break
            move = -float(np.sum(slope * off)) / steepness
            if _size(off + move * slope) > 0.97 * _size(off):
                break
            move = float(np.clip(move, -2, 2)) if log else move
            after = residual(place + move)
            stalls += not _size(after) < 0.7 * _size(off)
            if not _size(after) < _size(off):
                break
            place, off = place + move, after
        if not _size(off) <= self.tolerance:
            return math.nan
        best = math.exp(place) if log else place
        for digits in (1, 2, 3, 4):
            short = float(f"{best:.{digits}g}")
            is_near = abs(short - best) <= 0.05 * abs(best) and short != 0
            if is_near and _size(residual(math.log(short) if log else short)) <= 1.5 * _size(off):
                best = short
                break
        self.constants.append(best)
        return best

    def visible(self, array: Array) -> Array:
        """A fixed sample of the judged elements of a tensor of the port's shape."""
        return np.asarray(array.flat[self._places], np.float64)

    @cached_property
    def _places(self) -> Array:
        judged = np.isfinite(self.port)
        if self.value.hidden is not None and self.port.shape == self.value.shape:
            judged &= ~self.value.hidden
        if self._few_rows:
            judged &= self._few_rows[1]
        places = np.flatnonzero(judged)
        if len(places) <= _SAMPLE:
            return places
        return np.sort(np.random.default_rng(0).choice(places, _SAMPLE))

    @cached_property
    def _sample(self) -> tuple[Array, Array, float]:
        sample = self.visible(self.port)
        is_open = sample > BLOCKED
        return sample, is_open, _size(sample[is_open]) or 1.0

    @cached_property
    def _few_rows(self) -> tuple[FewRows, Array] | None:
        return FewRows.of(self.steps) if self.port.shape == self.target.shape else None

    def _outcome(self, changes: Changes, roughly: bool = False) -> Array | None:
        """``roughly``: it need only be right at the sampled elements."""
        under = self._few_rows[0].result if roughly and self._few_rows else self.under
        try:
            result = np.asarray(under(changes), order="C")
        except (RuntimeError, IndexError, ValueError):  # the later steps cannot take it
            return None
        if result.shape != self.port.shape:
            return None
        if self._spared is not None:
            result = np.where(self._spared, self.value.load(), result)
        return result

    @cached_property
    def _spared(self) -> Array | None:
        """The right channels, if the wrong ones are one run, as where each head is a cell."""
        if self.port.shape != self.value.shape or self.port.ndim < 3:
            return None
        gaps = np.abs(self.port - self.value.load())
        gaps = gaps if self.value.hidden is None else np.where(self.value.hidden, 0, gaps)
        worst = gaps.reshape(-1, gaps.shape[-1]).max(0)
        wrong = np.flatnonzero(~(worst <= worst.max() / 1000))
        is_run = 1 < len(wrong) == wrong[-1] - wrong[0] + 1 if len(wrong) else False
        is_head = is_run and len(wrong) < len(worst) and len(worst) % len(wrong) == 0
        return ~np.isin(np.arange(len(worst)), wrong) if is_head else None

    def _residual(self, result: Array) -> Array:
        sample, is_open, scale = self._sample
        ours = self.visible(result)
        return np.where(is_open | (ours > BLOCKED), (ours - sample) / scale, 0)


def _size(residual: Array) -> float:
    size = math.sqrt(np.square(residual).mean()) if residual.size else 0.0
    return size if size < math.inf else math.inf
