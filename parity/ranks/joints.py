"""Pair the cells that hold weights, on every rank, with the calls of the reference.

What enters such a call and what leaves it are joints: the places where the ranks' tensors, put
together, must be the reference's.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from parity.capture.masks import is_mask
from parity.frameworks.adapter import Arguments
from parity.pairing.fingerprints import Fingerprint
from parity.ranks.reports import Taped
from parity.ranks.shards import Index, Piece
from parity.records import Array, Node, Weight
from parity.runs.tape import Take
from parity.runs.trace import Side


@dataclass(eq=False, repr=False)
class Use:
    """One call of a reference module that has weights and calls no other such module."""

    node: Node
    number: int
    takes_indices: bool
    holdings: list[Holding] = field(default_factory=list)

    @cached_property
    def weights(self) -> list[Weight]:
        return [weight for node in self.node.walk() for weight in node.weights if weight.required]

    @cached_property
    def bias(self) -> Array | None:
        """The one vector beside its one matrix."""
        vectors = [weight for weight in self.weights if len(weight.shape) == 1]
        return vectors[0].read() if len(vectors) == 1 and len(self.weights) == 2 else None


@dataclass(eq=False, repr=False)
class Holding:
    """One call of a cell on one rank, and what it holds of a use's weights."""

    rank: int
    take: Take
    pieces: list[Piece]
    strays: list[Take] = field(default_factory=list)
    """The calls just before it of cells whose weights are not due there."""

    @property
    def is_shard(self) -> bool:
        return bool(self.pieces) and not any(piece.is_whole for piece in self.pieces)

    def array(self, side: Side) -> Array | None:
        arrays = (array for gate, array in self.take.arrays.items() if gate[0] == side)
        return next((array for array in arrays if array.dtype.kind == "f"), None)


@dataclass(eq=False, repr=False)
class Joint:
    use: Use | None
    """None for a final output."""
    side: Side
    holdings: dict[int, Holding]
    arrays: dict[int, Array]
    name: str = ""

    @property
    def is_sharded(self) -> bool:
        return any(holding.is_shard for holding in self.holdings.values())

    @property
    def label(self) -> tuple[str, ...]:
        """Equal for the same joint of every block."""
        cell = next(iter(self.holdings.values())).take.node
        return self.side, role_of(self.use.node) if self.use else self.name, role_of(cell)


class Uses:
    """Observes a pass of the reference."""

    def __init__(self, tensor_type: Any) -> None:
        self.found: list[Use] = []
        self._tensor_type = tensor_type
        self._numbers = Counter[Node]()
        self._open: list[tuple[Use, int]] = []

    def enter(self, node: Node, arguments: Arguments) -> Arguments:
        first = next((a for a in arguments.values() if isinstance(a, self._tensor_type)), None)
        takes_indices = first is not None and not first.is_floating_point()
        self._open.append((Use(node, self._numbers[node], takes_indices), len(self.found)))
        self._numbers[node] += 1
        return arguments

    def leave(self, node: Node, result: Any) -> Any:
        use, before = self._open.pop()
        if len(self.found) == before and any(weight.required for weight in node.weights):
            self.found.append(use)
        return result

    def abandon(self) -> None:
        self._open.pop()


