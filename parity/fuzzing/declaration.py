"""`Fuzz`: what a port's declaration says of fuzzing."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from parity.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Fuzz:
    """Narrows or extends what is drawn. Names are config fields, or such as ``input.length``."""

    vary: Mapping[str, Any] = field(default_factory=dict)
    """Names to a Hypothesis strategy, or to a list of values with the simplest first."""
    hold: Collection[str] = ()
    """Names, or shell-style patterns, that keep their declared values."""
    pins: str | PathLike[str] | None = None
    """The folder of pinned cases. By default, ``fixtures/counterexamples`` in the project."""

    def __post_init__(self) -> None:
        if isinstance(self.hold, str):
            object.__setattr__(self, "hold", (self.hold,))
        if not isinstance(self.hold, Collection) or not all(isinstance(n, str) for n in self.hold):
            raise UsageError("Fuzz: hold must be a list of names, such as ['hidden_act'].")
        if not isinstance(self.vary, Mapping):
            raise UsageError("Fuzz: vary must be a dict, such as {'input.batch': [1, 2]}.")
        for name, given in self.vary.items():
            is_list = isinstance(given, list | tuple | range) and len(given) > 0
            if not isinstance(name, str) or not (is_list or hasattr(given, "flatmap")):
                raise UsageError(
                    f"Fuzz: vary has {given!r:.40} for {name!r}. Give each name a Hypothesis "
                    "strategy, or a list of one or more values."
                )
        if not isinstance(self.pins, str | PathLike | None):
            raise UsageError(f"Fuzz: pins must be a folder's path, not {self.pins!r:.40}.")
