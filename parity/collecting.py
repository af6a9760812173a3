"""Collect parity's suites beside a project's own tests. It imports nothing heavy."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

_SUITES = Path(__file__).parent / "suites"


class Beside:
    """For a run that names ports and no paths.

    The suites are not added to pytest's paths. From a virtual environment inside the project, it
    would drop them as part of the project's folder, which it collects without that environment.
    """

    @staticmethod
    def is_wanted(config: pytest.Config) -> bool:
        if config.args_source is pytest.Config.ArgsSource.ARGS:
            return False
        start = config.invocation_params.dir
        is_named = any(
            Path(start, path).resolve() in (_SUITES.resolve(), _SUITES.resolve().parent)
            or (config.option.pyargs and path.partition(".")[0] == "parity")
            for path in config.args
        )
        is_whole = start == config.rootpath and config.getini("parity_ports")
        return not is_named and bool(is_whole or config.option.parity_port)

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """A copy of parity in the project is not collected twice."""
        return True if collection_path == _SUITES else None

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if isinstance(collector, pytest.Session) and report.passed:
            suites = pytest.Package.from_parent(collector, path=_SUITES, nodeid="parity/suites")
            report.result.append(suites)
        return report


def displaced(config: pytest.Config) -> list[str]:
    """A remark, if ``addopts`` names the suites and so makes pytest leave out the project."""
    is_alone = config.args == ["parity"] and config.option.pyargs
    if not is_alone or "parity" not in config.getini("addopts"):
        return []
    return [
        "This project's own tests were not collected, since addopts has `--pyargs parity`. Remove "
        "that, and a plain pytest runs both them and the suites for parity_ports."
    ]
