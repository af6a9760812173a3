"""How close a tensor of the port is to one of the reference, whatever the order of its axes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

import numpy as np

from parity.matching.shapes import regroups, squeezed
from parity.records import Array, Moments, Shape

UNRELATED = math.sqrt(2)
"""The distance between two tensors that have nothing to do with each other."""

_SAME = 0.01
_MOST_ELEMENTS = 1 << 14
_MOST_ROWS = 24
_MOST_AXES = 5


@dataclass(frozen=True)
class View:
    """How the port's tensor is laid on the reference's: transposed, reshaped, transposed."""

    first: tuple[int, ...]
    shape: Shape
    then: tuple[int, ...]

    def of(self, ours: Array) -> Array:
        return ours.squeeze().transpose(self.first).reshape(self.shape).transpose(self.then)

    def back(self, theirs: Array, shape: Shape) -> Array:
        moved = [squeezed(shape)[axis] for axis in self.first]
        laid = theirs.squeeze().transpose(np.argsort(self.then)).reshape(moved)
        return laid.transpose(np.argsort(self.first)).reshape(shape)


@dataclass(frozen=True)
class Closeness:
    distance: float
    """Between the two as unit vectors, so that a wrong scale does not count."""
    view: View | None = None


@dataclass(eq=False)
class Activation:
    """A tensor of the reference's run."""

    array: Array
    hidden: Array | None
    upstream: int
    """The bits of the uses of weights that it depends on."""
    channels_last: bool = True
    turns: bool = False
    """It holds queries or keys, whose channels another rotary order moves."""

    @cached_property
    def moments(self) -> Moments:
        return Moments.of(self.array)

    def closeness(self, ours: Array, moments: Moments) -> Closeness | None:
        """None if the two cannot be set side by side."""
        if ours.size != self.array.size or ours.size == 1:
            return self._by_rows(ours)
        has_same_numbers = is_telling(moments) and moments.near(self.moments)
        if has_same_numbers and self._is_in_order(ours):
            return Closeness(0)
        places, theirs = self._sample
        found = None
        for view in self._views(ours.shape):
            distance = _distance(view.of(ours)[places], theirs)
            if not found or distance < found.distance:
                found = Closeness(distance, view)
            if distance < _SAME:
                break
        if found and has_same_numbers and (found.distance < _SAME or self._may_be_laid_as(ours)):
            return Closeness(0)
        return found

    def _is_in_order(self, ours: Array) -> bool:
        """The usual case, told from some elements. A prime spacing reaches every channel."""
        step = next((prime for prime in (101, 11) if ours.size > 4096 * prime), 1)
        gaps = ours.reshape(-1)[::step] - self.array.reshape(-1)[::step]
        return bool(np.abs(gaps).max() < _SAME * self.moments.rms)

    def _may_be_laid_as(self, ours: Array) -> bool:
        """Whether the same numbers in another order are a layout, and not channels mixed up."""
        if self.turns or sorted(squeezed(ours.shape)) != sorted(squeezed(self.array.shape)):
            return True
        rows = self._by_rows(ours)
        return bool(rows and rows.distance < _SAME)

    @cached_property
    def _sample(self) -> tuple[tuple[Array, ...], Array]:
        array = self.array.squeeze()
        flat = np.arange(min(array.size, _MOST_ELEMENTS))
        if array.size > len(flat):
            flat = np.sort(np.random.default_rng(0).integers(0, array.size, len(flat)))
        if self.hidden is not None:
            flat = flat[~np.broadcast_to(self.hidden, self.array.shape).flat[flat]]
        places = np.unravel_index(flat, array.shape)
        return places, array[places]

    def _views(self, shape: Shape) -> Iterator[View]:
        ours, theirs = squeezed(shape), squeezed(self.array.shape)
        kept = tuple(range(len(ours))), tuple(range(len(theirs)))
        yield View(kept[0], theirs, kept[1])
        longer = max(ours, theirs, key=len)
        for axes in list(permutations(range(len(longer))))[1:] if len(longer) <= _MOST_AXES else ():
            moved = tuple(longer[axis] for axis in axes)
            if longer is ours and regroups(moved, theirs):
                yield View(axes, theirs, kept[1])
            elif longer is not ours and regroups(moved, ours):
                yield View(kept[0], moved, tuple(np.argsort(axes)))

    def _by_rows(self, ours: Array) -> Closeness | None:
        """For a port that works on other rows: one sample at a time, or only the last token."""
        theirs = self.array
        if not (self.channels_last and ours.ndim and theirs.shape[-1:] == ours.shape[-1:] > (3,)):
            return None
        few, many = sorted((a.reshape(-1, a.shape[-1]) for a in (ours, theirs)), key=len)
        few = few[:: -(-len(few) // _MOST_ROWS)]
        nearest = (_unit(few) @ _unit(many).T.astype(np.float64)).max(1)
        return Closeness(float(np.sqrt(np.maximum(2 - 2 * nearest, 0)).mean()))


def is_telling(moments: Moments) -> bool:
    """Not if they are all zero, or those of a mask that was added and drowns the rest."""
    return 0 < moments.rms <= 30 * abs(moments.peak) < math.inf


def _unit(rows: Array) -> Array:
    rows = np.nan_to_num(rows.astype(np.float64), posinf=0, neginf=0)
    unit: Array = rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-300)
    return unit


def _distance(ours: Array, theirs: Array) -> float:
    first, second = _unit(ours), _unit(theirs)
    return float(np.linalg.norm(first - second)) if first.any() == second.any() else UNRELATED
