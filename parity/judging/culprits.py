"""Gather what was found against each cell into one culprit, and put it in words."""

from __future__ import annotations

import linecache
import math
from dataclasses import dataclass, field, replace

from parity.judging.blame import Fault
from parity.judging.layers import reference_paths
from parity.judging.limits import LimitTable
from parity.judging.measure import detail
from parity.judging.source import Place, locate
from parity.judging.weights import LoneWeight
from parity.records import Node
from parity.reproducing import this_process
from parity.result import DIFFERENT_BEHAVIOUR, Bound, Culprit, Measurement, passing_limit
from parity.runs.tape import Difference
from parity.runs.trace import Frame, Trace


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    evidence: str
    fix: str
    place: Place | None = None
    """The line that ran the operator in question, if there is one."""


@dataclass(frozen=True)
class Finding:
    """A fault that a probe, or holding the port to itself, has shown."""

    cause: str
    sentence: str
    measurement: Measurement | None
    place: Place | None
    diagnosis: Diagnosis | None = None


@dataclass
class Charge:
    """Everything held against one cell."""

    faults: list[Fault] = field(default_factory=list)
    weights: list[LoneWeight] = field(default_factory=list)
    misplaced: bool = False
    """It holds the weights of another layer."""
    other: list[tuple[str, str]] = field(default_factory=list)
    """Causes and their explanations, for what no single tensor shows."""
    findings: list[Finding] = field(default_factory=list)
    diagnosis: Diagnosis | None = None


def finding_of(difference: Difference, cause: str, advice: str) -> Finding:
    take, found, supplier = difference.take, difference.measurement, difference.supplier
    is_own = take is supplier
    tensor = f"Its {difference.gate[0]}" if is_own else f"What it passes to {take.node.path}"
    due = take.arrays[difference.gate].shape
    how = how_far(found, "right") if found else f"has shape {difference.shape}, not {due}."
    how = f"lacks the entry {difference.gate[-1]!r}." if difference.shape is None else how
    place = locate(supplier.node, supplier, None, False) if is_own else take.called_at
    return Finding(cause, f"{tensor} {how}\n{advice}", found, place)


def how_far(found: Measurement, oracle: str = "reference's") -> str:
    at = list(found.max_abs_at)
    if math.isinf(found.max_abs) and not found.non_finite:
        return f"masks other scores than the {oracle} values do, such as {at}."
    if found.non_finite:
        return (
            f"differs from the {oracle} values in {found.non_finite} NaN or infinite elements, the "
            f"first at {at}."
        )
    return (
        f"is off by up to {found.max_abs:.1e}, at {at}, where the {oracle} values reach "
        f"{found.scale:.3g}."
    )


def name_culprits(charges: dict[Node, Charge], trace: Trace, limits: LimitTable) -> list[Culprit]:
    """In the order in which their faults took effect."""
    first_call = {frame.node: frame for frame in reversed(trace.frames)}

    def moment(node: Node) -> float:
        if faults := charges[node].faults:
            return min(faults[0].site.index, faults[0].culprit.end - 1)
        return first_call[node].end - 1 if node in first_call else math.inf

    def limit(node: Node) -> Bound:
        faults = charges[node].faults
        return limits.own(node, value=faults[0].mismatch.expected.value if faults else None)

    return [
        culprit_of(node, charges[node], first_call.get(node), limit(node))
        for node in sorted(charges, key=moment)
    ]


