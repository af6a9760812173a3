"""Everything that one run found. Reports and baselines read this, and nothing live."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Literal

from parity.frameworks.devices import Device
from parity.options import check_dtype, check_mode
from parity.report.sections import Section
from parity.result import Result

Status = Literal["passed", "failed", "crashed", "skipped"]
STATUSES: tuple[Status, ...] = ("crashed", "failed", "passed", "skipped")
"""Of several, the earliest speaks for all."""
CUT_SHORT = "The run was cut short, so some checks never ran."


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
    status: Status
    message: str = ""
    command: str = ""
    """A shell command that runs it again."""
    result: str = ""
    """The name of the `Result` or `NotRun` that it gave, if any."""

    @property
    def ran_on(self) -> str:
        return platform(self.device, self.dtype, self.mode)

    @classmethod
    def of(cls, result: Result, subject: str, suite: str, command: str = "") -> Check:
        ran = result.environment
        status: Status = "passed" if result.passed else "failed"
        return cls(
            subject, suite, ran.device, ran.dtype, ran.mode, status, "", command, result.name
        )


def platform(device: str, dtype: str, mode: str) -> str:
    """Where something ran. Cards of one kind count as one."""
    return ", ".join(filter(None, (device.partition(":")[0], dtype, mode)))


def asked_for(device: str, dtype: str | None, mode: str | None = None) -> tuple[str, str, str]:
    """A check's device, dtype and mode, from the options, where no result tells them."""
    kind = Device.parse(device).kind
    return kind, check_dtype(dtype) or "float32", check_mode(mode) or "pynative"


def platform_of(result: Result) -> str:
    ran = result.environment
    return platform(ran.device, ran.dtype, ran.mode)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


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

    def extend(self, other: Run) -> None:
        self.results.extend(other.results)
        self.not_run.extend(other.not_run)
        self.sections.extend(other.sections)
        self.checks.extend(other.checks)

    @classmethod
    def showing(cls, section: Section, on: tuple[str, str, str], command: str) -> Run:
        """Of one check, which has a section and no result."""
        status: Status = "passed" if section.passed else "failed"
        check = Check(section.subject, section.suite, *on, status, command=command)
        return cls(sections=[replace(section, ran_on=check.ran_on)], checks=[check])

    @classmethod
    def merged(cls, runs: Sequence[Run]) -> Run:
        whole = cls(created=max((run.created for run in runs), default=_now()))
        for run in runs:
            whole.extend(run)
        return whole
