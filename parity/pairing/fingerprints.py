"""Recognise a weight by the numbers in it, however it was transposed, split or fused.

A *line* is a row or a column of a weight, or one element of a vector. Its hash is a sum over its
elements' bits, so it does not depend on their order. A whole weight's digest is the sum over all.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property, reduce
from operator import attrgetter, xor

import numpy as np

from parity.chunks import CHUNK, row_chunks, shared_out
from parity.precision.formats import rounded
from parity.records import Array, Weight

Digest = tuple[int, int, int]

_SHARED, _CONTAINED = 0.25, 0.98
"""How much of a matrix, or of a vector, another must hold: single numbers can agree by chance."""
_PART = 2 * CHUNK
"""With less, two threads spend their time on handing over Python's lock."""
_LEAST_STACKED = 8
"""Shorter last axes are a convolution's kernel."""


class Fingerprint:
    def __init__(self, weight: Weight, dtype: str | None = None) -> None:
        """``dtype``: the half precision to which the numbers are rounded first."""
        self.weight = weight
        self._dtype = dtype
        self.is_matrix = sum(length > 1 for length in weight.shape) > 1
        self.axes = (0, 1) if self.is_matrix else (0,)
        matrix = self._matrix()
        self.digest: Digest = (weight.size, *_hash_whole(matrix.view(np.uint32).ravel()))
        first = matrix.item(0)
        uniform = first == matrix.item(-1) and bool((matrix == first).all())
        self.constant: float | None = first if uniform else None
        """The value of every element, for a weight that says nothing about which one it is."""

    @property
    def holds_vectors(self) -> bool:
        """Stacked biases are a matrix, of which a port may hold any elements."""
        return not self.is_matrix or "bias" in self.weight.name.rpartition(".")[2]

    @cached_property
    def lines(self) -> tuple[Array, ...]:
        """The hashes of the rows and, for a matrix, of the columns."""
        return _hash_lines(self._matrix().view(np.uint32))[: len(self.axes)]

    @cached_property
    def sorted_lines(self) -> tuple[Array, ...]:
        """Without the lines of zeros, which every weight may have."""
        return tuple(map(_sorted, self.lines))

    @cached_property
    def inner_lines(self) -> tuple[Array, ...]:
        """For a stack of matrices, such as experts: the rows of them all, and their columns.

        For a stack of biases, its elements.
        """
        shape = [length for length in self.weight.shape if length > 1]
        if len(shape) == 2 and self.holds_vectors:
            return _hash_lines(self._matrix().view(np.uint32).reshape(-1, 1))[:1]
        if len(shape) != 3 or min(shape[1:]) < _LEAST_STACKED:
            return ()
        hashes = map(_hash_lines, self._matrix().view(np.uint32).reshape(shape))
        return tuple(map(np.concatenate, zip(*hashes, strict=True)))

    @cached_property
    def cuts(self) -> list[tuple[Array, int]]:
        """Each way to cut it into lines: those that are not zeros, sorted, and how many in all."""
        pairs = zip(self.sorted_lines, self.lines, strict=True)
        inner = [(_sorted(lines), len(lines)) for lines in self.inner_lines]
        return [*((ordered, len(lines)) for ordered, lines in pairs), *inner]

    @cached_property
    def as_one_line(self) -> Array:
        """Its hash as a row of a weight that stacks it with others."""
        halves = self.lines[0].view(np.uint32).reshape(-1, 2)
        return halves.sum(0, dtype=np.uint32).view(np.uint64)  # type: ignore[no-any-return]

    @property
    def all_lines(self) -> Array:
        return np.concatenate([lines for lines, _ in self.cuts])

    def _matrix(self) -> Array:
        array = np.ascontiguousarray(rounded(self.weight.read(), self._dtype))
        return array.reshape(next((length for length in array.shape if length > 1), 1), -1)


def _sorted(lines: Array) -> Array:
    return np.sort(lines[lines != 0])


def _mix(bits: Array) -> Array:
    """Weights that were once bfloat16 have 16 zero bits, and their plain sums would collide."""
    mixed = bits >> 16
    mixed ^= bits
    mixed *= mixed
    return mixed


def _hash_whole(bits: Array) -> tuple[int, int]:
    if bits.size <= CHUNK:
        return int(bits.sum(dtype=np.uint32)), int(_mix(bits).sum(dtype=np.uint32))

    def fold(part: slice) -> tuple[int, int]:  # so many numbers differ enough without mixing
        return int(bits[part].sum(dtype=np.uint32)), int(np.bitwise_xor.reduce(bits[part]))

    sums, parities = zip(*shared_out(fold, row_chunks(bits.size, 1, _PART)), strict=True)
    return sum(sums) % 2**32, reduce(xor, parities)


def _hash_lines(bits: Array) -> tuple[Array, ...]:
    def fold(rows: slice) -> list[Array]:
        halves = (bits[rows], _mix(bits[rows]))
        return [np.stack([h.sum(axis, dtype=np.uint32) for h in halves], 1) for axis in (1, 0)]

    rows, columns = zip(*shared_out(fold, row_chunks(len(bits), bits.shape[1], _PART)), strict=True)
    sums = np.concatenate(rows), reduce(np.add, columns)
    return tuple(halves.view(np.uint64).ravel() for halves in sums)


def count_shared(some: Array, among: Array) -> int:
    """How many of some sorted lines are among other sorted ones, each taken at most once."""
    if not some.size or not among.size:
        return 0
    repeat = np.arange(len(some)) - np.searchsorted(some, some)
    places = np.searchsorted(among, some) + repeat
    return int(((among.take(places, mode="clip") == some) & (places < len(among))).sum())


