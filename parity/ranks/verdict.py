"""From what was found on each rank to a result's culprits."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from parity.environment import versions
from parity.judging.culprits import code_around
from parity.judging.source import Place
from parity.ranks.reports import Report
from parity.records import Node
from parity.reproducing import this_process
from parity.result import Bound, Culprit, Environment, Measurement, passing_limit

if TYPE_CHECKING:
    from parity.frameworks.torch_side import TorchAdapter


@dataclass(frozen=True)
class Cause:
    name: str
    evidence: str
    fix: str = ""
    is_of_weights: bool = False


@dataclass(frozen=True)
class Charge:
    """One rank's evidence against one cell."""

    node: Node
    rank: int
    cause: Cause
    limit: Bound
    found: Measurement | None = None
    reference_path: str | None = None
    detail: str = ""
    place: Place | None = None
    """The line to look at, if that is not the cell's."""


def spell(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    return f"ranks {', '.join(map(str, ranks[:-1]))} and {ranks[-1]}"


def culprits_of(
    charges: Iterable[Charge], reports: Sequence[Report], apart: bool = False
) -> list[Culprit]:
    """One for each cell. ``apart``: the ranks hold different cells, whatever their paths."""
    cells: dict[tuple[str, int], list[Charge]] = {}
    for charge in charges:
        cells.setdefault((charge.node.path, charge.rank * apart), []).append(charge)
    return [_culprit(group, reports) for group in cells.values()]


def _culprit(charges: list[Charge], reports: Sequence[Report]) -> Culprit:
    cause = min((charge.cause for charge in charges), key=lambda cause: cause.name == "unknown")
    charges = [charge for charge in charges if charge.cause.name == cause.name]
    ranks = sorted({charge.rank for charge in charges})
    first = min(charges, key=lambda charge: (charge.rank, charge.found is None))
    cause, found = first.cause, first.found
    code, weights = reports[first.rank].places[first.node.path]
    place = first.place or (cause.is_of_weights and weights) or code
    error = first.limit.judged(found) if found else None
    where = f"It shows on {spell(ranks)}." if ranks[1:] else ""
    lines = (cause.evidence, f"{first.detail} {where}".strip(), cause.fix and f"Fix: {cause.fix}")
    return Culprit(
        path=first.node.path,
        reference_path=first.reference_path,
        cause=cause.name,
        explanation="\n".join(filter(None, lines)),
        file=place and place[0],
        line=place and place[1],
        error=error,
        limit=first.limit,
        passing_limit=passing_limit(error) if error else None,
        different_behaviour=bool(found and found.different_behaviour),
        evidence=cause.evidence,
        fix=cause.fix,
        rank=first.rank,
        code=code_around(place),
        command=this_process(),
        measurement=found,
    )


def common_ancestor(nodes: Iterable[Node]) -> Node:
    first, *others = (lineage(node) for node in nodes)
    return next(node for node in first if all(node in line for line in others))


def lineage(node: Node) -> list[Node]:
    return [node, *lineage(node.parent)] if node.parent else [node]


def environment_of(reference: TorchAdapter, reports: Sequence[Report]) -> Environment:
    return Environment(
        device=reports[0].device,
        dtype="float32",
        mode="pynative",
        reference_device=reference.device,
        reference_dtype=reference.dtype or "float32",
        versions=versions("torch", "mindspore", "transformers"),
        emulated=sorted({name for report in reports for name in report.emulated}),
    )
