"""Rank what a port weight may be, by call order, the cell's input, layer types and names.

Costs only set the order in which candidates run, and decide between those that run equally well.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from parity.errors import CheckpointError
from parity.matching.arranging import bias_for, followed_by
from parity.matching.bundles import Bundle, Bundles
from parity.matching.closeness import Activation
from parity.matching.decisions import Option
from parity.matching.experts import Experts
from parity.matching.names import Role, across_layers, unlikeness, vector_role
from parity.matching.roles import is_matrix, is_wide, role_of
from parity.matching.shapes import fits, squeezed
from parity.matching.ties import Ties
from parity.matching.uses import Piece, Survey, Use, union
from parity.migration.operations import Part
from parity.migration.sources import KEEP, Fill, Source, Term
from parity.records import Entry, Node, Shape

_MOST_BUNDLES = 24
_MOST_OPTIONS = 8
_REACH = 3.5
"""An option that costs this much more than the cheapest is not worth a run."""
_OUT_OF_REACH = 5
_NAMESAKE = 0.3
_OUTWEIGHS_ORDER = 0.6


@dataclass(frozen=True)
class Due:
    """The bias that goes with a matrix which the port has just been given."""

    matrix: Entry
    source: Source | None
    shape: Shape
    uses: int

    def is_met_by(self, source: Source) -> bool:
        """Whether it is this bias, but for steps that only change its shape."""
        pairs = zip(self.source.parts, source.parts, strict=False) if self.source else ()
        return any(
            theirs == ours.then(*theirs.steps[len(ours.steps) :])
            for ours, theirs in pairs
            if isinstance(ours, Term) and isinstance(theirs, Term)
        )


@dataclass(frozen=True)
class Taken:
    """How far the port has got through the reference's weights."""

    pieces: int = 0
    uses: int = 0
    passed: int = 0
    """Upstream of where the port is. What is here and not taken, it has left out."""
    last: int = 0
    due: tuple[Due, ...] = ()

    def including(self, bundle: Bundle, is_reached: bool) -> Taken:
        passed = self.passed | bundle.upstream * is_reached
        pieces, uses = self.pieces | bundle.bits, self.uses | bundle.uses
        return Taken(pieces, uses, passed, bundle.uses, self.due)


@dataclass(frozen=True)
class Clues:
    """What the weight's cell has shown."""

    is_standard: bool = False
    """A cell of MindSpore's own is reading it."""
    is_simple: bool = False
    """The cell is one layer, and so uses the weight at once. Others may read theirs early."""
    distances: Mapping[Activation, float] = field(default_factory=dict)
    """From the cell's input to those of the candidates. An exact match is 0."""
    mate: Node | None = None
    """The module that the cell's other weights came from."""
    hint: Role | None = None
    """What its initial values suggest."""
    is_computed: bool = False
    """It is frozen and holds values that the port may have worked out itself."""
    is_mask: bool = False
    """Those values are flags, which may mean the opposite of the reference's."""


