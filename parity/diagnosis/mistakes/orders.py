"""Axes and parts that are taken in another order."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations, pairwise, permutations

import numpy as np

from parity.diagnosis.mistakes.attention import attentions, outside
from parity.diagnosis.mistakes.common import close, is_float, last
from parity.diagnosis.scene import Mistake, Scene
from parity.steps import Step

_CUTS = ("split", "split_with_sizes", "chunk", "slice")
_MOST_PARTS = 6


def transposition(scene: Scene) -> Iterator[Mistake]:
    steps = (s for s in scene.shared(outside) if s.name in ("transpose", "permute") and s.is_data)
    for step in last(steps):
        source = step.operands[0].value
        evidence = (
            f"It does not transpose {source.shape} to {step.shape}, as the reference does: the "
            "numbers stay in their order."
        )
        fix = "Transpose there. A reshape transposes nothing."
        yield Mistake("layout", evidence, fix, {step: source.reshape(step.shape)})


def _edges(cut: Step) -> set[int]:
    """Where it divides its axis, with both ends."""
    given = cut.arguments
    length = cut.operands[0].shape[given["dim"]]
    if cut.name == "slice":
        *ends, stride = slice(given["start"], given["end"], given["step"]).indices(length)
        return {0, *ends, length} if stride == 1 else set()
    sizes = given.get("split_sizes") or given.get("split_size") or -(-length // given["chunks"])
    inner = range(0, length, sizes) if isinstance(sizes, int) else np.cumsum(sizes).tolist()
    return {0, *inner, length}


def _orders(count: int) -> list[tuple[int, ...]]:
    """All others of a few parts. Of more, the reverse and each exchange of two."""
    own = range(count)
    if count <= 3:
        return list(permutations(own))[1:]
    exchanged = (tuple({a: b, b: a}.get(n, n) for n in own) for a, b in combinations(own, 2))
    return [tuple(reversed(own)), *exchanged]


def parts(scene: Scene) -> Iterator[Mistake]:
    """A tensor is cut up, and the port expects its parts in another order."""
    cuts: dict[tuple[Step, int], list[Step]] = {}
    for cut in scene.named(*_CUTS):
        if cut.is_data and is_float(cut) and len(_edges(cut)) > 2:
            cuts.setdefault((cut.operands[0], cut.arguments["dim"] % cut.value.ndim), []).append(
                cut
            )
    cause = "head-layout" if any(a.is_certain for a in scene.shared(attentions)) else "layout"
    for source, axis in last(cuts):
        edges = sorted(set().union(*map(_edges, cuts[source, axis])))
        sizes = [end - start for start, end in pairwise(edges)]
        for order in _orders(len(sizes)) if len(sizes) <= _MOST_PARTS else ():
            starts = dict(zip(order, np.cumsum([0, *(sizes[n] for n in order)]), strict=False))
            places = np.concatenate([starts[n] + np.arange(size) for n, size in enumerate(sizes)])
            taken = {source: source.value.take(places, axis)}
            evidence = (
                f"The reference cuts an axis of {edges[-1]} into parts of {sizes}. It takes them "
                f"to lie in the order {[n + 1 for n in order]}."
            )
            changes = {cut: cut.again(taken) for cut in cuts[source, axis]}
            yield Mistake(cause, evidence, f"Cut it into {sizes}, in that order.", changes)


def rearranged(scene: Scene) -> Iterator[Mistake]:
    """The right numbers in some other order."""
    ours, theirs = scene.port, scene.target.value
    if ours.shape != theirs.shape or ours.size < 16 or not scene.target.is_data:
        return
    if close(np.sort(ours, None), np.sort(theirs, None), scene.tolerance):
        has_heads = bool(scene.shared(attentions)) or scene.target.name in ("transpose", "permute")
        cause = "head-layout" if has_heads and not scene.named("conv2d") else "layout"
        evidence = "It has the reference's numbers in another order."
        fix = "Check the order of axes and of joined parts. A reshape transposes nothing."
        yield Mistake(cause, evidence, fix, {scene.target: ours})
