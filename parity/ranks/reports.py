"""What a rank is asked to do and what it sends back, as plain records."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from parity.frameworks.adapter import Arguments
from parity.judging.source import Place
from parity.records import Array, Node
from parity.runs.tape import Take


@dataclass(frozen=True)
class Blueprint:
    """How a rank gets its cell."""

    build: Callable[..., Any]
    arguments: tuple[Any, ...]
    state: dict[str, Array] | None
    """The whole model's weights, or None if the cell is built with its own."""
    emulate: bool = False


@dataclass
class Report:
    root: Node
    places: dict[str, tuple[Place | None, Place | None]]
    """For each cell, the line to look at for a fault in its code, and for one in its weights."""
    device: str
    emulated: list[str]


@dataclass
class Taped(Report):
    """One pass, in which nothing was replaced."""

    top: Take
    result: Any


@dataclass
class Stepped(Report):
    """One step of training."""

    local: dict[str, Array]
    """The gradients of this rank's own loss."""
    before: dict[str, Array]
    after: dict[str, Array]


@dataclass(frozen=True)
class Portion:
    """One rank's part of the batch."""

    arguments: Arguments
    expected: Any
    """The reference's result on it."""
    weight: float
    """Of its loss. Ranks that have the same sample must still differ in their gradients."""
