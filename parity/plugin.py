"""The pytest plugin: options, the early device check, the summary and the results file.

pytest loads it in every project, so it imports nothing heavy and acts only on parity's own tests.
"""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from parity.attention.summary import AttentionSummary
from parity.errors import ParityError
from parity.options import PYTEST_OPTIONS, RESULTS_FILE

if TYPE_CHECKING:
    from parity.harness.cases import Settings

OUTCOME = pytest.StashKey[dict[str, Any]]()
"""Where a test leaves its case's name and result, as plain data that xdist can carry."""
SECTIONS = pytest.StashKey[list[dict[str, Any]]]()
"""The same for the sections that it adds to the report."""
FUZZED = "parity-fuzz"
"""The user property in which a fuzz test leaves its line for the summary."""


def add_options(parser: pytest.Parser, prefix: str = "parity-") -> None:
    """A project's conftest.py may call this with ``prefix=""`` for the short spellings."""
    group = parser.getgroup("parity", "comparing MindSpore ports with their references")
    for name, settings in PYTEST_OPTIONS.items():
        if prefix != "parity-":
            settings = {**settings, "help": f"the same as --parity-{name}"}
        group.addoption(f"--{prefix}{name}", dest=f"parity_{name.replace('-', '_')}", **settings)


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)
    parser.addini(
        "parity_ports",
        "the ports to run, as names, file.py:name or module:name (default: all installed)",
        type="args",
    )


def settings_of(config: pytest.Config) -> Settings:
    from parity.harness.cases import Settings

    given = config.option
    return Settings.parse(
        given.parity_device,
        given.parity_reference_device,
        given.parity_limits,
        given.parity_mode,
        given.parity_dtype,
        given.parity_emulate,
        given.parity_recordings,
    )


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(AttentionSummary(config), "parity-attention")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Summary(config), "parity-summary")


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    """Stop at once, and before xdist starts its workers, if an option cannot be met."""
    given = session.config.option
    devices = {given.parity_device, given.parity_reference_device}
    if devices != {"cpu"} or given.parity_limits or given.parity_mode or given.parity_dtype:
        try:
            settings_of(session.config).require_devices()
        except ParityError as error:
            raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    report = yield
    if report.when == "call" and OUTCOME in item.stash:
        report.parity = item.stash[OUTCOME]
    if report.when == "call" and SECTIONS in item.stash:
        report.parity_sections = item.stash[SECTIONS]
    return report


class _Summary:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._outcomes: list[dict[str, Any]] = []
        self._sections: list[dict[str, Any]] = []
        self._lines: list[str] = []
        self._fuzzed: set[str] = set()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if outcome := getattr(report, "parity", None):
            self._outcomes.append(outcome)
        self._sections += getattr(report, "parity_sections", ())
        self._fuzzed.update(str(line) for name, line in report.user_properties if name == FUZZED)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._outcomes and not self._sections:
            return
        from parity.report.run import NotRun, Run
        from parity.report.sections import Section
        from parity.report.storage import from_plain, save_run
        from parity.report.text import summary_table
        from parity.result import Result

        outcomes = sorted(self._outcomes, key=lambda outcome: outcome["name"])
        results = [from_plain(Result, o["result"]) for o in outcomes if "result" in o]
        sections = [from_plain(Section, section) for section in self._sections]
        not_run = [NotRun(o["name"], o["error"]) for o in outcomes if "result" not in o]
        self._lines = summary_table(results, [case.name for case in not_run])
        config = self._config
        folder = config.option.parity_reports or config.rootpath / "reports"
        path = Path(config.invocation_params.dir, folder, RESULTS_FILE)
        try:
            save_run(path, Run(results, not_run, sections))
            self._lines.append(f"Results: {path}")
        except ParityError as error:
            self._lines.append(str(error))
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._fuzzed:
            terminalreporter.section("parity fuzz")
            for line in sorted(self._fuzzed):
                terminalreporter.line(line)
        if self._lines:
            terminalreporter.section("parity")
            for line in self._lines:
                terminalreporter.line(line)
