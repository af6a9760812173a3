"""Messages between the processes of one launch, as files in a folder that only its owner reads."""

from __future__ import annotations

import marshal
import pickle
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, chdir
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle

POLL = 0.02
type Job[T] = Callable[[Seat], T]
"""What every rank runs."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        """cloudpickle would drop the file's name, which culprits and MindSpore's compiler need."""
        if isinstance(obj, CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def put(path: Path, message: Any) -> None:
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        _Pickler(file).dump(message)
    partial.replace(path)


def wait_for(path: Path) -> None:
    while not path.exists():
        time.sleep(POLL)


def get(path: Path) -> Any:
    wait_for(path)
    with path.open("rb") as file:
        return pickle.load(file)


@dataclass(frozen=True)
class Raised:
    """A rank's answer when its job raised."""

    message: str
    is_usage: bool


@dataclass(frozen=True)
class Seat:
    """One rank's place in one job."""

    rank: int
    ranks: int
    device: str
    """As the launching process numbers it. The ranks see only their own cards, from 0 on."""
    folder: Path
    home: Path
    """The working folder of the process that launched the ranks."""

    def meet(self) -> None:
        """Wait for the other ranks, so that a slow start does not time a collective out."""
        (self.folder / f"ready-{self.rank}").touch()
        for rank in range(self.ranks):
            wait_for(self.folder / f"ready-{rank}")

    def hand_on(self, message: Any) -> None:
        put(self.folder / f"handed-{self.rank}", message)

    def take_over(self) -> Any:
        return get(self.folder / f"handed-{self.rank - 1}")

    def at_home(self) -> AbstractContextManager[None]:
        """For code that may read a relative path. What MindSpore writes goes to the launch's."""
        return chdir(self.home)
