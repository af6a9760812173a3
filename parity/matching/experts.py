"""Let one expert stand for all of a mixture's, whether a side holds them in stacks or one by one.

The search then makes each choice once. It need not know how many there are, or which the tokens
reach.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from parity.errors import CheckpointError
from parity.matching.arranging import followed_by
from parity.matching.names import vector_role
from parity.matching.roles import is_wide, role_of
from parity.matching.shapes import squeezed
from parity.migration.operations import Reshape
from parity.migration.sources import Fill, Source, Term
from parity.migration.stacking import into_stack, on_stacks, out_of_stack, with_terms
from parity.records import Entry, Node

_NUMBERED = re.compile(r"(?:^|\.|expert_?)(\d+)(?![^.])")
_MOST_FUSED = 4


@dataclass(frozen=True, eq=False)
class Crew:
    """The same weight of every expert."""

    sample: Entry
    """The first expert's. For a stack it has the stack's name, and one expert's shape."""
    members: tuple[Entry, ...]
    count: int

    @property
    def is_stack(self) -> bool:
        return len(self.members) == 1


Mixture = list[Crew]
"""What one list of experts holds, or the stacks of one layer."""


class Side:
    """A model's weights, with a sample in place of each crew."""

    def __init__(self, entries: Collection[Entry], mixtures: list[Mixture]) -> None:
        self.crews = {crew.sample.name: crew for mixture in mixtures for crew in mixture}
        self.places = {
            member: (crew, index)
            for crew in self.crews.values()
            for index, member in enumerate(crew.members)
        }
        self.entries = list(dict.fromkeys(map(self.sample, entries)))

    def sample(self, entry: Entry) -> Entry:
        return self.places[entry][0].sample if entry in self.places else entry

    def count(self, name: str) -> int:
        """How many experts the weight stands for, or 0."""
        return self.crews[name].count if name in self.crews else 0


class Experts:
    def __init__(
        self,
        ours: Collection[Entry],
        theirs: Collection[Entry],
        forced: Mapping[Entry, Source],
        serial: Collection[str] = (),
    ) -> None:
        """``serial`` names the samples of what proved to be layers, one after the other."""
        held = _routed(theirs, [*_stacks(theirs), *_lists(theirs)])
        held = [m for m in held if not any(crew.sample.name in serial for crew in m)]
        wanted = _like(_routed(ours, [*_stacks(ours), *_lists(ours)]), held) if held else []
        wanted = wanted or _routed(ours, list(_flat_stacks(ours, held)))
        if all(member in forced for m in wanted for crew in m for member in crew.members):
            wanted = []
        wanted, held = _innermost(_like(wanted, held)), _innermost(_like(held, wanted))
        self.ours, self.theirs = Side(ours, _like(wanted, held)), Side(theirs, _like(held, wanted))
        self._forced = forced
        self._shapes = {entry.name: entry.shape for entry in self.theirs.entries}

    def suits(self, entry: Entry, name: str) -> bool:
        """Whether both weights stand for as many experts, or neither is an expert's."""
        return self.ours.count(entry.name) == self.theirs.count(name)

    def spread(self, entry: Entry, source: Source) -> Source:
        """The source of a weight that the port really holds, from that of its sample."""
        if entry in self._forced:
            return self._forced[entry]
        if not all(self.suits(self.ours.sample(entry), name) for name in source.names):
            raise CheckpointError(
                f"{entry.name} fits only {source}, which is for another number of experts. Nothing "
                "was loaded. Check the port's sizes against the config, or force a rule."
            )
        if entry not in self.ours.places or not source.parts:
            return source
        crew, index = self.ours.places[entry]
        if not crew.is_stack:
            return self._of_expert(source, index)
        if isinstance(fill := source.parts[0], Fill) and not source.names:
            return Source((Fill(fill.name, entry.shape),))
        if all(self.theirs.crews[name].is_stack for name in source.names):
            source = on_stacks(source, crew.count, self._shapes)
        else:
            each = [self._of_expert(source, index) for index in range(crew.count)]
            joined = replace(source, steps=()).shape(self._shapes)
            source = into_stack(each, joined, crew.sample.shape)
        stack = (crew.count, *crew.sample.shape)
        return followed_by(source, [Reshape(stack, entry.shape)] * (stack != entry.shape))

    def _of_expert(self, source: Source, index: int) -> Source:
        def own(term: Term) -> Term:
            crew = self.theirs.crews[term.name]
            if crew.is_stack:
                return out_of_stack(term, index, crew.count)
            return Term(crew.members[index].name, term.steps)

        return with_terms(source, own)


def is_named_expert(entry: Entry) -> bool:
    return "expert" in f"{entry.name} {entry.owners[0].kind.__name__}".lower()


