"""Weights that the port's pass never read. Only other layers, shapes and names can place them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from parity.matching.arranging import bias_for, followed_by
from parity.matching.names import across_layers, are_namesakes, unlikeness, vector_role
from parity.matching.roles import is_wide, role_of
from parity.matching.shapes import fits, squeezed
from parity.matching.uses import Survey
from parity.migration.operations import Transpose
from parity.migration.sources import Source, Term
from parity.migration.templates import numbers_in
from parity.records import Entry, Node

CLEARLY_NEARER = 0.12
"""By this much one name must be nearer than the next for names to settle anything."""


class Leftovers:
    def __init__(
        self,
        ours: Collection[Entry],
        theirs: Collection[Entry],
        survey: Survey,
        sources: dict[Entry, Source],
    ) -> None:
        """Adds to ``sources``."""
        self._sources = sources
        self._theirs = {entry.name: entry for entry in theirs}
        self._our_kinds = across_layers(entry.name for entry in ours)
        self._their_kinds = across_layers(self._theirs)
        self._biases = survey.biases
        self._uses = {use.entry: use for use in survey.uses}
        self._left = sorted((e for e in ours if e not in sources), key=lambda e: not is_wide(e))
        self._free = set(self._theirs) - {n for source in sources.values() for n in source.names}

    def place(self, fixed: Collection[Entry]) -> dict[Entry, list[Source]]:
        """Settle what can be settled. The result has the candidates for the rest."""
        self._follow_other_layers(fixed)
        unsettled: dict[Entry, list[Source]] = {}
        waiting = None
        while waiting != len(self._left):
            waiting, unsettled = len(self._left), {}
            for entry in list(self._left):
                bias = self._bias_of_cell(entry)
                candidates = [bias] if bias else self._candidates(entry)
                if bias or (len(candidates) == 1 and not self._is_contested(entry, candidates[0])):
                    self._give(entry, candidates[0])
                else:
                    unsettled[entry] = candidates
        return unsettled

    def _give(self, entry: Entry, source: Source) -> None:
        self._sources[entry] = source
        self._left.remove(entry)
        self._free -= set(source.names)

    def _follow_other_layers(self, fixed: Collection[Entry]) -> None:
        """A block that the port skips is laid out like those that it runs."""
        alike = defaultdict(list)
        for entry in [*self._sources, *self._left]:
            alike[self._our_kinds[entry.name]].append(entry)
        free, shapes = set(self._free), {name: entry.shape for name, entry in self._theirs.items()}
        for entries in alike.values():
            known = [e for e in entries if e in self._sources and self._sources[e].names]
            left = [entry for entry in entries if entry not in self._sources]
            if not known or not left:
                continue
            model = self._sources[known[0]].renamed(self._their_kinds.__getitem__)
            known = [
                e
                for e in known
                if e not in fixed
                and self._sources[e].renamed(self._their_kinds.__getitem__) == model
            ]
            layers = sorted(self._layers_of(model.names[0], free), key=int)
            spare = [model.renamed(lambda name, n=n: name.replace("#", n)) for n in layers]  # type: ignore[misc]
            spare = [
                s for s in spare if free.issuperset(s.names) and s.shape(shapes) == left[0].shape
            ]
            if len(spare) != len(left) or len({entry.shape for entry in (*known, *left)}) > 1:
                continue
            # Each layer after the skipped one took the weights of the layer before it.
            ordered = sorted(
                [*spare, *map(self._sources.__getitem__, known)],
                key=lambda s: numbers_in(s.names[0]),
            )
            for entry, source in zip(
                sorted([*known, *left], key=lambda e: numbers_in(e.name)), ordered, strict=True
            ):
                self._sources[entry] = source
                self._free -= set(source.names)
            self._left = [entry for entry in self._left if entry not in left]

    def _layers_of(self, kind: str, names: Collection[str]) -> Iterator[str]:
        pattern = re.compile(re.escape(kind).replace(r"\#", r"(\d+)"))
        yield from (found[1] for found in map(pattern.fullmatch, names) if found and "#" in kind)

    def _bias_of_cell(self, entry: Entry) -> Source | None:
        shapes = {name: other.shape for name, other in self._theirs.items()}
        for mate, source in self._sources.items() if role_of(entry) == "bias" else ():
            if mate.owners[0] is entry.owners[0] and is_wide(mate) and not mate.owners[0].children:
                bias = bias_for(source, self._biases, shapes)
                taken = (s for e, s in self._sources.items() if e.owners[0] is entry.owners[0])
                if bias and bias not in taken and bias.shape(shapes) == entry.shape:
                    return bias
        return None

    def _candidates(self, entry: Entry) -> list[Source]:
        """The likeliest, and those that are not clearly less so."""
        free = [self._theirs[name] for name in sorted(self._free, key=lambda n: (numbers_in(n), n))]
        free = [other for other in free if self._suits(entry, other)]
        if not entry.trainable:  # the port may have computed it
            free = [
                o
                for o in free
                if self._are_mates(entry, o) or unlikeness(entry.name, o.name) <= 0.3 or o.trainable
            ]
        free = [other for other in free if are_namesakes(entry.name, other.name)] or free
        free = [other for other in free if self._are_mates(entry, other)] or free
        kin = [
            e
            for e in self._left
            if self._our_kinds[e.name] == self._our_kinds[entry.name] and e.shape == entry.shape
        ]
        kin.sort(key=lambda e: numbers_in(e.name))
        kinds = defaultdict(list)
        for other in free:
            kinds[self._their_kinds[other.name]].append(other)
        if "." in self._our_kinds[entry.name].partition("#")[2].partition(".")[2]:
            # The same weight of several layers: the first goes with the first.
            free = [
                o
                for group in kinds.values()
                for o in (group[kin.index(entry) :][:1] if len(group) == len(kin) else group)
            ]
        least = min((unlikeness(entry.name, other.name) for other in free), default=0)
        free = [o for o in free if unlikeness(entry.name, o.name) < least + CLEARLY_NEARER]
        return [source for other in free for source in self._ways(entry, other)]

    def _is_contested(self, entry: Entry, source: Source) -> bool:
        other = self._theirs[source.names[0]]
        mine = unlikeness(entry.name, other.name)
        return not self._are_mates(entry, other) and any(
            self._our_kinds[rival.name] != self._our_kinds[entry.name]
            and rival.trainable
            and self._suits(rival, other)
            and unlikeness(rival.name, other.name) < mine + CLEARLY_NEARER
            for rival in self._left
        )

    def _suits(self, entry: Entry, other: Entry) -> bool:
        if entry.floating != other.floating or all(
            f.reshaped for f in fits(other.shape, entry.shape)
        ):
            return False
        theirs = vector_role(other.name) or ("gain" if other.name.endswith("weight") else None)
        return is_wide(entry) or len(entry.shape) > 1 or len({role_of(entry), theirs} - {None}) < 2

    def _are_mates(self, entry: Entry, other: Entry) -> bool:
        """Whether another weight of the cell came from the same module."""
        cell: Node = entry.owners[0]
        return not cell.children and any(
            self._theirs[name].owners[0] is other.owners[0]
            for mate, source in self._sources.items()
            if mate.owners[0] is cell
            for name in source.names
        )

    def _ways(self, entry: Entry, other: Entry) -> list[Source]:
        ways = [fit for fit in fits(other.shape, entry.shape) if not fit.reshaped]
        module, use = other.owners[0], self._uses.get(other)
        if len(ways) > 1 and entry.owners[0].builtin:
            is_turned = Transpose() in use.term.steps if use else module.kind.__name__ == "Conv1D"
            if use or module.builtin or is_turned:
                ways = ways[is_turned : is_turned + 1]
        if len(ways) > 1 and (
            are_namesakes(entry.name, other.name) or len(squeezed(entry.shape)) > 2
        ):
            ways = ways[:1]
        return [followed_by(Source((Term(other.name),)), fit.steps) for fit in ways]
