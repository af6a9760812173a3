"""Causes that the order of the port's calls shows, where the numbers alone say little."""

from __future__ import annotations

from itertools import chain, pairwise

from parity.judging.blame import Fault
from parity.judging.culprits import Diagnosis
from parity.records import Call
from parity.runs.bench import Bench
from parity.runs.trace import Frame, Site, Trace
from parity.wording import some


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
    paths = some(call.node.path for call in skipped)
    later = {c for f in trace.frames if f.anchor and f.start >= site.index for c in f.anchor.calls}
    if len(inside) > 1 and later.issuperset(inside):
        evidence = f"It comes to the reference's {paths} too late."
        return Diagnosis("wiring", evidence, "Call the blocks in the reference's order.")
    if not skipped or paired.intersection(inside):
        return None
    evidence = f"It leaves out the reference's {paths}."
    if holders := anchors.holders_of(inside[0]):
        return Diagnosis(
            "wiring", evidence, f"Call what it has for that, from {holders[0].path} on."
        )
    return Diagnosis("wiring", evidence, "Add it, or check the number of layers.")


def misplaced_norm(frame: Frame, bench: Bench) -> Diagnosis | None:
    """A norm on the other side of its sublayer, as in a pre-norm block for a post-norm one."""
    rank = bench.anchors.rank
    for norm, layer in chain(pairwise(frame.children), pairwise(frame.children[::-1])):
        call = norm.anchor.calls[0] if norm.anchor and not norm.anchor.misplaced else None
        is_norm = call in rank and all(len(w.shape) == 1 for w in norm.node.weights)
        if not (call and is_norm and layer.span and layer.children):
            continue
        is_first = norm.start < layer.start
        is_across = rank[call] == (layer.span[1] + 1 if is_first else layer.span[0] - 1)
        if is_across and any(site.failure for site in norm.inputs):
            ours, theirs = ("before", "after") if is_first else ("after", "before")
            names = [
                part.node.path.removeprefix(frame.node.path).strip(".") for part in (norm, layer)
            ]
            evidence = (
                f"It applies {names[0]} {ours} {names[1]}; the reference applies "
                f"that norm {theirs} it."
            )
            form = "norm(x + sublayer(x))" if is_first else "x + sublayer(norm(x))"
            return Diagnosis("residual", evidence, f"Write x = {form}.")
    return None


def misdirected(fault: Fault) -> Diagnosis | None:
    """The culprit gave a sound cell the input of another."""
    frame = fault.site.frame
    if frame is fault.culprit or not (
        fault.site.ends_leaf and frame.anchor and frame.anchor.misplaced
    ):
        return None
    evidence = "It gives two of its cells each other's inputs, or calls one for the other."
    return Diagnosis("wiring", evidence, f"Check what goes into {frame.node.name}.")


def _result(call: Call) -> int:
    return next((value.content for value in call.outputs.values()), -1)


def _weighted_in(call: Call, bench: Bench) -> list[Call]:
    first, last = bench.anchors.spans[call]
    return bench.anchors.weighted[first : last + 1]
