"""Place the blame again, now that the mistake is known."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from parity.diagnosis.mistakes.common import close
from parity.diagnosis.mistakes.maskings import maskings
from parity.diagnosis.scene import Mistake, Scene
from parity.judging.blame import Fault
from parity.judging.measure import BLOCKED
from parity.judging.routing import unfinished
from parity.pairing.attention_masks import blocked_by
from parity.pairing.layouts import layouts
from parity.records import Array
from parity.runs.trace import Frame, Site, Trace
from parity.steps import rerun

_PLACES = 256
_OF_CALLERS = ("residual", "wiring")
"""A framework's leaf cell works on what it is given, and cannot make these mistakes."""


def is_in_doubt(site: Site) -> bool:
    """It is unpaired, or paired in a layout that may have exchanged two axes of one length."""
    view, item = site.view, site.item
    if site.failure or not item.maker:
        return False
    if item.mask:
        return len(item.shape) > 1 and min(item.shape[-2:]) > 1
    if not item.is_data:
        return False
    return not view or len(set(view.layout.split)) < len(view.layout.split)


def origin_of(
    fault: Fault, scene: Scene, mistake: Mistake, seen: Iterable[tuple[Site, Array]], trace: Trace
) -> tuple[Frame, Site | None] | None:
    """``seen`` are the tensors in doubt that came before the fault was noticed, in their order."""
    culprit, item = fault.culprit, fault.site.item
    if fault.by_mask and mistake.cause not in ("attention-mask", "padding") and item.maker:
        return item.maker, trace.sites[item.born]
    first = _first_showing(culprit, scene, mistake, seen)
    if first and first.item.maker:
        return first.item.maker, first
    frame = culprit
    is_turned = mistake.cause == "layout" and all(step.weight for step in mistake.changes)
    if (
        (mistake.cause in _OF_CALLERS or is_turned)
        and culprit.node.builtin
        and not culprit.children
    ):
        frame = next((outer for outer in culprit.lineage() if not outer.node.builtin), culprit)
    elif mistake.cause == "wiring" and culprit.parent and _was_given(culprit, mistake):
        frame = culprit.parent
    elif mistake.cause == "attention-mask":
        frame = _owing_mask(culprit, scene)
    elif fault.is_presumed and (block := _stopped_short(culprit, mistake, trace)):
        frame = block
    elif fault.is_presumed:
        frame = _unfinished(culprit, mistake, trace) or _owing_term(culprit, mistake)
    return None if frame is culprit else (frame, None)


def _was_given(frame: Frame, mistake: Mistake) -> bool:
    """It computes with the wrong tensor because it got that one, and never had the right one."""
    given = [site.view.value.load() for site in frame.inputs if site.view]
    swaps = [(s.value, array) for s, array in mistake.changes.items() if s.name == "known"]
    return not frame.children and any(
        any(close(wrong, x) for x in given) and not any(close(right, x) for x in given)
        for right, wrong in swaps
    )


def _stopped_short(culprit: Frame, mistake: Mistake, trace: Trace) -> Frame | None:
    """The block that gave the framework's cell its input, without that step of its counterpart."""
    block = unfinished(culprit, trace) if culprit.node.builtin else None
    theirs = {call.node for call in block.counterparts} if block else set()
    return block if any(step.module in theirs for step in mistake.changes) else None


def _owing_term(frame: Frame, mistake: Mistake) -> Frame:
    """Who left out a step that comes before the cell's counterpart, of a term that it never had."""
    while frame.parent and frame.counterparts and len(mistake.changes) == 1:
        ((step, mistaken),) = mistake.changes.items()
        given = [site.view.value.load() for site in frame.inputs if site.view]
        lost = [each.value for each in step.operands if each.is_data]
        lost = [array for array in lost if not close(array, mistaken)]
        is_before = step.module and step.module not in frame.counterparts[0].node.walk()
        had_term = any(close(array, x) for array in lost for x in given)
        if not (is_before and lost and any(close(mistaken, x) for x in given)) or had_term:
            break
        frame = frame.parent
    return frame


