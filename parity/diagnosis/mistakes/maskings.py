"""Take an attention's scores apart into what is computed and what is blocked."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from parity.diagnosis.mistakes.attention import Attention, attentions
from parity.diagnosis.mistakes.common import like
from parity.diagnosis.scene import Scene
from parity.records import Array
from parity.steps import Changes, Step, rerun

SHUT = -50.0
"""Added to a score, this much leaves nothing after the softmax."""


@dataclass(eq=False)
class Masking:
    attention: Attention
    logits: Step
    unmasked: Array
    blocked: Array
    padding: Array
    """True at padded keys."""

    @property
    def real(self) -> Array:
        """The queries that are no padding."""
        is_square = self.blocked.shape[2] == self.blocked.shape[3]
        return ~self.padding.swapaxes(2, 3) if is_square else np.ones((1, 1, 1, 1), bool)

    @property
    def judged(self) -> Array:
        return self.real & ~self.blocked

    def added(self, term: Array | float) -> Changes:
        return {self.logits: (self.unmasked + term).astype(np.float32).reshape(self.logits.shape)}


def maskings(scene: Scene) -> list[Masking]:
    found = []
    for attention in scene.shared(attentions):
        if logits := attention.logits:
            unmasked = attention.by_head(_without_masks(scene, logits))
            blocked = ~(attention.by_head(logits.value) - unmasked > SHUT)
            padding = scene.padding.get((len(blocked), blocked.shape[-1]))
            keys = blocked.all((1, 2)) if padding is None else padding
            found.append(Masking(attention, logits, unmasked, blocked, keys[:, None, None]))
    return found


def _without_masks(scene: Scene, logits: Step) -> Array:
    """The scores, with any position bias, as they would be if nothing were blocked."""
    changes: dict[Step, Array] = {}
    for step in logits.upstream():
        changes = rerun([step], changes)
        array = changes.get(step, step.value)
        if step.name not in ("add", "sub", "masked_fill", "where") or array.dtype.kind != "f":
            continue
        operands = [operand for operand in step.operands if operand.value.dtype.kind == "f"]
        if not operands or not step.origin & {"data", "weights"} or not (array <= SHUT).any():
            continue
        main = max(operands, key=lambda operand: (operand.is_data, "weights" in operand.origin))
        if step.name in ("masked_fill", "where"):
            changes[step] = like(changes.get(main, main.value), step)
        elif masks := [
            operand for operand in operands if not operand.is_data and operand is not main
        ]:
            mask = changes.get(masks[0], masks[0].value)
            opened = np.where(np.abs(mask) >= -SHUT, np.float32(0), mask)
            changes[step] = step.again({**changes, masks[0]: opened})
    return changes.get(logits, logits.value)


def heard_scores(scene: Scene) -> Iterator[tuple[Masking, Array]]:
    """What the port's softmax took, where it lies as the reference's scores do."""
    for masking in scene.shared(maskings):
        shape = masking.unmasked.shape
        for taken in scene.scores if masking.attention.softmax else ():
            if taken.size == masking.unmasked.size and taken.shape[-1] == shape[-1]:
                yield masking, taken.reshape(shape)
