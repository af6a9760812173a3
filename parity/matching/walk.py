"""One pass of the port, in which each weight is chosen at the moment when the code reads it.

A weighted cell's input must be a tensor of the reference's. If it is not, the pass stops there, so
that the choices upstream can be made otherwise. If none does better, the port's code is at fault:
the cell then gets the reference's tensor, and the fault spoils nothing further on.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from parity import trees
from parity.capture.inputs import Feed
from parity.errors import ModelError
from parity.frameworks.adapter import Arguments, Replay
from parity.frameworks.stand_ins import stand_ins
from parity.matching.arranging import arrange
from parity.matching.bundles import Bundle
from parity.matching.checks import Check, Checker
from parity.matching.decisions import Decision, Decisions, Habits, Key, Option, Overrides
from parity.matching.ranking import Clues, Ranking, Taken, is_matrix, role_of
from parity.migration.sources import KEEP, Source
from parity.records import Array, Entry, Node

if TYPE_CHECKING:
    from parity.frameworks.mindspore_side import MindSporeAdapter

Place = tuple[Node | None, int]
"""A cell's nth call. Without a cell, the final outputs."""

_MOST_DUE = 8
_PLAIN = (bool, int, float, str, slice, type(None))


@dataclass
class Course:
    """What every pass of one search shares."""

    port: MindSporeAdapter
    feed: Feed
    probes: dict[str, Array]
    forced: dict[Entry, Source]
    ranking: Ranking
    checker: Checker
    held: dict[Node, list[Entry]]
    general: dict[str, str]
    """The port's weight names and paths, without their layers' numbers."""
    habits: Habits = field(default_factory=dict)
    conceded: set[Place] = field(default_factory=set)
    """Where no choice gives the reference's tensor."""
    proven: set[str] = field(default_factory=set)
    """The cells whose input has been right in some layer."""

    def kind_of(self, place: Place) -> str:
        return self.general[place[0].path] if place[0] else "outputs"


@dataclass(frozen=True)
class Progress:
    taken: Taken = field(default_factory=Taken)
    open: tuple[Decision, ...] = ()
    """Those that a later tensor may yet overturn."""
    tested: int = 0
    """The uses upstream of a tensor that was checked."""
    doubts: tuple[tuple[Place, tuple[Decision, ...]], ...] = ()
    """Where the port was wrong whatever was chosen, and what was chosen there."""


@dataclass(frozen=True)
class Load:
    entry: Entry
    source: Source
    before: Progress
    stack: tuple[int, ...]
    """The calls that were open."""
    module: Node | None


@dataclass
class Frame:
    node: Node
    index: int
    check: Check | None = None
    is_pure: bool = False
    """Whether its arguments hold nothing that it could change, so that its result is all it does."""
    end: int = 0
    result: Any = None


