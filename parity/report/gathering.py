"""Tell from pytest's reports how each suite went on each case. It imports nothing heavy.

What a worker knows rides on its reports as plain data. A worker that dies sends no last report, so
a test says what it is beforehand: with its set-up's report, and before that by its location.
"""

from __future__ import annotations

import shlex
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

import pytest

from parity import reproducing
from parity.options import OPTIONS, PYTEST_OPTIONS
from parity.report.keeper import Keeper
from parity.report.tally import OTHER, Tally, Test

if TYPE_CHECKING:
    from parity.report.run import Status

OUTCOME = pytest.StashKey[dict[str, Any]]()
"""Where a test leaves its case's name and result, and perhaps a command that reproduces it."""
SECTIONS = pytest.StashKey[list[dict[str, Any]]]()
"""Where it leaves the sections that it adds to the report."""

KEEPER = "parity-keeper"
"""With ``-p no:parity-keeper``, no process waits to write the report if pytest dies."""

_BY_CHECK = ("forward", "generation")
"""The suites that ``parity check`` runs."""
_DIED = "pytest crashed or was killed in this test, and later ones never ran. See its output."


def reports_folder(config: pytest.Config) -> Path:
    """With no config file, pytest's root is any folder that holds all paths among the arguments."""
    start = config.invocation_params.dir
    usual = (config.rootpath if config.inipath else start) / "reports"
    return Path(start, config.option.parity_reports or usual)


class Gatherer:
    def __init__(self, config: pytest.Config) -> None:
        given = config.option
        self.tally = Tally((given.parity_device, given.parity_dtype, given.parity_mode))
        self.folder = reports_folder(config)
        self._config, self._tests = config, self.tally.by_name
        self._files: dict[str, str] = {}
        """By node id, which outside the root folder names no file, that of the last to start."""
        self._keeper = Keeper(self.folder, self.tally)
        config.add_cleanup(self._keeper.dismiss)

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
            self._note((suite, ""), Test(suite, status="failed", message=report.longreprtext))

    def pytest_runtest_logstart(self, nodeid: str, location: tuple[str, int | None, str]) -> None:
        if suite := _suite_of(self._config.rootpath / location[0]):
            is_of_a_case = suite not in ("operators", "attention")
            subject = location[2].partition("[")[2][:-1] * is_of_a_case
            self._files[nodeid] = location[0]
            self._note((location[0], nodeid), Test(suite, subject), is_running=True)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        nodeid, is_crash = report.nodeid, report.when not in ("setup", "call", "teardown")
        name = self._files.get(nodeid, "") if is_crash else report.location[0], nodeid
        if is_crash:
            self._tests.setdefault(name, Test(OTHER, command=shlex.join(["pytest", nodeid])))
        if known := getattr(report, "parity_test", None):
            self._tests[name] = Test(*known)
        if (test := self._tests.get(name)) is None:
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
        self._note(name, test, is_running=report.when == "setup")

    def _note(self, name: tuple[str, str], test: Test, is_running: bool = False) -> None:
        config = self._config
        if hasattr(config, "workerinput"):
            return
        self._tests[name] = test
        if self._files and not config.pluginmanager.is_blocked(KEEPER):
            self._keeper.tell(
                name, replace(test, status="crashed", message=_DIED) if is_running else test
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
