"""The part of the pytest plugin that serves the attention suite. It imports little."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from parity.errors import ParityError
from parity.options import check_dtype
from parity.report.gathering import reports_folder

if TYPE_CHECKING:
    from parity.attention.selection import Selection
    from parity.report.sections import Section

ROW = pytest.StashKey[tuple[int, dict[str, Any]]]()
"""Where a test leaves its place in the plan and its row, as plain data that xdist can carry."""

_SUITE = "parity.suites.test_attention"
_UNTIMED = (
    "Nothing was timed: pytest-benchmark is off, as it always is under xdist. The kernels were "
    "only checked. For times, run without -n and --benchmark-disable."
)


def selection_of(config: pytest.Config) -> Selection:
    from parity.attention.selection import Selection

    given = config.option
    sweep = given.parity_attention == "sweep"
    return Selection.parse(given.parity_attention_select, sweep, check_dtype(given.parity_dtype))


def is_wanted(config: pytest.Config, ports_are_selected: bool) -> bool:
    """Whoever selects ports is asking about them, unless they ask for attention too."""
    given = config.option
    asked = given.parity_attention or given.parity_attention_select or given.parity_attention_kernel
    return given.parity_attention != "off" and bool(asked or not ports_are_selected)


class AttentionSummary:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._rows: dict[int, dict[str, Any]] = {}
        self._lines: list[str] = []
        self.sections: list[Section] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if self._config.option.parity_attention_select:
            try:
                selection_of(self._config)
            except ParityError as error:
                raise pytest.UsageError(str(error)) from None

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, name: str, obj: object) -> list[Any] | None:
        """The suite has a test that checks, and one that checks and times. A run takes one."""
        unused = "test_check" if self._config.option.parity_attention == "sweep" else "test_speed"
        return [] if name == unused and getattr(obj, "__module__", "") == _SUITE else None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "call" and ROW in item.stash:
            report.parity_attention = item.stash[ROW]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if found := getattr(report, "parity_attention", None):
            self._rows[found[0]] = found[1]

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = self._config
        if not self._rows or hasattr(config, "workerinput"):
            return
        from parity.attention.records import RIGHT, Row
        from parity.attention.report import Report
        from parity.attention.sections import attention_section

        report = Report(Row.from_plain(self._rows[place]) for place in sorted(self._rows))
        self._lines = report.lines()
        self.sections = [attention_section(report)]
        was_due = any(row.status == RIGHT for row in report.rows)
        if config.option.parity_attention == "sweep" and was_due and not report.timed:
            self._lines.append(_UNTIMED)
        try:
            self._lines.append(f"Results: {report.save(reports_folder(config))}")
        except ParityError as error:
            self._lines.append(str(error))
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._lines:
            terminalreporter.section("attention")
            for line in self._lines:
                terminalreporter.line(line)
