"""Slips that can happen in any step: a factor, an axis, a lost bias, a cast."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from parity.diagnosis.mistakes.activations import curved
from parity.diagnosis.mistakes.attention import attentions
from parity.diagnosis.mistakes.common import (
    MOVES,
    factor_of,
    is_float,
    is_positional,
    last,
    like,
    number,
    ratio,
    with_scalar,
)
from parity.diagnosis.mistakes.frequencies import is_rotary
from parity.diagnosis.scene import Mistake, Scene
from parity.judging.measure import BLOCKED
from parity.precision.formats import rounded
from parity.records import Array
from parity.steps import Step

_ROUNDING = 0.3
"""Rounding makes no larger error."""


def _small(scene: Scene) -> list[Step]:
    """Without an attention's scores, which have their own diagnosers and may be huge."""
    shapes = {a.products.shape[-2:] for a in scene.shared(attentions) if a.products and a.mixing}
    largest = scene.target.value.size
    return [s for s in scene.steps if s.shape[-2:] not in shapes or s.value.size <= largest]


def bias(scene: Scene) -> Iterator[Mistake]:
    for step in scene.named("weight"):
        users = scene.users[step]
        is_added = any(u.name == "add" or u.arguments.get("bias") is step for u in users)
        if step.value.ndim == 1 and is_added:
            fix = "Add the bias once."
            yield Mistake("bias", "It does not add the bias.", fix, {step: like(0, step)})
            yield Mistake("bias", "It adds the bias twice.", fix, {step: 2 * step.value})


def axis(scene: Scene) -> Iterator[Mistake]:
    for step in scene.named("softmax", "log_softmax", "cumsum", "mean", "sum", "amax"):
        source, due = step.operands[0].value, step.arguments.get("dim")
        if not step.is_data or due is None or np.size(due) != 1:
            continue
        heard = [x.reshape(source.shape) for x in scene.scores if x.size == source.size]
        heard = heard if step.name == "softmax" else []
        is_open = source > BLOCKED
        if (
            heard
            and np.median(np.abs(heard[0] - source)[is_open])
            > 10 * scene.limit * source[is_open].std()
        ):
            continue  # it went wrong before that
        place = int(np.ravel(due)[0]) % source.ndim
        for other in set(range(source.ndim)) - {place}:
            ours, theirs = other - source.ndim, place - source.ndim
            evidence = (
                f"It takes the {step.name} over axis {ours}; the reference, over axis {theirs}."
            )
            changes = {step: step.again(dim=other if isinstance(due, int) else [other])}
            yield Mistake("axis", evidence, f"Pass axis={theirs}.", changes)
            if heard:  # along another axis, the mask's size matters
                masked = np.where(is_open, source, heard[0])
                changes = {step: step.again({step.operands[0]: masked}, dim=other)}
                yield Mistake("axis", evidence, f"Pass axis={theirs}.", changes)


def loss(scene: Scene) -> Iterator[Mistake]:
    for step in scene.named("cross_entropy_loss", "nll_loss", "nll_loss_nd"):
        labels = step.arguments["target"].value
        if labels.dtype.kind == "i" and step.arguments["reduction"] == 1:
            total = step.again(reduction=2)
            evidence = (
                "It averages the loss over all labels; the reference leaves out the ignored ones."
            )
            fix = "Divide by the number of labels that are not ignored."
            for count in (labels.size, labels.size - scene.batch):  # with and without the shift
                yield Mistake("padding", evidence, fix, {step: total / np.float32(count)})
            evidence = "It sums the loss; the reference averages it."
            yield Mistake("scale", evidence, fix, {step: total})


def rounding(scene: Scene) -> Iterator[Mistake]:
    """A table or a result that has been through half precision."""
    if not scene.error < _ROUNDING:
        return
    steps = [s for s in _small(scene) if s.value.dtype == np.float32 and s.name not in MOVES]
    tables = [step for step in steps if not step.is_data and step.value.size > 1]
    used = [step for step in scene.steps if is_positional(step) and step.value.dtype == np.float32]
    used = [step for step in used if any(user.is_data for user in scene.users[step])]
    for dtype in ("float16", "bfloat16") if used else ():
        evidence = f"It has its position tables rounded to {dtype}; the reference keeps float32."
        changes = {step: rounded(step.value, dtype) for step in used}
        yield Mistake("precision", evidence, "Compute and store them in float32.", changes)
    for step in dict.fromkeys((scene.target, *last(tables, 24), *last(steps))):
        for dtype in ("float16", "bfloat16") if step.value.dtype == np.float32 else ():
            what = step.weight.name.rpartition(".")[2] if step.weight else f"result of {step.name}"
            what = "a tensor" if step.name in ("known", "assemble") else f"the {what}"
            evidence = f"It has {what} rounded to {dtype}; the reference keeps float32."
            fix = "Compute and store it in float32."
            yield Mistake("precision", evidence, fix, {step: rounded(step.value, dtype)})


