"""Rank what a port weight may be, by call order, the cell's input, layer types and names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from parity.errors import CheckpointError
from parity.matching.arranging import bias_for, followed_by
from parity.matching.bundles import Bundle, Bundles
from parity.matching.closeness import Activation
from parity.matching.decisions import Option
from parity.matching.names import Role, across_layers, unlikeness, vector_role
from parity.matching.shapes import fits, squeezed
from parity.matching.uses import Survey, union
from parity.migration.operations import Part
from parity.migration.sources import KEEP, Fill, Source, Term
from parity.records import Entry, Node, Shape

_MOST_BUNDLES = 24
_MOST_OPTIONS = 8
_REACH = 3.5
"""An option that costs this much more than the cheapest is not worth a run."""
_NOTHING = 7.0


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
        return bool(source.names) and any(
            isinstance(ours, Term) and theirs == ours.then(*theirs.steps[len(ours.steps) :])
            for ours, theirs in pairs
            if isinstance(theirs, Term)
        )


@dataclass(frozen=True)
class Taken:
    """How far the port has got through the reference's weights."""

    pieces: int = 0
    uses: int = 0
    passed: int = 0
    """Upstream of those. What is here and not taken, the port has left out."""
    due: tuple[Due, ...] = ()

    def including(self, bundle: Bundle) -> Taken:
        bits, uses, passed = self.pieces | bundle.bits, self.uses | bundle.uses, bundle.upstream
        return Taken(bits, uses, self.passed | passed, self.due)


@dataclass(frozen=True)
class Clues:
    """What the call of the weight's cell has shown."""

    is_standard: bool = False
    distances: Mapping[Activation, float] = field(default_factory=dict)
    """From its input to those of the candidates. An exact match is 0."""
    mate: Node | None = None
    """The module that the cell's last weight came from."""


def role_of(entry: Entry) -> Role | None:
    owner, leaf = entry.owners[0], entry.name.rpartition(".")[2]
    if owner.builtin and len(entry.shape) > 1 and not vector_role(leaf):
        return "table" if "Embedding" in owner.kind.__name__ else "matrix"
    if is_wide(entry):
        return vector_role(leaf) if owner.builtin else None
    return vector_role(leaf) or ("gain" if leaf == "weight" and len(entry.shape) < 2 else None)


def is_wide(entry: Entry) -> bool:
    return len(squeezed(entry.shape)) > 1


def is_matrix(entry: Entry) -> bool:
    return is_wide(entry) or role_of(entry) == "matrix"


