"""Find the dropout that the port leaves out, adds or moves. The loss curves are made without any.

Each side runs in training mode with its dropouts heard and not carried out. Two are the same if
they have one rate and get the same numbers. Others are tried: with each tensor multiplied by the
share that is kept, a dropout before a ReLU agrees with one after it, and one after a residual does
not agree with one before it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import product
from typing import Any

from parity.errors import ModelError
from parity.frameworks.trainer import Trainer
from parity.judging.rates import other_rate, same_rate
from parity.records import Array, Node
from parity.training.batches import Batch
from parity.training.drops import Census, Drop, Resting, by_hand
from parity.training.homes import Homes
from parity.training.outcome import TrainingCulprit
from parity.training.pair import Pair
from parity.wording import numbered

Match = tuple[Drop, Drop]
"""The reference's, and the port's."""

_SAME = 1e-4
_UNITS = {"elements": "single numbers", "channels": "whole channels"}


def dropout_culprits(pair: Pair, batch: Batch) -> list[TrainingCulprit]:
    """It runs inside a session, and leaves the pair reset."""
    try:
        theirs, ours = (_Side(pair, side, batch) for side in pair.sides)
        if pair.objective.agree(theirs.outputs, ours.outputs, batch):
            return list({c.path: c for c in _Check(pair, batch, theirs, ours).culprits()}.values())
        reason = "without it, the outputs still differ when every layer is in training mode."
    except ModelError as error:
        reason = f"it takes every layer in training mode. {str(error).splitlines()[0]}"
    finally:
        pair.reset()
    pair.notes.append(f"Dropout was not compared: {reason}")
    return []


class _Side:
    def __init__(self, pair: Pair, side: Trainer, batch: Batch) -> None:
        self._pair, self._side, self._batch = pair, side, batch
        self._resting: Resting = {}
        census = self._run({}, ())
        if resting := by_hand(side, census.drops):
            self._resting = resting
            side.reset()
            census = self._run({}, ())
        self.drops, self.called = census.drops, census.called
        self.outputs = pair.objective.read(side, census.result)

    def _run(self, factors: dict[int, float], woken: Collection[Node]) -> Census:
        resting = {node: how for node, how in self._resting.items() if node not in woken}
        arguments = self._batch.feed.for_model(self._side.adapter)
        return Census(
            self._side, arguments, self._pair.objective.padding(self._batch), resting, factors
        )

    def _outputs(self, factors: dict[int, float], woken: Collection[Node] = ()) -> list[Array]:
        self._pair.reset()
        return self._pair.objective.read(self._side, self._run(factors, woken).result)

    def scaled(self, drops: Iterable[Drop]) -> list[Array]:
        return self._outputs({drop.number: 1 - (drop.rate or 0) for drop in drops})

    def is_live(self, drops: list[Drop]) -> bool:
        """Whether they reach an output. NaN does so even through weights that are still 0."""
        if drops[0].manner in ("recurrent", "alpha") or not self.outputs:
            return True
        try:
            if drops[0].takes_factor:
                found = self._outputs({drop.number: math.nan for drop in drops})
            else:
                found = self._outputs({}, [drop.node for drop in drops])
        except ModelError:
            return True
        return not self._pair.objective.agree(self.outputs, found, self._batch)


class _Check:
    def __init__(self, pair: Pair, batch: Batch, theirs: _Side, ours: _Side) -> None:
        self._pair, self._batch, self._theirs, self._ours = pair, batch, theirs, ours
        self._due = [drop for drop in theirs.drops if drop.rate != 0]
        self._found = list(ours.drops)
        """Those of each side that have no match yet."""
        self._homes = Homes(pair, ours.called)
        self._distance = self._homes.distance

    def culprits(self) -> Iterator[TrainingCulprit]:
        same = self._match(lambda a, b: _same_rate(a, b) and _same_numbers(a, b))
        hidden = self._match(lambda a, b: _same_rate(a, b) and self._is_unseen(a, b))
        moved = self._match(lambda a, b: _same_rate(a, b) and _can_be_tried(a, b))
        others = self._match(self._has_other_rate)
        self._found = [drop for drop in self._found if drop.rate != 0]
        self._set_aside_drawn()
        matches = [*same, *hidden, *moved, *others]
        if (moved or self._due or self._found) and self._agree(matches, self._due, self._found):
            spare = [*self._due, *self._found]
            others = [m for m in others if not any(_same_numbers(d, s) for d in m for s in spare)]
            self._due = [d for d in self._due if not any(self._shares(d, b) for _, b in matches)]
            self._found = [
                d for d in self._found if not any(self._shares(d, a) for a, _ in matches)
            ]
        else:
            for group in _alike(moved, lambda match: match[1]):
                if not self._agree(group):
                    self._due += [a for a, _ in group]
                    self._found += [b for _, b in group]
        for a, b in same:
            if a.manner != b.manner and {a.manner, b.manner} <= _UNITS.keys():
                evidence = f"It drops {_UNITS[b.manner]}; the reference drops {_UNITS[a.manner]}."
                fix = "Use nn.Dropout for single numbers, and nn.Dropout1d, 2d or 3d for channels."
                yield self._at(b, evidence, fix)
        for a, b in others:
            yield self._at(b, *other_rate(b.rate or 0, a.rate or 0))
        yield from self._unmatched()

    def _unmatched(self) -> Iterator[TrainingCulprit]:
        self._due, self._found = (
            [drop for group in _alike(drops) if side.is_live(group) for drop in group]
            for side, drops in ((self._theirs, self._due), (self._ours, self._found))
        )
        moved = self._match(lambda a, b: _same_rate(a, b) and self._distance(a, b) <= 1)
        for group in _alike(moved, lambda match: match[1]):
            evidence = (
                f"In training mode it {_drops(group[0][1])} of another tensor than the "
                f"reference's {_where([a for a, _ in group])} does."
            )
            yield from (self._at(b, evidence, "Apply it to that tensor.") for _, b in group)
        for drop in self._found:
            evidence = f"In training mode it {_drops(drop)}; the reference drops nothing there."
            yield self._at(drop, evidence, "Remove that dropout.")
        lacking: dict[Node, list[Drop]] = defaultdict(list)
        for drop in self._due:
            lacking[self._homes.due_in(drop)].append(drop)
        for cell, drops in lacking.items():
            like = [d for c, each in lacking.items() if c.pattern == cell.pattern for d in each]
            rate = drops[0].rate
            evidence = (
                f"In training mode the reference's {_where(like)} {_drops(drops[0])}; the port "
                "drops nothing there."
            )
            how = f"Add nn.Dropout(p={rate:.3g}) there" if rate else "Do the same there"
            fix = f"{how}. If the port is only for inference, declare training=False."
            yield self._pair.located(TrainingCulprit(cell.path, "dropout", evidence, fix, 1))

    def _at(self, drop: Drop, evidence: str, fix: str) -> TrainingCulprit:
        culprit = TrainingCulprit(drop.node.path, "dropout", evidence, fix, 1)
        return self._pair.located(culprit, place=None if drop.node.builtin else drop.place)

    def _match(self, fits: Callable[[Drop, Drop], bool]) -> list[Match]:
        """Take the pairs that fit, the nearest first."""
        options = [match for match in product(self._due, self._found) if fits(*match)]
        options.sort(key=lambda match: (self._distance(*match), _gap(*match)))
        matches: list[Match] = []
        taken: set[Drop] = set()
        for match in options:
            if taken.isdisjoint(match):
                matches.append(match)
                taken.update(match)
        self._due = [drop for drop in self._due if drop not in taken]
        self._found = [drop for drop in self._found if drop not in taken]
        return matches

    def _is_unseen(self, a: Drop, b: Drop) -> bool:
        """They are in one place, and nothing could tell them apart."""
        is_closed = not (a.moments and b.moments and a.takes_factor and b.takes_factor)
        return is_closed and _may_be_one(a, b) and self._distance(a, b) < math.inf

    def _has_other_rate(self, a: Drop, b: Drop) -> bool:
        is_inside = (a.is_weights and b.is_weights) or a.manner == "recurrent"
        is_one = _same_numbers(a, b) or (is_inside and self._distance(a, b) <= 1)
        return is_one and a.rate is not None and b.rate is not None and not _same_rate(a, b)

    def _set_aside_drawn(self) -> None:
        """Code that draws by hand may do anything that the other side does there."""

        def unexplained(drops: list[Drop], others: list[Drop]) -> list[Drop]:
            def explains(other: Drop, drop: Drop) -> bool:
                if drop.rate is None:
                    return self._distance(drop, other) < math.inf
                return other.rate is None and self._distance(drop, other) <= 1

            drops = [drop for drop in drops if drop.manner != "noise"]
            return [drop for drop in drops if not any(explains(other, drop) for other in others)]

        due, found = self._due, self._found
        self._due, self._found = unexplained(due, found), unexplained(found, due)

    def _agree(
        self, matches: list[Match], due: Collection[Drop] = (), found: Collection[Drop] = ()
    ) -> bool:
        matches = [(a, b) for a, b in matches if a.takes_factor and b.takes_factor]
        theirs = self._theirs.scaled([*(a for a, _ in matches), *due])
        ours = self._ours.scaled([*(b for _, b in matches), *found])
        return self._pair.objective.agree(theirs, ours, self._batch)

    def _shares(self, drop: Drop, other: Drop) -> bool:
        """One side may do in several calls what the other does in one, as for each head."""
        is_near = self._distance(drop, other) <= 1 and _may_be_one(drop, other)
        is_piece = is_near and not (other.moments and self._has_twin(other))
        return _same_numbers(drop, other) or (is_piece and _same_rate(drop, other))

    def _has_twin(self, drop: Drop) -> bool:
        others = self._ours.drops if drop in self._theirs.drops else self._theirs.drops
        return any(_same_numbers(drop, other) for other in others)


def _same_rate(a: Drop, b: Drop) -> bool:
    return bool(a.rate and b.rate and same_rate(a.rate, b.rate))


def _same_numbers(a: Drop, b: Drop) -> bool:
    return any(one.near(other, _SAME) for one, other in product(a.moments, b.moments))


def _gap(a: Drop, b: Drop) -> float:
    return min(
        (abs(one.rms - other.rms) for one, other in product(a.moments, b.moments)), default=0
    )


def _may_be_one(a: Drop, b: Drop) -> bool:
    """A factor cannot tell attention weights from what is made with them, but a sign can."""
    return not ((a.is_weights and b.is_signed) or (b.is_weights and a.is_signed))


def _can_be_tried(a: Drop, b: Drop) -> bool:
    return a.takes_factor and b.takes_factor and _may_be_one(a, b)


def _alike[T](things: list[T], drop_of: Callable[[Any], Drop] = lambda drop: drop) -> list[list[T]]:
    """Those that come of the same code in every block."""
    groups: dict[object, list[T]] = defaultdict(list)
    for thing in things:
        drop = drop_of(thing)
        groups[drop.node.pattern, drop.node.kind, drop.manner, drop.place].append(thing)
    return list(groups.values())


def _drops(drop: Drop) -> str:
    if drop.rate is None:
        return "draws random numbers, as a dropout does"
    return f"drops {drop.rate * 100:.3g}%" + " of the attention weights" * drop.is_weights


def _where(drops: list[Drop]) -> str:
    return numbered(dict.fromkeys(drop.node.path for drop in drops if drop.node.path)) or "own code"
