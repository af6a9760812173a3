"""Which keys each query may see, and how firmly the others are kept from it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from parity.diagnosis.mistakes.attention import Attention, attentions
from parity.diagnosis.mistakes.common import close, like, number
from parity.diagnosis.scene import Mistake, Scene
from parity.formulas import softmax
from parity.pairing.attention_masks import _blocked
from parity.records import Array
from parity.steps import Changes, Step, rerun

_SHUT = -100.0
_POLARITY = "In nn.MultiheadAttention true means hidden; in attention_mask 1 means seen."


@dataclass(frozen=True)
class Pattern:
    """Pairs that are blocked, as (batch, heads or 1, queries, keys), with what is wrong in them."""

    evidence: str
    fix: str
    blocked: Array


@dataclass
class Masking:
    attention: Attention
    logits: Step
    unmasked: Array
    blocked: Array
    padding: Array
    """True at padded keys."""

    @property
    def real(self) -> Array:
        """The queries that are no padding."""
        is_square = self.blocked.shape[2] == self.blocked.shape[3]
        return ~self.padding.swapaxes(2, 3) if is_square else np.ones((1, 1, 1, 1), bool)

    @property
    def judged(self) -> Array:
        return self.real & ~self.blocked

    def added(self, term: Array) -> Changes:
        return {self.logits: (self.unmasked + term).astype(np.float32).reshape(self.logits.shape)}


def maskings(scene: Scene) -> list[Masking]:
    found = []
    for attention in scene.shared(attentions):
        if logits := attention.logits:
            unmasked = attention.by_head(_without_masks(scene, logits))
            blocked = ~(attention.by_head(logits.value) - unmasked > _SHUT)
            padding = scene.padding.get((len(blocked), blocked.shape[-1]))
            keys = blocked.all((1, 2)) if padding is None else padding
            found.append(Masking(attention, logits, unmasked, blocked, keys[:, None, None]))
    return found


def _without_masks(scene: Scene, logits: Step) -> Array:
    """The scores, with any position bias, as they would be if nothing were blocked."""
    changes: dict[Step, Array] = {}
    for step in logits.upstream():
        changes = rerun([step], changes)
        array = changes.get(step, step.value)
        if step.name not in ("add", "sub", "masked_fill", "where") or array.dtype.kind != "f":
            continue
        operands = [operand for operand in step.operands if operand.value.dtype.kind == "f"]
        if not operands or not step.origin & {"data", "weights"} or not (array <= _SHUT).any():
            continue
        main = max(operands, key=lambda operand: (operand.is_data, "weights" in operand.origin))
        if step.name in ("masked_fill", "where"):
            changes[step] = like(changes.get(main, main.value), step)
        elif masks := [
            operand for operand in operands if not operand.is_data and operand is not main
        ]:
            mask = changes.get(masks[0], masks[0].value)
            opened = np.where(np.abs(mask) >= -_SHUT, np.float32(0), mask)
            changes[step] = step.again({**changes, masks[0]: opened})
    return changes.get(logits, logits.value)


def patterns(blocked: Array, padding: Array) -> Iterator[Pattern]:
    """What ``blocked`` turns into under each known slip."""
    queries, keys = blocked.shape[-2:]
    behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    shape = (blocked | padding).all(0, keepdims=True) & ~padding.all(0, keepdims=True)
    is_causal = keys > 1 and bool((blocked | (behind >= 0)).all())
    window = int(behind[~shape.all((0, 1))].max(initial=0)) + 1
    has_window = bool((shape & (behind > 0)).any())
    add_padding = "Build the mask from attention_mask, and pass it to every attention."
    if not is_causal or has_window:
        evidence = "It lets every query see the padding, which the reference hides."
        yield Pattern(evidence, add_padding, shape)
    if is_causal:
        evidence = "It lets each query see later keys; the reference is causal."
        yield Pattern(evidence, "Add the causal mask to the padding mask.", padding)
        yield Pattern("Its mask is causal, but hides no padding.", add_padding, shape)
        for shift, what in (
            (1, "keeps each query from itself"),
            (-1, "shows each query the next key"),
        ):
            fix = "Query i sees the keys up to and including i: check the triangle's diagonal."
            yield Pattern(f"Its causal mask {what}.", fix, padding | (behind < shift))
        evidence = "Its causal mask is mirrored: each query sees the later keys."
        yield Pattern(evidence, "Keep the lower triangle.", padding | (behind > 0))
        yield Pattern(evidence, f"Keep the lower triangle. {_POLARITY}", padding | (behind >= 0))
        if queries != keys:
            evidence = "Its causal mask starts at the first key; the reference's ends at the last."
            fix = "Offset the queries by the number of earlier keys."
            yield Pattern(evidence, fix, padding | (behind < keys - queries))
    else:
        evidence = "It masks later keys; the reference is not causal here."
        yield Pattern(evidence, "Leave out the causal mask.", blocked | (behind < keys - queries))
    evidence = "It applies no mask, and the reference does."
    yield Pattern(
        evidence, "Add the mask to the scores before the softmax.", np.zeros_like(padding)
    )
    fix = f"Invert the mask. {_POLARITY}"
    yield Pattern("Its padding mask is inverted: it hides the real tokens.", fix, shape | ~padding)
    yield Pattern("Its mask is inverted: it hides what the reference shows.", fix, ~blocked)
    ahead = (behind < 0) & is_causal
    due = f"the reference's is {window}" if has_window else "the reference has none"
    if has_window:
        evidence = f"It has no sliding window; the reference's is {window}."
        yield Pattern(evidence, f"Hide the keys {window} or more places back.", padding | ahead)
    for width in (window + 1, window - 1) if has_window else range(1, min(keys, 17)):
        fix = (
            f"A query sees {window} keys, itself included." if has_window else "Use no window here."
        )
        evidence = f"Its sliding window is {width}; {due}."
        yield Pattern(evidence, fix, padding | ahead | (np.abs(behind) >= width))
    if queries == keys:
        evidence = "Its padding mask lies along the queries, not the keys."
        yield Pattern(
            evidence, "Expand it as mask[:, None, None, :].", shape | padding.swapaxes(2, 3)
        )
    evidence, fix = (
        "It gives a sample the padding of another.",
        "Repeat each sample's mask for its heads.",
    )
    tiled = np.tile(padding, (blocked.shape[1], 1, 1, 1))
    yield Pattern(evidence, fix, shape | tiled.reshape(*blocked.shape[:2], 1, keys))
    yield Pattern(evidence, "Keep the batch axis of the mask.", shape | padding[:1])


def describe(ours: Array, theirs: Array, padding: Array) -> Pattern:
    """What the port's mask does wrong."""
    is_square = theirs.shape[-1] == theirs.shape[-2]
    judged = ~padding.swapaxes(2, 3) if is_square else np.ones((1, 1, 1, 1), bool)
    for known in patterns(theirs, padding):
        if not ((known.blocked != ours) & judged).any():
            return known
    differs = (ours != theirs) & judged
    sample, _, query, key = place = np.unravel_index(differs.argmax(), differs.shape)
    hides = np.broadcast_to(ours, differs.shape)[place]
    evidence = (
        f"Its mask differs from the reference's in {differs.any(1).sum()} pairs. In sample {sample}, "
        f"it {'hides' if hides else 'shows'} key {key} {'from' if hides else 'to'} query {query}."
    )
    return Pattern(evidence, "Build the mask as the reference does.", ours)


