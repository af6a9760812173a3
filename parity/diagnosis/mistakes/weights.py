"""Weights that hold the right numbers in the wrong order, or in the wrong place."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations, permutations, product

import numpy as np

from parity.diagnosis.mistakes.attention import attentions
from parity.diagnosis.scene import Mistake, Scene
from parity.records import Array
from parity.steps import Step

_CUTS = ("split", "chunk", "split_with_sizes", "slice", "narrow", "glu")
_RELOAD = "parity.load_weights(reference, port, inputs) finds where each weight goes."
_KERNEL_TRANSPOSED = "with its kernel transposed"


def _name(step: Step) -> str:
    return step.weight.name if step.weight else ""


def short(*names: str) -> list[str]:
    """Without the path that they share, so that each block's sentence is the same."""
    parts = [name.split(".") for name in names]
    shared = 0
    while all(len(p) - shared > 2 and p[shared] == parts[0][shared] for p in parts):
        shared += 1
    return [".".join(p[shared:]) for p in parts]


def swapped(held: str, due: str) -> tuple[str, str]:
    """The evidence and the fix."""
    held, due = short(held, due)
    return f"It holds the reference's {held}, not its {due}.", f"Load {due} there. {_RELOAD}"


def misplaced(scene: Scene) -> Iterator[Mistake]:
    steps = [step for step in scene.named("weight") if step.value.size > 1]
    used = set(map(_name, steps))
    for step in steps:
        for _, theirs in scene.weights:
            if theirs and theirs.name not in used and theirs.size == step.value.size:
                changes = {step: theirs.read().reshape(step.shape)}
                yield Mistake("weight-swapped", *swapped(theirs.name, _name(step)), changes)
                changes |= _rest_of(theirs.name, step, steps, scene)
                yield Mistake("weight-swapped", *swapped(theirs.name, _name(step)), changes)
    for first, second in combinations(steps, 2):
        if first.shape == second.shape:
            names = short(_name(first), _name(second))
            evidence = "It has the reference's {} and {} in each other's places.".format(*names)
            changes = {first: second.value, second: first.value}
            yield Mistake("weight-swapped", evidence, f"Exchange them. {_RELOAD}", changes)


def _rest_of(held: str, step: Step, steps: list[Step], scene: Scene) -> dict[Step, Array]:
    """The other weights of the module that this one came from, in place of their like."""
    source, due = held.rpartition(".")[0], _name(step).rpartition(".")[0]
    return {
        other: theirs.read()
        for other in steps
        for _, theirs in scene.weights
        if theirs and theirs.shape == other.shape
        if theirs.name == source + _name(other).removeprefix(due)
    }


def transposed(scene: Scene) -> Iterator[Mistake]:
    matrices = [step for step in scene.named("weight") if step.value.ndim > 1]
    together: dict[str, dict[Step, Array]] = {}
    for step in matrices:
        for how, array in _turned(step.value):
            together.setdefault(how, {})[step] = array
            if how == _KERNEL_TRANSPOSED and _is_held_as_it_is(step, scene):
                evidence = "It gives a convolution the image with its height and width exchanged."
                fix = (
                    "Check the reshape or permutation before it: (batch, channels, height, width)."
                )
                yield Mistake("layout", evidence, fix, {step: array})
            yield _transposition(how, {step: array})
        for ours, twin in scene.weights:
            if twin and twin.name == _name(step) and len(ours.shape) == 2 < len(step.shape):
                held = (ours.read(), ours.read().T) if ours.size == twin.size else ()
                yield from (
                    _transposition("transposed", {step: a.reshape(step.shape)}) for a in held
                )
    yield from (_transposition(how, all_) for how, all_ in together.items() if len(all_) > 1)


def _is_held_as_it_is(step: Step, scene: Scene) -> bool:
    held = (ours for ours, twin in scene.weights if twin and twin.name == _name(step))
    return any(np.array_equal(ours.read(), step.value) for ours in held)


def _transposition(how: str, changes: dict[Step, Array]) -> Mistake:
    names = " and ".join(short(*map(_name, changes)))
    fix = "Load its transpose. nn.Dense and Linear hold (out, in); GPT-2's Conv1D, (in, out)."
    if next(iter(changes)).value.ndim > 2 and how != "transposed":
        fix = (
            "Load it in the reference's order. Both frameworks hold a kernel as (out, in, height, "
            "width), and a transposed convolution's as (in, out, height, width)."
        )
    return Mistake("weight-transposed", f"It holds the reference's {names} {how}.", fix, changes)


