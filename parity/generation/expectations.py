"""What each tensor of a cached step should be, going by the port's own full pass.

It is the newest part of the same tensor of that pass. What a cell is given as its cache is what it
returned in the step before.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from difflib import SequenceMatcher

import numpy as np

from parity.frameworks.listening import Gate
from parity.generation.prompts import Prompt
from parity.records import Array, Shape
from parity.runs.tape import Take


class Expectations:
    def __init__(self, whole: Prompt, start: int) -> None:
        """The step is fed the tokens from ``start`` on."""
        self._whole, self._start = whole, start

    def impose(self, step: Take, full: Take, earlier: Take | None) -> dict[Take, Take]:
        """Put them in the step's tape. The result is each call's twin in the full pass."""
        before = dict(_aligned(step, earlier)) if earlier else {}
        twins = dict(_aligned(step, full))
        for take in step.walk():
            take.arrays = self._due(take, twins.get(take), before.get(take))
        return twins

    def hidden(self, shape: Shape, floating: bool) -> Array | None:
        """Along every axis that may be the sequence's."""
        padding, found = ~self._whole.visible, None
        for axis in range(1, len(shape) - floating) if shape[:1] == padding.shape[:1] else ():
            if shape[axis] == padding.shape[1]:
                spread = np.expand_dims(padding, [a for a in range(1, len(shape)) if a != axis])
                found = spread if found is None else found | spread
        return found

    def _due(self, take: Take, full: Take | None, before: Take | None) -> dict[Gate, Array]:
        returned = [a for gate, a in before.arrays.items() if gate[0] == "output"] if before else []
        due = {}
        caches: dict[Shape, list[Gate]] = defaultdict(list)
        for gate, array in take.arrays.items():
            if gate[0] == "input" and gate[1] in take.changed:
                continue
            is_state = (
                gate[0] == "input"
                and len(gate) > 2
                and any(np.array_equal(array, a) for a in returned)
            )
            if full and gate in full.arrays and not is_state:
                if (part := self._newest(full.arrays[gate], array.shape)) is not None:
                    due[gate] = part
            elif gate[0] == "input" and take.parent and take.parent.parent and array.ndim > 1:
                caches[array.shape].append(gate)
        for shape, gates in caches.items():
            alike = [array for array in returned if array.shape == shape]
            given = [a for a in alike if any(np.array_equal(a, take.arrays[g]) for g in gates)]
            # Keys and values come back in their order, and after the cell's main result.
            pool = given if len(given) >= len(gates) else alike
            due.update(zip(gates[::-1], pool[::-1], strict=False))
        return due

    def _newest(self, full: Array, shape: tuple[int, ...]) -> Array | None:
        """The part of a full pass's tensor that a step computes, if its shape tells which."""
        rows, total = self._whole.tokens.shape
        new = total - self._start
        if full.ndim == 2 and (len(full), shape[:1]) == (rows * total, (rows * new,)):
            full = full.reshape(rows, total, -1)[:, -new:].reshape(rows * new, -1)
        if full.ndim != len(shape):
            return None
        for axis, (theirs, ours) in enumerate(zip(full.shape, shape, strict=True)):
            if (theirs, ours) == (total, new):
                full = full.take(range(self._start, total), axis)
            elif theirs not in (1, ours) and (axis, theirs, ours) != (0, rows, 1):
                return None
        if full.shape[:1] > shape[:1] and (full == full[0]).all():
            full = full[:1]  # otherwise the step has one row for samples that need their own
        return np.ascontiguousarray(np.broadcast_to(full, np.broadcast_shapes(full.shape, shape)))


def _aligned(ours: Take, theirs: Take) -> Iterator[tuple[Take, Take]]:
    """The same calls of two passes. They are matched from the end: a step may skip the encoder."""
    yield ours, theirs
    first, second = ours.children[::-1], theirs.children[::-1]
    matcher = SequenceMatcher(None, [t.node for t in first], [t.node for t in second], False)
    for a, b, size in matcher.get_matching_blocks():
        for pair in zip(first[a : a + size], second[b : b + size], strict=True):
            yield from _aligned(*pair)
