"""Run the port again and again, with other choices where it goes wrong, until it gets through."""

from __future__ import annotations

import heapq
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from parity.matching.course import Course
from parity.matching.decisions import Key, Overrides
from parity.matching.uses import union
from parity.matching.walk import Mismatch, Walk
from parity.records import Entry

_PATIENCE = (150, 30, 4)
"""Trials without a gain: in the first, second and later layers where one kind of place is wrong."""
_MANY_FAULTS = 6
_CLEARLY_BETTER = 0.5
"""What it takes to go against an earlier layer without being exact."""
_MOST_COST = 4.6
_WEIGHT_OF_WRONGNESS = 4.0
_WEIGHT_OF_LANDMARK = 0.12
_WEIGHT_OF_COST = 0.06
"""By chance, one of many wrong choices is a little closer, and the more so the farther all are."""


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
    again = _Search(course).run()
    is_worse = len(again.loader.progress.landmarks) < len(progress.landmarks)
    return walk if is_worse or len(again.loader.progress.doubts) > len(progress.doubts) else again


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
        self._first = mismatch
        self._loads = loads
        first = min(decision.load for decision in mismatch.suspects)
        self.nothing = _Trial(0, 0, 0, {}, frozenset(), first)
        self.extend(self.nothing, mismatch)

    def __iter__(self) -> Iterator[_Trial]:
        while self._queue:
            yield heapq.heappop(self._queue)

    def wrongness(self, found: Mismatch) -> float:
        """Against the first mismatch: negative if the port came closer, or got further."""
        first = self._first
        gained = len(found.landmarks) - len(first.landmarks)
        return math.log(found.distance / first.distance) - _WEIGHT_OF_LANDMARK * max(gained, -4)

    def extend(self, parent: _Trial, found: Mismatch) -> None:
        right = union(landmark.upstream for landmark in found.landmarks)
        suspects = list(found.suspects)
        if found.place == self._first.place:
            head_start = _WEIGHT_OF_WRONGNESS * self.wrongness(found)
        else:  # a change took a weight that a later cell had, which must now choose again
            head_start, suspects = 0, [d for d in suspects if d.load > parent.load]
        if any(landmark.scored for landmark in found.landmarks - self._first.landmarks):
            # The scores are right now. What was waiting to be tried would undo that.
            self._queue = [t for t in self._queue if t.priority < head_start + _MOST_COST]
            heapq.heapify(self._queue)
        # What comes after the first wrong tensor may well be right.
        doubtful = sorted({d.load for d in suspects if d.uses & ~right})
        for decision in suspects:
            wait = min(0.3 * max(bisect_left(doubtful, decision.load) - 2, 0), 2) * bool(right)
            # Mistakes about one weight come together; about several, more rarely.
            surcharge = 0.8 * bool(parent.entries and decision.entry not in parent.entries)
            load = min(decision.load, parent.load if parent.changes else self._loads - 1)
            for option in decision.others:
                changes = {**parent.changes, decision.key: option.value}
                cost = parent.cost + max(option.cost - decision.chosen.cost, 0.2) + surcharge
                priority = cost + head_start + wait
                if priority < _MOST_COST and frozenset(changes.items()) not in self._seen:
                    self._seen.add(frozenset(changes.items()))
                    entries = parent.entries | {decision.entry}
                    trial = _Trial(priority, len(self._seen), cost, changes, entries, load)
                    heapq.heappush(self._queue, trial)


class _Search:
    def __init__(self, course: Course) -> None:
        self._course = course
        self._overrides: Overrides = {}
        self._failures = Counter[str]()
        self._resumes = True
        self._conceded_at = Counter[int]()
        """By the number of landmarks so far. After a wrong length, no more of them come."""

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
            tried = Walk(course, overrides, resume, place if is_trial else None)
            if resume and tried.error:  # it may have missed what a replayed call would have done
                self._resumes = False
                return run(trial, is_trial)
            return tried

        if self._resumes:  # unless some cell leaves more behind than its result
            again = run(trials.nothing).mismatch
            self._resumes &= bool(
                again and math.isclose(again.distance, mismatch.distance, rel_tol=1e-3)
            )
        kind = course.kind_of(place)
        lessons = self._failures[kind] + (kind in course.proven)
        lost = max(self._conceded_at[len(mismatch.landmarks)] - 1, 0)
        patience = _PATIENCE[min(lessons + lost + len(self._failures) // _MANY_FAULTS, 2)]
        best, least = trials.nothing, -_CLEARLY_BETTER * bool(lessons)
        end = patience
        for count, trial in enumerate(trials):
            if count >= end:
                break
            tried = run(trial)
            if tried.passed_target:
                self._overrides = {**self._overrides, **trial.changes}
                return tried
            if found := tried.mismatch:
                trials.extend(trial, found)
                doubt = _WEIGHT_OF_COST * max(found.distance, 0.5) * trial.cost
                score = trials.wrongness(found) + doubt
                if score < least and found.place == place:
                    end = count + patience if score < least - _WEIGHT_OF_LANDMARK else end
                    best, least = trial, score
        self._failures[kind] += 1
        self._conceded_at[len(mismatch.landmarks)] += 1
        course.conceded.add(place)
        beyond = run(best, is_trial=False)
        self._overrides = {**self._overrides, **best.changes}
        return beyond
