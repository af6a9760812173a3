"""Outside attention: which tokens count, and which one stands for its sample."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import numpy as np

from parity.diagnosis.mistakes.attention import outside
from parity.diagnosis.mistakes.common import is_float, last, like
from parity.diagnosis.scene import Mistake, Scene
from parity.records import Array

_POOLS = ("adaptive_avg_pool1d", "avg_pool1d")


def counted(scene: Scene) -> Iterator[Mistake]:
    """Padding, in a mean over the tokens or in the choice of the last one."""
    if scene.named("softmax"):
        return
    evidence = "It treats padding tokens as real ones; the reference leaves them out."
    fix = "Use the attention mask there."
    masked = [step for step in scene.steps if step.origin == {"mask"}]
    first = [step for step in masked if all(operand not in masked for operand in step.operands)]
    flags = {1, 0}
    for step in (step for step in first if step.shape in scene.padding):
        real = np.unique(step.value[~scene.padding[step.shape]])
        if len(real) > 1:
            return  # it marks some token, not the padding
        flags &= set(real.tolist())
    for flag in flags if first else ():
        yield Mistake("padding", evidence, fix, {step: like(flag, step) for step in first})
    for step in masked:
        if step.name == "sum":
            changes = {step: step.again({step.operands[0]: like(1, step.operands[0])})}
            yield Mistake("padding", "It counts padding tokens in a length.", fix, changes)
        for user in scene.users[step]:
            if user.is_data and user.name in ("mul", "masked_fill"):
                yield Mistake("padding", evidence, fix, {step: like(user.name == "mul", step)})


def spilt(scene: Scene) -> Iterator[Mistake]:
    """The reference blanks its padding tokens, and the port is off just where those reach."""
    target = scene.target
    evidence = "What it holds at padding tokens reaches real ones, and nothing else is off."
    fix = "Multiply by the attention mask before the tokens are mixed, as the reference does."
    given = (s for s in scene.shared(outside) if s.name == "known" and s.is_data and is_float(s))
    for step, axis in product(last(s for s in given if s.value.ndim == 3), (1, 2)):
        x = step.value.swapaxes(1, axis)
        padding = scene.padding.get(x.shape[:2])
        if padding is None or not padding.any() or np.ptp(x[padding], 0).any():
            continue
        reach = scene.under({step: (x + padding[..., None]).swapaxes(1, axis)}) != target.value
        if scene.port.shape == target.shape and scene.visible(reach).mean() < 0.9:
            changes = {target: np.where(reach, scene.port, target.value)}
            yield Mistake("padding", evidence, fix, changes)


def _tokens(source: Array, axis: int) -> Iterator[tuple[str, Array]]:
    for index in (0, 1, -1)[: source.shape[axis]]:
        yield "the last token" if index < 0 else f"token {index}", source.take(index, axis)
    yield "the mean of the tokens", source.mean(axis)
    yield "the largest over the tokens", source.max(axis)


def selection(scene: Scene) -> Iterator[Mistake]:
    """One token that stands for its sample."""
    for step in last(scene.named("select", "index", "gather")):
        source, axis = step.operands[0].value, step.arguments.get("dim", 1)
        if not step.is_data or source.ndim != 3 or not is_float(step):
            continue
        if step.name == "select":
            due = f"token {step.arguments['index']}"
            fix = f"Take {due}."
        else:
            due, fix = "each sample's own token", "Find each one's place as the reference does."
        for what, array in _tokens(source, axis):
            if array.size == step.value.size:
                evidence = f"It takes {what}; the reference takes {due}."
                yield Mistake("wiring", evidence, fix, {step: array.reshape(step.shape)})


def pooling(scene: Scene) -> Iterator[Mistake]:
    """One token, or the largest, where the reference averages them."""
    shape = scene.target.shape
    for step in scene.named("known") if scene.named("mean", "sum", *_POOLS) else ():
        if step.value.ndim == 3 and step.shape[::2] == shape:
            for what, array in _tokens(step.value, 1):
                evidence = f"It takes {what}; the reference averages the tokens."
                if "mean" not in what:
                    yield Mistake("wiring", evidence, "Take their mean.", {scene.target: array})
