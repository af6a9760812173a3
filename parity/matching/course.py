"""What the passes of one search share, and how far one of them has got."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from parity.capture.inputs import Feed
from parity.matching.checks import Checker
from parity.matching.decisions import Decision, Habits
from parity.matching.experts import Experts
from parity.matching.names import across_layers
from parity.matching.ranking import Ranking, Taken
from parity.matching.uses import Landmark
from parity.migration.sources import Source
from parity.records import Array, Entry, Node

if TYPE_CHECKING:
    from parity.frameworks.mindspore_side import MindSporeAdapter

Place = tuple[Node | None, int]
"""A cell's nth call. Without a cell, the final outputs."""


@dataclass
class Course:
    port: MindSporeAdapter
    feed: Feed
    probes: dict[str, Array]
    forced: dict[Entry, Source]
    ranking: Ranking
    checker: Checker
    experts: Experts
    habits: Habits = field(default_factory=dict)
    conceded: set[Place] = field(default_factory=set)
    """Where no choice gives the reference's tensor."""
    proven: set[str] = field(default_factory=set)
    """The kinds of place at which the port has been right in some layer."""

    def __post_init__(self) -> None:
        self.held: dict[Node, list[Entry]] = defaultdict(list)
        for entry in self.experts.ours.entries:
            for node in entry.owners:
                self.held[node].append(entry)
        self.general = {
            **across_layers(entry.name for entry in self.experts.ours.entries),
            **across_layers(node.path for node in self.port.parts),
        }
        """The port's weight names and paths, without their layers' numbers."""

    def kind_of(self, place: Place) -> str:
        return self.general[place[0].path] if place[0] else "outputs"


@dataclass(frozen=True)
class Progress:
    taken: Taken = field(default_factory=Taken)
    open: tuple[Decision, ...] = ()
    """Those that a later tensor may yet overturn."""
    tested: int = 0
    """The uses upstream of a tensor that was checked."""
    landmarks: frozenset[Landmark] = frozenset()
    """The reference's tensors that the port's own code has made."""
    doubts: tuple[tuple[Place, tuple[Decision, ...]], ...] = ()
    """Where the port was wrong whatever was chosen, and what was chosen there."""
    checked: tuple[tuple[int, float], ...] = ()
    """For each tensor that was checked, the number of loads before it, and its distance."""
