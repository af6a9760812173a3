"""The ways in which a port may lay out the same numbers: other axis order, split or merged axes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, permutations
from operator import mul

import numpy as np

from parity.records import Array, Shape, Value

_MOST_AXES = 5


@dataclass(frozen=True)
class Layout:
    """Reshaped to ``split`` and transposed by ``order``, the port's tensor is in our order."""

    shape: Shape
    split: Shape
    order: tuple[int, ...]

    def flat_indices(self, indices: Array) -> Array:
        """Where the reference's flat indices lie in the port's tensor."""
        if len(self.split) < 2:
            return indices
        place = np.unravel_index(indices, [self.split[axis] for axis in self.order])
        moved = [place[axis] for axis in np.argsort(self.order)]
        return np.asarray(np.ravel_multi_index(moved, self.split))


@dataclass(frozen=True)
class View:
    """A value of the reference, as the port lays it out."""

    value: Value
    layout: Layout

    @classmethod
    def plain(cls, value: Value) -> View:
        return cls(value, Layout(value.shape, (value.size,), (0,)))

    def align(self, port: Array) -> Array:
        """The port's tensor in the reference's layout."""
        layout = self.layout
        return port.reshape(layout.split).transpose(layout.order).reshape(self.value.shape)

    def restore(self, aligned: Array) -> Array:
        """The inverse of `align`."""
        layout = self.layout
        if len(layout.split) > 1:
            split = aligned.reshape([layout.split[axis] for axis in layout.order])
            aligned = np.ascontiguousarray(split.transpose(np.argsort(layout.order)))
        return aligned.reshape(layout.shape)


def value_of(view: View | None) -> Value | None:
    return view.value if view else None


@lru_cache(maxsize=4096)
def layouts(port: Shape, reference: Shape) -> tuple[Layout, ...]:
    """Every way to get from one shape to the other by moving, splitting or merging whole axes.

    The plain reshape comes first. (2, 3) to (3, 2) is a transposition and no reshape: reshaping
    where one should transpose is a fault, and must not pass for a layout.
    """
    ours, theirs = (tuple(n for n in shape if n != 1) for shape in (port, reference))
    size = int(np.prod(ours, dtype=np.int64))
    if size != np.prod(theirs, dtype=np.int64):
        return ()
    found = []
    if _refines(ours, theirs) or _refines(theirs, ours):
        found.append(Layout(port, (size,), (0,)))
    fine, coarse = (ours, theirs) if len(ours) >= len(theirs) else (theirs, ours)
    if len(fine) <= _MOST_AXES:
        for order in list(permutations(range(len(fine))))[1:]:
            moved = tuple(fine[axis] for axis in order)
            if _refines(moved, coarse):
                back = tuple(np.argsort(order).tolist())
                found.append(
                    Layout(port, fine, order) if fine is ours else Layout(port, moved, back)
                )
    return tuple(found)


def _refines(fine: Shape, coarse: Shape) -> bool:
    return set(accumulate(coarse, mul)) <= set(accumulate(fine, mul))
