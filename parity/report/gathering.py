"""Tell from pytest's reports how each suite went on each case. It imports nothing heavy.

What a worker knows rides on its reports as plain data. A worker that dies sends no last report, so
a test says what it is beforehand: with its set-up's report, and before that by its location.
"""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

import pytest

from parity import reproducing
from parity.options import OPTIONS, PYTEST_OPTIONS

if TYPE_CHECKING:
    from parity.report.run import Check, NotRun, Status

OUTCOME = pytest.StashKey[dict[str, Any]]()
"""Where a test leaves its case's name and result, and perhaps a command that reproduces it."""
SECTIONS = pytest.StashKey[list[dict[str, Any]]]()
"""Where it leaves the sections that it adds to the report."""

_OTHER = "other tests"
_BY_CHECK = ("forward", "generation")
"""The suites that ``parity check`` runs."""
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
    sections: tuple[dict[str, Any], ...] = ()


class Gatherer:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._tests: dict[tuple[str, str], Test] = {}
        self._files: dict[str, str] = {}
        """By node id, which outside the root folder names no file, that of the last to start."""

    @property
    def tests(self) -> list[Test]:
        """In an order that does not depend on the workers. Others' tests count if they crash."""
        tests = [self._tests[name] for name in sorted(self._tests)]
        return tests if any(test.suite != _OTHER for test in tests) else []

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if report.failed and (suite := _suite_of(collector.path)):
            report.parity_suite = suite
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "setup" and (suite := _suite_of(item.path)):
            report.parity_test = [suite, *self._subject_and_commands(item, suite)]
        if report.when == "call" and OUTCOME in item.stash:
            report.parity = item.stash[OUTCOME]
        if report.when == "call" and SECTIONS in item.stash:
            report.parity_sections = item.stash[SECTIONS]
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if (suite := getattr(report, "parity_suite", "")) and not self._config.option.collectonly:
            self._tests[suite, ""] = Test(suite, status="failed", message=report.longreprtext)

    def pytest_runtest_logstart(self, nodeid: str, location: tuple[str, int | None, str]) -> None:
        if suite := _suite_of(self._config.rootpath / location[0]):
            is_of_a_case = suite not in ("operators", "attention")
            subject = location[2].partition("[")[2][:-1] * is_of_a_case
            self._tests[location[0], nodeid], self._files[nodeid] = (
                Test(suite, subject),
                location[0],
            )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        nodeid, is_crash = report.nodeid, report.when not in ("setup", "call", "teardown")
        name = self._files.get(nodeid, "") if is_crash else report.location[0], nodeid
        if is_crash:
            self._tests.setdefault(name, Test(_OTHER, command=shlex.join(["pytest", nodeid])))
        if known := getattr(report, "parity_test", None):
            self._tests[name] = Test(*known)
        if (test := self._tests.get(name)) is None or hasattr(self._config, "workerinput"):
            return
        if report.when == "call":
            sections = tuple(getattr(report, "parity_sections", ()))
            test = replace(test, outcome=getattr(report, "parity", None), sections=sections)
        if report.failed and test.status != "failed":
            status: Status = "crashed" if is_crash else "failed"
            test = replace(test, status=status, message=report.longreprtext)
        elif hasattr(report, "wasxfail") or (report.passed and report.when == "call"):
            test = replace(test, status="passed")
        elif report.skipped and isinstance(report.longrepr, tuple):
            test = replace(test, message=report.longrepr[2].removeprefix("Skipped: "))
        self._tests[name] = test

    def checks(self) -> list[Check]:
        """One for each case and suite, or for each of its results if it gave several."""
        groups: dict[tuple[str, str], dict[str, list[Test]]] = defaultdict(dict)
        for test in sorted(
            self.tests, key=lambda test: (test.subject, test.suite, not test.outcome)
        ):
            group = groups[test.subject, test.suite]
            name = test.outcome["name"] if test.outcome else next(iter(group), "")
            group.setdefault(name, []).append(test)
        return [self._check(*each) for group in groups.values() for each in group.items()]

    def not_run(self) -> list[NotRun]:
        from parity.report.run import NotRun

        errors = [t.outcome for t in self.tests if t.outcome and "result" not in t.outcome]
        found = [NotRun(outcome["name"], outcome["error"]) for outcome in errors]
        crashed = {_crashed_name(t): t.message for t in self.tests if t.status == "crashed"}
        return sorted([*found, *map(NotRun, crashed, crashed.values())], key=lambda case: case.name)

    def platform(self, test: Test | None = None) -> tuple[str, str, str]:
        """What its result ran on, or else what was asked for."""
        from parity.report.run import asked_for

        if ran := ((test and test.outcome) or {}).get("result", {}).get("environment"):
            return ran["device"], ran["dtype"], ran["mode"]
        given = self._config.option
        return asked_for(given.parity_device, given.parity_dtype, given.parity_mode)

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

    def _subject_and_commands(self, item: Any, suite: str) -> list[str]:
        config, given = self._config, options_of(self._config)
        case = item.callspec.params.get("case") if hasattr(item, "callspec") else None
        if case is not None and not case.title:
            from parity.harness.registry import spec_of

            spec = spec_of(case.port, given["port"], config.getini("parity_ports"), config.rootpath)
            given.update(port=[spec], pretrained=case.pretrained)
            if suite in _BY_CHECK:
                check = reproducing.command("check", [spec], reproducing.flags(given, OPTIONS))
                return [case.name, check, check]
        module = f"parity.suites.test_{suite}"
        options = reproducing.flags(given, PYTEST_OPTIONS, "parity-")
        targets = (f"{module}::{item.name}", module)
        commands = [shlex.join(["pytest", "--pyargs", target, *options]) for target in targets]
        return ["" if case is None else case.name, *commands]


def options_of(config: pytest.Config) -> dict[str, Any]:
    """Parity's, keyed as its commands key them."""
    names = (name.replace("-", "_") for name in PYTEST_OPTIONS)
    return {name: getattr(config.option, f"parity_{name}") for name in names}


def _suite_of(path: PurePath) -> str:
    """By the end of its path, which is the same on a worker on another host."""
    folders = Path(path).resolve().parts[-3:-1] if path.stem.startswith("test_") else ()
    return path.stem.removeprefix("test_") * (folders == ("parity", "suites"))


def _crashed_name(test: Test) -> str:
    return test.subject if test.suite == "forward" else f"{test.subject}-{test.suite}".lstrip("-")