class Ranking:
    def __init__(
        self,
        survey: Survey,
        experts: Experts,
        pinned: Mapping[Entry, str],
        in_order: bool = False,
    ) -> None:
        """``in_order`` offers only the matrices that come next, whatever a cell's input is like."""
        self._in_order = in_order
        self._survey = survey
        self._ties = Ties(experts.ours.entries)
        self._suits = experts.suits
        self._pinned = pinned
        self._bundles = Bundles(survey)
        self._shapes = {entry.name: entry.shape for entry in experts.theirs.entries}
        self._general = across_layers(self._shapes)
        self._pieces: dict[str, list[Piece]] = defaultdict(list)
        self._gains: dict[Node, int] = defaultdict(int)
        for use in survey.uses:
            self._pieces[use.entry.name] += use.pieces
            self._gains[use.entry.owners[0]] |= use.bit * (use.role == "gain")
        self._matrices = union(use.bit for use in survey.uses if use.role == "matrix")
        self._vectors = union(use.bit for use in survey.uses if use.role in ("gain", "table"))

    def bundles(self, entry: Entry, taken: Taken) -> list[tuple[float, Bundle]]:
        """The likeliest that are still free, each with the cost of its place in the order."""
        found: list[tuple[float, Bundle]] = []
        waiting = ~(taken.uses | taken.passed)
        matrices, vectors = self._matrices & waiting, self._vectors & waiting
        left_out = taken.passed & ~taken.uses
        pin, rank = self._pinned.get(entry), 0
        for chain in self._bundles.fitting(entry.shape):
            for bundle in chain:
                name = bundle.pieces[0].term.name
                if (
                    bundle.bits & taken.pieces
                    or (pin and name != pin)
                    or not self._suits(entry, name)
                ):
                    continue
                skipped = (bundle.upstream & matrices).bit_count()
                if skipped > 3 and len(found) >= _MOST_BUNDLES:
                    break
                cost = min(skipped, 3) + min(0.15 * rank, 0.9)
                cost += 0.4 * min((bundle.upstream & vectors).bit_count(), 3)
                if bundle.uses & left_out:
                    cost += 1.5
                elif not (bundle.pieces[0].use.follows or skipped):
                    rank += 1
                found.append((cost, bundle))
        if self._in_order:
            untaken = self._matrices & ~taken.uses
            gaps = {b: (b.upstream & untaken).bit_count() for _, b in found if b.uses & untaken}
            least = min(gaps.values(), default=0)
            found = [(cost, bundle) for cost, bundle in found if gaps.get(bundle, least) == least]
        return sorted(found, key=lambda candidate: candidate[0])[:_MOST_BUNDLES]

    def next_uses(self, source: Source, taken: Taken) -> list[Bundle]:
        """Where the reference next uses the weights of a source that is already known."""
        found = []
        for term in [part for part in source.parts if isinstance(part, Term)]:
            cuts = {step for step in term.steps if isinstance(step, Part)}
            free = [
                piece
                for piece in self._pieces[term.name]
                if not piece.bit & taken.pieces and cuts <= set(piece.term.steps)
            ]
            found += [Bundle.of((piece,)) for piece in free if piece.use is free[0].use]
        return found

    def options(
        self, entry: Entry, taken: Taken, clues: Clues, read: Collection[str]
    ) -> list[Option]:
        """Their values are bundles, or sources that need no arranging."""
        options = list(self._biases(entry, taken, clues))
        if not (clues.is_simple and role_of(entry) == "bias" and any(o.uses for o in options)):
            options += self._untied(entry, list(self._free(entry, taken, clues, read)))
        if not (clues.is_standard and not clues.is_computed and any(o.cost < 3 for o in options)):
            options.append(_fallback(entry, clues))
        options.sort(key=lambda option: option.cost)
        return [o for o in options if o.cost <= options[0].cost + _REACH][:_MOST_OPTIONS]

    def due(self, entry: Entry, source: Source, uses: int) -> Due:
        bias = bias_for(source, self._survey.biases, self._shapes)
        try:
            return Due(entry, bias, bias.shape(self._shapes) if bias else (), uses)
        except CheckpointError:  # a user's rule cut the matrix's columns
            return Due(entry, None, (), uses)

    def _free(
        self, entry: Entry, taken: Taken, clues: Clues, read: Collection[str]
    ) -> Iterator[Option]:
        is_bare = entry.owners[0].weighted_below and not clues.is_standard
        has_norms = is_bare and any(map(_is_norm, entry.owners[0].walk()))
        seen, reach, role = set(), math.inf, role_of(entry)
        for order, bundle in self.bundles(entry, taken):
            use = bundle.pieces[0].use
            is_repeat = use.entry.name in read and not bundle.uses & taken.uses
            if use.entry.floating != entry.floating or (use.follows and use.entry.name in read):
                continue
            is_norm = has_norms and "norm" in use.entry.owners[0].kind.__name__.lower()
            cost = 0.4 * order + 2.5 * is_norm if is_bare else order
            habit = tuple((self._general[p.term.name], p.place) for p in bundle.pieces)
            cost += 1.5 * ((habit, *use.inputs[:1]) in seen)  # the same weight of a later layer
            seen.add((habit, *use.inputs[:1]))
            cost += 1.5 * is_repeat + _input_cost(use, clues)
            if cost > reach or (cost := cost + _type_cost(entry, bundle, clues)) > reach:
                continue
            if use.role == "bias" and not role:  # a norm's gain usually comes first
                cost += bool(self._gains[use.entry.owners[0]] & ~taken.uses)
            unlike = min(unlikeness(entry.name, piece.term.name) for piece in bundle.pieces)
            # Two tables that each side works out for itself may have one size by chance.
            is_table = not (use.entry.trainable or use.role == "matrix" or clues.is_standard)
            cost += unlike + 3 * (clues.is_computed and is_table and unlike > _NAMESAKE)
            label = " + ".join(str(piece.term) for piece in bundle.pieces)
            reach = min(reach, cost + _REACH)
            yield Option(cost, bundle, label, habit, bundle.uses, unlike)

    def _untied(self, entry: Entry, options: list[Option]) -> Iterator[Option]:
        """Between bundles that begin like branches, call order is the last evidence."""
        branches = defaultdict(list)
        for option in options:
            use = option.value.pieces[0].use
            start = (use.upstream, use.role, option.value.shape, *use.inputs[:1])
            branches[start].append(option)
        for alike in branches.values():
            rivals = [option.value.pieces[0].use.entry for option in alike]
            favoured = self._ties.favoured(entry, rivals) if rivals[1:] else rivals
            if favoured == rivals:
                yield from alike
                continue
            for option, rival in zip(alike, rivals, strict=True):
                least = min(other.cost for other in alike if other.habit == option.habit)
                cost = least if rival in favoured else option.cost + _OUTWEIGHS_ORDER
                yield replace(option, cost=cost)

    def _biases(self, entry: Entry, taken: Taken, clues: Clues) -> Iterator[Option]:
        role = role_of(entry)
        if not entry.floating or (is_matrix(entry) and not vector_role(entry.name)):
            return
        for age, due in enumerate(reversed(taken.due)):
            together = due.matrix.owners[-1] in entry.owners
            if together and not due.source and role == "bias":
                yield _fill(1.5, entry)
            ways = fits(due.shape, entry.shape)
            if not (due.source and ways) or (clues.is_simple and not together and role != "bias"):
                continue
            if clues.is_simple and not together and (clues.is_standard or clues.mate):
                continue
            if not self._suits(entry, due.source.names[0]):
                continue
            source = followed_by(due.source, ways[0].steps)
            if self._pinned.get(entry, source.names[0]) in source.names:
                unlike = min(unlikeness(entry.name, n) for n in (*source.names, due.matrix.name))
                cost = 0.2 * age + (-0.3 if together else 1) + 1.5 * (role not in ("bias", None))
                cost += 0.7 * (clues.hint == "gain")
                habit = source.renamed(self._general.__getitem__)
                yield Option(cost + unlike, source, str(source), habit, due.uses, unlike)


