"""Rebuild the reference's weights from the port's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from parity.errors import CheckpointError
from parity.migration.operations import Part
from parity.migration.sources import Fill, Source, Term, undo
from parity.records import Array


class Reversal:
    """Undoes a mapping one reference weight at a time, so that a checkpoint can stream."""

    def __init__(self, sources: Mapping[str, Source], read: Callable[[str], Array]) -> None:
        self._sources = sources
        self._read = read
        self.holders: dict[str, list[str]] = defaultdict(list)
        """For each reference weight, the port weights that hold some of it."""
        for target, source in sources.items():
            for name in dict.fromkeys(source.names):
                self.holders[name].append(target)

    def restore(self, name: str) -> Array:
        """The reference weight. It may be a view of what ``read`` gave."""
        pieces = [
            (target, part, array)
            for target in self.holders[name]
            for part, array in self._cut(target)
            if isinstance(part, Term) and part.name == name
        ]
        try:
            return self._assemble(name, pieces)
        except ValueError as error:
            raise CheckpointError(
                f"{name} cannot be rebuilt from {', '.join(self.holders[name])}: {error}. Check "
                "that the mapping is this checkpoint's."
            ) from None

    def changed_fills(self) -> list[str]:
        """The port weights that no longer hold the zeros or ones that the mapping filled in."""
        return [
            target
            for target, source in self._sources.items()
            if any(isinstance(part, Fill) for part in source.parts)
            and any(isinstance(p, Fill) and (a != p.value).any() for p, a in self._cut(target))
        ]

    def _cut(self, target: str) -> list[tuple[Term | Fill, Array]]:
        try:
            return list(self._sources[target].cut(self._read(target)))
        except ValueError as error:
            raise CheckpointError(
                f"{target} cannot be taken apart as {self._sources[target]}: {error}. Check that "
                "the mapping is this checkpoint's."
            ) from None

    def _assemble(self, name: str, pieces: list[tuple[str, Term, Array]]) -> Array:
        (_, first, array), *others = pieces
        whole = undo(first.steps, array)
        if not others and not any(isinstance(step, Part) for step in first.steps):
            return whole
        whole, filled = whole.copy(), undo(first.steps, np.ones(array.shape, bool))
        for target, term, array in others:
            known, held = (Source((term,)).make(lambda _, a=a: a) for a in (filled, whole))  # type: ignore[misc]
            if known.any() and held[known].tobytes() != array[known].tobytes():
                raise CheckpointError(
                    f"{pieces[0][0]} and {target} both stand for {name}, but they differ. Untie it "
                    "in the reference's config, or give one of them the rule keep() to drop it."
                )
            whole = undo(term.steps, array, whole)
            filled = undo(term.steps, np.ones(array.shape, bool), filled)
        if not filled.all():
            raise CheckpointError(
                f"The port holds only {filled.mean():.0%} of {name}, in "
                f"{', '.join(self.holders[name])}, so it cannot be rebuilt. Add rules for the rest."
            )
        return whole
