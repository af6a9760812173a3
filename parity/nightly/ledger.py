"""Read what a stage's plugin noted."""

from __future__ import annotations

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from parity.attention.cases import AttentionCase
from parity.report.storage import from_plain


@dataclass(frozen=True)
class Timed:
    kernel: str
    case: AttentionCase
    fastest: float
    """The seconds of its fastest round."""
    others: float
    """The share of the machine's cores that other processes took meanwhile."""


@dataclass(frozen=True)
class Entry:
    id: str
    name: str = ""
    """Empty if its worker crashed before the test was set up."""
    case: str = ""
    port: str = ""
    status: Literal["passed", "failed", "skipped", "unfinished"] = "unfinished"
    reason: str = ""
    timed: Timed | None = None


@dataclass(frozen=True)
class Ledger:
    tests: list[Entry] = field(default_factory=list)
    finished: bool = False
    """Every test was collected, and ran to an end."""
    filtered: bool = False

    @classmethod
    def read(cls, path: Path) -> Ledger:
        events: dict[str | None, dict[str, Any]] = defaultdict(dict)
        for line in path.read_text("utf-8").splitlines() if path.exists() else ():
            with suppress(ValueError):  # the last line of a killed run
                event = json.loads(line)
                events[event.get("id")].update(event)
        end = events.pop(None, {})
        tests = [from_plain(Entry, event) for event in events.values()]
        ended = sum(test.status != "unfinished" for test in tests)
        return cls(tests, ended == end.get("due"), end.get("filtered", False))

    @property
    def complete(self) -> bool:
        return self.finished and not self.filtered and all(test.name for test in self.tests)

    def count(self, status: str) -> int:
        return sum(test.status == status for test in self.tests)
