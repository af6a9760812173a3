"""Which cell of the port stands for a part of the reference, by the weights that both hold."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable

from parity.records import Node
from parity.training.drops import Drop
from parity.training.pair import Pair


class Homes:
    def __init__(self, pair: Pair, called: Collection[Node]) -> None:
        """``called`` has the port's cells that a pass calls, as it does no ``CellList``."""
        self._port, self._called = pair.ours.adapter, called
        self._known: dict[Node, list[Node]] = {}
        self._holders: dict[Node, list[Node]] = defaultdict(list)
        for entry, source in pair.sources.items():
            for origin in (pair.entries[name] for name in source.names):
                if not entry.owners[1:] and not origin.owners[1:]:  # a tie tells no place
                    self._holders[origin.owners[0]].append(entry.owners[0])

    def distance(self, a: Drop, b: Drop) -> float:
        """In calls, between the cells that they belong in. Infinite unless one holds the other."""
        short, long = sorted((self._home(a), self._home(b)), key=len)
        return len(long) - len(short) if short[0] in long else math.inf

    def due_in(self, drop: Drop) -> Node:
        """The innermost cell that must make this dropout of the reference's."""
        home, near = self._home(drop), self._around(drop.between)
        is_between = sum(bool(self._holders[module]) for module in drop.between) == 2
        return near[0] if is_between and home[0] in near else home[0]

    def _home(self, drop: Drop) -> list[Node]:
        if (owner := drop.owner) not in self._known:
            is_ours = owner in self._port.parts
            self._known[owner] = self._callers(owner) if is_ours else self._around(owner.walk())
        return self._known[owner]

    def _around(self, modules: Iterable[Node]) -> list[Node]:
        """The cells that hold all that stands for these modules, the innermost first."""
        lineages = [self._callers(cell) for module in modules for cell in self._holders[module]]
        common = (
            [cell for cell in lineages[0] if all(cell in each for each in lineages)]
            if lineages
            else []
        )
        return [cell for cell in common if cell.children or not cell.builtin] or [self._port.root]

    def _callers(self, cell: Node) -> list[Node]:
        return [cell] * (cell in self._called) + (self._callers(cell.parent) if cell.parent else [])
