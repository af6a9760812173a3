"""Read from the reference how it turns queries and keys, however its code does that."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from parity.diagnosis.mistakes.attention import Attention, attentions
from parity.diagnosis.mistakes.common import close, is_float, is_positional, like
from parity.diagnosis.scene import Scene
from parity.records import Array
from parity.steps import Changes

STYLES = {"halves": "channel i with i + width / 2", "pairs": "channel 2i with 2i + 1"}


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
    channels: Array | None = None
    """A head's, with the turned ones first and as their projection gave them, if not so already."""

    def __call__(self, x: Array) -> Array:
        if self.channels is None or len(self.channels) != x.shape[-1]:
            return self._turned(x)
        return self._turned(x[..., self.channels])[..., np.argsort(self.channels)]

    def _turned(self, x: Array) -> Array:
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
    start, full = int(moved[0]), before.shape[-1]
    for width in dict.fromkeys(((int(moved[-1]) - start + 2) // 2 * 2, (full - start) // 2 * 2)):
        channels = np.roll(np.arange(full), -start)
        if _is_dealt(scene, attention, still, channels[:width]):
            channels[:width] = channels[:width].reshape(2, -1).T.ravel()
        is_plain = (channels == np.arange(full)).all()
        for style in STYLES:
            first, second = (channels[side] for side in _sides(style, width))
            old, new = (
                x[..., first] + 1j * x[..., second].astype(np.float64) for x in (before, after)
            )
            change = (new * old.conj()).sum(1, keepdims=True)
            gain = float(np.abs(change).sum() / (np.abs(old) ** 2).sum())
            turn = Turn(np.angle(change), gain, style, channels=None if is_plain else channels)
            if close(turn(before), after, 1e-4):
                return Rotation(attention, plain, turn)
    return None


def _is_dealt(scene: Scene, attention: Attention, still: Changes, turned: Array) -> bool:
    """Whether the reference deals neighbouring channels out into halves as it turns them."""
    query = attention.parts["query"]
    sources = (s for s in query.upstream() if s.name in ("known", "input", "linear") and s.is_data)
    numbered = {s: like(np.arange(s.shape[-1]), s) for s in sources if is_float(s) and s.shape}
    places = attention.part("query", scene.under({**still, **numbered}, query))[0, 0, 0, turned]
    dealt = np.arange(len(turned)).reshape(-1, 2).T.ravel()
    return len(turned) > 2 and np.array_equal(places.argsort().argsort(), dealt)
