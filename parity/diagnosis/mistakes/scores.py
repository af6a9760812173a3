"""The factor on attention scores."""

from __future__ import annotations

import math
from collections.abc import Iterator

from parity.diagnosis.mistakes.attention import Attention, attentions
from parity.diagnosis.mistakes.common import MOVES, factor_of, ratio
from parity.diagnosis.scene import Mistake, Scene
from parity.steps import Changes, Step


def scale_of(scene: Scene, attention: Attention) -> float:
    """The reference's, wherever it applies it."""
    assert attention.products
    total, step = attention.factor("query") * attention.factor("key"), attention.products
    while users := [user for user in scene.users[step] if user.name in MOVES or factor_of(user)]:
        step = users[0]
        total *= factor_of(step) or 1
    # A soft cap divides the scores by a number, and multiplies their tanh by it.
    capped = (
        user for tanh in scene.users[step] if tanh.name == "tanh" for user in scene.users[tanh]
    )
    return total * next(filter(None, map(factor_of, capped)), 1)


def scale(scene: Scene) -> Iterator[Mistake]:
    for attention in scene.shared(attentions):
        if not (products := attention.products):
            continue
        query = products.operands[0]
        due = abs(scale_of(scene, attention))
        _, heads, _, width = attention.part("query").shape
        usual = [1, width**-0.5, (heads * width) ** -0.5, 1 / width, width**0.5, heads**-0.5, due]

        def scaled(value: float, step: Step = query, due: float = due) -> Changes:
            return {step: step.value * (value / due)}

        found = scene.fit(scaled, usual, log=True)
        if not math.isnan(found):
            evidence = f"Its scores are scaled by {ratio(found)}, the reference's by {ratio(due)}."
            why = "." if abs(due * width**0.5 - 1) > 1e-4 else f"; a head is {width} wide."
            fix = f"Multiply the scores by {ratio(due)}, once{why}"
            fix = "Do not scale the scores." if due == 1 else fix
            yield Mistake("attention-scale", evidence, fix, scaled(found))
