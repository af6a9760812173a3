"""Shrink a failing case one axis at a time, and keep every experiment for the explanation.

Hypothesis's own shrinker works on its choices, not on fields, and runs several hundred cases.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from parity.fuzzing.space import SEED, Axis, Space, Values, key_of
from parity.fuzzing.trials import GROSS, Outcome, Trials
from parity.judging.limits import load_limits


class Experiments:
    """Runs cases to see whether they fail as a given one did, each of them once."""

    def __init__(self, trials: Trials, values: Values, outcome: Outcome) -> None:
        self.trials, self.space, self._like = trials, trials.subject.space, outcome
        self.seen: dict[str, tuple[Values, Outcome]] = {key_of(values): (values, outcome)}
        self.is_unpadded = False
        """Whether the fault is known to need no padding."""
        is_invariant = outcome.status == "breaks"
        self._invariants: Collection[str] = outcome.broken if is_invariant else ()
        rules = (*load_limits(trials.subject.declared.limits), *trials.settings.limits)
        self._loosest = max((max(r.own or 0, r.accumulated or 0) for r in rules), default=0)

    def outcome(self, values: Values) -> Outcome:
        if (key := key_of(values)) not in self.seen:
            outcome = self.trials.screen(values, self._invariants)
            if self._invariants and outcome.status == "differs":
                outcome.status = "breaks" if outcome.broken else "agrees"
            elif outcome.status == "differs" and not self._is_plain(outcome):
                outcome = self.trials.judge(values)
            self.seen[key] = values, outcome
        return self.seen[key][1]

    def fails(self, values: Values) -> bool:
        return bool(values) and self.outcome(values).failed

    def _is_plain(self, outcome: Outcome) -> bool:
        """An error near the limit, or far under the fault's, may be rounding."""
        least = max(5 * self.trials.doubt, min(self._like.error, GROSS) / 5, self._loosest)
        return outcome.error > least


def shrink(experiments: Experiments, values: Values) -> list[Values]:
    """The way from this case to one in which no axis can be made simpler."""
    space, way = experiments.space, [values]

    def attempt(changes: Values) -> bool:
        case = space.changed(way[-1], changes)
        if case and space.rank(case) < space.rank(way[-1]) and experiments.fails(case):
            way.append(case)
            return True
        return False

    def together(axes: list[Axis]) -> None:
        """Most axes do not matter, so many can go to their simplest at once."""
        axes = [axis for axis in axes if axis.rank(way[-1][axis.name])]
        if len(axes) > 1 and not attempt(_simplest(space, axes, way[-1])):
            together(axes[: len(axes) // 2])
            together(axes[len(axes) // 2 :])

    together(space.varying)
    steps = 0
    while steps < len(way):
        steps = len(way)
        for axis in space.varying:
            while any(attempt({axis.name: v}) for v in _simpler(axis, way[-1][axis.name])):
                pass
    attempt({SEED: 0})
    return way


def _simplest(space: Space, axes: list[Axis], values: Values) -> Values:
    names = {axis.name for axis in axes}
    kept = {name: value for name, value in values.items() if name not in names}
    return space.complete(kept, lambda axis, options, settled: options[0]) or values


def _simpler(axis: Axis, value: Any) -> Iterator[Any]:
    rank = axis.rank(value)
    near = range(rank) if rank <= 6 else (0, 1, 2, 3, rank // 2, rank * 3 // 4, rank - 2, rank - 1)
    return (axis.options[place] for place in dict.fromkeys(near))
