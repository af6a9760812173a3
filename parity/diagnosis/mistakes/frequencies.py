"""Rotary angles: their base, their scaling and their gain."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from parity.diagnosis.mistakes.common import WAVES, last, number, unmoved
from parity.diagnosis.mistakes.rotations import Rotation, rotations
from parity.diagnosis.scene import Mistake, Scene
from parity.records import Array
from parity.steps import Changes, Step

_BASES = (1e2, 1e3, 1e4, 5e4, 1e5, 5e5, 1e6, 5e6, 1e7)


def gain(scene: Scene) -> Iterator[Mistake]:
    """It would pass for a wrong scale of the scores."""
    for found in scene.shared(rotations):
        if abs(found.turn.gain - 1) > 1e-4:
            yield _gain_lost(found.turn.gain, found.under(replace(found.turn, gain=1.0)))


def _gain_lost(gain: float, changes: Changes) -> Mistake:
    evidence = f"Its cosines and sines lack the reference's factor of {number(gain)}."
    return Mistake("rotary", evidence, "Apply the attention factor of rope_scaling.", changes)


def angles(scene: Scene) -> Iterator[Mistake]:
    for found in scene.shared(rotations):
        yield from _angles(scene, found)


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
    products = (user for user in scene.downstream(step)[:12] if user.name == "mul" and user.is_data)
    return any(not any(s.name in WAVES for s in scene.downstream(user)) for user in products)


def _are_frequencies(step: Step) -> bool:
    x = step.value
    is_vector = not step.is_data and x.dtype.kind == "f" and x.ndim == 1 and x.size > 1
    return is_vector and bool((np.diff(x) < 0).all() and x[-1] > 0 and x[0] <= 1)


def spacing(scene: Scene) -> Iterator[Mistake]:
    """Tables of sines differ in whether their last frequency is the inverse of the base."""
    waves = scene.named(*WAVES)
    for step in last(filter(_are_frequencies, waves[0].upstream() if waves else ()), 1):
        count, cause = step.value.size, "rotary" if is_rotary(scene, waves[0]) else "position"
        for ours, due in ((count - 1, count), (count, count - 1)):
            evidence = (
                f"It divides the exponent of its {count} frequencies by {ours}; the reference, by "
                f"{due}."
            )
            yield Mistake(cause, evidence, f"Divide by {due}.", {step: step.value ** (due / ours)})


def tables(scene: Scene) -> Iterator[Mistake]:
    """Where the reference computes cosines or sines of positions on the way."""
    waves = [step for step in scene.named(*WAVES) if not step.is_data]
    if not waves or scene.shared(rotations) or not is_rotary(scene, waves[0]):
        return
    vectors = list(filter(_are_frequencies, waves[0].upstream()))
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
