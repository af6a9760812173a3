"""From the tests of a pytest run to its checks and results. Importing this costs nothing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from parity.report.run import Check, NotRun, Run, Status

OTHER = "other tests"
"""The suite of a test that is not parity's."""

_MOST_MESSAGES = 8


@dataclass(frozen=True)
class Test:
    suite: str
    subject: str = ""
    command: str = ""
    suite_command: str = ""
    """Runs the suite's other tests too."""
    status: Status = "skipped"
    message: str = ""
    outcome: dict[str, Any] | None = None
    sections: Sequence[dict[str, Any]] = ()


@dataclass(frozen=True)
class Tally:
    asked: tuple[str, str | None, str | None]
    """The options for the device, the dtype and the mode."""
    by_name: dict[tuple[str, str], Test] = field(default_factory=dict)
    """By file and node id."""

    @property
    def tests(self) -> list[Test]:
        """In an order that does not depend on the workers. Others' tests count if they crash."""
        tests = [self.by_name[name] for name in sorted(self.by_name)]
        return tests if any(test.suite != OTHER for test in tests) else []

    def run(self) -> Run:
        from parity.report.run import Run, platform
        from parity.report.sections import Section
        from parity.report.storage import from_plain
        from parity.result import Result

        outcomes = (test.outcome for test in self.tests if test.outcome)
        results = [from_plain(Result, each["result"]) for each in outcomes if "result" in each]
        results.sort(key=lambda result: result.name)
        sections = [
            replace(section, ran_on=section.ran_on or platform(*self.platform(test)))
            for test in self.tests
            for section in (from_plain(Section, plain) for plain in test.sections)
        ]
        return Run(results, self._not_run(), sections, self._checks())

    def platform(self, test: Test | None = None) -> tuple[str, str, str]:
        """What its result ran on, or else what was asked for."""
        from parity.report.run import asked_for

        if ran := ((test and test.outcome) or {}).get("result", {}).get("environment"):
            return ran["device"], ran["dtype"], ran["mode"]
        return asked_for(*self.asked)

    def _checks(self) -> list[Check]:
        """One for each case and suite, or for each of its results if it gave several."""
        groups: dict[tuple[str, str], dict[str, list[Test]]] = defaultdict(dict)
        for test in sorted(
            self.tests, key=lambda test: (test.subject, test.suite, not test.outcome)
        ):
            group = groups[test.subject, test.suite]
            name = test.outcome["name"] if test.outcome else next(iter(group), "")
            group.setdefault(name, []).append(test)
        return [self._check(*each) for group in groups.values() for each in group.items()]

    def _not_run(self) -> list[NotRun]:
        from parity.report.run import NotRun

        outcomes = (test.outcome or {} for test in self.tests)
        errors = [outcome for outcome in outcomes if "error" in outcome and "result" not in outcome]
        found = [NotRun(outcome["name"], outcome["error"]) for outcome in errors]
        crashed = {_crashed_name(t): t.message for t in self.tests if t.status == "crashed"}
        return sorted([*found, *map(NotRun, crashed, crashed.values())], key=lambda case: case.name)

    def _check(self, result: str, tests: list[Test]) -> Check:
        from parity.report.run import STATUSES, Check
        from parity.report.words import clipped

        worst, *_ = tests = sorted(tests, key=lambda test: STATUSES.index(test.status))
        told = (test.message for test in tests if test.status in (worst.status, "failed"))
        messages = list(dict.fromkeys(filter(None, told)))
        if rest := messages[_MOST_MESSAGES:]:
            messages[_MOST_MESSAGES:] = [f"And {len(rest)} more."]
        is_one = worst.status in ("crashed", "failed") or len(tests) == 1
        return Check(
            worst.subject,
            worst.suite,
            *self.platform(next((test for test in tests if test.outcome), None)),
            worst.status,
            clipped("\n".join(messages)),
            (worst.outcome or {}).get("command")
            or (worst.command if is_one else worst.suite_command),
            result or _crashed_name(worst) * (worst.status == "crashed"),
        )


def _crashed_name(test: Test) -> str:
    return test.subject if test.suite == "forward" else f"{test.subject}-{test.suite}".lstrip("-")
