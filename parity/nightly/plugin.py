"""The pytest plugin of a stage. It takes the stage's tests, and notes each as it goes."""

from __future__ import annotations

import json
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

import psutil
import pytest

from parity.attention.summary import ROW
from parity.nightly.stages import suite_of

_OTHERS = pytest.StashKey[float]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--nightly-ledger", type=Path, help="where to note the tests")
    parser.addoption("--nightly-suite", action="append", default=[], help="only this suite")
    parser.addoption(
        "--nightly-cases",
        action="append",
        default=[],
        choices=("device", "small", "pretrained"),
        help="only the tests of these",
    )


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    config.option.numprocesses = None  # a project's own -n would replace the stage's workers
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Ledger(config.option.nightly_ledger))
    elif config.option.basetemp:  # xdist made it on the first host only
        Path(config.option.basetemp).parent.mkdir(0o700, parents=True, exist_ok=True)


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    suites = config.option.nightly_suite
    is_suite = collection_path.match("test_*.py")
    return True if suites and is_suite and suite_of(collection_path) not in suites else None


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    def kind(case: Any) -> str:
        return "device" if case is None else "pretrained" if case.pretrained else "small"

    items[:] = [item for item in items if kind(_case(item)) in config.option.nightly_cases]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    psutil.cpu_percent()
    started, used = time.perf_counter(), time.process_time()
    try:
        return (yield)
    finally:
        own = (time.process_time() - used) / (time.perf_counter() - started) / psutil.cpu_count()
        item.stash[_OTHERS] = psutil.cpu_percent() / 100 - own


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    report = yield
    case = _case(item)
    report.parity_nightly = {
        "name": f"{suite_of(item.path)}::{item.name}",
        "case": case.name if case else "",
        "port": case.port.name if case and not case.title else "",
    }
    benchmark = getattr(getattr(item, "funcargs", {}).get("benchmark"), "stats", None)
    if report.when == "call" and report.passed and benchmark and ROW in item.stash:
        row = item.stash[ROW][1]
        report.parity_nightly["timed"] = {
            "kernel": row["kernel"],
            "case": row["case"],
            "fastest": benchmark.stats.min,
            "others": item.stash[_OTHERS],
        }
    return report


def _case(item: pytest.Item) -> Any:
    case = getattr(getattr(item, "callspec", None), "params", {}).get("case")
    return case if hasattr(case, "port") else None


class _Ledger:
    """One line for each event, so that a crash loses none."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_sound = True

    def _note(self, **event: Any) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(event) + "\n")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._is_sound &= not report.failed

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        event: dict[str, Any] = dict(getattr(report, "parity_nightly", {}))
        if report.failed:
            event["status"] = "failed"
        elif report.skipped and not hasattr(report, "wasxfail"):
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
            event.update(status="skipped", reason=reason.removeprefix("Skipped: "))
        elif report.when == "call":
            event["status"] = "passed"
        self._note(id=report.nodeid, **event)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        given = session.config.option
        if self._is_sound:
            self._note(due=session.testscollected, filtered=bool(given.keyword or given.deselect))
