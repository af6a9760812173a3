"""Make a tensor from its rule, on demand. It gives what `Source.make` gives, but streams."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from parity.conversion.copying import contiguous, copy, fastest_axis
from parity.conversion.tensors import DTYPES, FLOATS, Tensor, Tensors, carrier, rounded
from parity.errors import CheckpointError
from parity.migration.operations import Part, Squeeze, Step, Transpose, Unsqueeze, grouped
from parity.migration.sources import Fill, Source, Term
from parity.records import Array, Shape

_RUNS = 8
"""A weight whose parts take turns is joined in this many runs of its groups."""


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
        whole = partial(_join, source, tensors, dtype, 1)
        return Tensor(
            dtype,
            shape,
            lambda: _after(source.steps, next(whole())),
            None if source.steps else partial(_join, source, tensors, dtype, _RUNS),
        )
    if isinstance(first, Fill):
        return Tensor(dtype, shape, lambda: _filled(first, shape, dtype))
    if not first.steps:
        return tensors[first.name]
    return Tensor(dtype, shape, lambda: _after(first.steps, tensors[first.name].read()))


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
            shares = grouped(array, step.groups, step.of)[:, step.index : step.index + step.span]
            array = contiguous(shares).reshape(-1, *array.shape[1:])
        elif isinstance(plain, Transpose | Squeeze | Unsqueeze | Part):
            array = step.apply(array)
        else:
            array = step.apply(contiguous(array))
    return array


def _filled(fill: Fill, shape: Shape, dtype: str) -> Array:
    return np.full(shape, rounded(np.array(fill.value), dtype), carrier(dtype))


def _join(source: Source, tensors: Tensors, dtype: str, runs: int) -> Iterator[Array]:
    """The joined weight: whole if ``runs`` is 1, and else in consecutive pieces."""
    spans = source.shares or (1,) * len(source.parts)
    arrays = {
        place: _after(part.steps, tensors[part.name].read())
        for place, part in enumerate(source.parts)
        if isinstance(part, Term)
    }
    blocks = {i: grouped(array, source.groups, spans[i]) for i, array in arrays.items()}
    groups, _, rows, *rest = blocks[min(blocks)].shape
    if groups == 1 and runs > 1 and len(arrays) == len(spans):
        del blocks
        yield from (arrays.pop(place) for place in range(len(spans)))
        return
    # A join of transposed parts is often transposed back, which then costs nothing.
    by_column = source.steps and len(rest) == 1 and not fastest_axis(arrays[min(arrays)])
    step = -(-groups // runs)
    for start in range(0, groups, step):
        count = min(step, groups - start)
        shape = (count * sum(spans) * rows, *rest)
        joined = np.empty(shape, carrier(dtype), "F" if by_column else "C")
        for place, part in enumerate(source.parts):
            first = sum(spans[:place])
            room = grouped(joined, count, sum(spans))[:, first : first + spans[place]]
            if isinstance(part, Fill):
                room[...] = _filled(part, (), dtype)
            else:
                copy(blocks[place][start : start + count], room)
        yield joined
