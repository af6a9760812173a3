"""What must not change an output: the padding, the other samples, and later tokens."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from parity.fuzzing.inputs import Layout
from parity.fuzzing.space import BATCH, LENGTH, TARGET_LENGTH, Values
from parity.records import Array, Shape

INVARIANTS = {
    "padding": "What the padding holds changes real positions",
    "independence": "The other samples of the batch change a sample",
    "causality": "Later tokens change earlier positions",
}


@dataclass(frozen=True)
class Disturbance:
    """Other numbers in one part of the inputs."""

    invariant: str
    arrays: list[Array]
    batch: int
    length: int = 0
    first: int = 0
    """The sample that is kept, or the first position that is not."""

    def kept(self, shape: Shape) -> Array | None:
        """Where an output of this shape should stay as it was, if that can be told."""
        if self.invariant == "padding":
            return np.ones(shape, bool)
        if shape[:1] != (self.batch,):
            return None
        kept = np.zeros(shape, bool)
        if self.invariant == "independence":
            kept[self.first] = True
        elif len(shape) > 2 and shape[1] == self.length:
            kept[:, : self.first] = True
        return kept


def disturbances(
    layout: Layout, arrays: dict[str, Array], hidden: dict[str, Array], values: Values
) -> Iterator[Disturbance]:
    """One for each invariant that this case can show."""
    batch = values.get(BATCH, 1)
    data = [n for n, a in arrays.items() if layout.is_data(n, a) and BATCH in layout.roles[n][:1]]

    def disturbed(parts: dict[str, Array]) -> list[Array]:
        """``parts``: the samples to change, or for each length the positions."""
        changed = dict(arrays)
        for name in data:
            part = parts.get(str((*layout.roles[name], None)[1]), parts.get(BATCH))
            if part is not None:
                array = arrays[name]
                part = part.reshape(part.shape + (1,) * (array.ndim - part.ndim))
                changed[name] = np.where(part, _others(array), array)
        return list(changed.values())

    if any(mask.any() for mask in hidden.values()):
        yield Disturbance("padding", disturbed(hidden), batch)
    if batch > 1:
        others = np.arange(batch) != batch // 2
        yield Disturbance("independence", disturbed({BATCH: others}), batch, first=batch // 2)
    role = TARGET_LENGTH if TARGET_LENGTH in values else LENGTH
    if (length := values.get(role, 1)) > 1:
        later = np.broadcast_to(np.arange(length) >= length // 2, (batch, length))
        yield Disturbance("causality", disturbed({role: later}), batch, length, length // 2)


def movement(before: Array, after: Array, kept: Array) -> float:
    """The largest change among the kept elements, relative to the largest of those."""
    if before.shape != after.shape:
        return np.inf
    kept = kept & np.isfinite(before)
    if not kept.any():
        return 0.0
    before, after = before[kept].astype(float), after[kept].astype(float)
    moved = np.abs(after - before).max() / (np.abs(before).max() or 1.0)
    return float(moved) if np.isfinite(moved) else np.inf


def _others(array: Array) -> Array:
    """Other numbers within the same range."""
    if array.dtype.kind in "iu":
        return np.where(array > array.min(), array - 1, array.max()).astype(array.dtype)
    return np.roll(array.ravel()[::-1], 1).reshape(array.shape)
