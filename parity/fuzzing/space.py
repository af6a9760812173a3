"""The cases that may be drawn: named axes, and the rules between them."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

Values = dict[str, Any]
"""One case: a plain JSON value for each axis."""

INPUT = "input."
BATCH, LENGTH, TARGET_LENGTH = "input.batch", "input.length", "input.target_length"
PADDING, HEIGHT, WIDTH, SEED = "input.padding", "input.height", "input.width", "input.seed"
SAMPLES = "input.samples"


@dataclass(frozen=True)
class Axis:
    name: str
    declared: Any
    options: Sequence[Any]
    """The simplest first."""
    sense: str = ""
    """What the field means, under its usual transformers name."""
    is_size: bool = False
    """Its options ascend, and the ends stand for those between."""
    favoured: Callable[[Values], Iterable[Any]] | None = None
    """Values at which faults gather, given the axes before it."""

    @classmethod
    def size(cls, name: str, declared: Any, sizes: Iterable[int], sense: str = "") -> Axis:
        return cls(name, declared, sorted({*sizes, declared}), sense, is_size=True)

    @classmethod
    def choice(cls, name: str, declared: Any, others: Iterable[Any], sense: str = "") -> Axis:
        return cls(name, declared, distinct([declared, *others]), sense)

    def held(self) -> Axis:
        return replace(self, options=[self.declared])

    def rank(self, value: Any) -> int:
        return self.options.index(value) if value in self.options else len(self.options)


@dataclass(frozen=True)
class Rule:
    names: tuple[str, ...]
    holds: Callable[..., Any]


@dataclass
class Space:
    axes: dict[str, Axis] = field(default_factory=dict)
    rules: list[Rule] = field(default_factory=list)

    def add(self, axis: Axis) -> None:
        self.axes[axis.name] = axis

    def require(self, holds: Callable[..., Any], *names: str | None) -> None:
        """A rule that the declared case breaks does not hold for this model, and is left out."""
        known = tuple(name for name in names if name in self.axes and name)
        if len(known) == len(names) and holds(*(self.axes[name].declared for name in known)):
            self.rules.append(Rule(known, holds))

    @property
    def declared(self) -> Values:
        return {name: axis.declared for name, axis in self.axes.items()}

    @property
    def varying(self) -> list[Axis]:
        return [a for a in self.axes.values() if a.name != SEED and a.options != [a.declared]]

    def meaning(self, sense: str) -> list[str]:
        return [name for name, axis in self.axes.items() if axis.sense == sense]

    def fitting(self, name: str, settled: Values) -> list[Any]:
        """The axis's options that break no rule with the values settled so far."""
        options = list(self.axes[name].options)
        for rule in self.rules:
            if name in rule.names and all(n == name or n in settled for n in rule.names):
                options = [
                    option
                    for option in options
                    if rule.holds(*(option if n == name else settled[n] for n in rule.names))
                ]
        return options

    def complete(self, given: Values, choose: Callable[[Axis, list[Any], Values], Any]) -> Values:
        """A whole case with these values. It is empty if the rules leave none."""
        values = {a.name: a.options[0] for a in self.axes.values() if len(a.options) == 1} | given
        for axis in sorted(self.axes.values(), key=lambda axis: len(axis.options) > 1):
            if axis.name not in values:
                options = self.fitting(axis.name, values)
                options = [option for option in options if self._leaves_room(axis, option, values)]
                if not options:
                    return {}
                values[axis.name] = choose(axis, options, values)
        if not all(rule.holds(*map(values.get, rule.names)) for rule in self.rules):
            return {}
        return {name: values[name] for name in self.axes}

    def changed(self, values: Values, changes: Values) -> Values:
        """The case with these changes, and the least others that the rules then call for."""
        plain = values | changes
        if all(rule.holds(*map(plain.get, rule.names)) for rule in self.rules):
            return plain

        def nearest(axis: Axis, options: list[Any], _: Values) -> Any:
            was = axis.rank(values[axis.name])
            return min(options, key=lambda option: abs(axis.rank(option) - was))

        return self.complete(changes, nearest)

    def rank(self, values: Values) -> tuple[int, ...]:
        return tuple(axis.rank(values[name]) for name, axis in self.axes.items())

    def _leaves_room(self, axis: Axis, option: Any, settled: Values) -> bool:
        """Only a narrowed axis, or one tied by division, is ever left without an option."""
        if len(axis.options) > 32:
            return True
        after = {**settled, axis.name: option}
        tied = {n for rule in self.rules if axis.name in rule.names for n in rule.names}
        few = (n for n in tied - after.keys() if len(self.axes[n].options) <= 32)
        return all(self.fitting(name, after) for name in few)


def key_of(value: Any) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def distinct(values: Iterable[Any]) -> list[Any]:
    return list({key_of(value): value for value in values}.values())
