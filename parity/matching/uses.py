"""What the reference does with each of its weights."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any

from parity.matching.closeness import Activation, is_telling
from parity.matching.names import Role
from parity.migration.operations import Groups
from parity.migration.sources import Term
from parity.records import SAME_MOMENTS, Entry, Moments, Shape
from parity.trees import Slot


def union(masks: Iterable[int]) -> int:
    return reduce(or_, masks, 0)


@dataclass(eq=False)
class Attention:
    """One softmax over the products of queries and keys."""

    head: int
    """The size of a head."""
    scored: int
    """The bits of the uses that make its queries and keys."""
    turned: set[int]
    """How many rows of a head the rotary positions may turn. Empty if there are none."""


@dataclass(eq=False)
class Use:
    """One operator meeting one weight. Sets of uses are integers, with a bit for each."""

    entry: Entry
    term: Term
    """For a matrix, with its outputs as rows."""
    shape: Shape
    role: Role | None
    bit: int
    upstream: int
    inputs: list[Activation]
    """The operator's own, and those of the modules that begin with it."""
    oriented: bool = True
    """Whether the operator told which axis holds the outputs."""
    follows: bool = False
    """Whether it is the bias of a matrix."""
    is_shared: bool = False
    """It stands for that of every expert, and so has no inputs of its own."""
    attention: Attention | None = None
    lengths: set[int] = field(default_factory=set)
    """Of the axes that its result is reshaped into. Head counts are among them."""
    groups: Groups = 1
    pieces: list[Piece] = field(default_factory=list)


@dataclass(eq=False)
class Piece:
    """All of a use, or one projection of a fused one."""

    use: Use
    term: Term
    shape: Shape
    bit: int
    place: int
    turns: bool
    """Whether its rows are queries or keys."""


@dataclass(frozen=True, eq=False)
class Landmark:
    """An operator's result, of which only enough is kept to know it again."""

    moments: Moments
    upstream: int
    behind: int
    """The uses upstream of its matrices. Their layout is right if this tensor is."""
    scored: int
    """If it holds attention's scores, the uses that made the queries and keys."""


@dataclass
class Survey:
    """One pass of the reference."""

    uses: list[Use] = field(default_factory=list)
    biases: dict[str, Term] = field(default_factory=dict)
    """The bias of each matrix."""
    outputs: list[tuple[Any, Activation]] = field(default_factory=list)
    """Each with its key."""
    tables: dict[Slot, int] = field(default_factory=dict)
    """For each input of ids, the rows of the table that it indexes."""
    is_idle: bool | None = None
    """Whether the first attention had nothing to choose between."""
    serial: set[str] = field(default_factory=set)
    """The samples of supposed experts, of which one was seen to depend on another."""
    results: dict[int, list[Landmark]] = field(default_factory=lambda: defaultdict(list))
    """Every operator's result, by size and in the order of magnitude."""

    def uses_in(self, mask: int) -> Iterator[Use]:
        while mask:
            use = self.uses[mask.bit_length() - 1]
            mask ^= use.bit
            yield use

    def add(self, size: int, landmark: Landmark) -> None:
        if is_telling(landmark.moments):
            insort(self.results[size], landmark, key=_rms)

    def recognise(self, size: int, moments: Moments) -> Landmark | None:
        """The earliest tensor with these numbers, if the reference made one."""
        known, slack = self.results.get(size, []), SAME_MOMENTS * moments.rms
        start = bisect_left(known, moments.rms - slack, key=_rms)
        near = known[start : bisect_right(known, moments.rms + slack, key=_rms)]
        found = [other for other in near if is_telling(moments) and moments.near(other.moments)]
        return min(found, key=lambda landmark: landmark.upstream, default=None)


def _rms(landmark: Landmark) -> float:
    return landmark.moments.rms
