"""Pair a call of a port cell that holds weights with the reference's calls.

Such a pair is an anchor: the one place where the port is *bound* to show a given value. All
that lies between two anchors may be arranged as the port likes.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from parity.pairing.channels import joined, mapped
from parity.pairing.fingerprints import Digest, Fingerprint, Links, overlap
from parity.records import Call, Node, Recording, Value, data

Pins = Mapping[Node, Sequence[Node]]
"""Port cells, and the reference modules that they stand for whatever the evidence says."""

_NEAR = 6
"""How many calls are tried when only the order of calls tells them apart."""


@dataclass
class Anchor:
    calls: list[Call]
    """In the order in which the reference made them."""
    binding: bool
    """Both sides do the same piece of work, so their inputs and outputs must agree."""
    shares: dict[Fingerprint, list[tuple[Fingerprint, Call]]] = field(default_factory=dict)
    """For each matrix of the cell, the reference's that it shares lines with."""
    misplaced: bool = False
    """The cell's weights belong to another module than its place in the run does."""
    pinned: bool = False

    def outputs(self, position: int) -> Iterator[Value]:
        """What the cell's result may be, the simplest form first."""
        yield from data(self.calls[-1].outputs.values())[position : position + 1]
        yield from self._rearranged((0, 1), lambda call: data(call.outputs.values()))
        if self.pinned and len(self.calls) > 1:
            results = [data(call.outputs.values()) for call in self.calls]
            if all(results):
                yield from joined([values[0] for values in results])

    def inputs(self, value: Value) -> Iterator[Value]:
        yield value
        if len(self.calls) == 1 and value.floating:
            yield from self._rearranged((1, 0), lambda _: [value])

    def _rearranged(
        self, axes: tuple[int, int], values: Callable[[Call], list[Value]]
    ) -> Iterator[Value]:
        for mark, shares in self.shares.items():
            if mark.is_matrix and len(shares) == len(self.calls):
                sources = [(other, value) for other, call in shares for value in values(call)[:1]]
                for axis in axes:
                    yield from mapped(mark, axis, sources)


class Anchors:
    """What is known before the port runs: who holds which weights, and who takes which value."""

    def __init__(self, recording: Recording, links: Links, port: Node) -> None:
        self.links = links
        self.consumers: dict[int, list[Call]] = defaultdict(list)
        self.users: dict[Digest, list[Call]] = defaultdict(list)
        self.calls_of: dict[Node, list[Call]] = defaultdict(list)
        self.weighted: list[Call] = []
        for call in recording.calls:
            if call.operator:
                continue
            self.calls_of[call.node].append(call)
            for content in {value.content for value in call.inputs.values()}:
                self.consumers[content].append(call)
            for digest in {links[weight].digest for weight in call.weights}:
                self.users[digest].append(call)
            if any(weight.required for weight in call.weights):
                self.weighted.append(call)
        for users in self.users.values():
            users.sort(key=_enclosing(users).__contains__)
        self.starts = [call.start for call in self.weighted]
        self.rank = {call: rank for rank, call in enumerate(self.weighted)}
        self.spans: dict[Call, tuple[int, int]] = {}
        """The first and last weighted call within a call."""
        for rank, call in enumerate(self.weighted):
            outer: Call | None = call
            while outer:
                self.spans[outer] = (self.spans.get(outer, (rank, rank))[0], rank)
                outer = outer.parent
        self.by_span: dict[tuple[int, int], list[Call]] = defaultdict(list)
        for call, span in self.spans.items():
            self.by_span[span].append(call)
        self.order = {node: number for number, node in enumerate(port.walk())}
        self.marks = {node: self._telling(node) for node in self.order if node.weights}
        self.holders: dict[Digest, list[Node]] = defaultdict(list)
        for node in self.marks:
            for digest in {d for weight in node.weights for d in links.linked(weight)}:
                self.holders[digest].append(node)

    def is_weighted(self, node: Node) -> bool:
        return bool(node.weights) and (
            node.builtin or bool(self.marks[node]) or any(w.required for w in node.weights)
        )

    def is_unit(self, call: Call) -> bool:
        """No call inside it has weights of its own."""
        return not any(child in self.spans for child in call.children)

    def holders_of(self, call: Call) -> list[Node]:
        """The port cells that hold the largest weight of this call."""
        largest = max(call.weights, key=lambda weight: (weight.required, weight.size))
        return self.holders.get(self.links[largest].digest, [])

    def _telling(self, node: Node) -> list[Fingerprint]:
        """The weights to pair by: the matrices, since a stray bias says little, or one vector."""
        marks = [
            mark
            for mark in map(self.links.__getitem__, node.weights)
            if any(
                mark.weight.required or partner.weight.required
                for partner in self.links.partners.get(mark.digest, ())
            )
        ]
        return [mark for mark in marks if mark.is_matrix] or marks[:1]