@dataclass(frozen=True)
class Mismatch:
    place: Place
    distance: float
    suspects: tuple[Decision, ...]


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
        computed again. With a ``target`` this is a trial, which must also get past that place.
        """
        self._course, self._target = course, target
        base, kept = resume or (None, 0)
        self._old: list[Frame] = base._frames if base else []
        self._restart: Load | None = list(base.loads.values())[kept] if base else None
        self.loads: dict[Entry, Load] = dict(list(base.loads.items())[:kept]) if base else {}
        earlier = [d for d in base.decisions.made.values() if d.load < kept] if base else []
        self.decisions: Decisions = Decisions(overrides, course.habits, earlier)
        self.progress: Progress = self._restart.before if self._restart else Progress()
        self.mismatch: Mismatch | None = None
        self.error: ModelError | None = None
        self._read = {name for load in self.loads.values() for name in load.source.names}
        self._frames: list[Frame] = []
        self._stack: list[Frame] = []
        self._calls = Counter[Node]()
        port = course.port
        with suppress(_Stop), np.errstate(all="ignore"):
            try:
                with stand_ins(port, self._supply):
                    result = port.run(course.feed.for_model(port), self)
            except ModelError as error:
                self.error = error
            else:
                self._judge((None, 0), course.checker.outputs(result, self.progress.taken), True)
        self._old = []

    @property
    def passed_target(self) -> bool:
        return self._target is None

    def enter(self, node: Node, arguments: Arguments) -> Arguments | Replay:
        frame = Frame(node, len(self._frames))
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
        if (
            not self._restart
            and (entries := self._course.held.get(node))
            and not node.weighted_below
        ):
            frame.check = self._check(node, entries, arguments)
        return frame.check.corrected(arguments, self._course.port) if frame.check else arguments

    def leave(self, node: Node, result: Any) -> Any:
        frame = self._stack.pop()
        frame.end, frame.result = len(self._frames), result
        return result

    def abandon(self) -> None:
        self._stack.pop()

    def _is_inert(self, argument: Any) -> bool:
        if isinstance(argument, tuple):
            return all(map(self._is_inert, argument))
        return isinstance(argument, (self._course.port.tensor_type, *_PLAIN))

    def _check(self, node: Node, entries: list[Entry], arguments: Arguments) -> Check | None:
        course, taken = self._course, self.progress.taken
        leading = [entry for entry in entries if is_matrix(entry)]
        leading = leading if len(leading) == 1 else entries
        candidates, again = [], []
        for entry in leading:
            if load := self.loads.get(entry):
                again += course.ranking.next_uses(load.source, taken)
            elif entry in course.forced:
                candidates += [
                    (0.0, b) for b in course.ranking.next_uses(course.forced[entry], taken)
                ]
            else:
                candidates += course.ranking.bundles(entry, taken)
        candidates += [(0.0, bundle) for bundle in again]
        check = course.checker.inputs(node, arguments, candidates)
        self._judge((node, self._calls[node]), check, any(map(is_matrix, entries)))
        for bundle in again:
            self.progress = replace(self.progress, taken=self.progress.taken.including(bundle))
        return check

    def _judge(self, place: Place, check: Check | None, is_final: bool) -> None:
        """``is_final``: past a norm, queries and keys can still turn out to be each other."""
        course, progress = self._course, self.progress
        if not check:
            if place == self._target:
                raise _Stop
            return
        shown = check.upstream
        if check.is_exact:
            self._target = None if place == self._target else self._target
            if self.passed_target:
                course.proven.add(course.kind_of(place))
            still = tuple(d for d in progress.open if d.rivals & ~shown or not is_final)
            self.progress = replace(progress, open=still, tested=progress.tested | shown)
            return
        suspects = tuple(d for d in progress.open if d.rivals & shown or not d.uses)
        if place == self._target or (place not in course.conceded and (suspects or self._target)):
            self.mismatch = Mismatch(place, check.distance, suspects)
            raise _Stop
        course.conceded.add(place)
        done = tuple(d for d in suspects if not d.uses & ~shown and (check.fix or not place[0]))
        still = tuple(decision for decision in progress.open if decision not in done)
        doubts = (*progress.doubts, (place, done))
        self.progress = Progress(progress.taken, still, progress.tested | shown, doubts)

    def _supply(self, entry: Entry) -> Array:
        if entry not in self.loads:
            self._restart = None
            matrices = list(filter(is_matrix, self._course.held[entry.owners[0]]))
            if role_of(entry) == "bias" and len(matrices) == 1 and matrices[0] not in self.loads:
                self._load(matrices[0])  # its layout is the bias's too
            if entry not in self.loads:
                self._load(entry)
        source = self.loads[entry].source
        if source == KEEP:
            return self._course.port.own_values(entry).copy()
        return source.make(self._course.probes.__getitem__)

    def _load(self, entry: Entry) -> None:
        course, before, count = self._course, self.progress, len(self.decisions.made)
        taken, general = before.taken, course.general[entry.name]

        def decide(
            key: Key, kinds: tuple[Hashable, ...], options: Sequence[Option], uses: int
        ) -> Any:
            is_new = key not in self.decisions.made
            value = self.decisions.make(key, entry, kinds, options, uses, len(self.loads))
            if is_new and self.decisions.made[key].others:
                self.progress = replace(
                    self.progress, open=(*self.progress.open, self.decisions.made[key])
                )
            return value

        if entry in course.forced:
            source = course.forced[entry]
            bundles = course.ranking.next_uses(source, taken)
        else:
            clues = self._clues(entry)
            is_blank = entry.trainable or not np.ptp(course.port.own_values(entry).astype(float))
            options = course.ranking.options(entry, taken, clues, self._read, is_blank)
            source = decide((entry, "source"), ((general, "source"),), options, 0)
            bundles = [source] if isinstance(source, Bundle) else []
            for bundle in bundles:
                source = arrange(entry, general, bundle, clues.is_standard, decide)
        for bundle in bundles:
            taken = taken.including(bundle)
        due = [d for d in taken.due if not d.is_met_by(source)]
        if any(bundle.pieces[0].use.role == "matrix" for bundle in bundles):
            due.append(course.ranking.due(entry, source, bundles[0].uses))
        self.progress = replace(self.progress, taken=replace(taken, due=tuple(due[-_MOST_DUE:])))
        module = bundles[0].pieces[0].use.entry.owners[0] if bundles else None
        stack = tuple(frame.index for frame in self._stack)
        self.loads[entry] = Load(entry, source, before, stack, module)
        self._read.update(source.names)

    def _clues(self, entry: Entry) -> Clues:
        frame = self._stack[-1] if self._stack else None
        if not frame or frame.node not in entry.owners:
            return Clues(bool(frame and frame.node.builtin and entry.owners[0].builtin))
        held = self._course.held[frame.node]
        loaded = [self.loads[other] for other in held if other in self.loads]
        is_simple = not frame.node.weighted_below and sum(map(is_matrix, held)) <= 1
        distances = frame.check.distances if frame.check and not loaded else {}
        mate = next((load.module for load in loaded if is_simple), None)
        return Clues(frame.node.builtin, distances, mate)
