"""Find how a port's weight was arranged from the reference's, by the numbers that both hold.

The same arrangement then applies to the reference's gradients.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice, product
from typing import Any

import numpy as np

from parity.capture.probes import probe_indices
from parity.pairing.fingerprints import Fingerprint, count_shared, find_lines
from parity.pairing.layouts import Layout, View, layouts
from parity.records import Array, Shape, Value, Weight

Read = Callable[[Weight], Array]

_ELEMENTS = 2
"""In place of an axis: the lines are single elements."""
_INNER = 3
"""With the next: they are the rows, or the columns, of all the matrices in a stack."""
_MOST_CHOICES = 27


@dataclass(frozen=True, eq=False)
class Part:
    """What is taken of one of the reference's weights."""

    weight: Weight
    axis: int = 0
    taken: Array | None = None
    """For each line along the axis, whether it is. None for all of the weight."""

    @property
    def share(self) -> float:
        return 1.0 if self.taken is None else float(self.taken.mean())

    def overlaps(self, other: Part) -> bool:
        if self.taken is None or other.taken is None or self.axis != other.axis:
            return True
        return bool(2 * (self.taken & other.taken).sum() > min(self.taken.sum(), other.taken.sum()))


@dataclass(frozen=True, eq=False)
class Arrangement:
    parts: Sequence[Part]
    make: Callable[[Read], Array]
    """From arrays like the reference's weights to one like the port's, with 0 where it has more."""
    places: Array | None = None
    """Where each of the port's lines lies among those of the parts, end to end, or -1."""
    sure: Array | None = None
    """The elements whose counterpart is known, if it is not all of them."""


def _values(weight: Weight) -> Array:
    return np.asarray(weight.read(), np.float32)


def whole(ours: Weight, theirs: Weight) -> Iterator[Arrangement]:
    """Reshaped or transposed."""
    probed, ways = _ways(ours.shape, theirs.shape)
    mine, wanted = _values(ours), _values(theirs).take(probed)
    for layout, places in ways.items():
        if np.array_equal(mine.take(places), wanted):
            yield Arrangement([Part(theirs)], partial(_relaid, theirs, layout))


@lru_cache(maxsize=256)
def _ways(ours: Shape, theirs: Shape) -> tuple[Array, dict[Layout, Array]]:
    """A few of the reference's elements, and where each layout has them."""
    size, last = math.prod(ours), (theirs or (1,))[-1]
    probed = np.r_[probe_indices(size), 0:size:last, 0:last]
    ways = [*layouts(ours, theirs), Layout(ours, (size,), (0,))]
    return probed, {layout: layout.flat_indices(probed) for layout in ways}


def _relaid(weight: Weight, layout: Layout, read: Read) -> Array:
    array = read(weight)
    return View(Value.of(array), layout).restore(array)


def by_lines(mark: Fingerprint, others: Sequence[Fingerprint]) -> Iterator[Arrangement]:
    """Rows or columns, from one matrix or several, in any order."""
    weight = mark.weight
    for axis, (wanted, ordered) in _cuts(mark).items():
        sources = []
        for other in others:
            shared = [
                (count_shared(ordered, among), along, lines)
                for along, (lines, among) in _cuts(other).items()
                if other.weight.size * len(wanted) == weight.size * len(lines)
            ]
            if shared and max(shared)[0]:
                sources.append((other.weight, *max(shared)[1:]))
        if not sources:
            continue
        places = find_lines(wanted, np.concatenate([lines for _, _, lines in sources]))
        taken = _taken(places, [len(lines) for _, _, lines in sources])
        parts = [Part(w, along, t) for (w, along, _), t in zip(sources, taken, strict=True)]
        # A line that is a whole matrix may have any order between its ends.
        columns = slice(None) if mark.inner_lines or others[0].inner_lines else [0, -1]
        found, own = _gathered(parts, places, _values, columns), _lines(_values(weight), axis)
        if np.array_equal(found, own[..., columns].reshape(found.shape)):
            yield Arrangement(parts, partial(_joined, parts, places, axis, weight.shape), places)


def _cuts(mark: Fingerprint) -> dict[int, tuple[Array, Array]]:
    """By axis, the lines as they come, and sorted."""
    inner = enumerate(mark.inner_lines, _INNER)
    pairs = zip([*enumerate(mark.lines), *inner], mark.cuts, strict=False)
    return {axis: (lines, ordered) for (axis, lines), (ordered, _) in pairs}


