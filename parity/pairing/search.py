"""Search the recording for the value that a port's tensor is, or is nearest to."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from parity.capture.probes import probe_indices
from parity.judging.measure import BLOCKED
from parity.pairing.layouts import Layout, View, layouts
from parity.records import SAME_MOMENTS, Array, Moments, Recording, Shape, Value

Match = tuple[float, View]
"""A view, and its relative distance from the port's tensor on a few probed elements."""

_WINDOW = 32
"""How many values of one shape are searched on either side of the present place in the recording.

A bounded search keeps the time linear in the model's depth.
"""


class _Shelf:
    """The values of one shape, in order of time."""

    def __init__(self, first: Value) -> None:
        self.shape = first.shape
        self.values: list[Value] = []
        self.indices = probe_indices(first.size)
        if first.hidden is not None:
            self.indices = _visible_indices(first.hidden, first.shape)
        self._routes: dict[Shape, tuple[tuple[Layout, ...], Array]] = {}

    @cached_property
    def times(self) -> list[int]:
        return [value.time for value in self.values]

    @cached_property
    def probes(self) -> Array:
        return np.stack([self.probe(value) for value in self.values])

    def probe(self, value: Value) -> Array:
        return _comparable(value.load().take(self.indices))

    def distances(self, array: Array, probes: Array) -> tuple[tuple[Layout, ...], Array]:
        """From the array in each layout (rows) to each of the probed values (columns)."""
        if array.shape not in self._routes:
            found = layouts(array.shape, self.shape)
            routes = np.array([layout.flat_indices(self.indices) for layout in found], np.intp)
            self._routes[array.shape] = found, routes.reshape(len(found), len(self.indices))
        found, routes = self._routes[array.shape]
        gaps = np.abs(_comparable(array.take(routes))[:, None] - probes).max(2)
        return found, gaps / np.maximum(np.abs(probes).max(1), 1e-300)


class Search:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._shelves: dict[tuple[Shape, bool], _Shelf] = {}
        self._by_size: dict[int, list[_Shelf]] = defaultdict(list)
        for value in recording.values:
            if value.floating and value.size and not value.is_mask:
                shelf = self._shelf(value)
                if not shelf.values:
                    self._by_size[value.size].append(shelf)
                shelf.values.append(value)
        self._moments = sorted(
            (moments for _, moments in recording.moments if np.isfinite(moments.rms)),
            key=lambda moments: moments.rms,
        )
        self.sizes = {size for size, _ in recording.moments} | set(self._by_size)
        """The sizes of all tensors that the reference is known to have computed."""

    def nearby(self, array: Array, time: int, within: float) -> list[Match]:
        """The values around that time which the array is within that distance of, nearest first."""
        matches = []
        for shelf in self._by_size.get(array.size, ()):
            middle = bisect_left(shelf.times, time)
            start = max(middle - _WINDOW, 0)
            found, distances = shelf.distances(array, shelf.probes[start : middle + _WINDOW])
            for row, column in zip(*np.nonzero(distances <= within), strict=True):
                view = View(shelf.values[start + column], found[row])
                matches.append((float(distances[row, column]), view))
        return sorted(matches, key=lambda match: (match[0], abs(match[1].value.time - time)))

    def views(self, array: Array, values: Iterable[Value]) -> list[Match]:
        """Each of these values in each layout that fits the array, in the order given."""
        matches: list[Match] = []
        for value in values:
            if value.size == array.size:
                shelf = self._shelf(value)
                found, distances = shelf.distances(array, shelf.probe(value)[None])
                views = (View(value, layout) for layout in found)
                matches += zip(distances[:, 0].tolist(), views, strict=True)
        return matches

    def holds_same_numbers(self, moments: Moments, within: float = SAME_MOMENTS) -> bool:
        """Whether some operator of the reference gave these numbers, in whatever arrangement."""
        start, end = (
            bisect_left(self._moments, moments.rms * (1 + slack), key=lambda known: known.rms)
            for slack in (-within, within)
        )
        return any(moments.near(known, within) for known in self._moments[start:end])

    def _shelf(self, value: Value) -> _Shelf:
        key = (value.shape, value.hidden is None)
        if key not in self._shelves:
            self._shelves[key] = _Shelf(value)
        return self._shelves[key]


def _visible_indices(hidden: Array, shape: Shape) -> Array:
    """Probe positions, moved along the axes that the mask spans onto visible ones."""
    count = len(probe_indices(1))
    place = np.unravel_index(probe_indices(int(np.prod(shape))), shape)
    visible = np.nonzero(~hidden)
    picks = np.linspace(0, len(visible[0]) - 1, count).astype(np.intp)
    moved = [visible[k][picks] if hidden.shape[k] > 1 else place[k] for k in range(len(shape))]
    return np.ravel_multi_index(moved, shape)


def _comparable(probes: Array) -> Array:
    """Masked scores and non-finite numbers count as zero here. A full measurement follows."""
    probes = probes.real.astype(np.float64)
    probes[~((probes > BLOCKED) & (probes < np.inf))] = 0
    return probes