def culprit_of(node: Node, charge: Charge, frame: Frame | None, limit: Bound) -> Culprit:
    def size(found: Measurement | None) -> float:
        return limit.judged(found) if found else math.inf

    faults = [fault for fault in charge.faults if not fault.is_echo] or charge.faults
    worst = max(faults, key=lambda fault: size(fault.mismatch.measurement), default=None)
    frame = worst.culprit if worst else frame
    found = worst.mismatch.measurement if worst else None
    diagnosis = charge.diagnosis
    reasons = [("weight-not-loaded", lone.sentence) for lone in charge.weights]
    if charge.misplaced and not diagnosis:
        reasons.insert(0, ("weight-swapped", "It holds the weights of another reference layer."))
    place = locate(node, frame, worst.handed_over if worst else None, bool(reasons))
    if worst:
        cause = "shape" if found is None else "non-finite" if found.non_finite else "unknown"
        reasons.append((cause, _describe(worst, found)))
    for finding in charge.findings[:1]:  # the later ones may be its echoes
        if not reasons:
            found, place = finding.measurement, finding.place or place
            diagnosis = diagnosis or finding.diagnosis
        elif finding.cause == "unknown" and found and size(finding.measurement) < 3 * found.error:
            continue  # the probe adds nothing
        aside = finding.diagnosis if finding.diagnosis is not diagnosis else None
        reasons.append((finding.cause, aside.evidence if aside else finding.sentence))
    reasons += charge.other
    diagnosis = diagnosis or Diagnosis(reasons[0][0], "", "")
    cause = reasons[0][0] if diagnosis.cause == "unknown" else diagnosis.cause
    place = diagnosis.place if diagnosis.place and not node.builtin else place
    told = [sentence for _, sentence in reasons]
    told.insert(len(told) if diagnosis.cause == "unknown" else 0, diagnosis.evidence)
    told.append(diagnosis.fix and f"Fix: {diagnosis.fix}")
    paths = reference_paths(frame, charge.faults) if frame else ()
    error = limit.judged(found) if found else None
    others = [limit.judged(each.measurement) for each in charge.findings[:1] if each.measurement]
    by_numbers = error is not None and not charge.weights and not charge.other
    is_measured = bool(worst or any(not finding.diagnosis for finding in charge.findings))
    return Culprit(
        path=node.path,
        reference_path=paths[0] if paths else None,
        cause=cause,
        explanation="\n".join(dict.fromkeys(filter(None, told))),
        file=place[0] if place else None,
        line=place[1] if place else None,
        error=error,
        limit=limit,
        passing_limit=passing_limit(max([error, *others])) if error and by_numbers else None,
        different_behaviour=is_measured and (not found or found.error >= DIFFERENT_BEHAVIOUR),
        evidence=diagnosis.evidence,
        fix=diagnosis.fix,
        measurement=found,
        code=code_around(place),
        command=this_process(),
    )


def code_around(place: Place | None) -> tuple[tuple[int, str], ...]:
    """The lines that a report shows. It may be read where the file is not."""
    if place is None:
        return ()
    file, line = place
    linecache.checkcache(file)
    lines = ((number, linecache.getline(file, number)) for number in range(line - 2, line + 4))
    return tuple((number, text.rstrip()[:200]) for number, text in lines if text)


def attach_detail(fault: Fault) -> None:
    """Look closely at a wrong tensor, once, while both sides of it are at hand."""
    mismatch, view = fault.mismatch, fault.mismatch.expected
    if (found := mismatch.measurement) and mismatch.found is not None:
        drawn = found.detail or detail(view.align(mismatch.found), view.value)
        mismatch.measurement = replace(found, detail=replace(drawn, tensor=_tensor_of(fault)))


def _tensor_of(fault: Fault) -> str:
    site = fault.site
    if site.frame is fault.culprit:
        return f"Its {site.side}"
    if site.side == "input" and site.supplier is fault.culprit:
        return f"What it passes to {site.frame.node.path}"
    return f"Because of it, the {site.side} of {site.frame.node.path or 'the model'}"


def _describe(fault: Fault, found: Measurement | None) -> str:
    site, tensor = fault.site, _tensor_of(fault)
    if found is None:
        shape = fault.mismatch.expected.value.shape
        return f"{tensor} has shape {site.item.shape}; the reference's has {shape}."
    at = list(found.max_abs_at)
    if site.item.mask and site.item.born == site.index and fault.mismatch.certain:
        return f"{tensor} is a mask that blocks other pairs than the reference's, such as {at}."
    sentence = f"{tensor} {how_far(found)}"
    view = site.item.view
    if view and view.value.maker and view.value.content != fault.mismatch.expected.value.content:
        source = view.value.maker
        if source.node.path and view.value in source.outputs.values() and not source.operator:
            sentence += (
                f"\nIt is the tensor that {source.node.path} computes in the reference; another "
                "belongs here."
            )
    return sentence
