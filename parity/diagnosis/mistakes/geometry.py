"""Padding: around images and signals, and the tokens that fill up a batch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from parity.diagnosis.mistakes.common import is_float, like
from parity.diagnosis.scene import Mistake, Scene
from parity.records import Array
from parity.steps import Step

_SLIDING = tuple(f"{kind}{n}d" for kind in ("conv", "max_pool", "avg_pool") for n in (1, 2, 3))
_Sides = list[tuple[int, int]]


def _each(setting: Any, rank: int) -> list[int]:
    return list(np.broadcast_to(setting, rank).tolist())


def padding(scene: Scene) -> Iterator[Mistake]:
    for step in scene.named(*_SLIDING):
        given, rank = step.arguments, int(step.name[-2])
        source, is_conv = step.operands[0], step.name.startswith("conv")
        kernel = _each(given["weight"].shape[2:] if is_conv else given["kernel_size"], rank)
        strides = _each(given["stride"] or kernel, rank)
        dilations = _each(given.get("dilation", 1), rank)
        spans = [d * (k - 1) + 1 for k, d in zip(kernel, dilations, strict=True)]
        due, none = given["padding"], "valid" if isinstance(given["padding"], str) else [0] * rank
        fix = f'Use pad_mode="pad" with padding={_spelt(due)}.'
        if source.name in ("pad", "constant_pad_nd"):
            amounts, how = tuple(source.arguments["pad"]), source.arguments.get("mode", "constant")
            fix = f'Pad with ops.pad(x, {amounts}, {how!r}), and use pad_mode="valid".'
            due, source = source.arguments["pad"], source.operands[0]
        elif isinstance(due, str) or not any(_each(due, rank)):
            fix = f'Use pad_mode="{due if isinstance(due, str) else "valid"}".'
        theirs = f"the reference pads by {_spelt(due)}"

        def padded(
            sides: _Sides, mode: Any, step: Step = step, x: Array = source.value, none: Any = none
        ) -> dict[Step, Array]:
            widths = [(0, 0)] * (x.ndim - len(sides)) + sides
            is_empty = mode == "nothing"
            array = (
                np.pad(x, widths, constant_values=-np.inf) if is_empty else np.pad(x, widths, mode)
            )
            return {step: step.again({step.operands[0]: array}, padding=none)}

        usual = "nothing" if step.name.startswith("max") else "constant"
        same = _same(source.shape[-rank:], spans, strides)
        evidence = (
            f'It pads as pad_mode="same" does, by {same} at the two ends of each axis; {theirs}.'
        )
        changes = padded(same, usual)
        yield Mistake("padding", evidence, fix, changes)
        if step.name.startswith("avg"):
            share = padded(same, usual, x=np.ones_like(source.value))[step]
            yield Mistake("padding", evidence, fix, {step: changes[step] / share})
        even = [(span // 2, span // 2) for span in spans]
        for sides in (
            [(0, 0)] * rank,
            even,
            [(k // 2, k // 2) for k in kernel],
            [(span - 1, 0) for span in spans],
            [(0, span - 1) for span in spans],
            [pair[::-1] for pair in same],
        ):
            evidence = f"It pads by {sides} at the two ends of each axis; {theirs}."
            yield Mistake("padding", evidence, fix, padded(sides, usual))
        for mode, words in (
            ("constant", "zeros"),
            ("reflect", "a reflection"),
            ("edge", "the edge"),
        ):
            evidence = f"It pads with {words}, and the reference does not."
            yield Mistake("padding", evidence, fix, padded(even, mode))
        for flag in ("ceil_mode", "count_include_pad"):
            if flag in given:
                evidence = (
                    f"It pools with {flag}={not given[flag]}; the reference, with {given[flag]}."
                )
                changes = {step: step.again(**{flag: not given[flag]})}
                yield Mistake("padding", evidence, f"Pass {flag}={given[flag]}.", changes)


def explicit(scene: Scene) -> Iterator[Mistake]:
    """Where the reference pads by a step of its own."""
    for step in scene.named("pad"):
        due, mode = list(step.arguments["pad"]), step.arguments["mode"]
        if not step.is_data or not is_float(step):
            continue
        totals = [before + after for before, after in zip(due[::2], due[1::2], strict=True)]
        fix = f"Use ops.pad(x, {tuple(due)}, {mode!r}); the last axis comes first."
        shares = (lambda n: 0, lambda n: n, lambda n: n // 2, lambda n: n - n // 2)
        for sides in (
            [side for n in totals for side in (share(n), n - share(n))] for share in shares
        ):
            evidence = f"It pads by {tuple(sides)}; the reference pads by {tuple(due)}."
            yield Mistake("padding", evidence, fix, {step: step.again(pad=sides)})
        for other in {"constant", "reflect", "replicate"} - {mode}:
            with suppress(RuntimeError):  # not at this rank
                changes = {step: step.again(mode=other, value=None)}
                evidence = f"It pads in the mode {other!r}; the reference, in {mode!r}."
                yield Mistake("padding", evidence, fix, changes)


def _spelt(padding: Any) -> str:
    sides = [padding] if isinstance(padding, str) else np.ravel(padding).tolist()
    return repr(sides[0] if len(set(sides)) == 1 else tuple(sides))


def _same(sizes: tuple[int, ...], spans: list[int], strides: list[int]) -> _Sides:
    totals = [
        max((math.ceil(size / stride) - 1) * stride + span - size, 0)
        for size, span, stride in zip(sizes, spans, strides, strict=True)
    ]
    return [(total // 2, total - total // 2) for total in totals]


def padding_tokens(scene: Scene) -> Iterator[Mistake]:
    """Outside attention: a mean over the tokens, or the choice of the last one."""
    if scene.named("softmax"):
        return
    evidence = "It treats padding tokens as real ones; the reference leaves them out."
    fix = "Use the attention mask there."
    masked = [step for step in scene.steps if step.origin == {"mask"}]
    first = [step for step in masked if all(operand not in masked for operand in step.operands)]
    for flag in (1, 0) if first else ():
        yield Mistake("padding", evidence, fix, {step: like(flag, step) for step in first})
    for step in masked:
        if step.name == "sum":
            changes = {step: step.again({step.operands[0]: like(1, step.operands[0])})}
            yield Mistake("padding", "It counts padding tokens in a length.", fix, changes)
        for user in scene.users[step]:
            if user.is_data and user.name in ("mul", "masked_fill"):
                yield Mistake("padding", evidence, fix, {step: like(user.name == "mul", step)})
