"""Find cells that may hold each other's weights, as a key and a value projection can.

Such cells take the same input, so numbers alone cannot tell them from a caller that mixes up their
results. The same layer of a sound block can, and so can their names.
"""

from __future__ import annotations

import re
from collections import defaultdict
from typing import TYPE_CHECKING

from parity.pairing.anchors import Anchors, Pins
from parity.records import Call, Node

if TYPE_CHECKING:
    from parity.runs.trace import Frame, Trace

_ROLES = {
    "query": ("q", "wq", "query", "queries"),
    "key": ("k", "wk", "key", "keys"),
    "value": ("v", "wv", "value", "values"),
    "gate": ("gate",),
    "up": ("up",),
}


def role_of(name: str) -> str | None:
    """The part in attention or a gated feed-forward that a name speaks of, if just one."""
    words = set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()))
    roles = [role for role, spellings in _ROLES.items() if words & set(spellings)]
    return roles[0] if len(roles) == 1 else None


def crossed_siblings(trace: Trace, anchors: Anchors) -> Pins:
    """Another pairing for the siblings in each call where something failed."""
    groups: dict[tuple[Frame, int], list[Frame]] = defaultdict(list)
    for frame in trace.frames:
        anchor, view = frame.anchor, frame.inputs[0].view if frame.inputs else None
        if frame.parent and view and anchor and anchor.binding and len(anchor.calls) == 1:
            groups[frame.parent, view.value.content].append(frame)
    troubled: set[Frame] = set()
    for site in trace.failures:
        for start in (site.supplier, site.item.maker or site.supplier):
            troubled.update(list(start.lineage())[:3])
    parents = {frame.parent for frame in troubled}
    usual = {
        (frame.node.pattern, frame.node.name): _paired(frame).node.name
        for (parent, _), frames in groups.items()
        if parent not in troubled and parent.parent not in troubled - parents
        for frame in frames
    }
    pins: dict[Node, list[Node]] = {}
    for (parent, content), frames in groups.items():
        if len(frames) > 1 and (parent in troubled or parent.parent in troubled):
            takers = [call for call in anchors.consumers[content] if call in anchors.rank]
            calls = _by_evidence(frames, takers, usual)
            pins |= {
                frame.node: [call.node]
                for frame, call in zip(frames, calls, strict=False)
                if call is not _paired(frame) or (frame.anchor and frame.anchor.misplaced)
            }
    return pins


def _paired(frame: Frame) -> Call:
    assert frame.anchor
    return frame.anchor.calls[0]


def _by_evidence(
    frames: list[Frame], takers: list[Call], usual: dict[tuple[str, str], str]
) -> list[Call]:
    names = {call.node.name: call for call in takers}
    roles = {role: call for name, call in names.items() if (role := role_of(name))}
    for choice in (
        [names.get(usual.get((f.node.pattern, f.node.name), "")) for f in frames],
        [names.get(f.node.name) or roles.get(role_of(f.node.name) or "") for f in frames],
    ):
        calls = [call or _paired(frame) for call, frame in zip(choice, frames, strict=True)]
        if any(choice) and len(set(calls)) == len(frames):
            return calls
    # One weight is held twice, so one of its holders is wrong: go by the order of the calls.
    doubled = any(frame.anchor and frame.anchor.misplaced for frame in frames)
    return sorted(map(_paired, frames), key=lambda call: call.index) if doubled else []
