"""Recognise a weight by the numbers in it, however it was transposed, split or fused.

A *line* is a row or a column of a weight, or one element of a vector. Its hash is a sum over its
elements' bits, so it does not depend on their order. A whole weight's digest is the sum over all.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from parity.records import Array, Weight

Digest = tuple[int, int, int]

_CHUNK = 1 << 16
_SAMPLED_LINES = 32
_CANDIDATES = 8


class Fingerprint:
    def __init__(self, weight: Weight) -> None:
        self.weight = weight
        self.is_matrix = sum(length > 1 for length in weight.shape) > 1
        matrix = self._matrix()
        self._lines = {0: _hash_lines(matrix, 0)}
        halves = self._lines[0].view(np.uint32).reshape(-1, 2).sum(0, dtype=np.uint32)
        self.digest: Digest = (weight.size, int(halves[0]), int(halves[1]))
        first = matrix.item(0)
        uniform = first == matrix.item(-1) and bool((matrix == first).all())
        self.constant: float | None = first if uniform else None
        """The value of every element, for a weight that says nothing about which one it is."""

    @property
    def axes(self) -> tuple[int, ...]:
        return (0, 1) if self.is_matrix else (0,)

    def lines(self, axis: int) -> Array:
        """The hash of each row (axis 0) or column (axis 1)."""
        if axis not in self._lines:
            self._lines[axis] = _hash_lines(self._matrix(), axis)
        return self._lines[axis]

    def _matrix(self) -> Array:
        array = np.ascontiguousarray(self.weight.read(), np.float32)
        return array.reshape(next((length for length in array.shape if length > 1), 1), -1)


def _hash_lines(matrix: Array, axis: int) -> Array:
    bits = matrix.view(np.uint32)
    sums = np.zeros((bits.shape[axis], 2), np.uint32)
    step = max(1, _CHUNK // bits.shape[1])
    for start in range(0, len(bits), step):
        part = bits[start : start + step]
        # Weights that were once bfloat16 have 16 zero bits: mix, or their sums would collide.
        mixed = part >> 16
        mixed ^= part
        mixed *= mixed
        target = sums[start : start + step] if axis == 0 else sums
        target[:, 0] += part.sum(1 - axis, dtype=np.uint32)
        target[:, 1] += mixed.sum(1 - axis, dtype=np.uint32)
    return sums.view(np.uint64).ravel()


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

    def __init__(self, port: Iterable[Weight], reference: Iterable[Weight]) -> None:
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
        self._link_parts(
            [mark for digest, mark in ours.items() if digest not in self.whole],
            [mark for digest, mark in theirs.items() if digest not in self.whole],
        )

    def __getitem__(self, weight: Weight) -> Fingerprint:
        if weight not in self._prints:
            self._prints[weight] = Fingerprint(weight)
        return self._prints[weight]

    def linked(self, weight: Weight) -> list[Digest]:
        return [partner.digest for partner in self.partners.get(self[weight].digest, ())]

    def missing_lines(self, mark: Fingerprint) -> tuple[int, int]:
        """How many of a weight's lines the other side lacks, and of how many.

        Zeros that pad a weight, or that stand for an absent bias in a fused one, are not missed.
        """
        partners = self.partners.get(mark.digest)
        if not partners:
            return len(mark.lines(0)), len(mark.lines(0))
        if mark.digest in self.whole:
            return 0, len(mark.lines(0))
        held = np.concatenate([p.lines(axis) for p in partners for axis in p.axes])
        counts = [
            (int((~np.isin(lines, held) & (lines != 0)).sum()), len(lines))
            for lines in map(mark.lines, mark.axes)
        ]
        return min(counts, key=lambda count: count[0] / count[1])

    def _link_parts(self, ours: list[Fingerprint], theirs: list[Fingerprint]) -> None:
        """Link weights of which one holds most of the other's lines."""
        if not ours or not theirs:
            return
        table = _LineTable(theirs)
        for mark in ours:
            for other in table.candidates(mark):
                if mark.is_matrix == other.is_matrix and overlap(mark, other):
                    self.partners[mark.digest].append(other)
                    self.partners[other.digest].append(mark)


class _LineTable:
    """The lines of many weights, sorted."""

    def __init__(self, marks: list[Fingerprint]) -> None:
        self._marks = marks

    @cached_property
    def _sorted(self) -> tuple[Array, Array]:
        parts = [
            np.unique(np.concatenate([mark.lines(axis) for axis in mark.axes]))
            for mark in self._marks
        ]
        lines = np.concatenate(parts)
        order = np.argsort(lines)
        return lines[order], np.repeat(np.arange(len(parts)), list(map(len, parts)))[order]

    def candidates(self, mark: Fingerprint) -> list[Fingerprint]:
        lines, owners = self._sorted
        wanted = np.concatenate([mark.lines(axis) for axis in mark.axes])
        wanted = wanted[wanted != 0]
        starts, ends = (np.searchsorted(lines, wanted, side) for side in ("left", "right"))
        # A line that many weights share, as one bfloat16 number is, tells little: rarest first.
        rare = np.flatnonzero(ends - starts == 1)
        votes = np.bincount(owners[starts[rare]], minlength=1)
        tally = Counter({int(owner): int(votes[owner]) for owner in np.flatnonzero(votes)})
        common = np.flatnonzero(ends - starts > 1)
        for line in common[np.argsort((ends - starts)[common])][: 8 * _SAMPLED_LINES]:
            tally.update(owners[starts[line] : ends[line]].tolist())
        most = None if mark.is_matrix else 2 * _CANDIDATES
        return [self._marks[owner] for owner, _ in tally.most_common(most)]


def _telling(marks: Iterable[Fingerprint]) -> dict[Digest, Fingerprint]:
    return {mark.digest: mark for mark in marks if mark.constant is None}


def overlap(first: Fingerprint, second: Fingerprint) -> bool:
    """Whether the larger weight holds the smaller, or a good part of it."""
    small, large = sorted((first, second), key=lambda mark: mark.weight.size)
    # Lines of a matrix never agree by chance. Single numbers do, so a vector must be contained.
    share = 0.25 if small.is_matrix else 0.98
    for axis in small.axes:
        values, counts = np.unique(small.lines(axis), return_counts=True)
        values, counts = values[values != 0], counts[values != 0]
        for other in large.axes:
            held = np.sort(large.lines(other))
            room = np.searchsorted(held, values, "right") - np.searchsorted(held, values, "left")
            if counts.size and np.minimum(counts, room).sum() >= share * counts.sum():
                return True
    return False
