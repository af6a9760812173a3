"""Find a cell that writes into an argument which its caller still needs, as ``x += y`` does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from parity.judging.culprits import Diagnosis, Finding
from parity.judging.source import locate
from parity.records import Node
from parity.runs.trace import Plan, Trace

_MOST_ACQUITTALS = 32
_DIAGNOSIS = Diagnosis(
    "wiring",
    "It overwrites its input, which is used again after it, as for a skip connection.",
    "Make a new tensor: write x = x + y, not x += y or x.add_(y), and leave out inplace=True.",
)


def with_copies(trace: Trace, run: Callable[[Plan], Trace]) -> Trace | None:
    """A pass that fails less because the fewest cells are given copies of their arguments."""

    def copying(nodes: frozenset[Node]) -> Trace:
        return run(replace(trace.plan, copies=nodes))

    writers = list(copying(frozenset(frame.node for frame in trace.frames[1:])).writers)
    if not writers:
        return None
    best = copying(frozenset(writers))
    if best.error or len(best.failures) >= len(trace.failures):
        return None
    for node in writers[::-1][:_MOST_ACQUITTALS]:
        trial = copying(best.plan.copies - {node})
        if not trial.error and len(trial.failures) <= len(best.failures):
            best = trial
    return best


def overwriting_findings(trace: Trace) -> list[tuple[Node, Finding]]:
    places = {node: locate(node, frame, None, False) for node, frame in trace.writers.items()}
    return [(node, Finding("wiring", "", None, at, _DIAGNOSIS)) for node, at in places.items()]
