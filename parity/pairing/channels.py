"""Build the tensor that a port cell should see from the reference's, where they differ in form.

A fused cell's result is several recorded ones joined, and a split cell's is a part of one. The
weights say which channel is which.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from parity.pairing.fingerprints import Fingerprint, count_shared, find_lines
from parity.records import Array, Shape, Value


def mapped(
    mark: Fingerprint, axis: int, sources: Sequence[tuple[Fingerprint, Value]]
) -> Iterator[Value]:
    """The sources' channels, in the order of the port weight's lines along ``axis``."""
    wanted = mark.lines[axis]
    parts: list[tuple[Value, int, Array]] = []
    for other, value in sources:
        options = [
            (count_shared(mark.sorted_lines[axis], ordered), channel, lines)
            for lines, ordered in zip(other.lines, other.sorted_lines, strict=True)
            if (channel := _channel_axis(value.shape, len(lines), other)) is not None
        ]
        if options:
            _, channel, lines = max(options, key=lambda option: option[0])
            parts.append((value, channel, lines))
    if not parts:
        return
    places = find_lines(wanted, np.concatenate([lines for _, _, lines in parts]))
    if len(parts) == 1 and np.array_equal(places, np.arange(len(parts[0][2]))):
        yield parts[0][0]
    elif (places >= 0).all():
        yield from joined([value for value, _, _ in parts], parts[0][1], places)


def joined(values: Sequence[Value], axis: int = -1, places: Array | None = None) -> Iterator[Value]:
    """The values end to end along ``axis``, if they fit, and of that the channels at ``places``."""
    first = values[0]
    if not first.shape:
        return
    axis %= len(first.shape)
    if len({(v.shape[:axis], v.shape[axis + 1 :], len(v.shape)) for v in values}) > 1:
        return
    order = np.arange(sum(v.shape[axis] for v in values)) if places is None else places
    straight = bool((np.diff(order) == 1).all())
    index = (slice(None),) * axis + (slice(order[0], order[-1] + 1) if straight else order,)

    def assemble(arrays: list[Array]) -> Array:
        return (np.concatenate(arrays, axis) if arrays[1:] else arrays[0])[index]

    shape = (*first.shape[:axis], len(order), *first.shape[axis + 1 :])
    hidden = first.hidden if first.hidden is None or first.hidden.shape[axis] == 1 else None
    yield _derived(values, assemble, shape, hidden)


def broadcast(value: Value, shape: Shape, hidden: Array | None) -> Iterator[Value]:
    """The value repeated over a batch, or its one distinct sample, as position ids may be."""
    if value.size == math.prod(shape):
        return
    if _spreads(value.shape, shape):
        yield _derived([value], lambda arrays: np.broadcast_to(arrays[0], shape), shape, hidden)
    elif _spreads(shape, value.shape):
        padded = (1,) * (len(value.shape) - len(shape)) + shape
        corner = tuple(map(slice, padded))
        if (value.load() == value.load()[corner]).all():
            yield _derived([value], lambda arrays: arrays[0][corner].reshape(shape), shape, None)


def _spreads(small: Shape, large: Shape) -> bool:
    pairs = zip(reversed(small), reversed(large), strict=False)
    return (
        len(small) <= len(large) and small[-1:] == large[-1:] and all(a in (1, b) for a, b in pairs)
    )


def _channel_axis(shape: Shape, channels: int, weight: Fingerprint) -> int | None:
    last = len(shape) - 1
    axes = (1, last) if len(weight.weight.shape) > 2 else (last, 1)
    return next((axis for axis in axes if 0 <= axis <= last and shape[axis] == channels), None)


@lru_cache(maxsize=1)
def _latest(load: Callable[[], Array]) -> Array:
    """A built value is read several times in a row, and keeping all of them would cost memory."""
    return load()


def _derived(
    parts: Sequence[Value],
    assemble: Callable[[list[Array]], Array],
    shape: Shape,
    hidden: Array | None,
) -> Value:
    def load() -> Array:
        return np.ascontiguousarray(assemble([part.load() for part in parts]))

    return replace(
        parts[-1],
        load=partial(_latest, load),
        shape=shape,
        hidden=hidden,
        parts=tuple(parts),
        cache={},
        assemble=assemble,
    )
