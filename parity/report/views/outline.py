"""A run's checks, each with the result and the sections that belong to it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace

from parity.report.run import STATUSES, Check, Run, Status, platform_of
from parity.report.sections import Section
from parity.report.views.exhibits import section_of
from parity.result import Result

_FIRST_SUITES = ("forward", "weights", "config", "generation", "gradients", "fuzz")


@dataclass(eq=False)
class Entry:
    """One suite on one case and platform."""

    check: Check
    anchor: str
    result: Result | None = None
    number: int | None = None
    """Of its result among the run's."""
    sections: list[Section] = field(default_factory=list)

    @property
    def is_wrong(self) -> bool:
        return self.check.status in ("failed", "crashed")

    @property
    def title(self) -> str:
        subject, suite = self.check.subject, self.check.suite
        name = "" if self.result is None else self.result.name
        is_plain = name in ("", subject, f"{subject}-{suite}")
        return " · ".join(filter(None, (subject if is_plain else name, suite)))

    @property
    def headline(self) -> str:
        told = sorted(self.sections, key=lambda section: section.passed)
        if self.check.status == "crashed":
            return "The process crashed."
        if told and (not self.is_wrong or not told[0].passed):
            return told[0].headline
        return self.check.message.strip().partition("\n")[0]


@dataclass(frozen=True)
class Row:
    subject: str
    ran_on: str
    cells: list[list[Entry]]
    """For each suite."""


class Outline:
    """Results and sections that no check claims, as a library call's, get a check of their own."""

    def __init__(self, run: Run) -> None:
        self.entries: list[Entry] = []
        for check in run.checks:
            self._add(check)
        for number, result in enumerate(run.results):
            entry = self._claiming(result.name, platform_of(result)) or self._add(_implied(result))
            entry.result, entry.number = result, number
        explained: set[Entry] = set()
        for case in run.not_run:
            names = case.name, case.name.rpartition(" (")[0] or case.name  # without a remark
            waiting = (e for e in self.entries if e.is_wrong and e.check.result in names)
            if found := next((e for e in waiting if e not in explained and e.number is None), None):
                found.check = replace(found.check, message=found.check.message or case.message)
            check = Check(case.name, "not run", "", "", "", "failed", case.message)
            explained.add(found or self._add(check))
        for section in run.sections:
            self._show(self._home(section), section)
        for entry in self.entries:
            if entry.result is not None:
                self._show(entry, section_of(entry.result))
        self.suites = sorted({entry.check.suite for entry in self.entries}, key=_suite_order)

    @property
    def counts(self) -> dict[Status, int]:
        counts = Counter(entry.check.status for entry in self.entries)
        return {status: counts[status] for status in STATUSES if counts[status]}

    @property
    def rows(self) -> list[Row]:
        """The overview, with the cases that failed first."""
        failed = {entry.check.subject for entry in self.entries if entry.is_wrong}
        rows: dict[tuple[str, str], Row] = {}
        for entry in self.entries:
            subject, ran_on = key = entry.check.subject, entry.check.ran_on
            name = subject or ("(the device)" if ran_on else "(the run)")
            row = rows.setdefault(key, Row(name, ran_on, [[] for _ in self.suites]))
            row.cells[self.suites.index(entry.check.suite)].append(entry)

        def order(key: tuple[str, str]) -> tuple[object, ...]:
            subject, ran_on = key
            is_plain = [word in ran_on for word in ("float32", "pynative")]
            return subject not in failed, not subject, subject, [-each for each in is_plain], ran_on

        return [rows[key] for key in sorted(rows, key=order)]

    def _add(self, check: Check) -> Entry:
        self.entries.append(Entry(check, f"check-{len(self.entries)}"))
        return self.entries[-1]

    def _claiming(self, name: str, ran_on: str) -> Entry | None:
        free = (entry for entry in self.entries if entry.number is None)
        return next((e for e in free if (e.check.result, e.check.ran_on) == (name, ran_on)), None)

    def _home(self, section: Section) -> Entry:
        homes = [
            entry
            for entry in self.entries
            if entry.check.suite.removesuffix("s") == section.suite.removesuffix("s")
            if entry.check.subject == section.subject and section.ran_on in ("", entry.check.ran_on)
        ]
        if homes:
            return min(homes, key=lambda e: (e.is_wrong == section.passed, len(e.sections)))
        device, dtype, mode, *_ = (*section.ran_on.split(", "), "", "")
        return self._add(Check(section.subject, section.suite, device, dtype, mode, "passed"))

    def _show(self, entry: Entry, section: Section) -> None:
        entry.sections.append(section)
        if not section.passed and not entry.is_wrong:
            entry.check = replace(entry.check, status="failed")


def _implied(result: Result) -> Check:
    named = (suite for suite in _FIRST_SUITES if result.name.endswith(f"-{suite}"))
    held = "gradients" if result.gradients else "generation" if result.generation else "forward"
    suite = next(named, held)
    return Check.of(result, result.name.removesuffix(f"-{suite}"), suite)


def _suite_order(suite: str) -> tuple[int, str]:
    return (*_FIRST_SUITES, suite).index(suite), suite
