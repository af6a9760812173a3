"""Tensors that are read on demand and bit for bit, and changing their dtype."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from parity.chunks import row_chunks
from parity.conversion.copying import slabs
from parity.errors import CheckpointError, UsageError, suggest
from parity.records import Array, Shape

FLOATS = ("float32", "float16", "bfloat16", "float64")
DTYPES = (*FLOATS, "bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))

_SHORT = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp64": "float64"}


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: Shape
    read: Callable[[], Array]
    """Its values, perhaps as a read-only view. NumPy lacks bfloat16, which comes as uint16."""
    stream: Callable[[], Iterable[Array]] | None = None
    """The same values in consecutive pieces, where that takes less memory."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * carrier(self.dtype).itemsize

    def pieces(self) -> Iterator[Array]:
        """Its values in order, as flat arrays that are each a small part of it."""
        for array in self.stream() if self.stream else [self.read()]:
            yield from slabs(array)

    def to(self, dtype: str | None, name: str) -> Tensor:
        """In another float dtype. Integers stay as they are. ``name`` is for the error."""
        if dtype is None or dtype == self.dtype or self.dtype not in FLOATS:
            return self
        return Tensor(
            dtype,
            self.shape,
            lambda: cast(self.read(), self.dtype, dtype, name),
            lambda: (cast(piece, self.dtype, dtype, name) for piece in self.pieces()),
        )


Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Inventory:
    """The weights of a model. One that was built without values has only their shapes."""

    tensors: Tensors
    """A tied weight is here once, under its first name."""
    trainable: frozenset[str]
    aliases: Mapping[str, str] = field(default_factory=dict)
    """The first name of each of a tied weight's other names."""
    saved_as: Mapping[str, str] = field(default_factory=dict)
    """What MindSpore's checkpoint functions call each parameter. They pass over buffers."""

    def under_all_names(self) -> dict[str, Tensor]:
        return {**self.tensors, **{a: self.tensors[first] for a, first in self.aliases.items()}}


def parse_dtype(dtype: object) -> str | None:
    """The name of a float dtype that is given by name, or as either framework's or NumPy's."""
    if dtype is None:
        return None
    name = str(getattr(dtype, "__name__", dtype)).lower().rpartition(".")[2]
    if _SHORT.get(name, name) not in FLOATS:
        raise UsageError(
            f"The dtype {dtype!r} is not one of {', '.join(FLOATS)}.{suggest(name, FLOATS)}"
        )
    return _SHORT.get(name, name)


def carrier(dtype: str) -> np.dtype[np.generic]:
    """The NumPy dtype that holds the bits."""
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def main_dtype(tensors: Iterable[Tensor]) -> str:
    """The dtype of most of the floats."""
    counts = Counter[str]()
    for tensor in tensors:
        if tensor.dtype in FLOATS:
            counts[tensor.dtype] += tensor.size
    return counts.most_common(1)[0][0] if counts else "float32"


def numbers(array: Array, dtype: str) -> Array:
    """The values in a dtype that NumPy can calculate with. Nothing is rounded."""
    if dtype != "bfloat16":
        return array
    return np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32)


def rounded(array: Array, dtype: str) -> Array:
    """The reverse of `numbers`: to the nearest value, and to the even one of two, as torch does."""
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype != "bfloat16":
            return array.astype(dtype)
        values = array.astype(np.float32).ravel()
    bits = values.view(np.uint32)
    nearest = (bits + (bits >> 16 & 1) + 0x7FFF) >> 16
    if (nan := np.isnan(values)).any():  # rounding would carry some into infinity or the sign
        upper = bits[nan] >> 16
        nearest[nan] = np.where(upper & 0x7F, upper, upper | 0x40)
    return nearest.astype(np.uint16).reshape(array.shape)


def cast(array: Array, old: str, new: str, name: str) -> Array:
    flat = array.reshape(-1)
    result = np.empty(flat.shape, carrier(new))
    for rows in row_chunks(len(flat)):
        before = numbers(flat[rows], old)
        result[rows] = rounded(before, new)
        if new == "float64" or (new == "float32" and old != "float64"):
            continue
        infinite = np.isinf(numbers(result[rows], new))
        if infinite.any() and (lost := before[infinite & np.isfinite(before)]).size:
            raise CheckpointError(
                f"{name} holds {lost[0]:.6g}, which overflows to infinity in {new}. Keep its "
                f"dtype, {old}, or choose one with a wider range."
            )
    return result.reshape(array.shape)


def same_bits(first: Tensor, second: Tensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    pairs = zip(slabs(first.read()), slabs(second.read()), strict=True)
    return all(np.array_equal(a.view(np.uint8), b.view(np.uint8)) for a, b in pairs)
