"""Which operators were emulated. Importing this costs nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

_open: dict[int, set[str]] = {}


@contextmanager
def noted() -> Iterator[set[str]]:
    """A set that gains the name of each operator that is emulated inside the block."""
    names: set[str] = set()
    _open[id(names)] = names
    try:
        yield names
    finally:
        del _open[id(names)]


def note(name: str) -> None:
    for names in _open.values():
        names.add(name)
