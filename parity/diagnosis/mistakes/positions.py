"""Position ids, and the tables and biases that are made of them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from parity.diagnosis.mistakes.common import (
    GROSS,
    MOVES,
    WAVES,
    close,
    is_positional,
    like,
    unmoved,
)
from parity.diagnosis.mistakes.frequencies import is_rotary
from parity.diagnosis.mistakes.maskings import heard_scores
from parity.diagnosis.scene import Mistake, Scene
from parity.judging.measure import BLOCKED
from parity.records import Array
from parity.steps import Changes, Step


def _shifted(shift: int) -> str:
    return (
        f"Its positions are {abs(shift)} {'higher' if shift > 0 else 'lower'} than the reference's."
    )


def _is_index(step: Step) -> bool:
    return not step.is_data and step.value.dtype.kind == "i" and step.value.size > 1


def _counts_up(step: Step) -> bool:
    array = step.value
    return not step.is_data and array.ndim > 0 and bool((np.diff(np.squeeze(array)) == 1).any())


def _position_ids(scene: Scene) -> list[Step]:
    """Integers that count up, where they are looked up or turned into angles."""
    found = [scene.target] if _is_index(scene.target) else []
    for step in scene.steps:
        is_lookup = (
            step.name in ("embedding", "index", "index_select") and step.value.dtype.kind == "f"
        )
        is_angle = step.name in ("mul", "matmul", "outer") and not step.is_data
        is_angle = is_angle and any(s.name in WAVES for s in scene.downstream(step))
        for operand in step.operands if is_lookup or is_angle else ():
            if _is_index(source := unmoved(operand)):
                found.append(source)
    return [step for step in dict.fromkeys(found) if _counts_up(step)]


def indices(scene: Scene) -> Iterator[Mistake]:
    for step in _position_ids(scene):
        ids = step.value
        for shift in (1, -1, 2, -2):
            evidence = _shifted(shift)
            fix = f"Start counting at {ids.min()}."
            yield Mistake("position", evidence, fix, {step: ids + shift})
        plain = like(np.arange(ids.shape[-1]), step)
        evidence = "It counts positions from 0 at the first token; the reference does not."
        yield Mistake("position", evidence, "Derive them as the reference does.", {step: plain})
        evidence = "It gives every token position 0."
        yield Mistake("position", evidence, "Count along the sequence.", {step: like(0, step)})
        evidence = "It counts positions backwards."
        yield Mistake("position", evidence, "Count from the first token.", {step: ids[..., ::-1]})
        for padding in scene.padding.values():
            if padding.shape[1] == ids.shape[-1]:
                counted = np.maximum(np.cumsum(~padding, 1) - 1, 0)
                evidence = "It counts positions from the first real token; the reference does not."
                yield Mistake("position", evidence, "Use ops.arange(length).", {step: counted})
    for step in scene.named("slice"):
        if not step.is_data and step.value.dtype.kind == "f" and step.value.ndim > 1:
            start, length = step.arguments["start"] or 0, step.shape[step.arguments["dim"]]
            for shift in (s for s in (1, -1, 2, -2) if start + s >= 0):
                changes = {step: step.again(start=start + shift, end=start + shift + length)}
                evidence = _shifted(shift)
                yield Mistake("position", evidence, f"Start at row {start} of the table.", changes)


def _terms(scene: Scene) -> Iterator[tuple[Step, Step]]:
    for step in scene.named("add"):
        for operand in step.operands if step.is_data else ():
            is_table = operand.weight is not None and operand.value.ndim > 2
            if (is_table or is_positional(operand)) and len(np.unique(operand.value)) > 2:
                yield step, operand
                yield from ((step, part) for part in _learned_parts(operand))


def _learned_parts(term: Step) -> list[Step]:
    """Of a bias that a mask was added to first."""
    while term.operands and (term.name in MOVES or term.name == "clamp_min"):
        term = term.operands[0]
    parts = [part for part in term.operands if "weights" in part.origin]
    return parts if term.name == "add" and len(parts) < len(term.operands) else []


def _open(step: Step, array: Array) -> Changes:
    """In place of the step, but for the scores that it blocks."""
    return {step: np.where(step.value <= BLOCKED, step.value, array).astype(np.float32)}


def term(scene: Scene) -> Iterator[Mistake]:
    """A table or a bias that is added."""
    for step, added in _terms(scene):
        value = added.value
        what = "position bias" if step.value.ndim > 3 else "position table"
        fix = f"Add the {what} once, where the reference does."
        later = ", or adds it later" if unmoved(scene.target) is step else ""
        evidence = f"It does not add the {what}{later}."
        yield Mistake("position", evidence, fix, _open(added, like(0, added)))
        if (value <= BLOCKED).any():
            evidence = "It adds neither the mask nor the position bias to the scores."
            yield Mistake("attention-mask", evidence, "Add both.", {added: like(0, added)})
        yield Mistake("position", f"It subtracts the {what}.", fix, _open(added, -value))
        yield Mistake("position", f"It adds the {what} twice.", fix, _open(added, 2 * value))
        for part in (step for step in added.upstream() if step.value.ndim > 2):
            if (
                what == "position bias"
                and part.shape[-1] == part.shape[-2]
                and "weights" in part.origin
            ):
                evidence = "Its position bias is mirrored: it has query and key exchanged."
                fix = "Change the sign of the relative position."
                yield Mistake("position", evidence, fix, _open(part, part.value.swapaxes(-1, -2)))
        if what == "position table":
            for evidence, array in _layouts(value):
                yield Mistake(
                    "position", evidence, "Lay it out as the reference does.", {added: array}
                )
        yield from _any_other(scene, step, added, what)


def _layouts(table: Array) -> Iterator[tuple[str, Array]]:
    if table.shape[-1] % 2 or np.abs(table).max() > 1:
        return
    halves = np.concatenate([table[..., ::2], table[..., 1::2]], -1)
    yield "It has all sines and then all cosines; the reference alternates them.", halves
    pairs = np.stack(np.split(table, 2, -1), -1).reshape(table.shape)
    yield "It alternates sines and cosines; the reference has one half of each.", pairs
    exchanged = table.reshape(*table.shape[:-1], -1, 2)[..., ::-1].reshape(table.shape)
    yield "It has sines and cosines exchanged.", exchanged


def _any_other(scene: Scene, step: Step, added: Step, what: str) -> Iterator[Mistake]:
    """One sample shows what the port adds instead. That must hold for the others too."""
    ours, theirs = _beyond_moves(scene, step)
    if ours is None or ours.shape != theirs.shape or scene.error < GROSS:
        return
    shared = [
        a
        for a, n in enumerate(np.shape(added.value[(None,) * (theirs.ndim - added.value.ndim)]))
        if n == 1
    ]
    axis = next((a for a in (*shared, 0) if theirs.shape[a] == scene.batch > 1), None)
    if axis is None:
        return
    gaps = np.moveaxis(ours - theirs, axis, 0)
    padding = next((p for p in scene.padding.values() if len(p) == len(gaps)), None)
    gap = np.expand_dims(gaps[0 if padding is None else padding.sum(1).argmin()], axis)
    if not close(np.broadcast_to(gap.reshape(-1, gap.shape[-1])[0], gap.shape), gap, 1e-2):
        evidence = f"It adds another {what} than the reference's: every sample is off alike."
        fix = "Check where positions start, and the table's formula or rows."
        yield Mistake("position", evidence, fix, {step: theirs + gap})


def _beyond_moves(scene: Scene, step: Step) -> tuple[Array | None, Array]:
    """The port's side of a sum and the reference's, if only sums lie between it and the target."""
    later = scene.downstream(step)
    is_linear = all(s.name == "add" or (s.name in MOVES and s.shape == step.shape) for s in later)
    if not is_linear or scene.port.shape != step.shape:
        return None, step.value
    return scene.port - scene.target.value + step.value, step.value


def overheard(scene: Scene) -> Iterator[Mistake]:
    """The port's scores are off by what depends on the distance alone, or alike in every sample."""
    for masking, scores in heard_scores(scene):
        gaps = np.where(masking.judged, scores - masking.unmasked, np.nan)
        slopes = np.diff(gaps, axis=3)  # what a whole row shares does not matter
        left = np.abs(slopes[..., 1:, 1:] - slopes[..., :-1, :-1])
        apart = np.abs(slopes[1:] - slopes[:1])
        if any(
            np.isfinite(x).sum() > 8 and np.nanmax(x) < 1e-2 * np.nanmax(np.abs(slopes))
            for x in (left, apart)
        ):
            evidence = "It adds another bias for the places of query and key."
            fix = "Check the slopes or buckets of the position bias, its sign, and its factor."
            changes = masking.added(np.where(masking.blocked, -1e9, scores - masking.unmasked))
            yield Mistake("position", evidence, fix, changes)


