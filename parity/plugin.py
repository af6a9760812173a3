"""The pytest plugin: options, the early device check, the summary and the results file.

pytest loads it in every project, so it imports nothing heavy and acts only on parity's own tests.
"""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from parity.attention.summary import AttentionSummary
from parity.errors import ParityError
from parity.options import PYTEST_OPTIONS
from parity.report.gathering import OUTCOME, SECTIONS, Gatherer

if TYPE_CHECKING:
    from parity.harness.cases import Settings
    from parity.report.run import Run
    from parity.report.sections import Section

__all__ = ["FUZZED", "KERNEL", "OUTCOME", "SECTIONS", "TRAINED", "add_options", "settings_of"]

KERNEL = pytest.StashKey[tuple[dict[str, Any], dict[str, Any]]]()
"""Where an operator's test leaves its platform and finding, as plain data that xdist can carry."""
FUZZED, TRAINED = "parity-fuzz", "parity-training"
"""The user properties in which those suites leave their lines for the summary."""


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

    return Settings.of(config.option, "parity_")


def pytest_configure(config: pytest.Config) -> None:
    attention, gatherer = AttentionSummary(config), Gatherer(config)
    config.pluginmanager.register(attention, "parity-attention")
    config.pluginmanager.register(gatherer, "parity-gatherer")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Summary(config, gatherer, attention), "parity-summary")


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    """Stop at once, and before xdist starts its workers, if an option cannot be met."""
    given = session.config.option
    devices = {given.parity_device, given.parity_reference_device}
    others = given.parity_limits, given.parity_mode, given.parity_dtype, given.parity_memory
    if devices != {"cpu"} or any(others):
        try:
            settings_of(session.config).require_devices()
        except ParityError as error:
            raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    report = yield
    if report.when == "call" and KERNEL in item.stash:
        report.parity_kernel = item.stash[KERNEL]
    return report


class _Summary:
    def __init__(
        self, config: pytest.Config, gatherer: Gatherer, attention: AttentionSummary
    ) -> None:
        self._config, self._gatherer, self._attention = config, gatherer, attention
        self._kernels: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._lines: list[str] = []
        self._said: dict[str, set[str]] = {FUZZED: set(), TRAINED: set()}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if kernel := getattr(report, "parity_kernel", None):
            self._kernels.append(kernel)
        for name, line in report.user_properties:
            if name in self._said:
                self._said[name].add(str(line))

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if not self._gatherer.tests:
            return
        from parity.report.run import NotRun
        from parity.report.saving import publish
        from parity.report.text import summary_table

        run, config = self._run(), self._config
        if run.passed and exitstatus in (
            pytest.ExitCode.INTERRUPTED,
            pytest.ExitCode.INTERNAL_ERROR,
        ):
            run.not_run.append(NotRun("pytest", "The run was cut short, so some tests never ran."))
        if run.results or run.not_run:
            self._lines = summary_table(run.results, [case.name for case in run.not_run])
        folder = config.option.parity_reports or config.rootpath / "reports"
        try:
            self._lines += publish(Path(config.invocation_params.dir, folder), run).splitlines()
        except ParityError as error:
            self._lines.append(str(error))
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def _run(self) -> Run:
        from parity.report.run import Run, platform
        from parity.report.sections import Section
        from parity.report.storage import from_plain
        from parity.result import Result

        gatherer = self._gatherer
        outcomes = (test.outcome for test in gatherer.tests if test.outcome)
        results = [from_plain(Result, each["result"]) for each in outcomes if "result" in each]
        results.sort(key=lambda result: result.name)
        sections = [
            replace(section, ran_on=section.ran_on or platform(*gatherer.platform(test)))
            for test in gatherer.tests
            for section in (from_plain(Section, plain) for plain in test.sections)
        ]
        on = platform(*gatherer.platform())
        sections += [replace(s, ran_on=on) for s in (*self._operators(), *self._attention.sections)]
        return Run(results, gatherer.not_run(), sections, gatherer.checks())

    def _operators(self) -> list[Section]:
        if not self._kernels:
            return []
        from parity.operators.records import Finding, Platform
        from parity.operators.report import Examination
        from parity.operators.sections import operators_section

        kernels: dict[str, list[Finding]] = {}
        findings = (Finding(**finding) for _, finding in self._kernels)
        for finding in sorted(findings, key=lambda f: (f.operator, f.probe, f.aspect)):
            kernels.setdefault(finding.operator, []).append(finding)
        return [operators_section(Examination(Platform(**self._kernels[0][0]), kernels, []))]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        parts = {name.replace("-", " "): sorted(lines) for name, lines in self._said.items()}
        for title, lines in {**parts, "parity": self._lines}.items():
            if lines:
                terminalreporter.section(title)
                terminalreporter.line("\n".join(lines))
