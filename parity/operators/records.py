"""What is declared about an operator or a default, and what is found by running it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from parity.operators.inputs import PROBES, Draw
from parity.records import Array

EXACT, MISSING, INEXACT, WRONG = VERDICTS = ("exact enough", "no kernel", "inexact", "wrong")
"""From the best to the worst."""
VALUE, GRADIENT = "value", "gradient"

Function = Callable[..., Any]
"""Takes one framework's tensors and returns one of its tensors."""


@dataclass(frozen=True)
class Remedy:
    """A possible way round. It is offered only for the faults that running it is seen to cure."""

    text: str
    port: Function


@dataclass(frozen=True)
class Operator:
    name: str
    """As MindSpore spells it."""
    arguments: Callable[[Draw], Sequence[Array]]
    reference: Function
    port: Function
    remedies: Sequence[Remedy] = ()
    probes: Sequence[str] = PROBES
    gradients: int | None = None
    """How many of the leading floating-point arguments get a gradient. By default, all."""

    def checks(self) -> Iterator[tuple[str, str]]:
        aspects = (VALUE,) if self.gradients == 0 else (VALUE, GRADIENT)
        return ((probe, aspect) for probe in self.probes for aspect in aspects)


@dataclass(frozen=True)
class Finding:
    operator: str
    probe: str
    aspect: str
    verdict: str
    error: float | None = None
    """Against float64 torch, over the positions where both are finite."""
    torch_error: float | None = None
    limit: float | None = None
    detail: str = ""
    way_round: str = ""
    known: str | None = None
    """The verdict that is on record for this version, device and dtype, if it is a fault."""

    @property
    def is_new(self) -> bool:
        return self.is_fault and self.verdict != self.known

    @property
    def is_fault(self) -> bool:
        return self.verdict in (INEXACT, WRONG)


@dataclass(frozen=True)
class Default:
    """A setting that is read off each framework's behaviour."""

    name: str
    what: str
    read: Callable[[Callable[..., Array]], str]
    """Takes a function from arrays to an array, and says how it behaves."""
    reference: Function
    port: Function
    remedy: Remedy | None = None


@dataclass(frozen=True)
class Reading:
    name: str
    what: str
    torch: str
    mindspore: str | None
    """None if it could not run on this device."""
    way_round: str = ""

    @property
    def differs(self) -> bool:
        return self.mindspore not in (None, self.torch)


@dataclass(frozen=True)
class Platform:
    mindspore: str
    torch: str
    device: str
    machine: str
    dtype: str
