"""Which keys each query may see, and how firmly the others are kept from it."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from parity.diagnosis.mistakes.common import close, number
from parity.diagnosis.mistakes.mask_patterns import Pattern, describe, patterns
from parity.diagnosis.mistakes.maskings import SHUT, Masking, heard_scores, maskings
from parity.diagnosis.scene import Mistake, Scene
from parity.formulas import softmax
from parity.records import Array
from parity.steps import Changes


def _heard(scene: Scene) -> Iterator[tuple[Masking, Array, Array, Pattern]]:
    """The port's scores, where they differ from the reference's in the mask alone."""
    for masking, scores in heard_scores(scene):
        if masking not in scene.shared(_doubtful):
            continue
        ours, is_open = scores - masking.unmasked <= SHUT, masking.judged
        leaks = masking.blocked & ~ours & masking.real & (softmax(scores, -1) > 1e-3)
        both = is_open & ~ours
        is_same = close(scores[both], masking.unmasked[both], max(10 * scene.limit, 1e-3))
        if is_same and (leaks.any() or (ours & is_open).any()):
            yield masking, scores, ours, describe(ours, masking.blocked, masking.padding)


def overheard(scene: Scene) -> Iterator[Mistake]:
    """The port's own scores show its mask, whatever that is."""
    for masking, scores, ours, found in _heard(scene):
        changes = masking.added(np.where(ours, scores - masking.unmasked, 0))
        yield Mistake("attention-mask", found.evidence, found.fix, changes)


def leaking(scene: Scene) -> Iterator[Mistake]:
    """Such a mask may let in what the port alone holds at padded places, or in an empty row."""
    for *_, found in _heard(scene):
        yield Mistake("attention-mask", found.evidence, found.fix, {scene.target: scene.port})


def _doubtful(scene: Scene) -> list[Masking]:
    """Not those that the port's own scores show to be right."""
    right = [
        masking
        for masking, scores in heard_scores(scene)
        if not (((scores - masking.unmasked <= SHUT) != masking.blocked) & masking.real).any()
    ]
    return [masking for masking in scene.shared(maskings) if masking not in right]


def pattern(scene: Scene) -> Iterator[Mistake]:
    for masking in scene.shared(_doubtful):
        tried = [masking.blocked]
        for known in patterns(masking.blocked, masking.padding):
            if any((known.blocked == other).all() for other in tried):
                continue
            tried.append(known.blocked)
            for term in (-1e9, -1e4) if known.blocked.all(-1).any() else (-1e9,):
                changes = masking.added(known.blocked * np.float32(term))
                yield Mistake("attention-mask", known.evidence, known.fix, changes)


def strength(scene: Scene) -> Iterator[Mistake]:
    """The right pairs, too weakly blocked."""
    fix = "Add (1 - mask) * -1e9 to the scores before the softmax, or -1e4 in float16."
    for masking in scene.shared(_doubtful):
        blocked, padding = masking.blocked, masking.padding
        if not blocked.any():
            continue
        changes = masking.added(-masking.unmasked * blocked)
        yield Mistake("attention-mask", "It multiplies the scores by the mask.", fix, changes)
        if step := masking.attention.softmax:
            spread = scene.under(masking.added(0.0), step)
            changes = {step: spread * ~blocked.reshape(step.shape)}
            yield Mistake("attention-mask", "It masks after the softmax.", fix, changes)
        shape = (blocked | padding).all(0, keepdims=True)
        groups = [("hidden keys", blocked, np.zeros_like(shape))]
        if shape.any() and padding.any():
            groups += [("padded keys", padding, shape), ("later keys", shape, padding)]
        for name, weak, firm in groups:

            def added(
                term: float, at: Masking = masking, weak: Array = weak, firm: Array = firm
            ) -> Changes:
                return at.added(weak * np.float32(term) + firm * np.float32(-1e9))

            if not math.isnan(term := scene.fit(added, (-1, 1, -5, -10))):
                evidence = (
                    f"It moves the scores of {name} by {number(term)}, which does not hide them."
                )
                mixed = (
                    "Give nn.MultiheadAttention two float masks or two boolean ones. Otherwise: "
                )
                yield Mistake("attention-mask", evidence, mixed * (term == 1) + fix, added(term))