def _is_norm(cell: Node) -> bool:
    shapes = [squeezed(weight.shape) for weight in cell.weights]
    return bool(shapes) and not cell.weighted_below and all(len(shape) == 1 for shape in shapes)


def _type_cost(entry: Entry, bundle: Bundle, clues: Clues) -> float:
    use, role = bundle.pieces[0].use, role_of(entry)
    ways = fits(bundle.shape, entry.shape)
    cost = 1.5 * use.follows + 1.5 * all(way.reshaped for way in ways)
    if not (entry.trainable or clues.is_standard) and all(way.reshaped for way in ways):
        cost += 6  # a cache may have a weight's size by chance, and any values would do in it
    cost += 0.2 * (len(bundle.pieces) > 1) + 2 * (not bundle.is_local)
    cost += 3 * (is_matrix(entry) != (use.role == "matrix" or is_wide(use.entry)))
    if clues.is_standard and use.oriented and all(way.order != "kept" for way in ways):
        cost += 3
    if role and use.role:
        cost += (role != use.role) * (_OUT_OF_REACH if clues.is_standard else 1.5)
    elif clues.hint and use.role:
        cost += 0.7 * (clues.hint != use.role)
    if clues.mate and use.entry.owners[0] is not clues.mate:
        cost += _OUT_OF_REACH if clues.is_standard else 1
    return cost


def _input_cost(use: Use, clues: Clues) -> float:
    if not clues.distances:
        return 0
    best = min(clues.distances.values())
    seen = [clues.distances[given] for given in use.inputs if given in clues.distances]
    excess = min(seen, default=best + 0.2) - best
    return min(6 * excess, 3) if best or not excess else _OUT_OF_REACH


def _fallback(entry: Entry, clues: Clues) -> Option:
    """What the weight gets if the reference has nothing for it."""
    if clues.is_computed:
        return Option(-1 if clues.is_mask else 2.8, KEEP, "its own values")
    if role_of(entry) in ("gain", "bias") and entry.trainable and not is_wide(entry):
        return _fill(4.5, entry)
    return Option(7, KEEP, "nothing")


def _fill(cost: float, entry: Entry) -> Option:
    fill = Source((Fill("ones" if role_of(entry) == "gain" else "zeros", entry.shape),))
    return Option(cost, fill, str(fill), "fill")
