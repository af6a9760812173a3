"""Make a tensor from its rule, on demand. It gives what `Source.make` gives, but streams."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from parity.conversion.copying import contiguous, copy
from parity.conversion.tensors import DTYPES, FLOATS, Tensor, Tensors, carrier, rounded
from parity.errors import CheckpointError
from parity.migration.operations import (
    Part,
    RotaryPairs,
    Squeeze,
    Step,
    Transpose,
    Unsqueeze,
    grouped,
)
from parity.migration.sources import Fill, Source, Term
from parity.records import Array, Shape

_RUN, _RUNS = 6_500_000, 12
"""A fused weight is joined in pieces of so many elements, but in no more than so many pieces."""


@dataclass(frozen=True)
class Undone(Step):
    """The reverse of a step that drops no numbers."""

    step: Step

    def apply(self, array: Array) -> Array:
        return self.step.undo(array)

    def undo(self, array: Array, before: Array | None = None) -> Array:
        return self.step.apply(array)

    def __str__(self) -> str:
        return f"{self.step}, undone,"


def made(source: Source, tensors: Tensors, fill_dtype: str) -> Tensor:
    """Raises now if the shapes do not suit the rule. ``fill_dtype`` is that of a lone fill."""
    for name in source.names:
        if tensors[name].dtype not in DTYPES:
            raise CheckpointError(
                f"{name} has the dtype {tensors[name].dtype}, which parity cannot convert. If the "
                "checkpoint is quantised, dequantise it first."
            )
    shapes = {name: tensors[name].shape for name in source.names}
    shape = tuple(map(int, source.shape(shapes)))
    dtype = _common_dtype(source, tensors) or fill_dtype
    tensors = {name: tensors[name].to(dtype, name) for name in source.names}
    first, *others = source.parts
    if others:
        join = partial(_Join, source, tensors, dtype)
        if source.groups == 1 and not source.steps and len(source.names) == len(source.parts):
            parts = [made(Source((part,)), tensors, dtype) for part in source.parts]
            return Tensor(dtype, shape, lambda: join().whole(), partial(_end_to_end, parts))
        return Tensor(dtype, shape, lambda: join().whole(), lambda: join().pieces())
    if isinstance(first, Fill):
        return Tensor(dtype, shape, lambda: _filled(first, shape, dtype))
    if not first.steps:
        return tensors[first.name]
    steps, read = first.steps, tensors[first.name].read
    return Tensor(dtype, shape, lambda: _after(steps, read()), lambda: _in_pieces(steps, read()))


def _common_dtype(source: Source, tensors: Tensors) -> str | None:
    dtypes = {tensors[name].dtype for name in source.names}
    if len(dtypes) < 2:
        return next(iter(dtypes), None)
    if not dtypes <= set(FLOATS):
        raise CheckpointError(
            f"{', '.join(source.names)} cannot be joined: their dtypes are "
            f"{' and '.join(sorted(dtypes))}. Correct the rule."
        )
    return "float64" if "float64" in dtypes else "float32"


def _after(steps: Iterable[Step], array: Array) -> Array:
    """Steps that make a view leave the copying for later. The others get their rows in order."""
    for step in steps:
        plain = step.step if isinstance(step, Undone) else step
        if isinstance(step, Part) and step.groups != 1:
            array = contiguous(_shares(step, array)).reshape(-1, *array.shape[1:])
        elif isinstance(plain, Transpose | Squeeze | Unsqueeze | Part):
            array = step.apply(array)
        else:
            array = step.apply(contiguous(array))
    return array


def _in_pieces(steps: tuple[Step, ...], array: Array) -> Iterator[Array]:
    """`_after`, without a whole copy for the last step."""
    array, last = _after(steps[:-1], array), steps[-1]
    plain = last.step if isinstance(last, Undone) else last
    if isinstance(last, Part):
        yield _shares(last, array)
    elif isinstance(plain, RotaryPairs):
        single = replace(plain, heads=1)
        for head in grouped(array, plain.heads, 1)[:, 0]:
            yield (single.apply if plain is last else single.undo)(contiguous(head))
    else:
        yield _after([last], array)


def _shares(part: Part, array: Array) -> Array:
    """A view of the part's values in their order, though not in its shape."""
    return grouped(array, part.groups, part.of)[:, part.index : part.index + part.span]


def _end_to_end(parts: Iterable[Tensor]) -> Iterator[Array]:
    for part in parts:
        yield from part.pieces()


def _filled(fill: Fill, shape: Shape, dtype: str) -> Array:
    return np.full(shape, rounded(np.array(fill.value), dtype), carrier(dtype))


class _Join:
    def __init__(self, source: Source, tensors: Tensors, dtype: str) -> None:
        self._source, self._dtype = source, dtype
        self._cuts = source.cuts()
        self._blocks = {
            place: grouped(_after(part.steps, tensors[part.name].read()), source.groups, cut.span)
            for place, (part, cut) in enumerate(self._cuts)
            if isinstance(part, Term)
        }
        self._groups, _, _, *self._rest = self._blocks[min(self._blocks)].shape
        steps = [step.step if isinstance(step, Undone) else step for step in source.steps]
        self._is_turned = len(self._rest) == 1 and steps == [Transpose()]

    def whole(self) -> Array:
        return _after(self._source.steps, self._some(slice(None)))

    def pieces(self) -> Iterator[Array]:
        if self._is_turned:
            yield from (self._some(slice(None), run).T for run in self._runs(self._rest[0]))
        elif self._source.steps:
            yield self.whole()
        else:
            yield from map(self._some, self._runs(self._groups))

    def _some(self, groups: slice, columns: slice = slice(None)) -> Array:
        """Some of the joined weight. If it is to be transposed, its memory already is."""
        blocks = {place: block[groups][..., columns] for place, block in self._blocks.items()}
        count, _, rows, *rest = blocks[min(blocks)].shape
        shape = (count * self._cuts[0][1].of * rows, *rest)
        joined = np.empty(shape, carrier(self._dtype), "F" if self._is_turned else "C")
        for place, (part, cut) in enumerate(self._cuts):
            room = _shares(replace(cut, groups=count), joined)
            if isinstance(part, Fill):
                room[...] = _filled(part, (), self._dtype)
            else:
                copy(blocks[place], room)
        return joined

    def _runs(self, length: int) -> list[slice]:
        size = sum(block.size for block in self._blocks.values())
        step = -(-length // min(_RUNS, 1 + size // _RUN))
        return [slice(start, start + step) for start in range(0, length, step)]
