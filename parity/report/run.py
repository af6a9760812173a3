"""Everything that one run found. Reports and baselines read this, and nothing live."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Literal

from parity.report.sections import Section
from parity.result import Result


@dataclass(frozen=True)
class NotRun:
    """A case that ended in an error and so has no result."""

    name: str
    message: str


@dataclass(frozen=True)
class Check:
    """How one suite went on one case."""

    subject: str
    """The case, or nothing for a suite that is about the device."""
    suite: str
    device: str
    dtype: str
    mode: str
    status: Literal["passed", "failed", "crashed", "skipped"]
    message: str = ""
    command: str = ""
    """A shell command that runs it again."""


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


@dataclass(frozen=True)
class Run:
    results: list[Result] = field(default_factory=list)
    not_run: list[NotRun] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    created: str = field(default_factory=_now)

    @property
    def passed(self) -> bool:
        found = all(result.passed for result in self.results)
        ran = not self.not_run and all(c.status in ("passed", "skipped") for c in self.checks)
        return found and ran and all(section.passed for section in self.sections)

    @classmethod
    def merged(cls, runs: Sequence[Run]) -> Run:
        return cls(
            [result for run in runs for result in run.results],
            [case for run in runs for case in run.not_run],
            [section for run in runs for section in run.sections],
            [check for run in runs for check in run.checks],
            max((run.created for run in runs), default=_now()),
        )
