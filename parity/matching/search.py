"""Run the port again and again, with other choices where it goes wrong, until it gets through."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from dataclasses import dataclass, field

from parity.matching.closeness import UNRELATED
from parity.matching.decisions import Overrides
from parity.matching.walk import Course, Mismatch, Walk

_TRIALS = (300, 60, 8)
"""For the first, second and later layers in which no choice makes one kind of tensor right."""
_MOST_COST = 6.0
_WEIGHT_OF_DISTANCE = 3.0
_WEIGHT_OF_COST = 0.04
"""An unlikelier choice that is not exact must be this much closer, for each unit of its cost."""


def search(course: Course) -> Walk:
    """The pass with the best choices. It ended with the port's outputs, or with its exception."""
    walk = _Search(course).run()
    doubted = {decision for _, decisions in walk.progress.doubts for decision in decisions}
    sure = [
        d for d in walk.decisions.made.values() if d not in doubted and d not in walk.progress.open
    ]
    habits = {kind: decision.chosen.kind for decision in sure for kind in decision.kinds[:1]}
    if all(habits.get(d.kinds[0], d.chosen.kind) == d.chosen.kind for d in doubted):
        return walk
    # A sound layer showed what a faulty one before it could not.
    course.habits.update(habits)
    course.conceded.clear()
    return _Search(course).run()


@dataclass(order=True)
class _Trial:
    priority: float
    number: int
    cost: float = field(compare=False)
    changes: Overrides = field(compare=False)
    load: int = field(compare=False)
    """The first load that the changes touch."""


class _Search:
    def __init__(self, course: Course) -> None:
        self._course = course
        self._overrides: Overrides = {}
        self._failures = Counter[str]()
        self._resumes: bool | None = None

    def run(self) -> Walk:
        walk = Walk(self._course, {})
        while walk.mismatch:
            walk = self._mend(walk, walk.mismatch)
        return walk

    def _mend(self, walk: Walk, mismatch: Mismatch) -> Walk:
        """A pass that gets beyond the mismatch. Cheap changes come first, and those that helped."""
        course, place = self._course, mismatch.place
        first = min(decision.load for decision in mismatch.suspects)
        if self._resumes is not False:  # a cell may leave more behind than its result
            again = Walk(course, self._overrides, (walk, first), place).mismatch
            self._resumes = bool(
                again and math.isclose(again.distance, mismatch.distance, rel_tol=1e-3)
            )

        def run(trial: _Trial, target: bool) -> Walk:
            resume = (walk, trial.load) if self._resumes else None
            overrides = {**self._overrides, **trial.changes}
            return Walk(course, overrides, resume, place if target else None)

        best = _Trial(0, 0, 0, {}, first)
        least = math.log(mismatch.distance)
        queue: list[_Trial] = []
        seen = {frozenset(best.changes.items())}

        def branch(parent: _Trial, found: Mismatch, distance: float) -> None:
            for decision in found.suspects:
                for option in decision.others if decision.key not in parent.changes else ():
                    changes = {**parent.changes, decision.key: option.value}
                    extra = max(option.cost - decision.chosen.cost, 0.1)
                    priority = (
                        parent.cost
                        + extra
                        + _WEIGHT_OF_DISTANCE * math.log(distance / mismatch.distance)
                    )
                    if priority < _MOST_COST and frozenset(changes.items()) not in seen:
                        seen.add(frozenset(changes.items()))
                        load = min(
                            decision.load, parent.load if parent.changes else len(walk.loads) - 1
                        )
                        heapq.heappush(
                            queue, _Trial(priority, len(seen), parent.cost + extra, changes, load)
                        )

        branch(best, mismatch, mismatch.distance)
        kind = course.kind_of(place)
        is_proven = kind in course.proven
        for _ in range(_TRIALS[min(self._failures[kind] + is_proven, len(_TRIALS) - 1)]):
            if not queue:
                break
            trial = heapq.heappop(queue)
            tried = run(trial, target=True)
            if tried.passed_target:
                self._overrides = {**self._overrides, **trial.changes}
                return tried
            if found := tried.mismatch:
                distance = found.distance if found.place == place else UNRELATED
                branch(trial, found, distance)
                score = math.log(distance) + _WEIGHT_OF_COST * trial.cost
                if score < least and not is_proven and not self._failures[kind]:
                    best, least = trial, score
        self._failures[kind] += 1
        course.conceded.add(place)
        walk = run(best, target=False)
        self._overrides = {**self._overrides, **best.changes}
        return walk
