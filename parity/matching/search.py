"""Run the port again and again, with other choices where it goes wrong, until it gets through."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from parity.matching.closeness import UNRELATED
from parity.matching.course import Course
from parity.matching.decisions import Key, Overrides
from parity.matching.walk import Mismatch, Walk
from parity.records import Entry

_TRIALS = (400, 40, 4)
"""For the first, second and later layers in which no choice makes one kind of tensor right."""
_MOST_COST = 4.6
_WEIGHT_OF_DISTANCE = 4.0
_WEIGHT_OF_COST = 0.03
"""An unlikelier choice that is not exact must be this much closer, for each unit of its cost."""


def search(course: Course) -> Walk:
    """The pass with the best choices. It ended with the port's outputs, or with its exception."""
    walk = _Search(course).run()
    progress = walk.loader.progress
    doubted = {decision for _, decisions in progress.doubts for decision in decisions}
    unsure = doubted | set(progress.open)
    sure = [decision for decision in walk.loader.decisions.made.values() if decision not in unsure]
    habits = {decision.kinds[0]: decision.chosen.kind for decision in sure}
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
    entries: frozenset[Entry] = field(compare=False)
    load: int = field(compare=False)
    """The first load that the changes touch."""


class _Trials:
    """The changes to try at one mismatch: cheap ones first, and those that add to a good one."""

    def __init__(self, mismatch: Mismatch, loads: int) -> None:
        self._queue: list[_Trial] = []
        self._seen: set[frozenset[tuple[Key, Hashable]]] = set()
        self._first = mismatch.distance
        self._loads = loads
        first = min(decision.load for decision in mismatch.suspects)
        self.nothing = _Trial(0, 0, 0, {}, frozenset(), first)
        self.extend(self.nothing, mismatch, mismatch.distance)

    def __iter__(self) -> Iterator[_Trial]:
        while self._queue:
            yield heapq.heappop(self._queue)

    def extend(self, parent: _Trial, found: Mismatch, distance: float) -> None:
        head_start = _WEIGHT_OF_DISTANCE * math.log(distance / self._first)
        for decision in [d for d in found.suspects if d.key not in parent.changes]:
            # Mistakes about one weight come together; about several, more rarely.
            surcharge = 0.8 * bool(parent.entries and decision.entry not in parent.entries)
            load = min(decision.load, parent.load if parent.changes else self._loads - 1)
            for option in decision.others:
                changes = {**parent.changes, decision.key: option.value}
                cost = parent.cost + max(option.cost - decision.chosen.cost, 0.2) + surcharge
                if cost + head_start < _MOST_COST and frozenset(changes.items()) not in self._seen:
                    self._seen.add(frozenset(changes.items()))
                    entries = parent.entries | {decision.entry}
                    trial = _Trial(cost + head_start, len(self._seen), cost, changes, entries, load)
                    heapq.heappush(self._queue, trial)


class _Search:
    def __init__(self, course: Course) -> None:
        self._course = course
        self._overrides: Overrides = {}
        self._failures = Counter[str]()
        self._resumes = True

    def run(self) -> Walk:
        walk = Walk(self._course, {})
        while walk.mismatch:
            walk = self._mend(walk, walk.mismatch)
        return walk

    def _mend(self, walk: Walk, mismatch: Mismatch) -> Walk:
        """A pass that gets beyond the mismatch."""
        course, place = self._course, mismatch.place
        trials = _Trials(mismatch, len(walk.loader.loads))

        def run(trial: _Trial, is_trial: bool = True) -> Walk:
            resume = (walk, trial.load) if self._resumes else None
            overrides = {**self._overrides, **trial.changes}
            return Walk(course, overrides, resume, place if is_trial else None)

        if self._resumes:  # unless some cell leaves more behind than its result
            again = run(trials.nothing).mismatch
            self._resumes = bool(
                again and math.isclose(again.distance, mismatch.distance, rel_tol=1e-3)
            )
        kind = course.kind_of(place)
        lessons = self._failures[kind] + (kind in course.proven)
        best, least = trials.nothing, math.log(mismatch.distance)
        for trial in islice(trials, _TRIALS[min(lessons, len(_TRIALS) - 1)]):
            tried = run(trial)
            if tried.passed_target:
                self._overrides = {**self._overrides, **trial.changes}
                return tried
            if found := tried.mismatch:
                trials.extend(trial, found, found.distance if found.place == place else UNRELATED)
                score = math.log(found.distance) + _WEIGHT_OF_COST * trial.cost
                if score < least and found.place == place and not lessons:
                    best, least = trial, score
        self._failures[kind] += 1
        course.conceded.add(place)
        beyond = run(best, is_trial=False)
        self._overrides = {**self._overrides, **best.changes}
        return beyond
