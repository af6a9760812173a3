"""Gather what was found against each cell into one culprit, and put it in words."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from parity.judging.blame import Fault
from parity.judging.layers import reference_paths
from parity.judging.limits import LimitTable
from parity.judging.source import locate
from parity.judging.weights import LoneWeight
from parity.records import Node
from parity.result import DIFFERENT_BEHAVIOUR, Bound, Culprit, Measurement, passing_limit
from parity.runs.trace import Frame, Trace


@dataclass
class Charge:
    """Everything held against one cell."""

    faults: list[Fault] = field(default_factory=list)
    weights: list[LoneWeight] = field(default_factory=list)
    misplaced: bool = False
    """It holds the weights of another layer."""
    other: list[tuple[str, str]] = field(default_factory=list)
    """Causes and their explanations, for what no single tensor shows."""


def name_culprits(charges: dict[Node, Charge], trace: Trace, limits: LimitTable) -> list[Culprit]:
    """In the order in which their faults took effect."""
    first_call = {frame.node: frame for frame in reversed(trace.frames)}

    def moment(node: Node) -> float:
        if faults := charges[node].faults:
            return min(faults[0].site.index, faults[0].culprit.end - 1)
        return first_call[node].end - 1 if node in first_call else math.inf

    return [
        _culprit(node, charges[node], first_call.get(node), limits.own(node))
        for node in sorted(charges, key=moment)
    ]


def _culprit(node: Node, charge: Charge, frame: Frame | None, limit: Bound) -> Culprit:
    def size(fault: Fault) -> float:
        found = fault.mismatch.measurement
        return limit.judged(found) if found else math.inf

    worst = max(charge.faults, key=size, default=None)
    frame = worst.culprit if worst else frame
    found = worst.mismatch.measurement if worst else None
    reasons = [("weight-not-loaded", lone.sentence) for lone in charge.weights]
    if charge.misplaced:
        reasons.insert(0, ("weight-swapped", "It holds the weights of another reference layer."))
    about_weights = bool(reasons)
    if worst:
        cause = "shape" if found is None else "non-finite" if found.non_finite else "unknown"
        reasons.append((cause, _describe(worst, found)))
    reasons += charge.other
    paths = reference_paths(frame, charge.faults) if frame else ()
    handed_over = worst.handed_over if worst else None
    file, line = locate(node, frame, handed_over, about_weights) or (None, None)
    error = limit.judged(found) if found else None
    by_numbers = error is not None and not charge.weights and not charge.other
    return Culprit(
        path=node.path,
        reference_path=paths[0] if paths else None,
        cause=reasons[0][0],
        explanation="\n".join(dict.fromkeys(sentence for _, sentence in reasons)),
        file=file,
        line=line,
        error=error,
        limit=limit,
        passing_limit=passing_limit(error) if error and by_numbers else None,
        different_behaviour=bool(worst) and (not found or found.error >= DIFFERENT_BEHAVIOUR),
    )


def _describe(fault: Fault, found: Measurement | None) -> str:
    site = fault.site
    if site.frame is fault.culprit:
        tensor = f"Its {site.side}"
    elif site.side == "input" and site.supplier is fault.culprit:
        tensor = f"What it passes to {site.frame.node.path}"
    else:
        tensor = f"Because of it, the {site.side} of {site.frame.node.path or 'the model'}"
    if found is None:
        shape = fault.mismatch.expected.value.shape
        return f"{tensor} has shape {site.item.shape}; the reference's has {shape}."
    at = list(found.max_abs_at)
    if site.item.mask and site.item.born == site.index and fault.mismatch.certain:
        return f"{tensor} is a mask that blocks other pairs than the reference's, such as {at}."
    if found.non_finite:
        return (
            f"{tensor} differs from the reference's in {found.non_finite} NaN or infinite "
            f"elements, the first at {at}."
        )
    sentence = (
        f"{tensor} is off by up to {found.max_abs:.1e}, at {at}, where the reference's values "
        f"reach {found.scale:.3g}."
    )
    view = site.item.view
    if view and view.value.maker and view.value.content != fault.mismatch.expected.value.content:
        source = view.value.maker.node.path or "the model"
        sentence += f"\nThat tensor is what {source} computes in the reference, not the one due."
    return sentence
