"""This checkout's pytest wiring: the plugin's short options, and cores for each worker."""

import os

import pytest

from parity.plugin import add_options

# MindSpore's idle threads spin, and would take a third of the other workers' time.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    if len(cores) >= count:
        os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % count :: count])


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser, prefix="")