def table(scene: Scene) -> Iterator[Mistake]:
    """A wrong tensor that is made of positions alone."""
    target, ours = scene.target, scene.port
    if target.is_data or ours.shape != target.shape:
        return
    if _is_index(target) and _counts_up(target):
        row = int((ours != target.value).reshape(-1, ours.shape[-1]).any(1).argmax())
        shown = [x.reshape(-1, x.shape[-1])[row, :8].tolist() for x in (ours, target.value)]
        evidence = "Its positions begin {}; the reference's begin {}.".format(*shown)
        yield Mistake("position", evidence, "Derive them as the reference does.", {target: ours})
    elif is_positional(target) and len(np.unique(target.value)) > 2 and scene.error >= GROSS:
        if is_rotary(scene, target):
            evidence = "Its rotary table, which depends on positions alone, is not the reference's."
            fix = "Check rope_theta, rope_scaling and the order of the channels."
            yield Mistake("rotary", evidence, fix, {target: ours})
            return
        fix = "Lay it out as the reference does."
        for evidence, array in _layouts(target.value):
            yield Mistake("position", evidence, fix, {target: array})
        evidence = "Its table, which depends on positions alone, is not the reference's."
        fix = "Check where positions start, their direction, and the formula or buckets."
        yield Mistake("position", evidence, fix, {target: ours})