class Ranking:
    def __init__(
        self, survey: Survey, theirs: Collection[Entry], pinned: Mapping[Entry, str]
    ) -> None:
        self._survey = survey
        self._pinned = pinned
        self._bundles = Bundles(survey)
        self._shapes = {entry.name: entry.shape for entry in theirs}
        self._general = across_layers(self._shapes)
        self._pieces = defaultdict(list)
        for use in survey.uses:
            self._pieces[use.entry.name] += use.pieces
        learnt = [use for use in survey.uses if not use.follows and use.entry.floating]
        self._matrices = union(use.bit for use in learnt if use.role == "matrix")
        self._vectors = union(use.bit for use in learnt if use.role in ("gain", "table"))

    def bundles(self, entry: Entry, taken: Taken) -> list[tuple[float, Bundle]]:
        """The likeliest that are still free, each with the cost of its place in the order."""
        found: list[tuple[float, Bundle]] = []
        waiting = ~(taken.uses | taken.passed)
        matrices, vectors = self._matrices & waiting, self._vectors & waiting
        pin, rank = self._pinned.get(entry), 0
        for bundle in self._bundles.fitting(entry.shape):
            if bundle.bits & taken.pieces or (pin and bundle.pieces[0].term.name != pin):
                continue
            cost = min((bundle.upstream & matrices).bit_count(), 3) + min(0.15 * rank, 0.9)
            cost += 0.4 * min((bundle.upstream & vectors).bit_count(), 3)
            if bundle.uses & taken.passed & ~taken.uses:
                cost += 1.5
            elif not bundle.pieces[0].use.follows:
                rank += 1
            found.append((cost, bundle))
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
        self, entry: Entry, taken: Taken, clues: Clues, read: Collection[str], is_blank: bool
    ) -> list[Option]:
        """Their values are bundles, or sources that need no arranging."""
        role = role_of(entry)
        options = self._biases(entry, role, taken, clues)
        if not (clues.is_standard and role == "bias" and options):
            found = [
                self._option(entry, role, cost, bundle, taken, clues, read)
                for cost, bundle in self.bundles(entry, taken)
            ]
            options += filter(None, found)
        if not entry.trainable and not is_blank:  # the port may have computed it
            is_buffer = all(not self._learnt(o) and o.unlikeness > 0.3 for o in options)
            options.append(Option(-1 if is_buffer else 2.5, KEEP, "its own values"))
        elif role in ("gain", "bias") and entry.trainable and not is_wide(entry):
            fill = Source((Fill("ones" if role == "gain" else "zeros", entry.shape),))
            options.append(Option(4, fill, str(fill), "fill"))
        else:
            options.append(Option(_NOTHING, KEEP, "nothing"))
        options.sort(key=lambda option: option.cost)
        likely = [option for option in options if option.cost <= options[0].cost + _REACH]
        return likely[:_MOST_OPTIONS]

    def due(self, entry: Entry, source: Source, uses: int) -> Due:
        bias = bias_for(source, self._survey.biases, self._shapes)
        try:
            return Due(entry, bias, bias.shape(self._shapes) if bias else (), uses)
        except CheckpointError:  # a user's rule cut the matrix's columns
            return Due(entry, None, (), uses)

    @staticmethod
    def _learnt(option: Option) -> bool:
        return not isinstance(option.value, Bundle) or option.value.pieces[0].use.is_learnt

    def _option(
        self,
        entry: Entry,
        role: Role | None,
        cost: float,
        bundle: Bundle,
        taken: Taken,
        clues: Clues,
        read: Collection[str],
    ) -> Option | None:
        use = bundle.pieces[0].use
        is_repeat = use.entry.name in read and not bundle.uses & taken.uses
        if use.entry.floating != entry.floating or (is_repeat and use.follows):
            return None
        cost += 1.5 * is_repeat + 1.5 * use.follows + 0.2 * (len(bundle.pieces) > 1)
        cost += 1.5 * all(fit.reshaped for fit in fits(bundle.shape, entry.shape))
        if role and use.role and role != use.role:
            cost += 5 if clues.is_standard else 1.5
        cost += 3 * (
            is_matrix(entry) != (use.role == "matrix")
            and use.role != "table"
            and not is_wide(use.entry)
        )
        if clues.mate:
            cost += (use.entry.owners[0] is not clues.mate) * (4 if clues.is_standard else 0.5)
        if clues.distances:
            best = min(clues.distances.values())
            seen = [clues.distances[given] for given in use.inputs if given in clues.distances]
            if (distance := min(seen, default=best + 0.2)) > best:
                cost += min(1 + 4 * (distance - best), 3) if best else 5
        unlike = min(unlikeness(entry.name, piece.term.name) for piece in bundle.pieces)
        return Option(
            cost + unlike,
            bundle,
            " + ".join(str(piece.term) for piece in bundle.pieces),
            tuple((self._general[piece.term.name], piece.place) for piece in bundle.pieces),
            bundle.uses,
            unlike,
        )

    def _biases(self, entry: Entry, role: Role | None, taken: Taken, clues: Clues) -> list[Option]:
        options = []
        for age, due in enumerate(reversed(taken.due) if entry.floating else ()):
            together = due.matrix.owners[-1] in entry.owners
            if is_matrix(entry) and not vector_role(entry.name):
                continue
            if (
                due.source
                and (ways := fits(due.shape, entry.shape))
                and (together or not clues.is_standard)
            ):
                source = followed_by(due.source, ways[0].steps)
                unlike = min(unlikeness(entry.name, n) for n in (*source.names, due.matrix.name))
                cost = (
                    0.2 * age
                    + unlike
                    + (-0.3 if together else 1)
                    + 1.5 * (role not in ("bias", None))
                )
                if self._pinned.get(entry, source.names[0]) in source.names:
                    habit = source.renamed(self._general.__getitem__)
                    options.append(Option(cost, source, str(source), habit, due.uses, unlike))
            elif together and not due.source and role == "bias":
                fill = Source((Fill("zeros", entry.shape),))
                options.append(Option(1.5, fill, str(fill), "fill"))
        return options