def constants(scene: Scene) -> Iterator[Mistake]:
    """Each number in the reference's code, fitted in turn."""
    inside = scene.shared(curved)
    steps = [s for s in _small(scene) if s.name in ("mul", "div", "add", "pow") and is_float(s)]
    steps = [step for step in steps if with_scalar(step)]
    for step in last(steps):
        found = with_scalar(step)
        if not found or abs(found[2]) > 1e8 or not (step in inside or factor_of(step)):
            continue
        _, key, due = found

        def changed(value: float, step: Step = step, key: str = key) -> dict[Step, Array]:
            is_tensor = isinstance(step.arguments[key], Step)
            return {step: step.again(**{key: np.array(value, np.float32) if is_tensor else value})}

        if math.isnan(ours := scene.fit(changed, (due, 1.0))):
            continue
        if step in inside:
            function = inside[step].function
            evidence = (
                f"Its formula for {function.name} has {number(ours)} in place of {number(due)}."
            )
            yield Mistake("activation", evidence, f"Use {function.spelling}.", changed(ours))
        else:
            ours_, due_ = (ratio(x if step.name == "mul" else 1 / x) for x in (ours, due))
            evidence = f"It multiplies by {ours_} where the reference multiplies by {due_}."
            for dtype in ("float16", "bfloat16"):
                if abs(float(rounded(np.array(due), dtype)) / ours - 1) < 2e-5:
                    evidence = f"It has the constant {number(due)} rounded to {dtype}."
                    yield Mistake("precision", evidence, "Keep it in float32.", changed(ours))
            yield Mistake(_cause(scene, step), evidence, f"Multiply by {due_}.", changed(ours))


def _cause(scene: Scene, step: Step) -> str:
    if step.is_data or step.origin == {"weights"}:
        return "scale"
    return "rotary" if is_rotary(scene, step) else "position"


def factor(scene: Scene) -> Iterator[Mistake]:
    """A factor where the reference has none."""
    if scene.error == math.inf:
        return
    known = [step for step in scene.named("known") if is_float(step)]
    known = [] if scene.shared(attentions) else known  # that is the scores' factor or the result's
    for step in dict.fromkeys((scene.target, *last(known, 4))) if is_float(scene.target) else ():

        def scaled(value: float, step: Step = step) -> dict[Step, Array]:
            return {step: step.value * np.float32(value)}

        is_own = step is scene.target or not step.module
        what = f"{step.module.name} result" if step.module and not is_own else "result"
        if scene.reproduces(scaled(0)):  # then any small factor fits
            if not is_own:
                evidence = f"It has zeros, or nothing, where the reference has the {what}."
                yield Mistake("wiring", evidence, "Check which variable goes there.", scaled(0))
        elif not math.isnan(ours := scene.fit(scaled, [1.0])):
            evidence = f"Its {what} is the reference's times {ratio(ours)}."
            yield Mistake(_cause(scene, step), evidence, "Check the factor there.", scaled(ours))


def dropout(scene: Scene) -> Iterator[Mistake]:
    """Some elements are zero, and the others are scaled alike."""
    target, ours = scene.target, scene.port
    if ours.shape != target.shape or not is_float(target) or not target.is_data:
        return
    kept = (ours != 0) & (target.value != 0)
    rate = 1 - kept.sum() / max(np.count_nonzero(target.value), 1)
    gain = float(np.median(ours[kept] / target.value[kept])) if kept.any() else 0.0
    dropped = (ours == 0) & (target.value != 0)
    is_scattered = dropped.any(-1).sum() > dropped.all(-1).sum() and not dropped.all(0).any()
    is_scaled = gain > 1.001 and abs(1 - 1 / gain - rate) < 0.15
    if dropped.any() and (is_scaled or (abs(gain - 1) < 1e-3 and is_scattered and rate > 0.02)):
        changes = {target: target.value * np.float32(gain) * (ours != 0)}
        yield Mistake("dropout", *live_dropout(1 - 1 / gain if is_scaled else rate), changes)


def live_dropout(rate: float) -> tuple[str, str]:
    """The evidence and the fix."""
    percent = float(f"{rate * 100:.2g}")
    evidence = f"It drops {percent:g}% of the elements in evaluation mode."
    return evidence, "Use nn.Dropout(p=...), or pass training=self.training to ops.dropout."
