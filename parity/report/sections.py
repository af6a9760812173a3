"""What a check other than a comparison found, as texts, tables and charts that a report shows."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Passage:
    text: str
    verbatim: bool = False
    """Its lines and spaces matter, as in a command or a log."""
    kind: Literal["passage"] = "passage"


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    flagged: list[int] = field(default_factory=list)
    """The indices of the rows that show something wrong."""
    kind: Literal["table"] = "table"


@dataclass(frozen=True)
class Series:
    name: str
    x: list[float]
    y: list[float]
    is_limit: bool = False


@dataclass(frozen=True)
class Chart:
    """Lines on shared axes."""

    title: str
    x_label: str
    y_label: str
    series: list[Series]
    log_x: bool = False
    log_y: bool = False
    marks: list[tuple[float, str]] = field(default_factory=list)
    """Places on the x axis to point out, each with its label."""
    kind: Literal["chart"] = "chart"


Block = Passage | Table | Chart


@dataclass(frozen=True)
class Fault:
    """One that the report gives a card."""

    path: str
    cause: str
    evidence: str
    fix: str = ""
    step: int | None = None
    file: str | None = None
    line: int | None = None
    code: tuple[tuple[int, str], ...] = ()
    """The lines around ``line``, each with its number."""


@dataclass(frozen=True)
class Section:
    suite: str
    """Such as ``optimizer`` or ``fuzz``."""
    subject: str
    """The case that it is about, or nothing if it is about the device."""
    passed: bool
    headline: str
    """One line that says what was found."""
    blocks: list[Block] = field(default_factory=list)
    ran_on: str = ""
    """The device, dtype and mode, as `parity.report.run.platform` spells them. The pytest plugin
    fills it in."""
    faults: list[Fault] = field(default_factory=list)
    command: str = ""
    """What runs it again, for a section that belongs to no check with a command."""
