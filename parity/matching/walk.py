"""One pass of the port, on weights that are chosen as it goes.

A weighted cell's input must be a tensor of the reference's. If it is not, the pass stops there, so
that the choices upstream can be made otherwise. If none does better, the port's code is at fault:
the cell then gets the reference's tensor, and the fault spoils nothing further on.
"""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parity.errors import ModelError
from parity.frameworks.adapter import Arguments, Replay
from parity.frameworks.stand_ins import operators, stand_ins
from parity.matching.checks import Check
from parity.matching.course import Course, Place
from parity.matching.decisions import Decision, Overrides
from parity.matching.loader import Load, Loader, Reader
from parity.matching.roles import is_matrix
from parity.matching.uses import Landmark
from parity.migration.sources import Source
from parity.records import Array, Entry, Node

_PLAIN = (bool, int, float, str, slice, type(None))


@dataclass
class _Frame:
    node: Node
    index: int
    check: Check | None = None
    is_pure: bool = False
    """Its result is all that it does: it sets no attribute, and could change no argument."""
    attributes: tuple[Any, ...] = ()
    end: int = 0
    result: Any = None


@dataclass(frozen=True)
class Mismatch:
    place: Place
    distance: float
    suspects: tuple[Decision, ...]
    landmarks: frozenset[Landmark]


class _Stop(BaseException):
    """Passes through the port's own handlers."""


class Walk:
    def __init__(
        self,
        course: Course,
        overrides: Overrides,
        resume: tuple[Walk, int] | None = None,
        target: Place | None = None,
    ) -> None:
        """Run the port until a tensor is wrong.

        ``resume`` is an earlier pass and how many of its loads stand: what it did until then is not
        computed again. With a ``target`` this is a trial, which must be right at that place.
        """
        self._course, self._target = course, target
        self.loader: Loader = Loader(course, overrides)
        self.mismatch: Mismatch | None = None
        self.error: ModelError | None = None
        self._frames: list[_Frame] = []
        self._old: list[_Frame] = resume[0]._frames if resume else []
        self._restart: Load | None = resume and self.loader.resume(resume[0].loader, resume[1])
        self._stack: list[_Frame] = []
        self._calls = Counter[Node]()
        port, listening = course.port, operators(self._notice)
        with suppress(_Stop), np.errstate(all="ignore"):
            try:
                with stand_ins(port, self._supply), listening:
                    result = port.run(course.feed.for_model(port), self)
            except ModelError as error:
                self.error = error
            else:
                check = course.checker.outputs(result, self.loader.progress.taken)
                self._judge((None, 0), check, is_decisive=True)
        self._old = []

    @property
    def passed_target(self) -> bool:
        return self._target is None

    def sources(self) -> dict[Entry, Source]:
        """In the order in which the port read its weights."""
        return {entry: load.source for entry, load in self.loader.loads.items()}

    def distances(self) -> dict[Entry, float]:
        """For each weight, how wrong the first tensor was that was checked after it was read."""
        entries, found = list(self.loader.loads), dict[Entry, float]()
        for count, distance in self.loader.progress.checked:
            found |= dict.fromkeys(entries[len(found) : count], distance)
        return found

    def enter(self, node: Node, arguments: Arguments) -> Arguments | Replay:
        frame = _Frame(node, len(self._frames))
        if self._restart:
            if frame.index >= len(self._old) or (old := self._old[frame.index]).node is not node:
                raise _Stop  # the port does not repeat itself
            if old.is_pure and old.end and old.index not in self._restart.stack:
                self._frames += self._old[old.index : old.end]
                self._calls.update(past.node for past in self._frames[old.index :])
                return Replay(old.result)
            frame.check = old.check
        self._frames.append(frame)
        self._stack.append(frame)
        self._calls[node] += 1
        frame.is_pure = all(map(self._is_inert, arguments.values()))
        frame.attributes = self._attributes(node)
        if not self._restart and self._course.held[node] and not node.weighted_below:
            free, again = self.loader.candidates(node)
            candidates = free + [(0.0, bundle) for bundle in again]
            frame.check = self._course.checker.inputs(node, arguments, candidates)
            # Past a norm, queries and keys can still turn out to be each other.
            is_decisive = any(map(is_matrix, self._course.held[node]))
            self._judge((node, self._calls[node]), frame.check, is_decisive)
            self.loader.take(again, is_reached=True)
        return frame.check.corrected(arguments, self._course.port) if frame.check else arguments

    def leave(self, node: Node, result: Any) -> Any:
        frame = self._stack.pop()
        frame.end, frame.result = len(self._frames), result
        before, frame.attributes = frame.attributes, ()
        if list(map(id, before)) != list(map(id, self._attributes(node))):
            for impure in (*self._stack, frame):
                impure.is_pure = False
        return result

    def abandon(self) -> None:
        self._stack.pop()

    def _attributes(self, node: Node) -> tuple[Any, ...]:
        return () if node.builtin else tuple(vars(self._course.port.parts[node]).values())

    def _is_inert(self, argument: Any) -> bool:
        if isinstance(argument, tuple):
            return all(map(self._is_inert, argument))
        return isinstance(argument, (self._course.port.tensor_type, *_PLAIN))

    def _supply(self, entry: Entry) -> Array:
        if self._course.experts.ours.sample(entry) not in self.loader.loads:
            self._restart = None
        frame = self._stack[-1] if self._stack else None
        stack = tuple(frame.index for frame in self._stack)
        distances = frame.check.distances if frame and frame.check else {}
        return self.loader.supply(entry, Reader(stack, frame.node if frame else None, distances))

    def _judge(self, place: Place, check: Check | None, is_decisive: bool) -> None:
        course, progress = self._course, self.loader.progress
        if not check:
            if place == self._target:
                raise _Stop
            return
        shown = check.upstream
        checked = (*progress.checked, (len(self.loader.loads), check.distance))
        progress = replace(progress, tested=progress.tested | shown, checked=checked)
        if check.is_exact:
            self._target = None if place == self._target else self._target
            if self.passed_target:
                course.proven.add(course.kind_of(place))
            self.loader.progress = replace(
                progress,
                taken=replace(progress.taken, passed=progress.taken.passed | shown),
                open=tuple(d for d in progress.open if d.rivals & ~shown or not is_decisive),
            )
            return
        suspects = tuple(d for d in progress.open if d.rivals & shown or not d.uses)
        if place == self._target or (place not in course.conceded and (suspects or self._target)):
            self.mismatch = Mismatch(place, check.distance, suspects, progress.landmarks)
            raise _Stop
        course.conceded.add(place)
        done = tuple(d for d in suspects if not d.uses & ~shown and (check.fix or not place[0]))
        self.loader.progress = replace(
            progress,
            open=tuple(decision for decision in progress.open if decision not in done),
            doubts=(*progress.doubts, (place, done)),
        )

    def _notice(self, result: Any) -> None:
        """An operator's right result shows how far the choices are right, even inside a cell."""
        if self._restart or not (landmark := self._course.checker.landmark(result)):
            return
        progress = self.loader.progress
        self.loader.progress = replace(
            progress,
            open=tuple(d for d in progress.open if not _is_confirmed(d, landmark)),
            tested=progress.tested | landmark.behind,
            landmarks=progress.landmarks | {landmark},
        )


def _is_confirmed(decision: Decision, landmark: Landmark) -> bool:
    """Right scores confirm the rows of queries and keys, though not which of them is which."""
    if decision.key[1] in ("rotary", "groups") and decision.uses & landmark.scored:
        return True
    return bool(decision.uses) and not decision.rivals & ~landmark.behind
