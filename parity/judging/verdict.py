"""Weigh the passes and the weights, and write the result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from parity.judging.blame import Fault, find_faults
from parity.judging.compiled import adopt_own_errors, compiled_findings, compiled_remarks
from parity.judging.culprits import Charge, Finding, attach_detail, name_culprits
from parity.judging.layers import layer_records, unpaired_layers
from parity.judging.limits import select
from parity.judging.structure import (
    charge_unregistered,
    merge_repeated_calls,
    merge_shared_blocks,
    orphan_problems,
)
from parity.judging.weights import LoneWeight, lone_weights
from parity.records import Node
from parity.result import (
    Bound,
    Environment,
    Layer,
    Measurement,
    Output,
    Problem,
    Result,
    passing_limit,
)
from parity.runs.bench import Bench
from parity.runs.compiled import CompiledRun
from parity.runs.free import FreeRun
from parity.runs.trace import Frame, Site, Trace


@dataclass(frozen=True)
class Excused:
    """The user's excuses, with their patterns resolved where that is possible before the run."""

    weights: Collection[str]
    non_finite: Collection[str]
    dropout: Collection[str]
    outputs: Collection[str]
    empty_capture: bool


def judge(
    name: str,
    environment: Environment,
    bench: Bench,
    trace: Trace,
    free: FreeRun,
    compiled: CompiledRun | None,
    excused: Excused,
    probed: Sequence[tuple[Node, Finding]] = (),
    diagnose: Callable[[dict[Node, Charge]], list[str]] = lambda charges: [],
) -> Result:
    """``free`` is the run that shows the accumulated error of each layer."""
    root, final = bench.port.root, compiled.final if compiled else free
    charges: dict[Node, Charge] = defaultdict(Charge)
    problems: list[Problem] = []
    notes = list(final.alignment.notes)
    healed = adopt_own_errors(compiled, trace, bench.limits) if compiled else set()

    orphans: list[LoneWeight] = []
    for lone in lone_weights(bench.links, root, bench.recording, trace, excused.weights):
        (charges[lone.cell].weights if lone.cell else orphans).append(lone)
    found = find_faults(bench, trace, set(charges))
    redirected = set[Frame]()
    latest: dict[Frame, tuple[Frame, Site | None] | None] = {}
    for number, fault in enumerate(found):
        echoed = latest.get(fault.culprit) if fault.is_echo else None
        latest[fault.culprit] = origin = trace.origins.get(fault.first_seen) or echoed
        if origin:
            redirected |= {fault.culprit} - {origin[0]}
            found[number] = replace(fault, culprit=origin[0], handed_over=origin[1])
    faults = [fault for fault in found if not _tolerated(fault, bench, excused)]
    ran = {frame.node for frame in trace.frames}
    for fault in faults:
        attach_detail(fault)
        # A part that is never called, as attention's out_proj, answers for its own wrong weights.
        idle = (part for part in fault.culprit.node.children if part not in ran and part in charges)
        charges[next(idle, fault.culprit.node)].faults.append(fault)
    redirected |= {fault.site.frame for fault in found if fault.culprit is not fault.site.frame}
    for frame in trace.frames:
        if found and _holds_anothers_weights(frame) and frame not in redirected:
            charges[frame.node].misplaced = True
    if charges:
        merge_shared_blocks(charges, trace)
        merge_repeated_calls(charges, bench, trace)
    if not charge_unregistered(charges, bench, orphans):
        problems += orphan_problems(orphans, bench.recording.root)
    if compiled:
        for node, finding in compiled_findings(compiled, trace, bench.limits, healed):
            charges[node].findings.append(finding)
        obstacles, remarks = compiled_remarks(compiled, healed, excused.empty_capture)
        problems += obstacles
        notes += remarks

    mismatches = dict(final.alignment.mismatches)
    known = [*mismatches, *final.finals]
    for output in select(excused.outputs, known, "final output") if not final.error else ():
        if mismatches.pop(output, None):
            notes.append(f"Output {output!r} was excused.")
    problems += [Problem("structure", message) for message in mismatches.values()]
    if mismatches and not faults and not any(charge.findings for charge in charges.values()):
        charges[root].other += [("shape", message) for message in mismatches.values()]

    tolerated = [fault for fault in found if _tolerated(fault, bench, excused)]
    is_explained = bool(charges)
    for node, finding in probed:
        if finding.diagnosis or not charges[node].weights:
            charges[node].findings.append(finding)
    faults = [fault for charge in charges.values() for fault in charge.faults]
    layers = layer_records(bench, trace, free, faults, tolerated, set(charges))
    makers = {site.slot: site.item.cell for top in trace.frames[:1] for site in top.outputs}
    due = final.values
    outputs = [
        Output(output, error, bench.limits.accumulated(root, makers.get(slot), value=due[output]))
        for output, (slot, error) in final.finals.items()
    ]
    spared = any(f.mismatch.measurement and f.mismatch.measurement.non_finite for f in found)
    drifts = [
        drift for drift in _drifts(layers.values(), outputs) if not (spared and drift[1].non_finite)
    ]
    for node, reason in _hidden_non_finite(trace, drifts) if not is_explained else ():
        charges[node].other.append(("non-finite", reason))
    if drifts and not charges:
        problems.append(_unexplained_drift(drifts, list(layers.values()), compiled, bench))
    if final.error:
        problems.append(Problem("exception", f"In the free run: {final.error}"))
    elif not outputs and not mismatches and not excused.empty_capture:
        problems.append(Problem("empty", "No final output could be compared. Return tensors."))
    elif not layers and not charges and not problems and not excused.empty_capture:
        problems.append(Problem("empty", "No layer of the port was seen to run."))
    notes += diagnose(charges) if charges else []
    held_to_itself = (f for f in trace.frames if f.node in charges and charges[f.node].findings)
    return Result(
        name=name,
        environment=environment,
        culprits=name_culprits(charges, trace, bench.limits),
        layers=list(layers.values()),
        outputs=outputs,
        unpaired=unpaired_layers(bench, trace, {*layers, *held_to_itself}),
        problems=problems,
        notes=notes,
    )