class Pairer:
    """Pairs the calls of one pass, as they happen."""

    def __init__(self, anchors: Anchors, pins: Pins) -> None:
        self._known = anchors
        self._links = anchors.links
        self._pins = pins
        self._taken: set[Call] = set()
        self._used: set[tuple[Digest, Call]] = set()
        self._first_unused = Counter[tuple[Digest, Digest]]()
        self._ran: set[Node] = set()

    def pair(
        self,
        node: Node,
        number: int,
        given: Value | None,
        fits: Callable[[Call], bool | None],
        time: int,
    ) -> Anchor | None:
        """``given`` is the cell's input if recognised; ``fits`` tells if a call had it.

        ``fits`` gives None where the two inputs cannot be laid over each other.
        """
        known = self._known
        if node not in self._pins and not known.is_weighted(node):
            return None
        self._ran.add(node)
        takers = known.consumers.get(given.content, []) if given else []
        if node in self._pins:
            anchor = self._pinned(node, number)
        else:
            anchor, fresh = self._by_weights(node, takers, fits)
            in_place = anchor and fresh and (anchor.calls[0].module in takers or not anchor.binding)
            if not in_place and not node.weighted_below:
                rival = self._by_input(node, takers)
                if anchor and not rival and fits(anchor.calls[0]) is False:
                    due = (
                        c for c in self._due(node, anchor, time) if not self._waits(c, anchor, fits)
                    )
                    rival = self._by_input(node, list(due))
                if rival and anchor and self._comes_first(anchor.calls[0], rival.calls[0]):
                    rival = None
                anchor = rival or anchor or self._by_order(node, fits, time)
        if anchor:
            for mark, shares in anchor.shares.items() if not anchor.pinned else ():
                self._used.update((mark.digest, call.module) for _, call in shares)
            if anchor.binding or not anchor.misplaced:
                self._taken.update(anchor.calls)
        return anchor

    def _pinned(self, node: Node, number: int) -> Anchor | None:
        groups = (self._known.calls_of[module][number : number + 1] for module in self._pins[node])
        calls = [call for group in groups for call in group]
        if not calls:
            return None
        return Anchor(calls, binding=True, shares=self._order_of(node, calls), pinned=True)

    def _order_of(
        self, node: Node, calls: list[Call]
    ) -> dict[Fingerprint, list[tuple[Fingerprint, Call]]]:
        """What tells the port's order of channels: this cell's weights, or their true holder's."""
        holders = self._known.holders_of(calls[0]) if calls[0].weights else []
        for holder in (node, *holders[:1]):
            shares = {
                mark: found
                for mark in self._known.marks.get(holder, ())
                if (found := [share for call in calls for share in self._shares(mark, call)])
            }
            if shares:
                return shares
        return {}

    def _shares(self, mark: Fingerprint, call: Call) -> list[tuple[Fingerprint, Call]]:
        linked = self._links.linked(mark.weight)
        others = map(self._links.__getitem__, call.weights)
        return [(other, call) for other in others if other.digest in linked][:1]

    def _by_weights(
        self, node: Node, takers: list[Call], fits: Callable[[Call], bool | None]
    ) -> tuple[Anchor | None, bool]:
        """The anchor that the weights call for, and whether none of its calls is used up."""
        shares: dict[Fingerprint, list[tuple[Fingerprint, Call]]] = {}
        fresh = True
        for mark in self._known.marks[node]:
            found = []
            for digest in self._links.linked(mark.weight):
                if call := self._next_user(mark.digest, digest, takers, fits):
                    fresh &= (mark.digest, call) not in self._used
                    other = next(m for w in call.weights if (m := self._links[w]).digest == digest)
                    found.append((other, call))
            if found:
                shares[mark] = sorted(found, key=lambda share: share[1].index)
        calls = sorted({c for found in shares.values() for _, c in found}, key=lambda c: c.index)
        if not calls:
            return None, False
        if node.weighted_below:
            return Anchor(calls, False, shares), fresh
        binding = all(self._known.is_unit(call) and self._holds(node, call) for call in calls)
        inner = None if binding else self._by_operators(node, calls)
        return inner or Anchor(calls, binding, shares), fresh

    def _next_user(
        self, ours: Digest, theirs: Digest, takers: list[Call], fits: Callable[[Call], bool | None]
    ) -> Call | None:
        """Of the calls that use a weight: one with this input, or else the next in order."""
        users = self._known.users.get(theirs, [])
        start = self._first_unused[ours, theirs]
        while start < len(users) and (ours, users[start]) in self._used:
            start += 1
        self._first_unused[ours, theirs] = start
        waiting = [call for call in users[start : start + _NEAR] if (ours, call) not in self._used]
        if len(users) == 1 and waiting:
            return waiting[0]
        taking = [c for c in takers if any(self._links[w].digest == theirs for w in c.weights)]
        unused = [call for call in taking if (ours, call) not in self._used]
        return next(iter(unused or taking or list(filter(fits, waiting)) or waiting), None)

    def _holds(self, node: Node, call: Call) -> bool:
        """No matrix of this call lies with another cell only."""
        for weight in call.weights:
            mark = self._links[weight]
            held = mark.is_matrix and weight.required and mark.digest in self._known.holders
            if held and not any(mark.digest in self._links.linked(own) for own in node.weights):
                return False
        return True

    def _by_operators(self, node: Node, calls: list[Call]) -> Anchor | None:
        """In a close-up: the operators that apply this cell's weights inside a larger module."""
        operators = [child for call in calls for child in call.children if child.operator]
        for mark in self._known.marks[node]:
            shares = [
                (other, call)
                for call in operators
                for other in map(self._links.__getitem__, call.weights)
                if other.is_matrix and call.inputs and overlap(mark, other)
            ]
            if shares:
                return Anchor([call for _, call in shares], True, {mark: shares})
        return None

    def _by_input(self, node: Node, takers: list[Call]) -> Anchor | None:
        """The module that takes this very input and has weights of this size, right or not."""
        known = self._known
        linked = bool(known.marks[node])
        rivals = [
            call
            for call in takers
            if call in known.rank
            and known.is_unit(call)
            and (fit := _fit(node, call))
            and (call not in self._taken or (fit == 1 and not linked))
        ]
        rivals.sort(key=lambda call: (bool(known.holders_of(call)), -_fit(node, call)))
        for call in rivals:
            holders = known.holders_of(call)
            skipped = (h not in self._ran and known.order[h] < known.order[node] for h in holders)
            if not (linked and any(skipped)):
                misplaced = linked and not any(self._shares(m, call) for m in known.marks[node])
                return Anchor([call], _fit(node, call) == 2, misplaced=misplaced)
        return None

    def _comes_first(self, call: Call, rival: Call) -> bool:
        """The call that the weights point to is still open: the port has only run ahead."""
        return call.module not in self._taken and call.index < rival.index

    def _waits(self, call: Call, anchor: Anchor, fits: Callable[[Call], bool | None]) -> bool:
        """The anchor's call could as well come first, and this one's cell is yet to run."""
        holders = self._known.holders_of(call)
        is_ready = all(value.time < call.start for value in anchor.calls[0].inputs.values())
        return is_ready and bool(holders) and self._ran.isdisjoint(holders) and fits(call) is False

    def _due(self, node: Node, anchor: Anchor, time: int) -> list[Call]:
        """The next weighted call, if it is not on a branch beside the anchor's."""
        known = self._known
        ahead = known.weighted[(start := bisect_left(known.starts, time)) : start + _NEAR]
        due = next((call for call in ahead if call not in self._taken), None)
        if due is None or due in anchor.calls or _fit(node, due) < 2:
            return []
        given = [{v.content for v in call.inputs.values()} for call in (due, anchor.calls[0])]
        return [] if given[0] & given[1] else [due]

    def _by_order(
        self, node: Node, fits: Callable[[Call], bool | None], time: int
    ) -> Anchor | None:
        """For weights that say nothing: the nearest module of this size that no cell holds."""
        known = self._known
        middle = bisect_left(known.starts, time)
        ahead = known.weighted[middle : middle + _NEAR]
        behind = known.weighted[max(middle - _NEAR, 0) : middle]
        free = [
            call
            for call in ahead + behind
            if call not in self._taken
            and known.is_unit(call)
            and _fit(node, call) == 2
            and not known.holders_of(call)
        ]
        calls = list(filter(fits, free)) or [call for call in free if call in ahead]
        return Anchor(calls[:1], binding=True) if calls else None


def _enclosing(users: list[Call]) -> set[Call]:
    """The calls around those that use a weight.

    One that holds the weight too may only be keeping it for them, as with shared embeddings.
    """
    found: set[Call] = set()
    for call in users:
        while call.parent and call.parent not in found:
            found.add(call := call.parent)
    return found


def _fit(node: Node, call: Call) -> int:
    """2 if their largest weights are of one size, 1 if one may be a part of the other, else 0."""
    ours, theirs = (max(w, key=lambda weight: weight.size) for w in (node.weights, call.weights))
    shapes = [sorted(length for length in w.shape if length > 1) for w in (ours, theirs)]
    if ours.size == theirs.size and (len(shapes[0]) > 1) == (len(shapes[1]) > 1):
        return 2
    return int(len(shapes[0]) == len(shapes[1]) == 2 and bool(set(shapes[0]) & set(shapes[1])))
