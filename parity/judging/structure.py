"""Faults in how the port is put together, each of which would otherwise show in many weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator

from parity.judging.culprits import Charge, Diagnosis, Finding
from parity.judging.source import built_at
from parity.judging.weights import LoneWeight
from parity.records import Node
from parity.result import Problem
from parity.runs.bench import Bench
from parity.runs.trace import Frame, Trace
from parity.wording import some

_FEW = 2
"""A module with more weights than this is named in place of them."""


def merge_shared_blocks(charges: dict[Node, Charge], trace: Trace) -> None:
    """One block that is called for several of the reference's, as after ``[Block()] * n``."""
    calls: dict[Node, list[Frame]] = defaultdict(list)
    for frame in trace.frames:
        if frame.parent and frame.span and frame.node.weighted_below and frame.counterparts:
            calls[frame.node].append(frame)
    for node, frames in calls.items():
        modules = list(dict.fromkeys(frame.counterparts[0].node for frame in frames))
        parts = [part for part in node.walk() if part in charges and _lacks_some(charges[part])]
        if len(modules) < 2 or len(parts) < 2:
            continue
        for part in parts:
            del charges[part]
        evidence = (
            f"It calls {node.path} for {len(modules)} modules of the reference that have weights "
            f"of their own: {some(module.path for module in modules)}."
        )
        fix = (
            "Build a cell for each, as [Block() for _ in range(n)] does and [Block()] * n does not."
        )
        diagnosis = Diagnosis("wiring", evidence, fix)
        finding = Finding("wiring", "", None, built_at(node), diagnosis)
        charges[_caller(frames[1])].findings.append(finding)


def merge_repeated_calls(charges: dict[Node, Charge], bench: Bench, trace: Trace) -> None:
    """A block is called once more, where another of its kind that is never called should be."""
    ran, seen = {frame.node for frame in trace.frames}, set[Node]()
    anchors = bench.anchors
    needed = {cell for call in anchors.weighted for cell in anchors.holders_of(call)} - ran
    idle = [n for n in bench.port.parts if n not in ran and needed.intersection(n.walk())]
    for frame in trace.frames if idle else ():
        node = frame.node
        other = next((each for each in idle if each.kind is node.kind and each.children), None)
        parts = [
            part
            for part in node.walk()
            if other and node in seen and part in charges and not charges[part].weights
            if charges[part].faults
            and all(frame in f.culprit.lineage() for f in charges[part].faults)
        ]
        seen.add(node)
        if other and parts:
            for part in parts:
                del charges[part]
            evidence = f"It calls {node.path} once more, and never calls {other.path}."
            diagnosis = Diagnosis("wiring", evidence, f"Call {other.path} there.")
            finding = Finding("wiring", "", None, frame.called_at, diagnosis)
            charges[_caller(frame)].findings.append(finding)


def _caller(frame: Frame) -> Node:
    """The nearest that the user wrote."""
    callers = [outer.node for outer in frame.lineage()][1:]
    return next((node for node in callers if not node.builtin), callers[-1])


def _lacks_some(charge: Charge) -> bool:
    return any(lone.side == "reference" for lone in charge.weights)


def charge_unregistered(
    charges: dict[Node, Charge], bench: Bench, orphans: Collection[LoneWeight]
) -> bool:
    """Cells in a plain list or dict run, but MindSpore does not load, save or train them."""
    found = list(bench.port.unregistered()) if orphans else []
    for node, name in found:
        evidence = (
            f"It keeps cells in the plain container {name}, so MindSpore does not know of their "
            "weights, and does not load, save or train them."
        )
        fix = "Keep them in an nn.CellList or an nn.CellDict."
        diagnosis = Diagnosis("weight-not-loaded", evidence, fix, built_at(node, name))
        charges[node].findings.insert(0, Finding(diagnosis.cause, "", None, None, diagnosis))
        charges[node].faults.clear()
    return bool(found)


def orphan_problems(orphans: Collection[LoneWeight], reference: Node) -> Iterator[Problem]:
    """For the reference's weights that no cell answers for."""
    lacking = {lone.weight: lone for lone in orphans}
    for module in reference.walk():
        held = [weight for part in module.walk() for weight in part.weights if weight.required]
        if module.path and len(held) > _FEW and all(weight in lacking for weight in held):
            for weight in held:
                del lacking[weight]
            sentence = f"The reference's {module.path}.* has no counterpart in the port"
            yield Problem("weight", f"{sentence}: none of its {len(held)} weights.")
    yield from (Problem("weight", lone.sentence) for lone in lacking.values())