def _owing_mask(frame: Frame, scene: Scene) -> Frame:
    """Who passed None for the mask. The framework's cells apply whatever they are given."""
    blocked = [masking.blocked for masking in scene.shared(maskings)]
    is_causal = all((b == ~np.tri(b.shape[2], b.shape[3], dtype=bool)).all() for b in blocked)
    while frame.parent:
        has_gap = any(argument is None for argument in (frame.arguments or {}).values())
        wrong = {site.item for child in frame.children for site in child.inputs if site.failure}
        has_none = all(s.item.is_data and (s.view or s.item in wrong) for s in frame.inputs)
        if not (frame.node.builtin or (has_gap and has_none and not is_causal)):
            break
        frame = frame.parent
    return frame


def _unfinished(culprit: Frame, mistake: Mistake, trace: Trace) -> Frame | None:
    """The call inside it that stands for the mistaken module, where its like do that whole job."""

    def is_whole(frame: Frame) -> bool:
        due = {value.content for call in frame.counterparts for value in call.outputs.values()}
        return any(site.item.view and site.item.view.value.content in due for site in frame.outputs)

    modules = {step.module for step in mistake.changes}
    for frame in culprit.children:
        if (
            frame.span
            and not is_whole(frame)
            and any(c.node in modules for c in frame.counterparts)
        ):
            alike = (other for other in trace.frames if other.node.kind is frame.node.kind)
            return frame if not frame.node.builtin and any(map(is_whole, alike)) else None
    return None


def _first_showing(
    culprit: Frame, scene: Scene, mistake: Mistake, seen: Iterable[tuple[Site, Array]]
) -> Site | None:
    results = None
    masks = [site for site in culprit.inputs if site.item.mask]
    for site, array in seen:
        if site.item.mask:
            if masks == [site] and _is_applied(array, scene, mistake):
                return site
            continue
        if any(close(array, step.value, scene.tolerance) for step in scene.steps):
            continue
        results = results or rerun(scene.steps, mistake.changes)
        alike = (step for step in results if step.value.size == array.size)
        if any(_shows(array, results[step], step.value, scene.tolerance) for step in alike):
            maker = site.item.maker
            return None if not maker or maker is culprit or _is_right_elsewhere(maker) else site
    return None


def _is_applied(mask: Array, scene: Scene, mistake: Mistake) -> bool:
    """The attention blocks just what it was told to."""
    for masking in scene.shared(maskings):
        if masking.logits in mistake.changes and mask.shape[-2:] == masking.blocked.shape[-2:]:
            used = mistake.changes[masking.logits].reshape(masking.blocked.shape) <= BLOCKED
            told = blocked_by(mask).reshape(len(mask) if mask.ndim > 2 else 1, -1, *mask.shape[-2:])
            fits = all(a in (1, b) for a, b in zip(told.shape, used.shape, strict=True))
            return (
                mistake.cause == "attention-mask"
                and fits
                and not ((told != used) & masking.real).any()
            )
    return False


def _is_right_elsewhere(frame: Frame) -> bool:
    """Then its caller gave it something else this time."""
    others = frame.parent.children if frame.parent else []
    calls = (other for other in others if other.node is frame.node and other is not frame)
    return any(site.item.explained for call in calls for site in call.outputs)


def _shows(port: Array, mistaken: Array, right: Array, tolerance: float) -> bool:
    if mistaken.shape != right.shape or right.dtype.kind != "f":
        return False
    is_open = (right > BLOCKED) & (mistaken > BLOCKED)
    slack = 3 * tolerance * float(np.abs(right[is_open]).max(initial=0))
    telling = np.flatnonzero(is_open & (np.abs(mistaken - right) > 4 * slack))
    places = telling[:: max(len(telling) // _PLACES, 1)]
    for layout in layouts(port.shape, right.shape) if len(places) > 3 else ():
        ours = port.flat[layout.flat_indices(places)]
        for array, answer in ((right, False), (mistaken, True)):
            if (np.abs(ours - array.flat[places]) <= slack).mean() > 0.5:
                return answer
    return False
