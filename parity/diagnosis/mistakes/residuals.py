"""Sums of activations, and tensors that are taken from the wrong place."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from parity.diagnosis.mistakes.activations import curved
from parity.diagnosis.mistakes.attention import attentions
from parity.diagnosis.mistakes.common import close, factor_of, is_float, last, like, number, unmoved
from parity.diagnosis.mistakes.terms import described
from parity.diagnosis.scene import Mistake, Scene
from parity.records import Array, Call, Node, Value, data
from parity.steps import Step

_MOST_AT_HAND = 16
_SHORTCUTS = ("shortcut", "downsample", "skip", "residual")


class _Sum(NamedTuple):
    """Of two activations. If it is no residual sum, ``skip`` is the earlier one."""

    step: Step
    skip: Step
    branch: Step
    is_residual: bool


def _sums(scene: Scene) -> list[_Sum]:
    found = []
    for step in (step for step in scene.named("add") if step not in scene.shared(curved)):
        terms = [o for o in step.operands if o.is_data and is_float(o) and o.shape == step.shape]
        if len(set(terms)) == 2 and "mixed" in step.origin and not _is_rotation(terms):
            earlier, later = sorted(terms, key=lambda term: unmoved(term).order)
            if _is_carried(scene, step, earlier, later) or _is_shortcut(earlier):
                found.append(_Sum(step, earlier, later, True))
            elif _is_shortcut(later):
                found.append(_Sum(step, later, earlier, True))
            else:
                found.append(_Sum(step, earlier, later, False))
    return found


def _is_carried(scene: Scene, step: Step, term: Step, other: Step) -> bool:
    """Whether the term goes into a layer too. One of two branches side by side does not."""
    source = unmoved(term)
    while factor_of(source):
        source = unmoved(max(source.operands, key=lambda operand: operand.is_data))
    if source.name == "input" or source in other.upstream() or not (call := scene.value.maker):
        return True
    while call.parent:
        call = call.parent
    given = (value for each in _calls_of(step.module, call) for value in _passed(each))
    return any(
        value.size == source.value.size and close(value.load().ravel(), source.value.ravel())
        for value in given
    )


def _calls_of(module: Node | None, call: Call) -> Iterator[Call]:
    if call.node is module and not call.operator:
        yield call
    for child in call.children:
        yield from _calls_of(module, child)


def _passed(call: Call) -> Iterator[Value]:
    """To it, and to those of its layers that do something."""
    yield from data(call.inputs.values())
    for child in (child for child in call.children if not child.operator):
        results = {value.content for value in child.outputs.values()}
        yield from (value for value in data(child.inputs.values()) if value.content not in results)


def _is_shortcut(term: Step) -> bool:
    """A residual with a projection of its own, which only its name tells from any other branch."""
    module = unmoved(term).module
    return bool(module and any(word in module.path.lower() for word in _SHORTCUTS))


def _is_rotation(terms: list[Step]) -> bool:
    return all(t.name == "mul" and not all(o.is_data for o in t.operands) for t in terms)


def _at_hand(scene: Scene, step: Step) -> list[tuple[str, Array]]:
    fitting = [(name, array) for name, array in scene.at_hand if array.shape == step.shape]
    return fitting[:_MOST_AT_HAND]


def operands(scene: Scene) -> Iterator[Mistake]:
    fix = "Add the sublayer's input to its result, once: x = x + sublayer(x)."
    residuals = [found for found in scene.shared(_sums) if found.is_residual]
    for step, skip, branch, _ in residuals:
        for evidence, array in (
            ("It does not add the residual.", branch.value),
            ("It adds the residual twice.", step.value + skip.value),
            ("It subtracts where the reference adds the residual.", skip.value - branch.value),
            ("It multiplies where the reference adds the residual.", skip.value * branch.value),
        ):
            yield Mistake("residual", evidence, fix, {step: array})
        evidence = f"It passes on the residual alone, without {described('term', branch, step)}."
        advice = "Call that sublayer and add its result. If a norm takes the sum, add first."
        yield Mistake("wiring", evidence, advice, {step: skip.value})
    for step, skip, branch, _ in residuals:
        for name, array in _at_hand(scene, step):
            evidence = f"Its residual is {name}, not the tensor that the reference adds."
            advice = (
                "Keep the residual from the same place as the reference: before or after the norm."
            )
            yield Mistake("residual", evidence, advice, {step: step.again({skip: array})})
        yield from _scaled(scene, step, skip, "residual", "the residual")
        yield from _scaled(scene, step, branch, "residual", "the sublayer's result")


def branches(scene: Scene) -> Iterator[Mistake]:
    """In a sum that has no residual, one term is another tensor or has another factor."""
    for step, first, second, _ in last(
        found for found in scene.shared(_sums) if not found.is_residual
    ):
        for term in (first, second):
            what = described("term", term, step)
            for name, array in _at_hand(scene, step):
                evidence = f"It adds {name} in place of {what}."
                changes = {step: step.again({term: array})}
                yield Mistake("wiring", evidence, "Check which variable goes there.", changes)
            yield from _scaled(scene, step, term, "scale", what)


def _scaled(scene: Scene, step: Step, term: Step, cause: str, what: str) -> Iterator[Mistake]:
    def scaled(factor: float) -> dict[Step, Array]:
        return {step: step.again({term: term.value * np.float32(factor)})}

    if not math.isnan(factor := scene.fit(scaled, [1.0])):
        evidence = f"It adds {what}, but {number(factor)} times as much as the reference."
        yield Mistake(cause, evidence, "Check the factor in that sum.", scaled(factor))


def embeddings(scene: Scene) -> Iterator[Mistake]:
    for step in scene.named("add"):
        for term in step.operands if "mixed" not in step.origin and step.is_data else ():
            source = unmoved(term)
            is_table = source.name in ("known", "embedding") and source.module and is_float(term)
            if is_table and source.module and source.module.weights:
                evidence = f"It does not add the reference's {source.module.name}."
                yield Mistake("embedding", evidence, "Add that term.", {term: like(0, term)})


def rearranged(scene: Scene) -> Iterator[Mistake]:
    """A sublayer's result in another order, as when windows are put back wrongly."""
    for step, skip, branch, _ in scene.shared(_sums):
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
