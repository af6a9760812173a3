"""How the terminal, the page and the summary spell counts, paths and figures."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from parity.result import Bound


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def few(names: Iterable[str], most: int = 4) -> str:
    names = list(names)
    return ", ".join(names[:most] + ["..."] * (len(names) > most))


def cell(path: str) -> str:
    return path or "(top level)"


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}"


def limit(bound: Bound) -> str:
    short = f"{bound.value:.0e}"
    return short if float(short) == bound.value else f"{bound.value:.2e}"


def place(file: str, line: int | None) -> str:
    path = Path(file)
    return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{line}"


def clipped(text: str, most: int = 4000) -> str:
    """A long text loses its middle: a verdict is at the start, and a traceback's at the end."""
    return text if len(text) <= most else f"{text[: most // 2]}\n[...]\n{text[-most // 2 :]}"
