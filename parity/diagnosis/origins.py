"""Find the first tensor of the port that shows a reproduced mistake, and so its maker."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from parity.diagnosis.mistakes.common import close
from parity.diagnosis.mistakes.maskings import maskings
from parity.diagnosis.scene import Mistake, Scene
from parity.judging.measure import BLOCKED
from parity.pairing.attention_masks import blocked_by
from parity.pairing.layouts import layouts
from parity.records import Array
from parity.runs.trace import Frame, Site
from parity.steps import rerun

_PLACES = 256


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
    culprit: Frame, scene: Scene, mistake: Mistake, seen: Iterable[tuple[Site, Array]]
) -> Site | None:
    """``seen`` are the tensors in doubt that came before the fault was noticed, in their order."""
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
