"""Tell from a config and the shapes alone that a rule was made for other numbers of heads."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from parity.configs.names import spelling
from parity.conversion.names import numbers_named
from parity.migration.operations import Part, RotaryPairs, Step
from parity.migration.sources import Source, Term
from parity.records import Shape

_COUNTS = re.compile(r"heads?(_num|_kv)?$|groups?(_num)?$")
_EXPERTS = re.compile(r"experts$")
_SIZES = re.compile(r"head_(dim|size)$|^(d_kv|d_head|dim_head|kv_channels)$")
_QUERIES = re.compile(r"(attention|^n|^num)_heads?$")
_WIDTHS = re.compile(r"hidden_(size|dim)$|embed_dim$|^(n_embd|d_model|dim)$")
_RANKS = {1, 2, 4, 8}
"""A weight that is fused for so many tensor-parallel ranks is right for any heads."""


@dataclass(frozen=True)
class Heads:
    """What a config, and the configs inside it, say of their heads."""

    counts: set[int]
    sizes: set[int]
    """The rows of one head."""
    experts: set[int]
    fused: dict[int, set[int]]
    """The rows of queries, keys and values together, and those of the parts that they have."""

    @classmethod
    def of(cls, config: Any) -> Heads:
        sizes, fused = set[int](), dict[int, set[int]]()
        for level in _levels(config):
            queries = numbers_named(level, _QUERIES) - {0}
            stated = numbers_named(level, _SIZES)
            own = stated or {w // n for w in numbers_named(level, _WIDTHS) for n in queries}
            sizes |= own | {a + b for a in stated for b in stated if a != b}
            keys = level.get(spelling(level, "num_key_value_heads") or "")
            if len(queries) == len(own) == 1 and type(keys) is int:
                (count,), (size,) = queries, own
                parts = (count, keys, count + keys, 2 * keys)
                fused[(count + 2 * keys) * size] = {part * size for part in parts}
        return cls(numbers_named(config, _COUNTS), sizes, numbers_named(config, _EXPERTS), fused)

    def misfits(self, sources: Mapping[str, Source], shapes: Mapping[str, Shape]) -> dict[str, str]:
        """For each port weight whose rule cannot belong to these heads, the words that cannot."""
        found = {}
        for path, source in sources.items() if self.counts else ():
            is_known = source.names and all(name in shapes for name in source.names)
            if is_known and (words := next(self._misfits(source, shapes), None)):
                found[path] = words
        return found

    def _misfits(self, source: Source, shapes: Mapping[str, Shape]) -> Iterator[str]:
        for term in source.parts:
            if isinstance(term, Term):
                yield from self._wrong_steps(term.steps, shapes[term.name])
        if not self._has_groups(source.groups):
            yield f"groups = {source.groups}"
        if source.steps:
            joined = Source(source.parts, source.groups, source.shares)
            yield from self._wrong_steps(source.steps, joined.shape(shapes))

    def _wrong_steps(self, steps: Iterable[Step], shape: Shape) -> Iterator[str]:
        array = np.empty(shape, np.dtype([]))
        for step in steps:
            before, array = array, step.apply(array)
            if (isinstance(step, RotaryPairs) and not self._turns(step, len(before))) or (
                isinstance(step, Part) and not self._cuts(step, len(before), len(array))
            ):
                yield str(step)

    def _has_groups(self, groups: int | str) -> bool:
        return groups == "rows" or groups in self.counts | self.experts | _RANKS

    def _turns(self, step: RotaryPairs, rows: int) -> bool:
        if not self.sizes:  # queries and keys may turn together
            return step.heads in {1, *(a + b for a in self.counts for b in (0, *self.counts))}
        if rows // step.heads in self.sizes:
            return True
        # A head's rows may be followed by its keys, its values or a gate, which do not turn.
        is_plain = rows in {count * size for count in self.counts for size in self.sizes}
        return step.share < 1 and not is_plain and step.heads in {1, *self.counts}

    def _cuts(self, step: Part, rows: int, taken: int) -> bool:
        is_attention = rows > step.of > 2 and rows in self.fused
        return self._has_groups(step.groups) and (not is_attention or taken in self.fused[rows])


def _levels(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, Mapping):
        yield {name: value for name, value in config.items() if not isinstance(value, Mapping)}
        for value in config.values():
            yield from _levels(value)
