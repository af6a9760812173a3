"""How the weights that a port holds differ from those that it should."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from parity.chunks import row_chunks
from parity.conversion.copying import slabs
from parity.conversion.tensors import DTYPES, FLOATS, Tensor, Tensors, numbers, rounded
from parity.records import pattern_of

Kind = Literal["missing", "unused", "shape", "dtype", "values"]

_SHOWN = 12
"""The most differences of one kind that are listed unasked."""


@dataclass(frozen=True)
class Difference:
    kind: Kind
    name: str
    detail: str


@dataclass(frozen=True)
class WeightDifferences:
    name: str
    compared: int
    differences: tuple[Difference, ...]
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return not self.differences

    def names(self, kind: Kind) -> list[str]:
        """The weights that differ in this way."""
        return [difference.name for difference in self.differences if difference.kind == kind]

    def text(self, everything: bool = False) -> str:
        """Unless ``everything`` is asked for, a long list is cut to one layer's worth."""
        counts = ", ".join(f"{n} {k}" for k in get_args(Kind) if (n := len(self.names(k))))
        head = (
            f"PASSED {self.name}: {self.compared} weights are equal"
            if self.passed
            else f"FAILED {self.name}: {self.compared} weights compared; differences: {counts}"
        )
        shown = []
        for kind in get_args(Kind):
            alike = [found for found in self.differences if found.kind == kind]
            if len(alike) > _SHOWN and not everything:
                firsts = {pattern_of(found.name): found.name for found in reversed(alike)}
                alike = [f for f in alike if f.name == firsts[pattern_of(f.name)]][:_SHOWN]
            shown += alike
        width = max((len(found.name) for found in shown), default=0)
        lines = [f"{found.kind:8} {found.name:{width}}  {found.detail}" for found in shown]
        if hidden := len(self.differences) - len(shown):
            lines.append(f"and {hidden} more, which parity weights --all lists")
        return "\n  ".join([head, *lines, *self.notes])

    __str__ = text


def differences(expected: Tensors, actual: Tensors, dtype: str | None) -> Iterator[Difference]:
    """Those of the weights that both hold. ``dtype`` is the one that floats should have."""
    for name, want in expected.items():
        if (have := actual.get(name)) is None:
            continue
        if want.shape != have.shape:
            turned = ", which is its transpose" * (want.shape == have.shape[::-1])
            yield Difference("shape", name, f"is {have.shape} and should be {want.shape}{turned}")
            continue
        wanted = dtype if dtype and want.dtype in FLOATS else want.dtype
        if have.dtype != wanted and (wanted in FLOATS or "int" not in have.dtype):
            yield Difference("dtype", name, f"is {have.dtype} and should be {wanted}")
        if have.dtype in DTYPES and (detail := _unequal(want, have)):
            if want.shape == want.shape[::-1] and not _unequal(want, _transposed(have)):
                detail += "; it holds the transpose"
            yield Difference("values", name, detail)


def listed(kind: Kind, names: Iterable[str], detail: str) -> list[Difference]:
    return [Difference(kind, name, detail) for name in names]


def _transposed(tensor: Tensor) -> Tensor:
    return Tensor(tensor.dtype, tensor.shape[::-1], lambda: tensor.read().T)


def _unequal(want: Tensor, have: Tensor) -> str:
    """Nothing if they are equal once ``want`` is rounded to the other's dtype. NaN equals NaN."""
    count, start, worst = 0, 0, (-1.0, 0, 0.0, 0.0)
    for wanted, held in zip(slabs(want.read()), slabs(have.read()), strict=True):
        for rows in row_chunks(len(wanted)):
            a, b = numbers(wanted[rows], want.dtype), numbers(held[rows], have.dtype)
            if have.dtype != want.dtype and have.dtype in FLOATS:
                narrow = numbers(rounded(a, have.dtype), have.dtype)
                a = np.where(np.isinf(narrow), a, narrow)  # an overflow is a difference
            places = np.flatnonzero(a != b)
            places = places[~(np.isnan(a[places]) & np.isnan(b[places]))]
            if len(places):
                count += len(places)
                gaps = np.abs(a[places].astype(np.float64) - b[places])
                gaps[np.isnan(gaps)] = np.inf
                at = places[gaps.argmax()]
                if gaps.max() > worst[0]:
                    worst = (gaps.max(), start + rows.start + at, float(b[at]), float(a[at]))
        start += len(wanted)
    if not count:
        return ""
    gap, place, value, right = worst
    index = list(map(int, np.unravel_index(place, want.shape)))
    return (
        f"{count} of {want.size} differ, by up to {gap:.1e}: {index} is {value:.8g} and should be "
        f"{right:.8g}"
    )
