"""Padding around images and signals."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from parity.diagnosis.mistakes.common import SLIDING, each, is_float, spelt
from parity.diagnosis.scene import Mistake, Scene
from parity.records import Array
from parity.steps import Step

_Sides = list[tuple[int, int]]


def padding(scene: Scene) -> Iterator[Mistake]:
    for step in scene.named(*SLIDING):
        given, rank = step.arguments, int(step.name[-2])
        source, is_conv = step.operands[0], step.name.startswith("conv")
        kernel = each(given["weight"].shape[2:] if is_conv else given["kernel_size"], rank)
        strides = each(given["stride"] or kernel, rank)
        dilations = each(given.get("dilation", 1), rank)
        spans = [d * (k - 1) + 1 for k, d in zip(kernel, dilations, strict=True)]
        due, none = given["padding"], "valid" if isinstance(given["padding"], str) else [0] * rank
        fix, how = f'Use pad_mode="pad" with padding={spelt(due)}.', "constant"
        if source.name in ("pad", "constant_pad_nd"):
            amounts, how = tuple(source.arguments["pad"]), source.arguments.get("mode", "constant")
            fix = f'Pad with ops.pad(x, {amounts}, {how!r}), and use pad_mode="valid".'
            due, source = source.arguments["pad"], source.operands[0]
        elif isinstance(due, str) or not any(each(due, rank)):
            fix = f'Use pad_mode="{due if isinstance(due, str) else "valid"}".'
        if any(_trims(user, step) for user in scene.users[step]):
            fix += " Then cut the result to the input's length, as the reference does."
        theirs = f"the reference pads by {spelt(due)}" + f" in {how} mode" * (how != "constant")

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


def _trims(user: Step, step: Step) -> bool:
    return user.name == "slice" and step.shape[-1] > user.shape[-1] == step.operands[0].shape[-1]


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
        for other in sorted({"constant", "reflect", "replicate"} - {mode}):
            with suppress(RuntimeError):  # not at this rank
                changes = {step: step.again(mode=other, value=None)}
                evidence = f"It pads in the mode {other!r}; the reference, in {mode!r}."
                yield Mistake("padding", evidence, fix, changes)


def _same(sizes: tuple[int, ...], spans: list[int], strides: list[int]) -> _Sides:
    totals = [
        max((math.ceil(size / stride) - 1) * stride + span - size, 0)
        for size, span, stride in zip(sizes, spans, strides, strict=True)
    ]
    return [(total // 2, total - total // 2) for total in totals]
