"""Where one port weight comes from: reference weights, their steps, and how they are joined."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from parity.errors import CheckpointError, UsageError
from parity.migration.operations import Groups, Part, Step, grouped, parse_call, parse_step
from parity.records import Array, Shape

_FILLS = {"zeros": 0, "ones": 1}
_NOTHING = np.dtype([])
"""Arrays of it have a shape and take no memory."""


@dataclass(frozen=True)
class Term:
    """A reference weight, after some steps."""

    name: str
    steps: tuple[Step, ...] = ()

    def __str__(self) -> str:
        return " | ".join(map(str, (self.name, *self.steps)))

    def then(self, *steps: Step) -> Term:
        return Term(self.name, (*self.steps, *steps))


@dataclass(frozen=True)
class Fill:
    """Stands for a bias or gain that the reference does not have. In a join it needs no shape."""

    name: str
    shape: Shape = ()

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.shape))})"

    @property
    def value(self) -> int:
        return _FILLS[self.name]


@dataclass(frozen=True)
class Source:
    """With no parts, the port's weight is kept as it is."""

    parts: tuple[Term | Fill, ...] = ()
    groups: Groups = 1
    shares: tuple[int, ...] = ()
    """The parts' rows in proportion, if they are not equal."""
    steps: tuple[Step, ...] = ()
    """Applied after joining."""

    @property
    def names(self) -> tuple[str, ...]:
        """The reference weights that it reads."""
        return tuple(part.name for part in self.parts if isinstance(part, Term))

    def renamed(self, rename: Callable[[str], str]) -> Source:
        parts = [Term(rename(p.name), p.steps) if isinstance(p, Term) else p for p in self.parts]
        return replace(self, parts=tuple(parts))

    def make(self, read: Callable[[str], Array], dtype: DTypeLike = np.float32) -> Array:
        """The port's weight. It may be a view of what ``read`` gave. ``dtype`` is a lone fill's."""
        arrays = {
            place: _apply(part.steps, read(part.name), part.name)
            for place, part in enumerate(self.parts)
            if isinstance(part, Term)
        }
        if len(self.parts) > 1:
            return _apply(self.steps, self._join(arrays), "the joined weight")
        (part,) = self.parts
        return arrays[0] if isinstance(part, Term) else np.full(part.shape, part.value, dtype)

    def shape(self, shapes: Mapping[str, Shape]) -> Shape:
        return self.make(lambda name: np.empty(shapes[name], _NOTHING), _NOTHING).shape

    def cut(self, array: Array) -> Iterator[tuple[Term | Fill, Array]]:
        """Each part, as it was before joining."""
        if len(self.parts) == 1:
            yield self.parts[0], array
        elif self.parts:
            joined = undo(self.steps, array)
            yield from ((part, cut.apply(joined)) for part, cut in self.cuts())

    def cuts(self) -> list[tuple[Term | Fill, Part]]:
        """Each part, with the step that takes it out of the joined rows."""
        shares = self.shares or (1,) * len(self.parts)
        *starts, total = accumulate(shares, initial=0)
        return [
            (part, Part(start, total, share, self.groups))
            for part, start, share in zip(self.parts, starts, shares, strict=True)
        ]

    def _join(self, arrays: dict[int, Array]) -> Array:
        cuts = self.cuts()
        try:
            blocks = {
                i: grouped(array, self.groups, cuts[i][1].span) for i, array in arrays.items()
            }
            if len({(len(block), *block.shape[2:]) for block in blocks.values()}) > 1:
                raise ValueError("their rows must be as the shares say, and their columns equal")
        except ValueError as error:
            shapes = ", ".join(str(array.shape) for array in arrays.values())
            raise CheckpointError(
                f"{', '.join(self.names)} have the shapes {shapes} and cannot be joined: {error}. "
                "Correct the rule's shares or groups."
            ) from None
        like = next(iter(blocks.values()))
        for place, (part, cut) in enumerate(cuts):
            if isinstance(part, Fill):
                shape = (len(like), cut.span, *like.shape[2:])
                blocks[place] = np.full(shape, part.value, like.dtype)
        joined = np.concatenate([blocks[place] for place in sorted(blocks)], 1)
        return joined.reshape(np.prod(joined.shape[:3]), *joined.shape[3:])

    def to_plain(self) -> str | dict[str, Any]:
        """As a mapping file holds it."""
        if len(self.parts) < 2:
            return str(self.parts[0]) if self.parts else "keep()"
        settings = {
            "groups": self.groups != 1 and self.groups,
            "shares": list(self.shares),
            "then": " | ".join(map(str, self.steps)),
        }
        return {"join": list(map(str, self.parts)), **{k: v for k, v in settings.items() if v}}

    def __str__(self) -> str:
        plain = self.to_plain()
        if isinstance(plain, str):
            return plain
        settings = [f"{key}={value}" for key, value in plain.items() if key != "join"]
        return f"join({', '.join([*plain['join'], *settings])})"

    @classmethod
    def parse(cls, plain: Any) -> Source:
        if isinstance(plain, str):
            return KEEP if plain.strip().lower() == "keep()" else cls((_parse_part(plain),))
        try:
            join = _Join.model_validate({"join": plain} if isinstance(plain, list) else plain)
        except ValidationError as error:
            first = max(error.errors(), key=lambda fault: fault["type"] == "extra_forbidden")
            place = "".join(f"{key}: " for key in first["loc"][:1])
            raise UsageError(
                f"{place}{first['msg']}. A rule is a name with its steps, a list of them to join, "
                "or a table with join, groups, shares and then."
            ) from None
        steps = tuple(parse_step(text) for text in join.then.split("|") if join.then)
        source = cls(tuple(map(_parse_part, join.join)), join.groups, join.shares, steps)
        if len(join.shares) not in (0, len(join.join)) or not source.names:
            raise UsageError(
                "A join needs a reference weight, and one share for each part or none."
            )
        return source


KEEP = Source()


class _Join(BaseModel):
    model_config = ConfigDict(extra="forbid")

    join: list[str] = Field(min_length=2)
    groups: Groups = 1
    shares: tuple[PositiveInt, ...] = ()
    then: str = ""


def _parse_part(text: str) -> Term | Fill:
    name, *steps = (piece.strip() for piece in text.split("|"))
    if name and "(" not in name:
        return Term(name, tuple(map(parse_step, steps)))
    fill, lengths, keywords = parse_call(name) if name else ("", [], {})
    shape = tuple(length for length in lengths if type(length) is int and 0 < length < 1 << 24)
    if fill not in _FILLS or steps or keywords or len(shape) != len(lengths):
        raise UsageError(
            f"{text!r:.80} must start with a reference weight's name, or be zeros(length), "
            "ones(length) or keep()."
        )
    return Fill(fill, shape)


def _apply(steps: Iterable[Step], array: Array, name: str) -> Array:
    for step in steps:
        try:
            array = step.apply(array)
        except ValueError as error:
            raise CheckpointError(
                f"The step {step} cannot take {name}, whose shape is {array.shape} there: {error}. "
                "Correct the rule, or find the mapping again for this config."
            ) from None
    return array


def undo(steps: tuple[Step, ...], array: Array, before: Array | None = None) -> Array:
    """What the steps were given. The numbers that they dropped are those of ``before``, or 0."""
    if not steps:
        return array
    inner = None if before is None else steps[0].apply(before)
    return steps[0].undo(undo(steps[1:], array, inner), before)
