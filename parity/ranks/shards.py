"""Tell from its numbers which part of the reference's weights a rank's weight is."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from parity.pairing.fingerprints import Fingerprint, Links, find_lines
from parity.records import Array, Weight

_MOST_SECTIONS = 3


@dataclass(frozen=True, eq=False)
class Piece:
    """Rows or columns that a port weight shares with a reference weight."""

    source: Weight
    axis: int
    """The port's. For a vector, 0."""
    ours: Array
    theirs: Array
    our_count: int
    their_count: int
    noun: str

    @property
    def is_whole(self) -> bool:
        return len(self.theirs) >= self.their_count

    def __str__(self) -> str:
        return f"{self.noun} {spans(self.theirs)} of {self.source.name}"

    def is_due(self, rank: int, ranks: int) -> bool:
        """Whether it is the part that goes with this rank, of each section if there are several.

        Ranks may share a part, as they do key heads, and the last may be short, as a vocabulary.
        """
        held, count = np.sort(self.theirs), self.their_count
        options = [sections(count, k, rank, ranks) for k in range(1, _MOST_SECTIONS + 1)]
        options += [
            sections(count, 1, rank * parts // ranks, parts)
            for parts in range(1, ranks)
            if not ranks % parts
        ]
        options.append(np.arange(count)[rank * self.our_count : (rank + 1) * self.our_count])
        return any(np.array_equal(held, option) for option in options)


def sections(count: int, number: int, rank: int, ranks: int) -> Array:
    """The rank's part of each of a number of sections."""
    parts = (np.array_split(part, ranks)[rank] for part in np.array_split(np.arange(count), number))
    return np.concatenate(list(parts))


def spans(places: Array) -> str:
    ordered = np.unique(places)
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)
    spelt = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(spelt[:4] + ["..."] * (len(spelt) > 4))


class Index:
    """The lines of all the reference's matrices."""

    def __init__(self, weights: Iterable[Weight]) -> None:
        self.marks = {weight: Fingerprint(weight) for weight in weights}
        self._keys = [
            (mark, axis)
            for mark in self.marks.values()
            if mark.is_matrix and mark.constant is None
            for axis in mark.axes
        ]
        parts = [mark.sorted_lines[axis] for mark, axis in self._keys]
        lines = np.concatenate([np.empty(0, np.uint64), *parts])
        order = np.argsort(lines)
        self._lines = lines[order]
        self._owners = np.repeat(np.arange(len(parts)), list(map(len, parts)))[order]

    def pieces(self, weights: Iterable[Weight]) -> dict[Weight, list[Piece]]:
        """For each of one rank's weights that has any telling numbers."""
        marks = [mark for mark in map(Fingerprint, weights) if mark.constant is None]
        theirs = [mark for mark in self.marks.values() if not mark.is_matrix]
        links = Links([m.weight for m in marks if not m.is_matrix], [m.weight for m in theirs])
        found = {}
        for mark in marks:
            pieces = []
            for axis in mark.axes if mark.is_matrix else ():
                sharing = self._sharing(mark.sorted_lines[axis])
                pieces += [_piece(mark, axis, *self._keys[owner]) for owner in sharing]
            if not mark.is_matrix:
                linked = links.linked(mark.weight)
                pieces = [_piece(mark, 0, other, 0) for other in theirs if other.digest in linked]
            found[mark.weight] = [piece for piece in pieces if len(piece.ours)]
        return found

    def _sharing(self, lines: Array) -> Array:
        starts, ends = (np.searchsorted(self._lines, lines, side) for side in ("left", "right"))
        counts = ends - starts
        hits = np.repeat(ends - counts.cumsum(), counts) + np.arange(counts.sum())
        return np.asarray(np.unique(self._owners[hits]))

    def holds_numbers_of(self, weight: Weight) -> Weight | None:
        """The reference's matrix that has all of a sample of its numbers, however arranged."""
        numbers = weight.read().ravel()
        sample = numbers[:: max(numbers.size // 64, 1)]
        larger = (w for w, m in self.marks.items() if m.is_matrix and w.size > weight.size)
        return next((w for w in larger if np.isin(sample, w.read()).all()), None)


def _piece(mark: Fingerprint, axis: int, other: Fingerprint, their_axis: int) -> Piece:
    wanted, among = mark.lines[axis], other.lines[their_axis]
    places = find_lines(wanted, among)
    found = np.flatnonzero((places >= 0) & (wanted != 0))
    if found.size:  # lines of zeros, such as a padding row, lie where their neighbours say
        steps = np.arange(len(wanted))
        near = found[np.minimum(np.searchsorted(found, steps), len(found) - 1)]
        beside = np.clip(places[near] + steps - near, 0, len(among) - 1)
        places = np.where(wanted != 0, places, np.where(among[beside] == 0, beside, -1))
    ours = np.flatnonzero(places >= 0) if found.size else found
    noun = ("rows", "columns")[their_axis] if other.is_matrix else "elements"
    return Piece(other.weight, axis, ours, places[ours], len(wanted), len(among), noun)