def find_lines(wanted: Array, among: Array) -> Array:
    """Where each wanted line is among the others, or -1. Equal lines keep their order."""
    order = np.argsort(among, kind="stable")
    places = order[np.minimum(np.searchsorted(among, wanted, sorter=order), len(among) - 1)]
    found = among[places] == wanted
    if found.any():
        steps = np.arange(len(wanted))
        offsets, counts = np.unique((places - steps)[found], return_counts=True)
        straight = np.clip(steps + offsets[counts.argmax()], 0, len(among) - 1)
        places = np.where(among[straight] == wanted, straight, places)
    return np.where(found, places, -1)


class Links:
    """Which of the reference's weights share their numbers with each of the port's."""

    def __init__(
        self, port: Iterable[Weight], reference: Iterable[Weight], dtype: str | None = None
    ) -> None:
        self.dtype = dtype
        self._prints: dict[Weight, Fingerprint] = {}
        self.port = [self[weight] for weight in port]
        self.reference = [self[weight] for weight in reference]
        self.partners: dict[Digest, list[Fingerprint]] = defaultdict(list)
        """For a digest of either side, one weight of the other side for each linked digest."""
        ours, theirs = _telling(self.port), _telling(self.reference)
        for digest in ours.keys() & theirs.keys():
            self.partners[digest].append(theirs[digest])
        self.whole = set(self.partners)
        """The digests that both sides hold."""
        self._stacked: set[Digest] = set()
        """Those that are one row of a weight of the other side."""
        self._link_parts(
            [mark for digest, mark in ours.items() if digest not in self.whole],
            [mark for digest, mark in theirs.items() if digest not in self.whole],
        )

    def __getitem__(self, weight: Weight) -> Fingerprint:
        if weight not in self._prints:
            self._prints[weight] = Fingerprint(weight, self.dtype)
        return self._prints[weight]

    def linked(self, weight: Weight) -> list[Digest]:
        return [partner.digest for partner in self.partners.get(self[weight].digest, ())]

    def missing_lines(self, mark: Fingerprint) -> tuple[int, int]:
        """How many of a weight's lines the other side lacks, and of how many.

        Zeros that pad a weight, or that stand for an absent bias in a fused one, are not missed.
        """
        partners = self.partners.get(mark.digest)
        if not partners or mark.digest in self.whole:
            return int(not partners), 1
        if mark.digest in self._stacked:
            return 0, 1
        parts = (p.as_one_line if p.digest in self._stacked else p.all_lines for p in partners)
        held = np.sort(np.concatenate(list(parts)))
        counts = [
            (int((held.take(np.searchsorted(held, lines), mode="clip") != lines).sum()), count)
            for lines, count in mark.cuts
        ]
        return min(counts, key=lambda count: count[0] / count[1])

    def _link_parts(self, ours: list[Fingerprint], theirs: list[Fingerprint]) -> None:
        """Link weights of which one holds most of the other's lines."""
        if not ours or not theirs:
            return
        for takes_part in (attrgetter("is_matrix"), attrgetter("holds_vectors")):
            table = _LineTable(list(filter(takes_part, theirs)))
            for mark in filter(takes_part, ours):
                for other in table.candidates(mark):
                    if overlap(mark, other):
                        self._link(mark, other)
        for some, others in ((ours, theirs), (theirs, ours)):
            left = [mark for mark in some if mark.digest not in self.partners]
            table = _LineTable([mark for mark in others if mark.is_matrix and left])
            for mark in left:
                for stack in table.holding(mark.as_one_line):
                    self._link(mark, stack)
                    self._stacked.add(mark.digest)

    def _link(self, first: Fingerprint, second: Fingerprint) -> None:
        self.partners[first.digest].append(second)
        self.partners[second.digest].append(first)


class _LineTable:
    """The lines of many weights, sorted, so that a weight is not tried against each in turn."""

    def __init__(self, marks: list[Fingerprint]) -> None:
        self._marks = marks
        parts = [np.unique(mark.all_lines) for mark in marks]
        lines = np.concatenate([np.empty(0, np.uint64), *parts])
        order = np.argsort(lines)
        self._lines = lines[order]
        self._sizes = np.array(list(map(len, parts)), np.intp)
        self._owners = np.repeat(np.arange(len(parts)), self._sizes)[order]

    def candidates(self, mark: Fingerprint) -> list[Fingerprint]:
        wanted = np.unique(mark.all_lines)
        needed = 1 if mark.is_matrix else _CONTAINED * np.minimum(self._sizes, len(wanted))
        return self.holding(wanted, needed)

    def holding(self, wanted: Array, needed: Array | int = 1) -> list[Fingerprint]:
        """The weights that have so many of these lines."""
        starts, ends = (np.searchsorted(self._lines, wanted, side) for side in ("left", "right"))
        counts = ends - starts
        hits = np.repeat(ends - counts.cumsum(), counts) + np.arange(counts.sum())
        votes = np.bincount(self._owners[hits], minlength=len(self._marks))
        return [self._marks[owner] for owner in np.flatnonzero(votes >= needed)]


def _telling(marks: Iterable[Fingerprint]) -> dict[Digest, Fingerprint]:
    return {mark.digest: mark for mark in marks if mark.constant is None}


def overlap(first: Fingerprint, second: Fingerprint) -> bool:
    """Whether the larger weight holds the smaller, or a good part of it."""
    small, large = sorted((first, second), key=lambda mark: mark.weight.size)
    share = _SHARED if small.is_matrix else _CONTAINED
    return any(
        count_shared(some, among) >= share * len(some) > 0
        for some, _ in small.cuts
        for among, _ in large.cuts
    )
