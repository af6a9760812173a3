"""How channels are dealt out to heads, and gathered again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import permutations

import numpy as np

from parity.diagnosis.mistakes.attention import Attention, attentions
from parity.diagnosis.mistakes.maskings import maskings
from parity.diagnosis.mistakes.rotations import rotations
from parity.diagnosis.mistakes.scores import scale_of
from parity.diagnosis.scene import Mistake, Scene
from parity.formulas import softmax
from parity.records import Array
from parity.steps import Changes

_SPLIT = "Split with x.reshape(batch, length, heads, width).transpose(0, 2, 1, 3)."
_MERGE = "Merge with x.transpose(0, 2, 1, 3).reshape(batch, length, heads * width)."
_NAMES = ("query", "key", "value")


def _merged(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)


def _split(x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def _width_first(x: Array) -> Array:
    batch, heads, length, width = x.shape
    return _merged(x).reshape(batch, length, width, heads).transpose(0, 3, 1, 2)


_SPLITS: dict[str, Callable[[Array], Array]] = {
    "by a reshape alone, without the transposition": lambda x: _merged(x).reshape(x.shape),
    "as (width, heads), not (heads, width)": _width_first,
}
_MERGES: dict[str, Callable[[Array], Array]] = {
    "by a reshape alone, without the transposition": lambda x: _split(
        x.reshape(len(x), x.shape[2], -1), x.shape[1]
    ),
    "as (width, heads), not (heads, width)": lambda x: _split(
        x.transpose(0, 2, 3, 1).reshape(len(x), x.shape[2], -1), x.shape[1]
    ),
}


class _Heads:
    """Query, key and value as the projections gave them: not repeated, turned or scaled."""

    def __init__(self, scene: Scene, attention: Attention) -> None:
        self.attention = attention
        self._rotation = next(
            (r for r in scene.shared(rotations) if r.attention is attention), None
        )
        whole = {name: attention.part(name) for name in attention.parts}
        whole |= self._rotation.plain if self._rotation else {}
        self.repeats = {name: _repeats(x) for name, x in whole.items()}
        self.parts = {n: x[:, :: self.repeats[n]] / self._factor(n) for n, x in whole.items()}

    def changed(self, parts: dict[str, Array], tiled: bool = False) -> Changes:
        arrays = {}
        for name, x in parts.items():
            repeats = self.repeats[name]
            x = np.tile(x, (1, repeats, 1, 1)) if tiled else np.repeat(x, repeats, 1)
            x = self._rotation.turn(x) if self._rotation and name != "value" else x
            arrays[name] = x * self._factor(name)
        return self.attention.changed(**arrays)

    def _factor(self, name: str) -> np.float32:
        return np.float32(self.attention.factor(name))


def _repeats(x: Array) -> int:
    same = [np.array_equal(x[:, 0], x[:, head]) for head in range(x.shape[1])]
    count = same.index(False) if False in same else len(same)
    return count if len(same) % count == 0 else 1


def _heads(scene: Scene) -> list[_Heads]:
    return [_Heads(scene, attention) for attention in scene.shared(attentions) if attention.parts]


def splitting(scene: Scene) -> Iterator[Mistake]:
    for heads in scene.shared(_heads):
        parts, mixing = heads.parts, heads.attention.mixing

        def merged(changes: Changes, how: str, at: Attention = heads.attention) -> Changes:
            assert at.mixing
            context = at.by_head(scene.under(changes, at.mixing))
            return {at.mixing: _MERGES[how](context).reshape(at.mixing.shape)}

        for how in _MERGES if mixing else ():
            yield Mistake("head-layout", f"It merges the heads {how}.", _MERGE, merged({}, how))
        for how, split in _SPLITS.items():
            changes = heads.changed({name: split(x) for name, x in parts.items()})
            yield Mistake("head-layout", f"It splits the heads {how}.", _SPLIT, changes)
            if mixing:
                evidence = f"It splits and merges the heads {how}."
                yield Mistake("head-layout", evidence, f"{_SPLIT} {_MERGE}", merged(changes, how))
            for names in (*zip(parts), ("key", "value"), ("query", "key")):
                if set(names) < set(parts):
                    evidence = f"It splits the {' and '.join(names)} into heads {how}."
                    changes = heads.changed({name: split(parts[name]) for name in names})
                    yield Mistake("head-layout", evidence, _SPLIT, changes)
        if "key" in parts:
            key = heads.attention.parts["key"]
            changes = {key: heads.attention.part("key").reshape(key.shape)}
            evidence = "It reshapes the key, where the reference transposes it."
            yield Mistake("head-layout", evidence, "Use key.swapaxes(-1, -2).", changes)


def groups(scene: Scene) -> Iterator[Mistake]:
    fix = "Repeat each head in place, with ops.repeat_interleave(x, groups, 1), not ops.tile."
    for heads in scene.shared(_heads):
        shared = [name for name, repeats in heads.repeats.items() if repeats > 1]
        for names in dict.fromkeys((tuple(shared), *zip(shared))) if shared else ():
            evidence = (
                f"It tiles the {' and '.join(names)} heads (0, 1, 0, 1); the reference repeats "
                "each in place (0, 0, 1, 1)."
            )
            changes = heads.changed({name: heads.parts[name] for name in names}, tiled=True)
            yield Mistake("head-layout", evidence, fix, changes)


def fusion(scene: Scene) -> Iterator[Mistake]:
    """One projection for all three, read in another order than it was written."""
    for heads in scene.shared(_heads):
        parts = heads.parts
        if len(parts) < 3 or len({x.shape[2] for x in parts.values()}) > 1:
            continue
        counts = [parts[name].shape[1] for name in _NAMES]
        flat = [_merged(parts[name]) for name in _NAMES]
        edges = np.cumsum([x.shape[-1] for x in flat])[:-1]

        def dealt(arrays: list[Array], counts: list[int] = counts) -> dict[str, Array]:
            merged = (x.reshape(*x.shape[:2], -1) for x in arrays)
            return dict(zip(_NAMES, map(_split, merged, counts), strict=True))

        by_group = (*flat[0].shape[:2], counts[1], -1)
        stacked = np.concatenate(flat, -1)
        grouped = np.concatenate([x.reshape(by_group) for x in flat], -1).reshape(stacked.shape)
        orders = ("head by head (q, k, v, q, k, v)", "end to end (all of q, then k, then v)")
        for (ours, theirs), arrays in (
            (orders, np.split(stacked.reshape(by_group), edges // counts[1], -1)),
            (orders[::-1], np.split(grouped, edges, -1)),
        ):
            evidence = f"It reads the fused projection {ours}; its weights lie {theirs}."
            fix = f"Split it {theirs}, or reorder its rows when loading."
            yield Mistake("head-layout", evidence, fix, heads.changed(dealt(arrays)))


def roles(scene: Scene) -> Iterator[Mistake]:
    fix = "Load the three, take them apart and pass them on in one order: query, key, value."
    for heads in scene.shared(_heads):
        attention, parts = heads.attention, heads.parts
        for order in list(permutations(parts))[1:]:
            wrong = {due: ours for due, ours in zip(parts, order, strict=True) if due != ours}
            if all(parts[due].shape == parts[ours].shape for due, ours in wrong.items()):
                uses = " and ".join(f"{ours} as its {due}" for due, ours in wrong.items())
                for changes in (  # before the rotation, and after it
                    heads.changed({due: parts[ours] for due, ours in wrong.items()}),
                    attention.changed(**{due: attention.part(ours) for due, ours in wrong.items()}),
                ):
                    evidence = f"It uses the reference's {uses}."
                    yield Mistake("weight-swapped", evidence, fix, changes)


def _head_counts(scene: Scene, heads: int, width: int, scores: int) -> list[int]:
    """Others that the port may have. Its softmax tells, given the ``scores`` of one head."""
    near = (n for n in range(1, 4 * heads + 1) if 4 * n >= heads)
    counts = {taken.size // scores for taken in scene.scores} or {1, width, *near}
    return sorted(n for n in counts - {0, heads} if heads * width % n == 0)


def count(scene: Scene) -> Iterator[Mistake]:
    for masking in scene.shared(maskings):
        attention = masking.attention
        if not attention.mixing or not attention.products:
            continue
        parts = [attention.part(name) for name in _NAMES]
        heads, width = parts[0].shape[1], parts[0].shape[3]
        scale = scale_of(scene, attention) / attention.factor("query") / attention.factor("key")
        if any(x.shape[1::2] != (heads, width) for x in parts):
            continue

        def attended(three: list[Array], scale: float, term: Array | float) -> Array:
            scores = three[0] @ three[1].swapaxes(2, 3) * np.float32(scale) + term
            return np.asarray(softmax(scores, -1) @ three[2], np.float32)

        term = masking.blocked[:, :1] * np.float32(-1e9)
        for other in _head_counts(scene, heads, width, masking.blocked.size // heads):
            three = [_split(_merged(x), other) for x in parts]
            evidence = f"It has {other} heads; the reference has {heads}."
            for ours in (scale * (other / heads) ** 0.5, scale):
                context = _split(_merged(attended(three, ours, term)), heads)
                changes = {attention.mixing: context.reshape(attention.mixing.shape)}
                yield Mistake("head-layout", evidence, f"Use {heads} heads of {width}.", changes)
        if parts[0].shape == parts[1].shape and not masking.blocked.any():
            context = attended([x.swapaxes(0, 2) for x in parts], scale, 0.0).swapaxes(0, 2)
            evidence = "It attends across the samples of the batch, not along the sequence."
            fix = "Check batch_first: nn.MultiheadAttention expects the sequence first by default."
            changes = {attention.mixing: context.reshape(attention.mixing.shape)}
            yield Mistake("axis", evidence, fix, changes)