def _routed(entries: Collection[Entry], mixtures: list[Mixture]) -> list[Mixture]:
    """Those that are called experts, or that have a router beside them."""
    routers: dict[tuple[Node, int], set[int]] = defaultdict(set)
    for entry in entries if mixtures else ():
        if len(entry.shape) == 2 and role_of(entry) in ("matrix", None):
            for block in _around(entry, 3):
                for count, width in (entry.shape, entry.shape[::-1]):
                    routers[block, count].add(width)

    def is_routed(crew: Crew) -> bool:
        sample = crew.sample
        # A list's own layers lie between its weights and its block.
        blocks = _around(sample, 3) if crew.is_stack else _above(crew)
        widths = {width for block in blocks for width in routers.get((block, crew.count), ())}
        return is_wide(sample) and (is_named_expert(sample) or bool(widths & {*sample.shape}))

    return [m for m in mixtures if any(map(is_routed, m))]


def _around(entry: Entry, depth: int | None = None) -> list[Node]:
    nodes = entry.owners[:1]
    while (parent := nodes[-1].parent) and len(nodes) != depth:
        nodes.append(parent)
    return nodes


def _above(crew: Crew) -> list[Node]:
    first, last = _around(crew.members[0]), _around(crew.members[-1])
    return [node for node in first if node in last][:3]


def _stacks(entries: Collection[Entry]) -> Iterator[Mixture]:
    held: dict[tuple[Node, int], Mixture] = defaultdict(list)
    for entry in entries:
        is_stack = len(entry.shape) == 3 or (len(entry.shape) == 2 and _is_bias(entry))
        if is_stack and entry.floating and entry.shape[0] > 1 and not entry.owners[0].builtin:
            sample = replace(entry, shape=entry.shape[1:])
            held[entry.owners[0], entry.shape[0]].append(Crew(sample, (entry,), entry.shape[0]))
    return iter(held.values())


def _flat_stacks(entries: Collection[Entry], others: list[Mixture]) -> Iterator[Mixture]:
    """A cell's matrices, if they have room for just the other side's experts, end to end."""
    for count, size in {(mixture[0].count, _size(mixture)) for mixture in others}:
        held: dict[Node, Mixture] = defaultdict(list)
        for entry in entries:
            if len(entry.shape) == 2 and not (entry.owners[0].builtin or entry.shape[0] % count):
                rows, columns = entry.shape[0] // count, entry.shape[1]
                if rows > 1 or _is_bias(entry):
                    sample = replace(entry, shape=(rows, columns) if rows > 1 else (columns,))
                    held[entry.owners[0]].append(Crew(sample, (entry,), count))
        yield from (mixture for mixture in held.values() if _size(mixture) == size)


def _size(mixture: Mixture) -> int:
    """Of one expert's matrices."""
    return sum(crew.sample.size for crew in mixture if is_wide(crew.sample))


def _is_bias(entry: Entry) -> bool:
    return bool(vector_role(entry.name)) or "bias" in entry.name.rpartition(".")[2]


def _lists(entries: Collection[Entry]) -> Iterator[Mixture]:
    lists: dict[str, dict[str, dict[int, Entry]]] = defaultdict(lambda: defaultdict(dict))
    for entry in entries:
        for number in _NUMBERED.finditer(entry.name):
            before, after = entry.name[: number.start(1)], entry.name[number.end(1) :]
            lists[before][after][int(number[1])] = entry
    for weights in lists.values():
        numbers = range(max(map(len, weights.values())))
        if numbers[1:] and all(
            each.keys() == set(numbers) and len({entry.shape for entry in each.values()}) == 1
            for each in weights.values()
        ):
            yield [
                Crew(each[0], tuple(each[number] for number in numbers), len(numbers))
                for each in weights.values()
            ]


def _like(mixtures: list[Mixture], others: list[Mixture]) -> list[Mixture]:
    """Those whose every matrix could be cut from the other side's, or joined of them."""

    def forms(mixture: Mixture) -> set[tuple[int, tuple[int, ...]]]:
        return {(c.count, squeezed(c.sample.shape)) for c in mixture if is_wide(c.sample)}

    def are_akin(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
        small, large = sorted(map(math.prod, (first, second)))
        return bool({*first} & {*second}) and not large % small and large <= _MOST_FUSED * small

    known = {form for mixture in others for form in forms(mixture)}
    return [
        mixture
        for mixture in mixtures
        if all(
            any(count == n and are_akin(shape, other) for n, other in known)
            for count, shape in forms(mixture)
        )
    ]


def _innermost(mixtures: list[Mixture]) -> list[Mixture]:
    """A list of layers may be as long as each layer's list of experts."""
    found, taken = [], set[Entry]()
    for mixture in sorted(mixtures, key=lambda m: sum(len(crew.members) for crew in m)):
        members = {member for crew in mixture for member in crew.members}
        if taken.isdisjoint(members):
            found.append(mixture)
            taken |= members
    return found