def alongside(
    vector: Weight, matrix: Arrangement, siblings: Callable[[Weight], Sequence[Weight]]
) -> Iterator[Arrangement]:
    """A bias, in the order of its matrix's lines: its own numbers may repeat, or all be 0."""
    places = matrix.places
    if places is None or len(places) != vector.size:
        return
    options: list[list[Weight | None]] = [
        [*(w for w in siblings(part.weight) if _has_one_for_each_line(w, part)), None]
        for part in matrix.parts
    ]
    for chosen in islice(product(*options), _MOST_CHOICES):
        pairs = list(zip(chosen, matrix.parts, strict=True))
        parts = [Part(weight, 0, part.taken) for weight, part in pairs if weight]
        make = partial(_strung, pairs, places, vector.shape)
        is_distinct = len({part.weight for part in parts}) == len(parts) > 0
        if is_distinct and np.array_equal(make(_values), _values(vector)):
            yield Arrangement(parts, make)


def _has_one_for_each_line(vector: Weight, part: Part) -> bool:
    is_flat = vector.size == max(vector.shape) or part.axis >= _INNER
    return is_flat and part.taken is not None and vector.size == len(part.taken)


def by_elements(ours: Weight, others: Sequence[Weight]) -> Iterator[Arrangement]:
    """Any other order. An element whose number occurs twice has no certain counterpart."""
    wanted = _values(ours).ravel()
    among = np.concatenate([_values(other).ravel() for other in others])
    numbers, first, counts = np.unique(among, return_index=True, return_counts=True)
    at = np.minimum(np.searchsorted(numbers, wanted), len(numbers) - 1)
    sure = (numbers[at] == wanted) & (counts[at] == 1)
    places = np.where(sure, first[at], -1)
    taken = np.split(np.isin(among, wanted), np.cumsum([other.size for other in others])[:-1])

    def make(read: Read) -> Array:
        found = np.concatenate([read(other).ravel() for other in others])
        return np.where(sure, found[places], 0).reshape(ours.shape)

    if sure.any():
        axes = [_ELEMENTS * (other.size != max(other.shape)) for other in others]
        parts = [Part(*each) for each in zip(others, axes, taken, strict=True)]
        yield Arrangement(parts, make, sure=sure.reshape(ours.shape))


def _taken(places: Array, counts: list[int]) -> list[Array]:
    taken = np.zeros(sum(counts), bool)
    taken[places[places >= 0]] = True
    return np.split(taken, np.cumsum(counts)[:-1])


def _lines(array: Array, axis: int) -> Array:
    """A view with the elements of each line on its last axis."""
    if axis >= _INNER:
        return array.squeeze().swapaxes(1, 2) if axis > _INNER else array.squeeze()
    matrix = array.reshape(next((length for length in array.shape if length > 1), 1), -1)
    return matrix.T if axis else matrix


def _picked(lines: Array, places: Array) -> Array:
    if lines.ndim == 3:
        picked: Array = lines[np.divmod(places, lines.shape[1])]
    elif places[0] >= 0 and (np.diff(places) == 1).all():
        return lines[places[0] : places[-1] + 1]
    else:
        picked = lines[places]
    picked[places < 0] = 0
    return picked


def _gathered(parts: Sequence[Part], places: Array, read: Read, columns: Any) -> Array:
    arrays = [_lines(read(part.weight), part.axis)[..., columns] for part in parts]
    flat = (array.reshape(-1, array.shape[-1]) for array in arrays)
    return _picked(np.concatenate(list(flat)) if arrays[1:] else arrays[0], places)


def _joined(parts: Sequence[Part], places: Array, axis: int, shape: Shape, read: Read) -> Array:
    lines = _gathered(parts, places, read, slice(None))
    if axis > _INNER:
        count = next(length for length in shape if length > 1)
        return lines.reshape(count, -1, lines.shape[-1]).swapaxes(1, 2).reshape(shape)
    return (lines.T if axis == 1 else lines).reshape(shape)


def _strung(
    pairs: Sequence[tuple[Weight | None, Part]], places: Array, shape: Shape, read: Read
) -> Array:
    vectors = [read(w).ravel() if w else np.zeros_like(part.taken, "f") for w, part in pairs]
    return _picked(np.concatenate(vectors), places).reshape(shape)
