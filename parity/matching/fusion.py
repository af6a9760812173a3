"""Tell how the reference cuts the result of a fused matrix into its projections."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from parity.migration.operations import Groups, Part
from parity.records import Array


@dataclass
class Slices:
    """Sums of squares survive reshaping, so they show which channels each slice holds."""

    channels: Array
    """The sum of squares of each of the result's channels."""
    positions: int
    seen: list[tuple[int, float]] = field(default_factory=list)
    """The channel count and sum of squares of each slice, in order."""

    @classmethod
    def of(cls, result: Array, axis: int) -> Slices:
        rows = np.moveaxis(result, axis, -1).reshape(-1, result.shape[axis])
        return cls(np.square(rows, dtype=np.float64).sum(0), len(rows))

    def add(self, array: Array) -> None:
        count, rest = divmod(array.size, self.positions)
        if not rest and 0 < count < len(self.channels):
            self.seen.append((count, float(np.square(array, dtype=np.float64).sum())))

    def parts(self) -> list[Part]:
        """The fewest parts that were all sliced out, or none."""
        for shares in sorted(set(self._shares()), key=len):
            most, rest = divmod(len(self.channels), sum(shares))
            for count in [n for n in range(1, most + 1) if not rest and most % n == 0]:
                groups: Groups = "rows" if count == most > 1 else count
                parts = [
                    Part(sum(shares[:place]), sum(shares), share, groups)
                    for place, share in enumerate(shares)
                ]
                if all(self._was_seen(part.apply(self.channels)) for part in parts):
                    return parts
        return []

    def _shares(self) -> Iterator[tuple[int, ...]]:
        total, counts = len(self.channels), [count for count, _ in self.seen[:16]]
        candidates = [(count,) * (total // count) for count in counts if total // count <= 9]
        candidates += [(total - 2 * count, count, count) for count in counts if 2 * count < total]
        candidates += [tuple(counts[:end]) for end in range(2, len(counts) + 1)]
        for rows in candidates:
            if sum(rows) == total:
                yield tuple(count // math.gcd(*rows) for count in rows)

    def _was_seen(self, channels: Array) -> bool:
        squares = channels.sum()
        return any(n == len(channels) and abs(s - squares) < 1e-9 * s for n, s in self.seen)
