"""Every set of the reference's weights that has the size and shape of a port weight."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import combinations

from parity.matching.names import usual_place
from parity.matching.shapes import fits
from parity.matching.uses import Piece, Survey, union
from parity.records import Shape, pattern_of

_MOST_JOINED = 4
_SMALL_FAMILY = 8


@dataclass(frozen=True, eq=False)
class Bundle:
    """One piece, or several that a port might have fused."""

    pieces: tuple[Piece, ...]
    shape: Shape
    bits: int
    uses: int
    upstream: int

    @property
    def is_local(self) -> bool:
        """Whether its pieces are of one layer, and not the same weight of several."""
        names = {piece.term.name for piece in self.pieces}
        return len({name.rsplit(".", 2)[0] for name in names}) == 1 or len(names) > _MOST_JOINED

    @classmethod
    def of(cls, pieces: tuple[Piece, ...]) -> Bundle:
        first = pieces[0].shape
        if len(pieces) > 1:
            first = (sum(piece.shape[0] for piece in pieces), *first[1:])
        if len(pieces) <= _MOST_JOINED:
            pieces = tuple(sorted(pieces, key=lambda piece: usual_place(piece.term.name)))
        uses = [piece.use for piece in pieces]
        return cls(
            pieces,
            first,
            union(piece.bit for piece in pieces),
            union(use.bit for use in uses),
            union(use.upstream for use in uses),
        )


class Bundles:
    def __init__(self, survey: Survey) -> None:
        pieces = [piece for use in survey.uses for piece in use.pieces]
        found = {(piece,): None for piece in pieces} | dict.fromkeys(_joinable(pieces))
        self._by_size = defaultdict(list)
        for bundle in sorted(map(Bundle.of, found), key=lambda bundle: bundle.bits & -bundle.bits):
            if not bundle.uses & bundle.upstream:
                self._by_size[math.prod(bundle.shape)].append(bundle)
        self._by_shape: dict[Shape, list[list[Bundle]]] = {}

    def fitting(self, shape: Shape) -> list[list[Bundle]]:
        """In the order of the reference's pass, as chains: each bundle is behind the one before."""
        if shape not in self._by_shape:
            chains: list[list[Bundle]] = []
            for bundle in self._by_size[math.prod(shape)]:
                if fits(bundle.shape, shape):
                    if not chains or chains[-1][-1].upstream & ~bundle.upstream:
                        chains.append([])
                    chains[-1].append(bundle)
            self._by_shape[shape] = chains
        return self._by_shape[shape]


def _joinable(pieces: list[Piece]) -> Iterator[tuple[Piece, ...]]:
    """Matrices with the same columns that share their input, their parent or their name."""
    families: dict[Hashable, list[Piece]] = defaultdict(list)
    for piece in pieces:
        use, name = piece.use, piece.term.name
        ties: list[Hashable] = [use]
        if use.role == "matrix":
            ties += [name, ("parent", name.rsplit(".", 2)[0])]
            ties += [tie for given in use.inputs[:1] for tie in (given, (given, pattern_of(name)))]
            ties += [("experts", use.upstream)] * use.is_shared
        for tie in ties:
            families[tie, piece.shape[1:], use.is_shared].append(piece)
    for family in [family for family in families.values() if len(family) > 1]:
        yield tuple(family)
        for size in range(2, _MOST_JOINED + 1):
            if len(family) <= _SMALL_FAMILY:
                yield from combinations(family, size)
            else:
                yield from (tuple(family[i : i + size]) for i in range(len(family) - size + 1))
