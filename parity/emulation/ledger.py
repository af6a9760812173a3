"""Which operators were emulated. Importing this costs nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

_open: dict[int, set[str]] = {}
_blocks: list[None] = []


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


@contextmanager
def emulating() -> Iterator[set[str]]:
    """The same, for the block that does the emulating."""
    _blocks.append(None)
    try:
        with noted() as names:
            yield names
    finally:
        _blocks.pop()


def is_emulating() -> bool:
    return bool(_blocks)
