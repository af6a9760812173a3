"""The ports that a project names in pytest's configuration, read without starting pytest."""

from __future__ import annotations

import configparser
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from parity.errors import UsageError
from parity.files import read_text, read_toml

_WHAT = "pytest's configuration"
_SECTIONS = {
    "pytest.toml": "pytest",
    ".pytest.toml": "pytest",
    "pytest.ini": "pytest",
    ".pytest.ini": "pytest",
    "pyproject.toml": "tool.pytest",
    "tox.ini": "pytest",
    "setup.cfg": "tool:pytest",
}
"""In the order in which pytest looks. One of its own files counts even without the section."""


def configured_ports() -> tuple[list[str], Path]:
    """``parity_ports`` as pytest would find it here, and the folder that it is relative to."""
    for folder in (here := Path.cwd(), *here.parents):
        for name, section in _SECTIONS.items():
            if not (path := folder / name).is_file():
                continue
            settings = _settings(path, section)
            if settings is not None or "pytest" in name:
                return _words((settings or {}).get("parity_ports", []), path), folder
    return [], here


def _settings(path: Path, section: str) -> Mapping[str, Any] | None:
    if "pytest" not in (text := read_text(path, _WHAT, 1)):
        return None
    if path.suffix == ".toml":
        table: Any = read_toml(path, _WHAT)
        for key in section.split("."):
            table = table and table.get(key)
        return table.get("ini_options", table) if table else None
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read_string(text, str(path))
    except configparser.Error as error:
        raise UsageError(f"Cannot read {_WHAT}: {error}") from None
    return parser[section] if parser.has_section(section) else None


def _words(given: Any, path: Path) -> list[str]:
    try:
        return shlex.split(given) if isinstance(given, str) else [str(word) for word in given]
    except (TypeError, ValueError):
        raise UsageError(f"parity_ports in {path} is no list of ports: {given!r:.60}.") from None
