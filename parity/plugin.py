"""The pytest plugin: options, the early device check, the summary and the results file.

pytest loads it in every project, so it imports nothing heavy and acts only on parity's own tests.
"""

from __future__ import annotations

from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from parity.attention.summary import AttentionSummary
from parity.collecting import Beside, displaced
from parity.errors import ParityError
from parity.options import PYTEST_OPTIONS, check_profile
from parity.report.gathering import OUTCOME, SECTIONS, Gatherer

if TYPE_CHECKING:
    from parity.harness.cases import Case, Settings
    from parity.report.sections import Section

__all__ = [
    "FUZZED",
    "KERNEL",
    "OUTCOME",
    "SECTIONS",
    "TRAINED",
    "add_options",
    "cases_of",
    "settings_of",
]

KERNEL = pytest.StashKey[tuple[dict[str, Any], dict[str, Any]]]()
"""Where an operator's test leaves its platform and finding, as plain data that xdist can carry."""
FUZZED, TRAINED = "parity-fuzz", "parity-training"
"""The user properties in which those suites leave their lines for the summary."""

_SETTINGS, _CASES = pytest.StashKey["Settings"](), pytest.StashKey[list["Case"]]()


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
        "the project's ports, as names, file.py:name or module:name; a plain pytest then runs "
        "parity's suites on them too",
        type="args",
    )


def settings_of(config: pytest.Config) -> Settings:
    from parity.harness.cases import Settings

    if _SETTINGS not in config.stash:
        config.stash[_SETTINGS] = Settings.of(config.option, "parity_")
    return config.stash[_SETTINGS]


def cases_of(config: pytest.Config) -> list[Case]:
    """The selected cases. The first call sets up the device and imports their ports."""
    from parity.emulation.emulating import emulating_if
    from parity.harness.selection import select_cases

    if _CASES not in config.stash:
        given, configured = config.option, config.getini("parity_ports")
        settings_of(config).use_devices()
        with emulating_if(given.parity_emulate):
            config.stash[_CASES] = select_cases(
                given.parity_port, configured, config.rootpath, given.parity_pretrained
            )
    return config.stash[_CASES]


def pytest_configure(config: pytest.Config) -> None:
    config.add_cleanup(partial(_remove_benchmarks, config))
    attention, gatherer = AttentionSummary(config), Gatherer(config)
    config.pluginmanager.register(attention, "parity-attention")
    config.pluginmanager.register(gatherer, "parity-gatherer")
    if Beside.is_wanted(config):
        config.pluginmanager.register(Beside(), "parity-beside")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Summary(gatherer, attention), "parity-summary")


def _remove_benchmarks(config: pytest.Config) -> None:
    """pytest-benchmark, which comes with parity, makes an empty folder in each process."""
    with suppress(OSError):
        (config.invocation_params.dir / ".benchmarks").rmdir()


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    """Stop at once, and before xdist starts its workers, if an option cannot be met."""
    _remove_benchmarks(session.config)
    given = session.config.option
    devices = {given.parity_device, given.parity_reference_device}
    others = given.parity_limits, given.parity_mode, given.parity_dtype, given.parity_memory
    try:
        check_profile(given.parity_fuzz)
        if devices != {"cpu"} or any(others):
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
    def __init__(self, gatherer: Gatherer, attention: AttentionSummary) -> None:
        self._gatherer, self._attention = gatherer, attention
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
        if not (tally := self._gatherer.tally).tests:
            return
        from parity.report.run import CUT_SHORT, NotRun, platform
        from parity.report.saving import publish
        from parity.report.text import summary_table

        run, on = tally.run(), platform(*tally.platform())
        tables = (*self._operators(), *self._attention.sections)
        run.sections.extend(replace(section, ran_on=on) for section in tables)
        if run.passed and exitstatus in (
            pytest.ExitCode.INTERRUPTED,
            pytest.ExitCode.INTERNAL_ERROR,
        ):
            run.not_run.append(NotRun("pytest", CUT_SHORT))
        if run.results or run.not_run:
            self._lines = summary_table(run.results, [case.name for case in run.not_run])
        self._lines += displaced(session.config)
        try:
            self._lines += publish(self._gatherer.folder, run).splitlines()
        except ParityError as error:
            self._lines.append(str(error))
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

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
