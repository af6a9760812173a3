"""Find the parts of an attention among the steps, for the diagnosers that change them."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from parity.diagnosis.mistakes.common import MOVES, factor_of
from parity.diagnosis.scene import Scene
from parity.judging.measure import BLOCKED
from parity.records import Array
from parity.steps import Changes, Step


@dataclass
class Attention:
    """Any part may be missing: the port had it right, or went wrong before it.

    Its tensors are given as (batch, heads, length, width).
    """

    batch: int
    products: Step | None = None
    logits: Step | None = None
    softmax: Step | None = None
    mixing: Step | None = None
    parts: dict[str, Step] = field(default_factory=dict)
    """Its query, key and value, as they enter the products. The key is transposed there."""

    @property
    def is_certain(self) -> bool:
        """It is more than a lone softmax or a lone product, such as other layers have too."""
        return bool(self.parts and (self.logits or self.mixing))

    def by_head(self, array: Array) -> Array:
        batch = len(array) if array.ndim > 3 else self.batch if len(array) % self.batch == 0 else 1
        return array.reshape(batch, -1, *array.shape[-2:])

    def part(self, name: str, array: Array | None = None) -> Array:
        heads = self.by_head(self.parts[name].value if array is None else array)
        return heads.swapaxes(-1, -2) if name == "key" else heads

    def changed(self, **arrays: Array) -> Changes:
        return {
            self.parts[name]: (array.swapaxes(-1, -2) if name == "key" else array).reshape(
                self.parts[name].shape
            )
            for name, array in arrays.items()
        }

    def factor(self, name: str) -> float:
        """By what the reference has scaled the query or key already."""
        step, factor = self.parts[name], 1.0
        while step.operands and (step.name in MOVES or factor_of(step)):
            factor *= factor_of(step) or 1
            step = max(step.operands[:2], key=lambda operand: operand.is_data)
        return factor


def attentions(scene: Scene) -> list[Attention]:
    found: list[Attention] = []

    def continued(step: Step, lacking: str) -> Attention:
        earlier = step.upstream()
        last = found[-1] if found else None
        if not last or getattr(last, lacking) or (last.softmax or last.products) not in earlier:
            found.append(Attention(scene.batch))
        return found[-1]

    for step in scene.steps:
        if step.name == "softmax" and step.value.ndim > 2:
            attention = continued(step, "softmax")
            attention.logits, attention.softmax = step.operands[0], step
        elif step.name == "div" and (scores := _written_softmax(step)):
            attention = continued(step, "softmax")
            attention.logits, attention.softmax = scores, step
        elif step.name == "matmul" and step.value.ndim > 2:
            left, right = step.operands
            if not (left.is_data and right.is_data):
                continue
            if _is_distribution(left.value):
                attention = continued(left, "mixing")
                attention.mixing, attention.parts["value"] = step, right
            else:
                found.append(Attention(scene.batch, step, parts={"query": left, "key": right}))
    target = scene.target
    is_masked = target.value.ndim > 2 and target.is_data and (target.value <= BLOCKED).any()
    if found and found[-1].products and not found[-1].softmax:
        found[-1].logits = target if target.value.size == found[-1].products.value.size else None
    elif is_masked:
        found.append(Attention(scene.batch, logits=target))
    return found


def outside(scene: Scene) -> list[Step]:
    """The steps that lead into no attention. It has its own diagnosers, and is slow to run."""
    ends = (a.mixing or a.softmax or a.products for a in scene.shared(attentions) if a.is_certain)
    inside = {step for end in ends if end for step in end.upstream()}
    return [step for step in scene.steps if step not in inside]


def _written_softmax(step: Step) -> Step | None:
    """The scores, if this divides their exponentials by the sum."""
    powers = step.operands[0]
    if powers.name != "exp" or step.value.ndim < 3 or not _is_distribution(step.value):
        return None
    shifted = powers.operands[0]
    return shifted.operands[0] if shifted.name == "sub" else shifted


def _is_distribution(array: Array) -> bool:
    sums = np.nan_to_num(array.sum(-1))
    return not (array < 0).any() and bool(((np.abs(sums - 1) < 1e-3) | (sums == 0)).all())
