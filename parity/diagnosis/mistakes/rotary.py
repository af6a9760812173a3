"""Rotary positions: which channels are turned, which way, and in which tensors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity.diagnosis.mistakes.attention import attentions
from parity.diagnosis.mistakes.common import GROSS, close, is_positional
from parity.diagnosis.mistakes.maskings import heard_scores
from parity.diagnosis.mistakes.rotations import STYLES, rotations
from parity.diagnosis.scene import Mistake, Scene
from parity.records import Array

_CHECK = "Check the positions, rope_theta, rope_scaling, and which channels are turned."


def rotation(scene: Scene) -> Iterator[Mistake]:
    for found in scene.shared(rotations):
        turn, attention = found.turn, found.attention
        other = next(style for style in STYLES if style != turn.style)
        pairing = f"It turns {STYLES[other]}; the reference turns {STYLES[turn.style]}."
        repair = f"Pair {STYLES[turn.style]}, or load the query and key rows in the matching order."
        spread = (
            "ops.cat((angles, angles), -1)" if other == "pairs" else "each angle twice in a row"
        )
        formula = "Compute x * cos + turned * sin, where turned holds (-second, first)."
        both = "Turn the query and the key, after splitting the heads, and not the value."
        for evidence, fix, ours in (
            (pairing, repair, replace(turn, style=other)),
            (pairing, repair, replace(turn, style=other, table=turn.style)),
            (
                "Its angles lie in another order than its pairs.",
                f"Use {spread}.",
                replace(turn, table=other),
            ),
            ("It turns the other way.", formula, replace(turn, signs=(1, -1))),
            ("Its rotation lacks the minus sign.", formula, replace(turn, signs=(1, 1))),
            ("Its rotation has a minus sign too many.", formula, replace(turn, signs=(-1, -1))),
            (
                "It has cosine and sine exchanged.",
                formula,
                replace(turn, angles=np.pi / 2 - turn.angles),
            ),
            ("It turns query and key twice.", both, replace(turn, angles=2 * turn.angles)),
        ):
            yield Mistake("rotary", evidence, fix, found.under(ours))
        width, full = 2 * turn.angles.shape[-1], found.plain["key"].shape[-1]
        if width < full:
            channels = np.arange(full) if turn.channels is None else turn.channels
            is_first = channels[0] == 0
            ends = ("last", "first") if is_first else ("first", "last")
            evidence = f"It turns the {ends[0]} {width} channels of a head, not the {ends[1]}."
            moved = replace(turn, channels=(channels + (-width if is_first else width)) % full)
            yield Mistake("rotary", evidence, f"Turn the {ends[1]} {width}.", found.under(moved))
        for order in _orders(width, full):
            evidence = "Its query and key rows are stored for another pairing than it turns."
            changes = attention.changed(**{n: turn(x[..., order]) for n, x in found.plain.items()})
            yield Mistake("rotary", evidence, "Undo that order of rows when loading.", changes)
        yield Mistake("rotary", "It turns neither query nor key.", both, found.under(np.asarray))
        yield Mistake("rotary", "It does not turn the key.", both, found.under(turn, np.asarray))
        yield Mistake("rotary", "It does not turn the query.", both, found.under(np.asarray, turn))
        if "value" in attention.parts and attention.part("value").shape == found.plain["key"].shape:
            turned = turn(attention.part("value"))
            yield Mistake(
                "rotary", "It turns the value too.", both, attention.changed(value=turned)
            )
            changes = attention.changed(key=found.plain["key"], value=turned)
            yield Mistake("rotary", "It turns the value in place of the key.", both, changes)


def _orders(turned: int, width: int) -> tuple[Array, Array]:
    """The channels in halves taken as pairs, and the reverse."""
    order = np.r_[np.arange(turned).reshape(2, -1).T.ravel(), turned:width]
    return order, np.argsort(order)


def overheard(scene: Scene) -> Iterator[Mistake]:
    """A token's score with itself is the one that no rotation changes."""
    for masking, scores in heard_scores(scene) if scene.error > GROSS / 10 else ():
        is_turned = any(r.attention is masking.attention for r in scene.shared(rotations))
        if not is_turned or scores.shape[2] != scores.shape[3]:
            continue
        gaps = np.where(masking.judged, np.abs(scores - masking.unmasked), 0)
        if np.diagonal(gaps, 0, 2, 3).max() < 1e-3 * gaps.max():
            evidence = "It turns queries and keys otherwise: only each token's own score is right."
            changes = masking.added(np.where(masking.blocked, -1e9, scores - masking.unmasked))
            yield Mistake("rotary", evidence, _CHECK, changes)


def lengths_kept(scene: Scene) -> Iterator[Mistake]:
    """The wrong tensor is itself a turned query or key."""
    ours, theirs = scene.port, scene.target.value
    tables = (o for step in scene.named("mul") if step.is_data for o in step.operands)
    if ours.shape != theirs.shape or ours.ndim < 3 or scene.shared(attentions):
        return
    if scene.error > GROSS / 10 and any(
        is_positional(t) and "mask" not in t.origin for t in tables
    ):
        hidden = np.False_ if scene.value.hidden is None else scene.value.hidden
        first, second = (np.linalg.norm(np.where(hidden, 0, x), axis=-1) for x in (ours, theirs))
        if close(first, second, min(10 * scene.limit, scene.error / 30)):
            evidence = "It turns by other angles or other channels: the vectors keep their lengths."
            yield Mistake("rotary", evidence, _CHECK, {scene.target: ours})
