"""Rotary positions: the tables of angles, and how they turn queries and keys."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from parity.diagnosis.mistakes.attention import Attention, attentions
from parity.diagnosis.mistakes.common import GROSS, close, is_positional, like, number, unmoved
from parity.diagnosis.mistakes.masks import heard_scores
from parity.diagnosis.scene import Mistake, Scene
from parity.records import Array
from parity.steps import Changes, Step

_STYLES = {"halves": "channel i with i + width / 2", "pairs": "channel 2i with 2i + 1"}
_CHECK = "Check the positions, rope_theta, rope_scaling, and which channels are turned."
_BASES = (1e2, 1e3, 1e4, 5e4, 1e5, 5e5, 1e6, 5e6, 1e7)


def _sides(style: str, width: int) -> tuple[slice, slice]:
    if style == "halves":
        return slice(0, width // 2), slice(width // 2, width)
    return slice(0, width, 2), slice(1, width, 2)


@dataclass(frozen=True)
class Turn:
    angles: Array
    """(batch, 1, length, half of the turned width)"""
    gain: float
    style: str
    table: str | None = None
    """How the angles are spread over the channels, if not as ``style`` pairs those."""
    signs: tuple[int, int] = (-1, 1)

    def __call__(self, x: Array) -> Array:
        width = 2 * self.angles.shape[-1]
        angles = np.empty((*self.angles.shape[:-1], width), np.float64)
        for side in _sides(self.table or self.style, width):
            angles[..., side] = self.angles
        cos, sin = ((wave(angles) * self.gain).astype(np.float32) for wave in (np.cos, np.sin))
        first, second = _sides(self.style, width)
        turned = np.array(x, np.float32)
        for side, other, sign in zip((first, second), (second, first), self.signs, strict=True):
            turned[..., side] = (
                x[..., side] * cos[..., side] + sign * x[..., other] * sin[..., side]
            )
        return turned


@dataclass(frozen=True)
class Rotation:
    attention: Attention
    plain: dict[str, Array]
    """The query and key before they are turned."""
    turn: Turn

    def under(
        self, query: Callable[[Array], Array], key: Callable[[Array], Array] | None = None
    ) -> Changes:
        plain = self.plain
        return self.attention.changed(query=query(plain["query"]), key=(key or query)(plain["key"]))


def rotations(scene: Scene) -> list[Rotation]:
    found = (_rotation(scene, attention) for attention in scene.shared(attentions))
    return [rotation for rotation in found if rotation]


def _rotation(scene: Scene, attention: Attention) -> Rotation | None:
    """Run the reference with every angle at zero, and read the angles from the difference."""
    if not attention.products:
        return None
    still = {
        table: like(
            table.value.dtype.kind == "c" or np.abs(table.value[..., -1]).mean() > 0.6, table
        )
        for step in attention.products.upstream()
        if step.name == "mul" and step.is_data
        for table in step.operands
        if is_positional(table) and len(np.unique(table.value)) > 2
    }
    if not still:
        return None
    plain = {n: attention.part(n, scene.under(still, attention.parts[n])) for n in ("query", "key")}
    before, after = plain["query"], attention.part("query")
    moved = np.flatnonzero((before != after).any((0, 1, 2)))
    if not moved.size or before.shape[2] != plain["key"].shape[2]:
        return None
    least = (int(moved[-1]) + 2) // 2 * 2
    for width in dict.fromkeys((least, before.shape[-1] // 2 * 2)):
        for style in _STYLES:
            first, second = _sides(style, width)
            old, new = (
                x[..., first] + 1j * x[..., second].astype(np.float64) for x in (before, after)
            )
            change = (new * old.conj()).sum(1, keepdims=True)
            gain = np.abs(change).sum() / (np.abs(old) ** 2).sum()
            turn = Turn(np.angle(change), float(gain), style)
            if close(turn(before), after, 1e-4):
                return Rotation(attention, plain, turn)
    return None


def rotation(scene: Scene) -> Iterator[Mistake]:
    for found in scene.shared(rotations):
        turn, attention = found.turn, found.attention
        other = next(style for style in _STYLES if style != turn.style)
        pairing = f"It turns {_STYLES[other]}; the reference turns {_STYLES[turn.style]}."
        repair = (
            f"Pair {_STYLES[turn.style]}, or load the query and key rows in the matching order."
        )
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
        for order in _orders(2 * turn.angles.shape[-1], found.plain["key"].shape[-1]):
            evidence = "Its query and key rows are stored for another pairing than it turns."
            changes = found.under(lambda x, at=order, turn=turn: turn(x[..., at]))  # type: ignore[misc]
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
        yield from _angles(scene, found)


def _orders(turned: int, width: int) -> tuple[Array, Array]:
    """The channels in halves taken as pairs, and the reverse."""
    order = np.r_[np.arange(turned).reshape(2, -1).T.ravel(), turned:width]
    return order, np.argsort(order)


def gain(scene: Scene) -> Iterator[Mistake]:
    """It would pass for a wrong scale of the scores."""
    for found in scene.shared(rotations):
        if abs(found.turn.gain - 1) > 1e-4:
            yield _gain_lost(found.turn.gain, found.under(replace(found.turn, gain=1.0)))


def _gain_lost(gain: float, changes: Changes) -> Mistake:
    evidence = f"Its cosines and sines lack the reference's factor of {number(gain)}."
    return Mistake("rotary", evidence, "Apply the attention factor of rope_scaling.", changes)


def _angles(scene: Scene, found: Rotation) -> Iterator[Mistake]:
    turn, full = found.turn, found.plain["query"].shape[-1] // 2
    if turn.angles.shape[2] < 2:
        return
    moves = np.angle(np.exp(1j * np.diff(turn.angles, axis=2))).reshape(-1, turn.angles.shape[-1])
    frequencies = np.median(moves[np.abs(moves[:, 0]) >= np.abs(moves[:, 0]).max() / 2], 0)
    if not (frequencies > 0).all():
        return
    slow = int(np.abs(frequencies * turn.angles.shape[2] - 0.5).argmin())
    places = np.round(np.unwrap(turn.angles[..., slow], axis=2) / frequencies[slow])[..., None]
    frequencies = frequencies + _leftover(turn.angles, places, frequencies)

    def at(ours: Array, gain: float = 1.0) -> Changes:
        return found.under(replace(turn, angles=places * ours, gain=gain))

    yield from _frequencies(scene, frequencies, at, turn.gain)
    base, half = _base_of(frequencies), len(frequencies)
    for width in {full, half // 2} - {half, 0} if base else ():
        evidence = f"It turns {2 * width} channels of each head; the reference turns {2 * half}."
        for ours in (_plain(base or 0, width), frequencies[:width])[: 1 + (width < half)]:
            yield Mistake("rotary", evidence, "Follow the partial rotary factor.", at(ours))
    for name in ("query", "key"):
        for shift in (1, -1):
            moved = replace(turn, angles=turn.angles + shift * frequencies)
            changes = found.attention.changed(**{name: moved(found.plain[name])})
            evidence = f"It turns the {name} for a position {shift:+d} from the reference's."
            yield Mistake("position", evidence, "Give query and key the same positions.", changes)


def _leftover(angles: Array, places: Array, frequencies: Array) -> Array:
    """What the far positions add to an estimate of the frequencies."""
    off = np.angle(np.exp(1j * (angles - places * frequencies)))
    return np.asarray((off * places).sum((0, 1, 2)) / max((places**2).sum(), 1))


def _plain(base: float, half: int, step: float = 1.0) -> Array:
    return np.asarray(base ** (-step * np.arange(half) / half))


def _base_of(frequencies: Array) -> float | None:
    """The base, unless they are scaled."""
    half = len(frequencies)
    base = float(f"{frequencies[1] ** -half:.4g}") if half > 1 else 1.0
    return base if np.allclose(_plain(base, half), frequencies, 1e-2, 1e-6) else None


def _frequencies(
    scene: Scene, due: Array, at: Callable[[Array, float], Changes], gain: float
) -> Iterator[Mistake]:
    half, base = len(due), _base_of(due)
    found = scene.fit(lambda value: at(_plain(value, half), 1.0), [*_BASES, base or 1e4], log=True)
    if not math.isnan(found):
        told = float(f"{found:.3g}")
        evidence = f"Its rotary base is {told:g}; the reference's is {base or 0:g}."
        fix = "Take it from rope_theta, and divide the exponent by the width that is turned."
        if base is None:
            evidence = (
                f"Its frequencies are the plain ones of base {told:g}; the reference scales them."
            )
            fix = "Apply the config's rope_scaling (rope_parameters in transformers 5)."
        yield Mistake("rotary", evidence, fix, at(_plain(found, half), 1.0))
    for step in (0.5, 2.0) if base else ():
        evidence = (
            f"Its frequencies have the exponent {2 * step:g}i / width; the reference's, 2i / width."
        )
        fix = "Compute base ** -(arange(0, width, 2) / width), with the width of one head."
        yield Mistake("rotary", evidence, fix, at(_plain(base or 0, half, step), gain))
    starts = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8)
    if not math.isnan(factor := scene.fit(lambda value: at(due * value, gain), starts, log=True)):
        evidence = f"Its angles are {number(factor)} times the reference's."
        yield Mistake(
            "rotary", evidence, "Check the factor of rope_scaling.", at(due * factor, gain)
        )


def is_rotary(scene: Scene, step: Step) -> bool:
    """Whether this table turns queries and keys, rather than being added."""
    names = [
        f"{s.module.path} {s.module.kind.__name__}".lower() for s in step.upstream() if s.module
    ]
    if step.value.dtype.kind == "c" or any("rotary" in name or "rope" in name for name in names):
        return True
    return any(user.name == "mul" and user.is_data for user in scene.downstream(step)[:12])


def tables(scene: Scene) -> Iterator[Mistake]:
    """Where the reference computes cosines or sines of positions on the way."""
    waves = [step for step in scene.named("cos", "sin", "polar") if not step.is_data]
    if not waves or scene.shared(rotations) or not is_rotary(scene, waves[0]):
        return
    vectors = [
        step
        for step in waves[0].upstream()
        if step.value.dtype.kind == "f" and step.value.ndim == 1 and step.value.size > 1
        if (np.diff(step.value) < 0).all() and step.value[-1] > 0 and step.value[0] <= 1
    ]
    gains = [user for wave in waves for user in scene.users[wave] if user.name == "mul"]
    gains = [user for user in gains if len(user.operands) == 1 and user.arguments["other"] != 1]
    bare = {user: user.operands[0].value for user in gains}
    if bare:
        yield _gain_lost(gains[0].arguments["other"], bare)
    if vectors:

        def at(ours: Array, gain: float) -> Changes:
            changes = {vectors[-1]: ours.astype(np.float32)}
            if gain == 1:
                changes |= {user: scene.under(changes, user.operands[0]) for user in gains}
            return changes

        yield from _frequencies(scene, vectors[-1].value.astype(np.float64), at, 1.0 + bool(gains))
    for step in {unmoved(wave.operands[0]): None for wave in waves}:
        if step.name == "cat" and len(set(step.operands)) == 1:
            evidence = "It has each angle twice in a row; the reference repeats the whole row."
            changes = {step: np.repeat(step.operands[0].value, 2, -1)}
            yield Mistake("rotary", evidence, "Use ops.cat((angles, angles), -1).", changes)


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
        lengths = [np.linalg.norm(np.where(hidden, 0, x), axis=-1) for x in (ours, theirs)]
        if close(*lengths, min(10 * scene.limit, scene.error / 30)):  # type: ignore[call-arg]
            evidence = "It turns by other angles or other channels: the vectors keep their lengths."
            yield Mistake("rotary", evidence, _CHECK, {scene.target: ours})
