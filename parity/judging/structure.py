"""Faults in how the port is put together, each of which would otherwise show in many weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator

from parity.judging.culprits import Charge, Diagnosis, Finding
from parity.judging.source import built_at
from parity.judging.weights import LoneWeight
from parity.records import Call, Node
from parity.result import Problem
from parity.runs.bench import Bench
from parity.runs.trace import Frame, Site, Trace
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
        caller = next(
            (f for f in [*frames[1].lineage()][1:] if not f.node.builtin), trace.frames[0]
        )
        evidence = (
            f"It calls {node.path} for {len(modules)} modules of the reference that have weights "
            f"of their own: {some(module.path for module in modules)}."
        )
        fix = (
            "Build a cell for each, as [Block() for _ in range(n)] does and [Block()] * n does not."
        )
        diagnosis = Diagnosis("wiring", evidence, fix)
        charges[caller.node].findings.append(Finding("wiring", "", None, built_at(node), diagnosis))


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


def skipped_modules(site: Site, bench: Bench, trace: Trace) -> Diagnosis | None:
    """The tensor is right so far, and whole modules of the reference lead on to the one due."""
    if not site.failure or not site.item.view:
        return None
    anchors, due = bench.anchors, site.failure.expected.value.content
    content, skipped = site.item.view.value.content, list[Call]()
    while content != due:
        takers = (call for call in anchors.consumers.get(content, ()) if call in anchors.spans)
        left = (c for c in takers if _result(c) == due or _result(c) not in trace.reproduced)
        if (call := next(left, None)) is None or call in skipped:
            return None
        skipped.append(call)
        content = _result(call)
    paired = {call for frame in trace.frames if frame.anchor for call in frame.anchor.calls}
    inside = [c for call in skipped for c in _weighted_in(call, bench)]
    if not skipped or paired.intersection(inside):
        return None
    evidence = f"It leaves out the reference's {some(call.node.path for call in skipped)}."
    if holders := anchors.holders_of(inside[0]):
        return Diagnosis(
            "wiring", evidence, f"Call what it has for that, from {holders[0].path} on."
        )
    return Diagnosis("wiring", evidence, "Add it, or check the number of layers.")


def _result(call: Call) -> int:
    return next((value.content for value in call.outputs.values()), -1)


def _weighted_in(call: Call, bench: Bench) -> list[Call]:
    first, last = bench.anchors.spans[call]
    return bench.anchors.weighted[first : last + 1]
