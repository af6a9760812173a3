"""Give each weight its source, at the moment when one pass of the port first reads it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from parity.capture.masks import is_mask
from parity.conversion.copying import contiguous
from parity.matching.arranging import arrange
from parity.matching.bundles import Bundle
from parity.matching.closeness import Activation
from parity.matching.course import Course, Progress
from parity.matching.decisions import Decisions, Key, Option, Overrides
from parity.matching.ranking import Clues
from parity.matching.roles import is_matrix, role_of
from parity.migration.sources import KEEP, Source
from parity.records import Array, Entry, Node

_MOST_DUE = 8


@dataclass(frozen=True)
class Reader:
    """The call that reads a weight."""

    stack: tuple[int, ...]
    """The numbers of the open calls."""
    node: Node | None
    distances: Mapping[Activation, float]


@dataclass(frozen=True)
class Load:
    source: Source
    before: Progress
    stack: tuple[int, ...]
    module: Node | None


class Loader:
    def __init__(self, course: Course, overrides: Overrides) -> None:
        self._course = course
        self.loads: dict[Entry, Load] = {}
        self.decisions = Decisions(overrides, course.habits)
        self.progress = Progress()
        self._read = {name for source in course.forced.values() for name in source.names}

    def resume(self, earlier: Loader, kept: int) -> Load:
        """Take over another pass's first loads. The result is the load that came next there."""
        loads = list(earlier.loads.items())
        self.loads, following = dict(loads[:kept]), loads[kept][1]
        self.progress = following.before
        self._read |= {name for load in self.loads.values() for name in load.source.names}
        for decision in earlier.decisions.made.values():
            if decision.load < kept:
                self.decisions.note(decision)
        return following

    def candidates(self, node: Node) -> tuple[list[tuple[float, Bundle]], list[Bundle]]:
        """What the cell's input may be meant for: free bundles, and repeated uses of its own."""
        course, taken = self._course, self.progress.taken
        entries = course.held[node]
        matrices = list(filter(is_matrix, entries))
        free, again = [], []
        for entry in (
            matrices if len(matrices) == 1 == len(entries) - self._biases(node) else entries
        ):
            if course.experts.ours.count(entry.name):
                continue  # each side may give an expert other rows
            if entry in self.loads:
                again += course.ranking.next_uses(self.loads[entry].source, taken)
            elif entry in course.forced:
                free += [(0.0, b) for b in course.ranking.next_uses(course.forced[entry], taken)]
            else:
                found = course.ranking.bundles(entry, taken)
                # A pass more often goes on along a branch than begins another.
                free += [(cost + 0.7 * (not b.upstream & taken.last), b) for cost, b in found]
        return free, again

    def take(self, bundles: list[Bundle], is_reached: bool) -> None:
        for bundle in bundles:
            taken = self.progress.taken.including(bundle, is_reached)
            self.progress = replace(self.progress, taken=taken)

    def supply(self, held: Entry, reader: Reader) -> Array:
        course = self._course
        if (entry := course.experts.ours.sample(held)).name in course.experts.ours.crews:
            cell = entry.owners[0] if reader.node in held.owners else reader.node
            reader = Reader(reader.stack, cell, {})
        matrices = list(filter(is_matrix, course.held[entry.owners[0]]))
        # A bias is laid out as its matrix is, whichever the code reads first.
        first = matrices if role_of(entry) == "bias" and len(matrices) == 1 else []
        for wanted in (*first, entry):
            if wanted not in self.loads:
                self._load(wanted, reader)
        source = course.experts.spread(held, self.loads[entry].source)
        if source == KEEP:
            return course.port.own_values(held).copy()
        return contiguous(source.make(course.probes.__getitem__))

    def _biases(self, node: Node) -> int:
        return sum(role_of(entry) == "bias" for entry in self._course.held[node])

    def _load(self, entry: Entry, reader: Reader) -> None:
        course, before, clues = self._course, self.progress, self._clues(entry, reader)
        if entry in course.forced:
            source = course.forced[entry]
            bundles = course.ranking.next_uses(source, before.taken)
        else:
            source, bundles = self._choose(entry, clues)
        self.take(bundles, clues.is_simple or clues.is_standard)
        due = [due for due in before.taken.due if not due.is_met_by(source)]
        if any(bundle.pieces[0].use.role == "matrix" for bundle in bundles):
            due.append(course.ranking.due(entry, source, bundles[0].uses))
        taken = replace(self.progress.taken, due=tuple(due[-_MOST_DUE:]))
        self.progress = replace(self.progress, taken=taken)
        module = bundles[0].pieces[0].use.entry.owners[0] if bundles else None
        self.loads[entry] = Load(source, before, reader.stack, module)
        self._read.update(source.names)

    def _choose(self, entry: Entry, clues: Clues) -> tuple[Source, list[Bundle]]:
        def decide(key: Key, kinds: Sequence[Hashable], options: list[Option], uses: int) -> Any:
            if key not in self.decisions.made:
                made = self.decisions.make(key, entry, kinds, options, uses, len(self.loads))
                if made.others:
                    self.progress = replace(self.progress, open=(*self.progress.open, made))
            return self.decisions.made[key].chosen.value

        general = self._course.general[entry.name]
        options = self._course.ranking.options(entry, self.progress.taken, clues, self._read)
        chosen = decide((entry, "source"), [(general, "source")], options, 0)
        if isinstance(chosen, Bundle):
            return arrange(entry, general, chosen, clues.is_standard, decide), [chosen]
        return chosen, self._course.ranking.next_uses(chosen, self.progress.taken)

    def _clues(self, entry: Entry, reader: Reader) -> Clues:
        cell, clues = reader.node, Clues()
        if not entry.trainable or not (is_matrix(entry) or role_of(entry)):
            crew = self._course.experts.ours.crews.get(entry.name)
            own = self._course.port.own_values(crew.members[0] if crew else entry).astype(float)
            clues = Clues(
                hint="gain" if own.min() > 0 else None if own.any() else "bias",
                is_computed=not entry.trainable and own.min() < own.max(),
                is_mask=is_mask(own),
            )
        if not cell or cell not in entry.owners:
            return replace(
                clues, is_standard=bool(cell and cell.builtin and entry.owners[0].builtin)
            )
        held = self._course.held[cell]
        loaded = [self.loads[other] for other in held if other in self.loads]
        matrices = sum(map(is_matrix, held))
        is_simple = not cell.weighted_below and (matrices, len(held)) <= (1, 2) and len(held) <= 4
        return replace(
            clues,
            is_standard=cell.builtin,
            is_simple=is_simple,
            distances={} if loaded else reader.distances,
            mate=next((load.module for load in loaded if is_simple), None),
        )
