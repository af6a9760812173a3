"""What a model is made of and what the reference did, as plain records on NumPy."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parity.chunks import row_chunks
from parity.trees import Slot

Array = NDArray[Any]
Shape = tuple[int, ...]

SAME_MOMENTS = 3e-6


def pattern_of(path: str) -> str:
    """The path without its numbers: what the same layer of every block has in common."""
    return re.sub(r"\d+", "#", path)


class NotKeptError(LookupError):
    """A recording lacks these numbers."""


@dataclass(eq=False)
class Weight:
    """A parameter, buffer or tensor attribute. It is read on demand, so it is never held twice."""

    name: str
    shape: Shape
    required: bool
    """Whether the other side must hold it too. Buffers and tables may be computed instead."""
    read: Callable[[], Array]
    """For a matrix of a recorded reference, it may raise `NotKeptError`."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Node:
    """A torch module or a MindSpore cell."""

    path: str
    kind: type
    parent: Node | None
    builtin: bool
    """The framework wrote its code, not the user."""
    weights: list[Weight] = field(default_factory=list)
    children: list[Node] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @cached_property
    def pattern(self) -> str:
        return pattern_of(self.path)

    @cached_property
    def weighted_below(self) -> bool:
        return any(child.weights or child.weighted_below for child in self.children)

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()


@dataclass(eq=False)
class Entry:
    """A tensor that a checkpoint holds: a parameter or a buffer, once however often it is tied."""

    name: str
    shape: Shape
    dtype: str
    trainable: bool
    owners: list[Node]
    aliases: list[str] = field(default_factory=list)
    """Its other names."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def floating(self) -> bool:
        return "float" in self.dtype


@dataclass(frozen=True)
class Noise:
    """How far the reference is from itself in float32 when it runs in half precision."""

    dtype: str
    own: float
    accumulated: float


@dataclass(frozen=True)
class Rounding:
    """What the reference makes of its own last bits. The keys are the indices of its calls."""

    tables: dict[int, float]
    """How far each result moves with those of its tables."""
    angles: dict[int, float]
    """What that of the largest angle is worth, in a call that takes sines without a table."""
    layers: float
    """How far any result moves with those of the layers' results."""


@dataclass(eq=False)
class Value:
    """One tensor of the reference's run, stored once however many calls saw it."""

    load: Callable[[], Array]
    shape: Shape
    floating: bool
    maker: Call | None
    """The call whose own code computed it; None for the model's inputs."""
    time: int
    """Its place in the order of first appearance."""
    content: int
    """Equal for values that differ only by a reshape."""
    label: tuple[Any, ...] = ()
    """Equal for the values that play the same part in different blocks."""
    hidden: Array | None = None
    """Broadcastable to ``shape``: true at the positions that the attention mask hides."""
    is_mask: bool = False
    is_remade: bool = False
    """Some step made it again of itself, as a clamp does that nothing reaches."""
    parts: tuple[Value, ...] = ()
    """The recorded values that it was cut or joined from, if it was not recorded itself."""
    cache: dict[str, Any] = field(default_factory=dict)
    noise: Noise | None = None
    """Set where the port is judged in half precision."""
    assemble: Callable[[list[Array]], Array] | None = None
    """Makes it of the numbers of its parts."""

    @classmethod
    def of(cls, array: Array) -> Value:
        """Floating-point numbers that no recording holds, to measure against."""
        return cls(lambda: array, array.shape, True, None, 0, -1)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def data(values: Iterable[Value]) -> list[Value]:
    """The values that carry activations, as opposed to masks and indices."""
    return [value for value in values if value.floating and not value.is_mask]


@dataclass(eq=False)
class Call:
    """One call of a reference module or, in a close-up, of an operator inside ``node``."""

    node: Node
    number: int
    index: int
    parent: Call | None
    operator: str | None = None
    weights: list[Weight] = field(default_factory=list)
    inputs: dict[Slot, Value] = field(default_factory=dict)
    outputs: dict[Slot, Value] = field(default_factory=dict)
    children: list[Call] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    """Those that its own code gave to dropout functions."""
    start: int = 0
    """How many values had appeared when the call began."""
    end: int = 0

    @property
    def module(self) -> Call:
        return self.parent if self.operator and self.parent else self


@dataclass(frozen=True)
class Opaque:
    """Stands for an object in a result that parity cannot look into, such as a cache."""

    kind: str


@dataclass(frozen=True)
class Moments:
    """Statistics that survive any transposing, tiling or repeating of a tensor."""

    mean: float
    rms: float
    peak: float

    @classmethod
    def of(cls, array: Array) -> Moments:
        flat = array.ravel("K")
        flat = flat if flat.dtype == np.float32 else flat.real.astype(np.float64)
        parts = [flat[chunk] for chunk in row_chunks(flat.size)]
        with np.errstate(all="ignore"):
            total = sum(float(part.sum()) for part in parts)
            square = sum(float(np.square(part).sum()) for part in parts)
        return cls(total / flat.size, math.sqrt(square / flat.size), float(flat.max()))

    @classmethod
    def with_and_without(cls, array: Array, hidden: Array | None) -> list[Moments]:
        """Of all elements, and of the visible ones."""
        visible = [] if hidden is None else [array[~np.broadcast_to(hidden, array.shape)]]
        return [cls.of(part) for part in (array, *visible)]

    def near(self, other: Moments, within: float = SAME_MOMENTS) -> bool:
        slack = within * self.rms
        return (
            abs(self.rms - other.rms) <= slack
            and abs(self.mean - other.mean) <= slack
            and abs(self.peak - other.peak) <= 10 * max(slack, within * abs(self.peak))
        )


@dataclass(eq=False)
class Recording:
    """Every call of one reference pass."""

    root: Node
    release: Callable[[], None]
    """Gives back the memory of the values, which must not be loaded after that."""
    calls: list[Call] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    result: Any = None
    """The model's result as nested dicts and tuples of `Value`, `Opaque` and plain values."""
    moments: list[tuple[int, Moments]] = field(default_factory=list)
    """In a close-up, the size and moments of every operator's result."""