class Pairing:
    def __init__(self, uses: list[Use], index: Index, tapes: Sequence[Taped], staged: bool) -> None:
        """``staged``: the ranks run one after another, and each call is due on one of them."""
        self.uses, self.index, self.tapes, self.staged = uses, index, tapes, staged
        self.pieces: dict[Weight, list[Piece]] = {}
        self.last_strays: dict[int, list[Take]] = {}
        self._users: dict[Weight, list[Use]] = defaultdict(list)
        for use in uses:
            for weight in use.weights:
                self._users[weight].append(use)
        for rank, tape in enumerate(tapes):
            self.pieces.update(index.pieces(w for node in tape.root.walk() for w in node.weights))
            self._pair(rank)
        for ranks in [range(len(tapes))] if staged else [[rank] for rank in range(len(tapes))]:
            self._pair_fresh(ranks)
        self.joints = {use: self._joints(use) for use in uses}

    def _units(self, rank: int) -> list[Take]:
        takes = list(self.tapes[rank].top.walk())[1:]
        return [
            take
            for take in takes
            if any(weight.required for weight in take.node.weights)
            and not any(inner.node.weights for inner in list(take.walk())[1:])
        ]

    def telling(self, node: Node) -> list[Piece]:
        """Those of its matrices, since a bias says little, or else of its first vector."""
        weights = [w for below in node.walk() for w in below.weights if w in self.pieces]
        matrices = [weight for weight in weights if is_matrix(weight)]
        return [piece for weight in matrices or weights[:1] for piece in self.pieces[weight]]

    def _pair(self, rank: int) -> None:
        strays: list[Take] = []
        for take in self._units(rank):
            shares: dict[Use, list[Piece]] = defaultdict(list)
            pieces = self.telling(take.node)
            by_source: dict[Any, list[Piece]] = defaultdict(list)
            for piece in pieces:  # a tied weight is a source under each of its names
                by_source[self.index.marks[piece.source].digest].append(piece)
            for alike in by_source.values():
                users = sorted(
                    {use for piece in alike for use in self._users[piece.source]},
                    key=self.uses.index,
                )
                free = [use for use in users if self._is_free(use, rank, alike)]
                fitting = [use for use in free if use.takes_indices == _takes_indices(take)]
                for use in (fitting or free)[:1]:
                    shares[use] += [piece for piece in alike if piece.source in use.weights]
            for use, held in shares.items():
                use.holdings.append(Holding(rank, take, held, strays))
            is_fresh = not any(weight in self.pieces for weight in take.node.weights)
            strays = [] if shares else strays + [take] * (not is_fresh)
        self.last_strays[rank] = strays

    def _is_free(self, use: Use, rank: int, pieces: list[Piece]) -> bool:
        return not any(
            held.source is piece.source
            and (held.noun != piece.noun or np.isin(piece.theirs, held.theirs).any())
            for holding in use.holdings
            if self.staged or holding.rank == rank
            for held in holding.pieces
            for piece in pieces
        )

    def _pair_fresh(self, ranks: Sequence[int]) -> None:
        """Norms that still hold ones and zeros pair in order, if there are as many of them."""
        marks = self.index.marks
        uses = [u for u in self.uses if all(marks[w].constant is not None for w in u.weights)]
        takes = [
            (rank, take)
            for rank in ranks
            for take in self._units(rank)
            if all(Fingerprint(w).constant is not None for w in take.node.weights if w.required)
        ]
        for use, (rank, take) in zip(uses, takes, strict=True) if len(uses) == len(takes) else ():
            use.holdings.append(Holding(rank, take, []))

    def _joints(self, use: Use) -> list[Joint]:
        cells: dict[str, dict[int, Holding]] = defaultdict(dict)
        for holding in use.holdings:
            cells[holding.take.node.path][holding.rank] = holding
        groups = list(cells.values())
        # Of a module with several matrices, as torch's attention, only the two ends are seen.
        is_chain = sum(map(is_matrix, use.weights)) > 1
        ends: dict[Side, list[dict[int, Holding]]] = {
            "input": groups[:1],
            "output": groups[-1:] if is_chain else groups,
        }
        joints = []
        for side, chosen in ends.items():
            for holdings in chosen:
                arrays = {r: a for r, h in holdings.items() if (a := h.array(side)) is not None}
                if len(arrays) == len(holdings) and not all(map(is_mask, arrays.values())):
                    joints.append(Joint(use, side, holdings, arrays))
        return joints


def role_of(node: Node) -> str:
    """Its path without the numbers of its containers. ``fc1`` and ``fc2`` stay apart."""
    return ".".join("#" if name.isdigit() else name for name in node.path.split("."))


def is_matrix(weight: Weight) -> bool:
    return sum(length > 1 for length in weight.shape) > 1


def _takes_indices(take: Take) -> bool:
    first = next((array for gate, array in take.arrays.items() if gate[0] == "input"), None)
    return first is not None and first.dtype.kind != "f"
