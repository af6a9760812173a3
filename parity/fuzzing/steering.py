"""Mend a drawn case that a model declines, by drawing again only the fields that are in its way."""

from __future__ import annotations

import random
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable

from parity.fuzzing.space import SEED, Values, key_of
from parity.fuzzing.trials import Outcome, Trials

_REDRAWS = 3


class Steering:
    def __init__(self, trials: Trials, seed: int) -> None:
        self._trials, self._space, self._rng = trials, trials.subject.space, random.Random(seed)
        self.blamed: Counter[str] = Counter()
        """How often each field was in the way. Those that often were are suspected first."""

    def mended(self, values: Values, outcome: Outcome) -> Values:
        """A case near this one that is taken. It is empty if that leaves only the declared one."""
        space, declared, known = self._space, self._space.declared, dict[str, bool]()

        def is_taken(changes: Values) -> bool:
            case = space.changed(values, changes)
            if (key := key_of(case)) not in known:
                known[key] = bool(case) and self._trials.takes(case, outcome)
            return known[key]

        known[key_of(values)] = False
        changed = [
            axis.name
            for axis in space.varying
            if values[axis.name] != axis.declared and axis.declared in axis.options
        ]
        changed.sort(key=lambda name: -self.blamed[name])
        offending = _fewest(changed, lambda names: is_taken({n: declared[n] for n in names}))
        if not offending:
            return {}
        self.blamed.update(offending)
        redrawn = (
            {name: self._rng.choice(space.axes[name].options) for name in offending}
            for _ in range(_REDRAWS)
        )
        changes = next(filter(is_taken, redrawn), {name: declared[name] for name in offending})
        case = space.changed(values, changes)
        return {} if case | {SEED: declared[SEED]} == declared else case


def _fewest(names: list[str], suffice: Callable[[list[str]], bool]) -> list[str]:
    """Names that suffice together, none to spare, from as early in the list as can be."""
    found: list[str] = []
    while not suffice(found):
        ends = range(1, len(names) + 1)
        is_first = bool(names) and suffice([*found, names[0]])
        last = 0 if is_first else bisect_left(ends, True, key=lambda n: suffice(found + names[:n]))
        if last == len(names):
            return []
        found, names = [*found, names[last]], names[:last]
    return found