def _holds_anothers_weights(frame: Frame) -> bool:
    wrong = any(site.failure or (frame.inputs_known and not site.view) for site in frame.outputs)
    return frame.anchor is not None and frame.anchor.misplaced and wrong


def _tolerated(fault: Fault, bench: Bench, excused: Excused) -> bool:
    found, node, site = fault.mismatch.measurement, fault.culprit.node, fault.site
    if found is None:  # a final output's shape is judged with the structure
        return site.frame.parent is None and bool(excused.outputs) and fault.culprit is site.frame
    if found.non_finite:
        return node.path in excused.non_finite
    return bench.limits.own(node, value=fault.mismatch.expected.value).admits(found)


_Drift = tuple[str, Measurement, Bound]


def _drifts(layers: Collection[Layer], outputs: list[Output]) -> Iterator[_Drift]:
    for layer in layers:
        if layer.accumulated and not layer.accumulated_limit.admits(layer.accumulated):
            yield layer.path or "the model", layer.accumulated, layer.accumulated_limit
    for output in outputs:
        if not output.passed:
            yield f"output {output.name!r}", output.measurement, output.limit


def _hidden_non_finite(trace: Trace, drifts: list[_Drift]) -> Iterator[tuple[Node, str]]:
    """NaN at a hidden position is not judged, until it reaches a visible one."""
    reached = next((place for place, found, _ in drifts if found.non_finite), None)
    for frame in trace.frames if reached else ():
        if any(item.hides_non_finite for item in frame.made):
            yield (
                frame.node,
                f"It gives NaN or infinity at hidden positions, which reach real ones in {reached}."
                " Mask with a large finite number, once.",
            )


def _unexplained_drift(
    drifts: list[_Drift], layers: list[Layer], compiled: CompiledRun | None, bench: Bench
) -> Problem:
    place, first, bound = drifts[0]
    worst = max(bound.judged(found) for _, found, bound in drifts)
    message = (
        f"Every layer's own error is within its limit, but the accumulated error is "
        f"{bound.judged(first):.1e} at {place}, over the limit of {bound.value:.0e}."
    )
    if limit := passing_limit(worst):
        message += f" An accumulated limit of {limit:.1e} would have passed."
    measured = [(layer.own, layer.path or "the model") for layer in layers if layer.own]
    if compiled and not any(layer.status == "affected" for layer in layers):
        message += " Only the final outputs of the graph without taps differ."
    elif leaks := [path for own, path in measured if own.hidden_error > bench.limits.noise]:
        message += f" {leaks[0]} differs at hidden positions, which may leak into real ones."
    elif measured:
        own, path = max(measured, key=lambda entry: entry[0].error)
        message += f" The largest own error is {own.error:.1e}, in {path}."
    return Problem("accumulated", message)
