"""The known slips in a mask, as the pairs of query and key that each would block."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from parity.pairing.attention_masks import blocked_by
from parity.records import Array

_POLARITY = "In nn.MultiheadAttention true means hidden; in attention_mask 1 means seen."


@dataclass(frozen=True)
class Pattern:
    """Pairs that are blocked, as (batch, heads or 1, queries, keys), with what is wrong in them."""

    evidence: str
    fix: str
    blocked: Array


def patterns(blocked: Array, padding: Array) -> Iterator[Pattern]:
    """What ``blocked`` turns into under each known slip."""
    queries, keys = blocked.shape[-2:]
    behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    shape = (blocked | padding).all(0, keepdims=True) & ~padding.all(0, keepdims=True)
    is_causal = keys > 1 and bool((blocked | (behind >= 0)).all())
    window = int(behind[~shape.all((0, 1))].max(initial=0)) + 1
    has_window = bool((shape & (behind > 0)).any())
    add_padding = "Build the mask from attention_mask, and pass it to every attention."
    if padding.any() and (not is_causal or has_window):
        evidence = "It lets every query see the padding, which the reference hides."
        yield Pattern(evidence, add_padding, shape)
    if is_causal:
        evidence = "It lets each query see later keys; the reference is causal."
        yield Pattern(evidence, "Add the causal mask to the padding mask.", padding)
        if not has_window:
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
        f"Its mask differs from the reference's in {differs.any(1).sum()} pairs. "
        f"In sample {sample}, it {'hides' if hides else 'shows'} key {key} "
        f"{'from' if hides else 'to'} query {query}."
    )
    return Pattern(evidence, "Build the mask as the reference does.", ours)


def describe_replaced(
    ours: Array, due: Array, paddings: dict[tuple[int, ...], Array]
) -> tuple[str, str]:
    """The evidence and the fix for a mask whose replacement has cured the attentions."""
    first, second = (
        blocked_by(mask).reshape(len(mask) if mask.ndim > 2 else 1, -1, *mask.shape[-2:])
        for mask in (ours, due)
    )
    padding = paddings.get((len(second), second.shape[-1]), second.all((1, 2)))
    found = describe(first, second, padding[:, None, None])
    return found.evidence, found.fix
