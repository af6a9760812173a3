"""Weights that the port's pass never read. Only other layers, shapes and names can place them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from parity.matching.arranging import bias_for, followed_by
from parity.matching.blocks import shared_module
from parity.matching.names import (
    across_layers,
    are_namesakes,
    in_layer,
    is_same_name,
    unlikeness,
    vector_role,
)
from parity.matching.roles import is_wide, role_of
from parity.matching.shapes import fits, squeezed
from parity.matching.uses import Survey
from parity.migration.mapping import WeightMapping
from parity.migration.operations import Transpose
from parity.migration.sources import Source, Term
from parity.migration.templates import generalise, numbers_in
from parity.records import Entry

CLEARLY_NEARER = 0.12
"""By this much one name must be nearer than the next for names to settle anything."""


def _by_kind(entries: Iterable[Entry], kinds: Mapping[str, str]) -> dict[str, list[Entry]]:
    grouped = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: numbers_in(entry.name)):
        grouped[kinds[entry.name]].append(entry)
    return grouped


def skipped_layers(
    ours: Collection[Entry], theirs: Collection[Entry], sources: Mapping[Entry, Source]
) -> dict[Entry, Source]:
    """Sources for every layer of the weights that the port reads in only some layers.

    The layers that it ran give the layout, but not the numbers: each one after a skipped layer has
    taken that layer's weights.
    """
    their_kinds = across_layers(entry.name for entry in theirs)
    layers, shapes = _by_kind(theirs, their_kinds), {entry.name: entry.shape for entry in theirs}
    found: dict[Entry, Source] = {}
    run = {entry.owners[0] for entry in sources if not entry.owners[0].children}
    for kind, entries in _by_kind(ours, across_layers(entry.name for entry in ours)).items():
        if re.search(r"[^.]#[^.]*\.[^.]+$", kind):
            continue  # norm1 and norm2 are not two layers
        known = [sources[entry] for entry in entries if entry in sources]
        if any(entry.owners[0] in run for entry in entries if entry not in sources):
            continue  # the cell's other weights tell where these belong
        models = {source.renamed(their_kinds.__getitem__) for source in known}
        if len(known) == len(entries) or len(models) != 1 or not (model := models.pop()).names:
            continue
        if len(counterparts := layers[model.names[0]]) == len(entries):
            each = [in_layer(model, other.name, model.names[0]) for other in counterparts]
            if all(
                shapes.keys() >= set(source.names) and source.shape(shapes) == entry.shape
                for entry, source in zip(entries, each, strict=True)
            ):
                found |= dict(zip(entries, each, strict=True))
    return found


class Leftovers:
    def __init__(
        self,
        ours: Collection[Entry],
        theirs: Collection[Entry],
        survey: Survey,
        sources: dict[Entry, Source],
        unseen_only: bool = False,
    ) -> None:
        """`place` adds to ``sources``. ``unseen_only`` bars what the reference was seen to use."""
        self._sources = sources
        self._theirs = {entry.name: entry for entry in theirs}
        self._shapes = {entry.name: entry.shape for entry in theirs}
        self._our_kinds = across_layers(entry.name for entry in ours)
        self._their_kinds = across_layers(self._theirs)
        self._biases = survey.biases
        self._uses = {use.entry: use for use in survey.uses}
        self._left = sorted((e for e in ours if e not in sources), key=lambda e: not is_wide(e))
        read = {name for source in sources.values() for name in source.names}
        read |= {entry.name for entry in self._uses if unseen_only}
        self._free = [entry for entry in theirs if entry.name not in read]
        self._cells = defaultdict(list)
        for entry in ours:
            if not entry.owners[0].children:
                self._cells[entry.owners[0]].append(entry)

    def place(self) -> dict[Entry, list[Source]]:
        """Settle what can be settled. The result has the candidates for the rest."""
        for entry in list(self._left):
            if bias := self._bias_of_cell(entry):
                self._give(entry, bias)
        self._extend_rules()
        unsettled: dict[Entry, list[Source]] = {}
        waiting = None
        while waiting != len(self._left):
            waiting, unsettled = len(self._left), {}
            for entry in list(self._left):
                candidates = self._candidates(entry)
                if len(candidates) == 1 and not self._is_contested(entry, candidates[0]):
                    self._give(entry, candidates[0])
                else:
                    unsettled[entry] = candidates
        return unsettled

    def _give(self, entry: Entry, source: Source) -> None:
        self._sources[entry] = source
        self._left.remove(entry)
        self._free = [other for other in self._free if other.name not in source.names]

    def _extend_rules(self) -> None:
        """Branches that the input never took are numbered as the others are."""
        known = {entry.name: source for entry, source in self._sources.items() if source.names}
        left, free = {entry.name: entry for entry in self._left}, {e.name for e in self._free}
        rules = WeightMapping(generalise(known, ()) if left else {})
        for name, source in rules.for_port(left).items():
            if free.issuperset(source.names) and source.shape(self._shapes) == left[name].shape:
                self._give(left[name], source)

    def _mates(self, entry: Entry) -> dict[Entry, Source]:
        """The settled weights of the same cell."""
        return {e: self._sources[e] for e in self._cells[entry.owners[0]] if e in self._sources}

    def _bias_of_cell(self, entry: Entry) -> Source | None:
        mates = self._mates(entry)
        for mate in filter(is_wide, mates) if role_of(entry) == "bias" else ():
            bias = bias_for(mates[mate], self._biases, self._shapes)
            if bias and bias not in mates.values() and bias.shape(self._shapes) == entry.shape:
                return bias
        return None

    def _candidates(self, entry: Entry) -> list[Source]:
        """The likeliest, and those that are not clearly less so."""
        free = [other for other in self._free if _suits(entry, other)]
        free = [other for other in free if are_namesakes(entry.name, other.name)] or free
        free = [other for other in free if is_same_name(entry.name, other.name)] or free
        if mated := [other for other in free if self._are_mates(entry, other)]:
            free = mated
        elif not entry.trainable:  # the port may have computed it
            free = [o for o in free if o.trainable or unlikeness(entry.name, o.name) <= 0.3]
        free = self._in_same_block(entry, free) or free
        kind = self._our_kinds[entry.name]
        kin = _by_kind((e for e in self._left if e.shape == entry.shape), self._our_kinds)[kind]
        is_in_layer = kind.partition("#")[2].count(".") > 1
        if len(free) == len(kin) and all(other in self._uses for other in free):
            # The reference runs as many layers of this shape as the port skips.
            free = [sorted(free, key=lambda other: self._uses[other].bit)[kin.index(entry)]]
        paired = []
        for group in _by_kind(free, self._their_kinds).values():
            are_layers = len(group) == len(kin) and (is_in_layer or group[0] in self._uses)
            paired += [group[kin.index(entry)]] if are_layers else group
        least = min((unlikeness(entry.name, other.name) for other in paired), default=0)
        nearest = [o for o in paired if unlikeness(entry.name, o.name) < least + CLEARLY_NEARER]
        return [source for other in nearest for source in self._ways(entry, other)]

    def _in_same_block(self, entry: Entry, free: list[Entry]) -> list[Entry]:
        """Those in the one module from which the cells beside the weight's took theirs."""
        block = entry.owners[0].parent
        if not block or not block.parent:
            return []
        beside = (s for e, s in self._sources.items() if e.name.startswith(f"{block.path}."))
        module = shared_module(name for source in beside for name in source.names)
        return [other for other in free if module and other.name.startswith(module)]

    def _is_contested(self, entry: Entry, source: Source) -> bool:
        other = self._theirs[source.names[0]]
        if is_same_name(entry.name, other.name):
            return False
        mine = unlikeness(entry.name, other.name)
        kind = self._our_kinds[entry.name]
        is_placed = bool(self._in_same_block(entry, [other]))
        like = [e for e in self._free if e.shape == other.shape and role_of(e) == role_of(other)]
        return not self._are_mates(entry, other) and any(
            rival is not entry
            and (len(like) < 2 or self._our_kinds[rival.name] != kind)
            and rival.trainable
            and (rival.owners[0].parent is entry.owners[0].parent or not is_placed)
            and _suits(rival, other)
            and unlikeness(rival.name, other.name) < mine + CLEARLY_NEARER
            for rival in self._left
        )

    def _are_mates(self, entry: Entry, other: Entry) -> bool:
        """Whether another weight of the cell came from the same module."""
        names = (name for source in self._mates(entry).values() for name in source.names)
        return any(self._theirs[name].owners[0] is other.owners[0] for name in names)

    def _ways(self, entry: Entry, other: Entry) -> list[Source]:
        ways = [fit for fit in fits(other.shape, entry.shape) if not fit.reshaped]
        module, use = other.owners[0], self._uses.get(other)
        is_turned = Transpose() in use.term.steps if use else module.kind.__name__ == "Conv1D"
        if len(ways) > 1 and entry.owners[0].builtin and (use or module.builtin or is_turned):
            ways = [ways[is_turned]]
        elif are_namesakes(entry.name, other.name) or len(squeezed(entry.shape)) > 2:
            ways = ways[:1]
        return [followed_by(Source((Term(other.name),)), fit.steps) for fit in ways]


def _suits(entry: Entry, other: Entry) -> bool:
    if entry.floating != other.floating or all(f.reshaped for f in fits(other.shape, entry.shape)):
        return False
    theirs = vector_role(other.name) or ("gain" if other.name.endswith("weight") else None)
    return len(entry.shape) > 1 or len({role_of(entry), theirs} - {None}) < 2
