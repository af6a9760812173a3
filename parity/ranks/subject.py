"""`Subject`: a reference and its port, as the comparisons on several ranks need them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import TYPE_CHECKING, Any

from parity.capture.inputs import Feed
from parity.capture.masks import Padding
from parity.judging.limits import Excuses, Limit, LimitTable
from parity.migration.mapping import WeightMapping
from parity.ranks.reports import Blueprint, Report
from parity.records import Array
from parity.result import Problem

if TYPE_CHECKING:
    from parity.frameworks.torch_side import TorchAdapter


@dataclass
class Subject:
    reference: TorchAdapter
    feed: Feed
    build: Callable[..., Any] | None
    arguments: tuple[Any, ...]
    """What each builder is called with."""
    cell: Any
    """The port on one process, holding its weights, if there is such a port."""
    find_mapping: Callable[[], WeightMapping]
    limits: Sequence[Limit]
    excuse: Excuses
    emulate: bool = False

    @cached_property
    def state(self) -> dict[str, Array]:
        from parity.frameworks import ranks_mindspore

        return self.reference.state() if self.cell is None else ranks_mindspore.state_of(self.cell)

    def blueprint(self, build: Callable[..., Any], loads: bool = True) -> Blueprint:
        return Blueprint(build, self.arguments, self.state if loads else None, self.emulate)

    def padding_of(self, feed: Feed) -> Padding:
        channels = {length for weight in self.reference.tensors for length in weight.shape}
        return Padding(feed.named_arrays(self.reference), channels)

    def limits_on(self, report: Report) -> LimitTable:
        """A rank holds only some of the cells that the rules are about."""
        nodes = list(report.root.walk())
        rules = [rule for rule in self.limits if any(map(rule.selects, nodes))]
        return LimitTable(rules, report.root, "float32", report.device)

    def problems_of(self, mismatches: Mapping[str, str]) -> list[Problem]:
        """From what is wrong with the structure of each output."""
        unexcused = (text for name, text in mismatches.items() if not self.excuses("outputs", name))
        return [Problem("structure", text) for text in unexcused]

    def excuses(self, kind: str, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in getattr(self.excuse, kind))