def heard_scores(scene: Scene) -> Iterator[tuple[Masking, Array]]:
    """What the port's softmax took, where it lies as the reference's scores do."""
    for masking in scene.shared(maskings):
        shape = masking.unmasked.shape
        for taken in scene.scores if masking.attention.softmax else ():
            if taken.size == masking.unmasked.size and taken.shape[-1] == shape[-1]:
                yield masking, taken.reshape(shape)


def _heard(scene: Scene) -> Iterator[tuple[Masking, Array, Array, Pattern]]:
    """The port's scores, where they differ from the reference's in the mask alone."""
    for masking, scores in heard_scores(scene):
        ours, is_open = scores - masking.unmasked <= _SHUT, masking.judged
        leaks = masking.blocked & ~ours & masking.real & (softmax(scores, -1) > 1e-3)
        both = is_open & ~ours
        is_same = close(scores[both], masking.unmasked[both], max(10 * scene.limit, 1e-3))
        if is_same and (leaks.any() or (ours & is_open).any()):
            yield masking, scores, ours, describe(ours, masking.blocked, masking.padding)


def overheard(scene: Scene) -> Iterator[Mistake]:
    """The port's own scores show its mask, whatever that is."""
    for masking, scores, ours, found in _heard(scene):
        changes = masking.added(np.where(ours, scores - masking.unmasked, 0))
        yield Mistake("attention-mask", found.evidence, found.fix, changes)


