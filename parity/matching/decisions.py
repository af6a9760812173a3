"""The choices that one pass of the port made, each with what it could have been."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from parity.records import Entry

Key = tuple[Hashable, str]
"""What a decision is about, and which aspect of it."""
Overrides = Mapping[Key, Hashable]
Habits = dict[Hashable, Hashable]
"""What was last chosen in each kind of decision. Layers are alike, so it is tried first."""

_HABIT_REACH = 2
_RIVALS = 3


@dataclass(frozen=True)
class Option:
    cost: float
    """How unlikely it is before running. A difference of 1 is a mild surprise."""
    value: Any
    label: str
    habit: Hashable = None
    """The same for its like in every layer, if the value is not."""
    uses: int = 0
    unlikeness: float = 0

    @property
    def kind(self) -> Hashable:
        return self.value if self.habit is None else self.habit


@dataclass(frozen=True, eq=False)
class Decision:
    key: Key
    entry: Entry
    kinds: tuple[Hashable, ...]
    chosen: Option
    others: tuple[Option, ...]
    uses: int
    """A tensor shows whether it was right only if it depends on these uses."""
    load: int
    """How many weights had been loaded before."""

    @cached_property
    def rivals(self) -> int:
        """A right tensor rules out the others only if it depends on these as well."""
        mask = self.uses
        for option in self.others[:_RIVALS]:
            mask |= option.uses
        return mask


class Decisions:
    def __init__(self, overrides: Overrides, habits: Habits) -> None:
        self.made: dict[Key, Decision] = {}
        self._overrides = overrides
        self._habits = dict(habits)

    def make(
        self,
        key: Key,
        entry: Entry,
        kinds: Sequence[Hashable],
        options: Sequence[Option],
        uses: int,
        load: int,
    ) -> Decision:
        """For the overriding option, else for the habitual one, else for the cheapest."""
        ranked = sorted(options, key=lambda option: option.cost)
        least = ranked[0].cost
        near = [o for o in ranked if key[1] != "source" or o.cost <= least + _HABIT_REACH]
        habits = (self._habits[kind] for kind in kinds if kind in self._habits)
        if usual := next((o for habit in habits for o in near if o.kind == habit), None):
            ranked.remove(usual)
            ranked.insert(0, replace(usual, cost=least - 0.5))
        wanted = self._overrides.get(key, ranked[0].value)
        chosen = next((option for option in ranked if option.value == wanted), ranked[0])
        others = tuple(option for option in ranked if option is not chosen)
        self.note(Decision(key, entry, tuple(kinds), chosen, others, chosen.uses or uses, load))
        return self.made[key]

    def note(self, decision: Decision) -> None:
        self.made[decision.key] = decision
        self._habits.update(dict.fromkeys(decision.kinds, decision.chosen.kind))
