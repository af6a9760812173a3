"""This checkout's pytest wiring: the short spellings of the plugin's options."""

import pytest

from parity.plugin import add_options


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser, prefix="")
