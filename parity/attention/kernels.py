"""The declaration of an attention kernel."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from parity.attention.cases import PHASES, AttentionCase
from parity.errors import UsageError, suggest
from parity.options import DTYPES

FRAMEWORKS = ("mindspore", "torch")
DEVICES = ("cpu", "gpu", "ascend")
LAYOUTS = ("BNSD", "BSND", "BSH", "SBH")
BASELINE = "torch-sdpa"

Attend = Callable[[Any, Any, Any], Any]
"""Takes queries, keys and values, and returns a tensor like the queries."""


def has_mindspore() -> bool:
    """Without it, torch's kernels run alone."""
    return find_spec("mindspore") is not None


@dataclass(frozen=True, eq=False)
class AttentionKernel:
    name: str
    build: Callable[[AttentionCase], Attend]
    """Makes whatever a model would make once, such as masks. It is not timed."""
    framework: str = "mindspore"
    supports: Mapping[str, Sequence[str]] = field(
        default_factory=lambda: dict.fromkeys(DEVICES, DTYPES)
    )
    """The dtypes on each kind of device."""
    phases: Sequence[str] = PHASES
    backward: bool = True
    refuses: Callable[[AttentionCase], str | None] = lambda case: None
    """Why it cannot take a case, or None."""
    layout: str = "BNSD"
    """Batch, Number of heads, Sequence and head Dimension; H is N times D."""
    score_copies: float = 8
    """How many whole score matrices a forward pass may hold. 0 if its memory is linear."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[\w.-]+", self.name):
            raise UsageError(
                f"{self.name!r} is no name for a kernel. Use letters, digits, '.', '_' and '-'."
            )
        for name in ("build", "refuses"):
            if not callable(getattr(self, name)):
                raise UsageError(f"{self.name}: {name} must be a function that takes the case.")
        if not isinstance(self.supports, Mapping):
            raise UsageError(
                f"{self.name}: supports must give each device its dtypes, as in "
                "{'cpu': ['float32']}."
            )
        if not isinstance(self.score_copies, int | float) or not self.score_copies >= 0:
            raise UsageError(f"{self.name}: score_copies must be a number from 0 up.")
        self._require("framework", [self.framework], FRAMEWORKS)
        self._require("layout", [self.layout], LAYOUTS)
        self._require("phase", self.phases, PHASES)
        self._require("device", list(self.supports), DEVICES)
        for dtypes in self.supports.values():
            self._require("dtype", dtypes, DTYPES)

    def _require(self, what: str, given: Sequence[str], known: Sequence[str]) -> None:
        if isinstance(given, str) or not isinstance(given, Sequence) or not given:
            raise UsageError(f"{self.name}: give a list of at least one {what}, not {given!r}.")
        for name in given:
            if name not in known:
                raise UsageError(
                    f"{self.name}: {name!r} is not a {what}.{suggest(str(name), known)} "
                    f"Use one of {', '.join(known)}."
                )

    def lacks(self, device: str, dtype: str) -> str | None:
        """Why it cannot run on this kind of device in this dtype, or None."""
        if device not in self.supports:
            return f"it runs only on {' and '.join(self.supports)}"
        if dtype not in self.supports[device]:
            return f"on {device} it takes only {' and '.join(self.supports[device])}"
        return None

    def declines(self, case: AttentionCase) -> str | None:
        if case.phase not in self.phases:
            return f"it is only for {self.phases[0]}"
        if case.backward and not self.backward:
            return "it has no backward pass"
        return self.refuses(case)
