"""The steps that turn a reference weight into a port's. Each only moves numbers, and can be undone.

Steps count heads and groups and not rows, so most of them hold for a model of any width.
"""

from __future__ import annotations

import ast
import dataclasses
from abc import ABC, abstractmethod
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError
from pydantic.dataclasses import dataclass

from parity.errors import UsageError, suggest
from parity.records import Array

Groups = PositiveInt | Literal["rows"]
"""How often the parts of a fused weight take turns: 1 is end to end, and ``rows`` row by row."""

_STRICT = ConfigDict(extra="forbid")


class Step(ABC):
    name: ClassVar[str]

    @abstractmethod
    def apply(self, array: Array) -> Array:
        """Raises ValueError if the array's shape does not suit the step."""

    @abstractmethod
    def undo(self, array: Array, before: Array | None = None) -> Array:
        """What `apply` was given. A step that drops numbers takes those from ``before``."""

    def __str__(self) -> str:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        given = [(field, getattr(self, field.name)) for field in fields]
        arguments = [
            f"{field.name}={list(value) if isinstance(value, tuple) else value}"
            for field, value in given
            if value != field.default
        ]
        return f"{self.name}({', '.join(arguments)})" if arguments else self.name


@dataclass(frozen=True, config=_STRICT)
class Transpose(Step):
    """Reorders the axes; by default, reverses them."""

    name = "transpose"
    axes: tuple[NonNegativeInt, ...] | None = None

    def apply(self, array: Array) -> Array:
        return array.transpose(self.axes)

    def undo(self, array: Array, before: Array | None = None) -> Array:
        return array.transpose(self.axes and np.argsort(self.axes))


@dataclass(frozen=True, config=_STRICT)
class Squeeze(Step):
    name = "squeeze"
    axes: tuple[NonNegativeInt, ...]

    def apply(self, array: Array) -> Array:
        return array.squeeze(self.axes)

    def undo(self, array: Array, before: Array | None = None) -> Array:
        return np.expand_dims(array, self.axes)


@dataclass(frozen=True, config=_STRICT)
class Unsqueeze(Step):
    name = "unsqueeze"
    axes: tuple[NonNegativeInt, ...]

    def apply(self, array: Array) -> Array:
        return np.expand_dims(array, self.axes)

    def undo(self, array: Array, before: Array | None = None) -> Array:
        return array.squeeze(self.axes)


@dataclass(frozen=True, config=_STRICT)
class Reshape(Step):
    name = "reshape"
    old: tuple[PositiveInt, ...]
    new: tuple[PositiveInt, ...]

    def apply(self, array: Array) -> Array:
        return _having(array, self.old).reshape(self.new)

    def undo(self, array: Array, before: Array | None = None) -> Array:
        return _having(array, self.new).reshape(self.old)


@dataclass(frozen=True, config=_STRICT)
class Part(Step):
    """Some rows of a fused weight: in each group, ``span`` of ``of`` shares, from ``index`` on."""

    name = "part"
    index: NonNegativeInt
    of: PositiveInt
    span: PositiveInt = 1
    groups: Groups = 1

    def __post_init__(self) -> None:
        if self.index + self.span > self.of:
            raise ValueError("index counts from 0, and index + span must not exceed of")

    def apply(self, array: Array) -> Array:
        return _ungrouped(grouped(array, self.groups, self.of)[:, self._shares])

    def undo(self, array: Array, before: Array | None = None) -> Array:
        part = grouped(array, self.groups, self.span)
        if before is None:
            whole = np.zeros((len(part), self.of, *part.shape[2:]), array.dtype)
        else:
            whole = grouped(before, self.groups, self.of)
        whole[:, self._shares] = part
        return _ungrouped(whole)

    @property
    def _shares(self) -> slice:
        return slice(self.index, self.index + self.span)


@dataclass(frozen=True, config=_STRICT)
class RotaryPairs(Step):
    """In each head, from rows i and i + half turning together to neighbouring rows doing so."""

    name = "rotary_pairs"
    heads: PositiveInt
    share: Annotated[float, Field(gt=0, le=1)] = 1
    """How much of each head turns, from its first row on."""

    _first: ClassVar[tuple[int, int]] = (2, -1)

    def apply(self, array: Array) -> Array:
        return self._reorder(array, self._first)

    def undo(self, array: Array, before: Array | None = None) -> Array:
        return self._reorder(array, self._first[::-1])

    def _reorder(self, array: Array, grid: tuple[int, ...]) -> Array:
        heads = grouped(array, self.heads, 1)[:, 0]
        order = np.arange(heads.shape[1])
        turned = round(len(order) * self.share)
        if turned % 2 or not turned:
            raise ValueError(f"{turned} rows of a head cannot turn in pairs")
        order[:turned] = order[:turned].reshape(grid).T.ravel()
        return heads.take(order, 1).reshape(array.shape)


@dataclass(frozen=True, config=_STRICT)
class RotaryHalves(RotaryPairs):
    """The reverse of `RotaryPairs`."""

    name = "rotary_halves"
    _first: ClassVar[tuple[int, int]] = (-1, 2)


STEPS: dict[str, type[Step]] = {
    step.name: step
    for step in (Transpose, Squeeze, Unsqueeze, Reshape, Part, RotaryPairs, RotaryHalves)
}


def grouped(array: Array, groups: int | str, shares: int) -> Array:
    """The array with its rows as three axes: group, share, and row within the share."""
    rows = len(array) if array.ndim else 0
    count = groups if isinstance(groups, int) else rows // shares
    if not rows or not count or rows % (count * shares):
        raise ValueError(f"{rows} rows do not divide into {groups} groups of {shares} shares")
    return array.reshape(count, shares, rows // (count * shares), *array.shape[1:])


def _ungrouped(array: Array) -> Array:
    return array.reshape(array.shape[0] * array.shape[1] * array.shape[2], *array.shape[3:])


def _having(array: Array, shape: tuple[int, ...]) -> Array:
    if array.shape != shape:
        raise ValueError(f"it takes the shape {shape}")
    return array


def parse_call(text: str) -> tuple[str, list[object], dict[str, object]]:
    """The name and literal arguments in ``name`` or ``name(1, key=2)``. Nothing is evaluated."""

    def literal(node: ast.expr) -> object:
        return node.id.lower() if isinstance(node, ast.Name) else ast.literal_eval(node)

    try:
        call = ast.parse(text.strip(), mode="eval").body
        if isinstance(call, ast.Name):
            return call.id.lower(), [], {}
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name):
            keywords = {
                str(keyword.arg).lower(): literal(keyword.value) for keyword in call.keywords
            }
            return call.func.id.lower(), list(map(literal, call.args)), keywords
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    raise UsageError(
        f"{text.strip()!r:.80} is no step. Write one as transpose or part(index=0, of=3), with "
        "plain numbers."
    )


def parse_step(text: str) -> Step:
    name, arguments, keywords = parse_call(text)
    if name not in STEPS:
        raise UsageError(
            f"There is no step {name!r}.{suggest(name, STEPS)} The steps are {', '.join(STEPS)}."
        )
    try:
        return STEPS[name](*arguments, **keywords)
    except ValidationError as error:
        first = error.errors()[0]
        fields = ", ".join(field.name for field in dataclasses.fields(STEPS[name]))  # type: ignore[arg-type]
        place = "".join(f"{key}: " for key in first["loc"][:1])
        raise UsageError(f"In {text.strip()}, {place}{first['msg']}. It takes {fields}.") from None