def _turned(weight: Array) -> Iterator[tuple[str, Array]]:
    shape = weight.shape
    if weight.ndim == 2:
        if shape[0] == shape[1]:
            yield "transposed", weight.T
        else:
            yield "reshaped, where it had to be transposed", weight.reshape(shape[::-1]).T
            yield "transposed, then reshaped back", weight.T.reshape(shape)
            yield from _turned_parts(weight)
        return
    yield "with its first two axes exchanged", weight.swapaxes(0, 1).reshape(shape)
    if max(shape[2:]) > 1:
        yield _KERNEL_TRANSPOSED, weight.swapaxes(-1, -2).reshape(shape)
        yield "with its kernel mirrored", np.flip(weight, tuple(range(2, weight.ndim)))
        yield "with its channels last", np.moveaxis(weight, 1, -1).reshape(shape)


def _turned_parts(weight: Array) -> Iterator[tuple[str, Array]]:
    """A fused weight is several square ones."""
    axis, (parts, rest) = int(np.argmax(weight.shape)), divmod(max(weight.shape), min(weight.shape))
    if not rest and parts <= 3:
        squares = np.split(weight, parts, axis)
        for turned in (range(parts), *zip(range(parts))):
            arrays = [square.T if n in turned else square for n, square in enumerate(squares)]
            which = "each part" if len(turned) > 1 else f"part {turned[0] + 1} of {parts}"
            yield f"with {which} transposed", np.concatenate(arrays, axis)


def statistics(scene: Scene) -> Iterator[Mistake]:
    """Buffers need no counterpart, so only their use shows that they were not loaded."""
    steps = [s for s in scene.named("weight") if s.value.ndim == 1 and "weights" not in s.origin]
    steps = [s for s in steps if any(user.is_data for user in scene.users[s])]
    lone = [ours for ours, twin in scene.weights if not twin and not ours.required]
    for count in (1, 2):
        for some, held in product(combinations(steps, count), permutations(lone, count)):
            if all(step.shape == ours.shape for step, ours in zip(some, held, strict=True)):
                names = " and ".join(ours.name.rpartition(".")[2] for ours in held)
                changes = {step: ours.read() for step, ours in zip(some, held, strict=True)}
                evidence = f"The reference's numbers are not in its {names}."
                yield Mistake(
                    "weight-not-loaded", evidence, f"Load the buffers too. {_RELOAD}", changes
                )


def crossed(scene: Scene) -> Iterator[Mistake]:
    """Two projections' results, each used as the other."""
    results = [
        step
        for step in scene.named("known", "linear")
        if step.module and step.module.weights and step is not scene.target
        if "mixed" in step.origin and any(len(w.shape) > 1 for w in step.module.weights)
    ]
    for first, second in combinations(results, 2):
        if first.shape == second.shape and first.value.ndim and first.module and second.module:
            one, other = first.module.name, second.module.name
            fix = "Load each weight where its result is used, or use each where it was loaded."
            both = np.stack([first.value, second.value], -2)
            if not scene.shared(attentions):
                evidence = f"It takes {one} and {other} from a fused projection in another order."
                halved = both.swapaxes(-1, -2).reshape(both.shape)
                alternate = both.reshape(*first.shape, 2).swapaxes(-1, -2)
                for x in (halved, alternate):
                    arrays = {first: x[..., 0, :], second: x[..., 1, :]}
                    yield Mistake("weight-swapped", evidence, "Split it as it was loaded.", arrays)
            for evidence, changes in (
                (f"{one} as {other}, and {other} as {one}", {first: second, second: first}),
                (f"{one} in place of {other} too", {second: first}),
                (f"{other} in place of {one} too", {first: second}),
            ):
                arrays = {step: source.value for step, source in changes.items()}
                yield Mistake("weight-swapped", f"It uses the reference's {evidence}.", fix, arrays)


def halves(scene: Scene) -> Iterator[Mistake]:
    """One projection for a gate and what it lets through."""
    for step in scene.steps:
        users = scene.users[step]
        is_cut = [u.name in _CUTS and 2 * u.value.size == step.value.size for u in users]
        if not step.is_data or not is_cut or not all(is_cut) or scene.shared(attentions):
            continue
        axis = next(a for a, n in enumerate(users[0].shape) if n != step.shape[a])
        places = np.arange(step.shape[axis])
        for how, order in (
            ("takes each half for the other", np.roll(places, len(places) // 2)),
            ("takes every second channel, not a half", np.r_[places[::2], places[1::2]]),
            ("takes a half, not every second channel", places.reshape(2, -1).T.ravel()),
        ):
            evidence, fix = f"Of the fused projection, it {how}.", "Split it as it was loaded."
            yield Mistake("weight-swapped", evidence, fix, {step: step.value.take(order, axis)})