def leaking(scene: Scene) -> Iterator[Mistake]:
    """Such a mask may let in what the port alone holds at padded places, or in an empty row."""
    for *_, found in _heard(scene):
        yield Mistake("attention-mask", found.evidence, found.fix, {scene.target: scene.port})


def pattern(scene: Scene) -> Iterator[Mistake]:
    for masking in scene.shared(maskings):
        tried = [masking.blocked]
        for known in patterns(masking.blocked, masking.padding):
            if any((known.blocked == other).all() for other in tried):
                continue
            tried.append(known.blocked)
            for term in (-1e9, -1e4) if known.blocked.all(-1).any() else (-1e9,):
                changes = masking.added(known.blocked * np.float32(term))
                yield Mistake("attention-mask", known.evidence, known.fix, changes)


def strength(scene: Scene) -> Iterator[Mistake]:
    """The right pairs, too weakly blocked."""
    fix = "Add (1 - mask) * -1e9 to the scores before the softmax, or -1e4 in float16."
    for masking in scene.shared(maskings):
        blocked, padding = masking.blocked, masking.padding
        if not blocked.any():
            continue
        changes = masking.added(-masking.unmasked * blocked)
        yield Mistake("attention-mask", "It multiplies the scores by the mask.", fix, changes)
        if step := masking.attention.softmax:
            spread = step.again(masking.added(np.float32(0)))  # type: ignore[arg-type]
            changes = {step: spread * ~blocked.reshape(step.shape)}
            yield Mistake("attention-mask", "It masks after the softmax.", fix, changes)
        shape = (blocked | padding).all(0, keepdims=True)
        groups = [("hidden keys", blocked, np.zeros_like(shape))]
        if shape.any() and padding.any():
            groups += [("padded keys", padding, shape), ("later keys", shape, padding)]
        for name, weak, firm in groups:

            def added(
                term: float, at: Masking = masking, weak: Array = weak, firm: Array = firm
            ) -> Changes:
                return at.added(weak * np.float32(term) + firm * np.float32(-1e9))

            if not math.isnan(term := scene.fit(added, (-1, 1, -5, -10))):
                evidence = (
                    f"It moves the scores of {name} by {number(term)}, which does not hide them."
                )
                mixed = " Give nn.MultiheadAttention two float masks or two boolean ones."
                yield Mistake("attention-mask", evidence, fix + mixed * (term == 1), added(term))


def describe_replaced(
    ours: Array, due: Array, paddings: dict[tuple[int, ...], Array]
) -> tuple[str, str]:
    """The evidence and the fix for a mask whose replacement has cured the attentions."""
    first, second = (
        _blocked(mask).reshape(len(mask) if mask.ndim > 2 else 1, -1, *mask.shape[-2:])
        for mask in (ours, due)
    )
    padding = paddings.get((len(second), second.shape[-1]), second.all((1, 2)))
    found = describe(first, second, padding[:, None, None])
    return found.evidence, found.fix
