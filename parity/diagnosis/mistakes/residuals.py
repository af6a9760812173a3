"""Sums of activations, and tensors that are taken from the wrong place."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from parity.diagnosis.mistakes.activations import curved
from parity.diagnosis.mistakes.attention import attentions
from parity.diagnosis.mistakes.common import close, is_float, like, number, unmoved
from parity.diagnosis.scene import Mistake, Scene
from parity.records import Array
from parity.steps import Step

_MOST_AT_HAND = 16


def _sums(scene: Scene) -> Iterator[tuple[Step, Step, Step]]:
    """Each sum of two activations, with the earlier one and the later one."""
    for step in (step for step in scene.named("add") if step not in scene.shared(curved)):
        terms = [o for o in step.operands if o.is_data and is_float(o) and o.shape == step.shape]
        if len(set(terms)) == 2 and "mixed" in step.origin and not _is_rotation(terms):
            earlier, later = sorted(terms, key=lambda term: unmoved(term).order)
            yield step, earlier, later


def _is_rotation(terms: list[Step]) -> bool:
    return all(t.name == "mul" and not all(o.is_data for o in t.operands) for t in terms)


def _at_hand(scene: Scene, step: Step) -> list[tuple[str, Array]]:
    fitting = [(name, array) for name, array in scene.at_hand if array.shape == step.shape]
    return fitting[:_MOST_AT_HAND]


def operands(scene: Scene) -> Iterator[Mistake]:
    fix = "Add the sublayer's input to its result, once: x = x + sublayer(x)."
    for step, skip, branch in _sums(scene):
        for evidence, array in (
            ("It does not add the residual.", branch.value),
            ("Of the residual sum, it keeps only the term that is computed first.", skip.value),
            ("It adds the residual twice.", step.value + skip.value),
            ("It subtracts where the reference adds the residual.", skip.value - branch.value),
            ("It multiplies where the reference adds the residual.", skip.value * branch.value),
        ):
            yield Mistake("residual", evidence, fix, {step: array})
        for name, array in _at_hand(scene, step):
            evidence = f"Its residual is {name}, not the tensor that the reference adds."
            advice = (
                "Keep the residual from the same place as the reference: before or after the norm."
            )
            yield Mistake("residual", evidence, advice, {step: step.again({skip: array})})
        for name, term in (("residual", skip), ("sublayer's result", branch)):

            def scaled(factor: float, step: Step = step, term: Step = term) -> dict[Step, Array]:
                return {step: step.again({term: term.value * np.float32(factor)})}

            if not math.isnan(factor := scene.fit(scaled, [1.0])):
                evidence = f"It adds {number(factor)} times the {name} that the reference does."
                yield Mistake("residual", evidence, "Check the factor in that sum.", scaled(factor))
    for step in scene.named("add"):
        for term in step.operands if "mixed" not in step.origin and step.is_data else ():
            source = unmoved(term)
            is_table = source.name in ("known", "embedding") and source.module and is_float(term)
            if is_table and source.module and source.module.weights:
                evidence = f"It does not add the reference's {source.module.name}."
                yield Mistake("embedding", evidence, "Add that term.", {term: like(0, term)})


def rearranged(scene: Scene) -> Iterator[Mistake]:
    """A sublayer's result in another order, as when windows are put back wrongly."""
    for step, skip, branch in _sums(scene):
        if unmoved(scene.target) is step and scene.port.size == step.value.size > 16:
            ours = scene.port.reshape(step.shape)
            if close(
                np.sort(ours - skip.value, None), np.sort(branch.value, None), scene.tolerance
            ):
                evidence = "It adds the sublayer's result to the residual in another order."
                fix = "Undo each transposition and shift. A reshape transposes nothing."
                yield Mistake("layout", evidence, fix, {step: ours})


def combination(scene: Scene) -> Iterator[Mistake]:
    """The port's tensor is one that the reference has elsewhere, or has such a one added."""
    target = scene.target
    if scene.port.shape != target.shape or not target.is_data or not is_float(target):
        return
    for name, array in _at_hand(scene, target):
        if close(scene.visible(array), scene.visible(scene.port), scene.tolerance):
            evidence = f"It passes on {name}, where the reference passes on another tensor."
            yield Mistake("wiring", evidence, "Check which variable goes there.", {target: array})
        evidence = f"It adds {name} as a residual, and the reference does not."
        yield Mistake("residual", evidence, "Leave that term out.", {target: target.value + array})
    for step in scene.named("known") if not scene.shared(attentions) else ():
        for name, array in _at_hand(scene, step) if step.is_data else ():
            evidence = f"It computes with {name}, where the reference takes another tensor."
            yield Mistake("wiring", evidence, "Check which variable goes there.", {step: array})
