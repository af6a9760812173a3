"""Inputs of any batch size, length and padding, made after the pattern of the declared ones."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np

from parity.capture.masks import hidden_by, is_mask
from parity.fuzzing import space as names
from parity.fuzzing.space import Axis, Space, Values
from parity.harness.samples import IGNORED
from parity.records import Array

PADDINGS = ("none", "right", "left", "ragged")

_BATCHES = (1, 2, 3, 4, 5)
_SIDES = (4, 5, 7, 8, 11, 16, 17)
_LONGEST = 1024
_USUAL = 24
_TARGET = re.compile(r"(^|\.)(decoder|dec|tgt|trg|target)(?![a-z])")
_POSITIONS = re.compile(r"(^|[._])pos(ition)?s?(_ids)?$")
_SOUND = re.compile(r"input_values$|wav|audio|speech|sound")
_COUNTS = re.compile(r"len(gth)?s?$")


class Layout:
    """Which axis of each declared input is the batch, a length or a side of an image."""

    def __init__(self, arrays: dict[str, Array], sized_image: bool) -> None:
        data = {n: a for n, a in arrays.items() if a.ndim and not _is_flags(n, a)}
        self.sizes: dict[str, int] = {}
        for name, array in data.items():
            self.sizes.setdefault(names.BATCH, len(array))
            if len(array) != self.sizes[names.BATCH] and array.ndim < 3:
                continue
            if _is_sound(name, array):
                self.sizes.setdefault(names.SAMPLES, array.shape[-1])
            elif array.ndim == (3 if array.dtype.kind == "f" else 2) and name != "labels":
                is_second = self.sizes.get(names.LENGTH, array.shape[1]) != array.shape[1]
                is_target = names.LENGTH in self.sizes and (is_second or _TARGET.search(name))
                role = names.TARGET_LENGTH if is_target else names.LENGTH
                self.sizes.setdefault(role, array.shape[1])
            elif array.ndim == 4 and not sized_image:
                self.sizes |= {names.HEIGHT: array.shape[2], names.WIDTH: array.shape[3]}
        self.roles = {name: self._roles(name, array) for name, array in arrays.items()}
        self.masks: dict[str, tuple[Any, Any]] = {}
        """For each padding mask, what it holds at a real position and at a hidden one."""
        for name, array in arrays.items():
            is_padding = self.roles[name][:1] == (names.BATCH,) and all(self.roles[name])
            if is_padding and (hidden := hidden_by(name, array)) is not None:
                real = array[~hidden][0]
                self.masks[name] = (real, array[hidden][0] if hidden.any() else not real)

    def _roles(self, name: str, array: Array) -> tuple[str | None, ...]:
        lengths = [names.LENGTH, names.TARGET_LENGTH]
        if _TARGET.search(name) or name == "labels":
            lengths.reverse()
        lengths.append(names.SAMPLES)
        is_data = array.dtype.kind == "f" and not _is_flags(name, array)
        roles: list[str | None] = []
        for axis, size in enumerate(array.shape):
            if array.ndim == 4 and is_data and axis:
                wanted = [[], [names.HEIGHT], [names.WIDTH]][axis - 1]
            elif is_data and 0 < axis == array.ndim - 1:
                wanted = [names.SAMPLES] * _is_sound(name, array)
            elif axis == 0 and not _is_square(array):
                wanted = [names.BATCH, *lengths]
            else:
                wanted = [*lengths, names.BATCH]
            roles.append(next((role for role in wanted if self.sizes.get(role) == size), None))
        return tuple(roles)

    def add_axes(self, space: Space) -> None:
        limit = next(iter(space.meaning("max_position_embeddings")), None)
        scaling = next(iter(space.meaning("rope_scaling")), None)
        windows = space.meaning("sliding_window")

        def edges(values: Values) -> list[Any]:
            bounds = [values[name] for name in (*windows, limit) if name and values[name]]
            return [1, 2, *(n + step for n in bounds for step in (0, 1, 3) if n < _LONGEST)]

        for name, size in self.sizes.items():
            if name == names.BATCH:
                space.add(Axis.size(name, size, _BATCHES))
            elif name in (names.HEIGHT, names.WIDTH):
                space.add(Axis.size(name, size, (*_SIDES, size + 1, size + 2)))
            elif name == names.SAMPLES:
                space.add(Axis.size(name, size, (size * n // 8 + n for n in (1, 2, 3, 6, 9))))
            else:
                most = max(space.axes[limit].options) if limit else max(2 * size, 70)
                lengths = range(1, min(most, _LONGEST) + 4 * bool(scaling) + 1)
                space.add(replace(Axis.size(name, size, lengths), favoured=edges))
                if scaling:
                    space.require(_is_within, name, limit, scaling)
                else:
                    space.require(_is_within, name, limit)
        if self.masks:
            space.add(Axis(names.PADDING, "right", PADDINGS))
        space.add(Axis(names.SEED, 0, range(1024)))

    def make(
        self, arrays: dict[str, Array], values: Values, vocabulary: int | None, pad: int | None
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """The inputs by name, and the hidden positions of each length that has a mask."""
        rng = np.random.default_rng(values[names.SEED])
        hidden: dict[str, Array] = {}
        for role in (str(self.roles[name][1]) for name in self.masks):
            shape = values[names.BATCH], values[role]
            # `compare` cannot tell the masks of two sequences of one length apart.
            alike = [mask for mask in hidden.values() if mask.shape == shape]
            hidden[role] = alike[0] if alike else _padding(values[names.PADDING], *shape, rng)
        made = {}
        for name, array in arrays.items():
            roles = self.roles.get(name, (None,) * array.ndim)
            sizes = [values[r] if r else size for r, size in zip(roles, array.shape, strict=True)]
            unseen = (
                hidden.get(str(roles[1])) if roles[:1] == (names.BATCH,) and roles[1:] else None
            )
            if name in self.masks:
                real, padded = self.masks[name]
                made[name] = np.where(hidden[str(roles[1])], padded, real).astype(array.dtype)
            elif name.endswith("input_ids") and vocabulary and array.ndim == 2:
                made[name] = _tokens(sizes, vocabulary, pad, unseen, rng).astype(array.dtype)
            elif _COUNTS.search(name) and array.dtype.kind == "i" and names.LENGTH in values:
                made[name] = rng.integers(1, values[names.LENGTH] + 1, sizes).astype(array.dtype)
                made[name].flat[0] = values[names.LENGTH]
            else:
                made[name] = _resized(name, array, sizes, rng)
            if name == "labels" and unseen is not None and array.ndim == 2:
                made[name][unseen | np.pad(unseen, ((0, 0), (1, 0)))[:, :-1]] = IGNORED
        return made, hidden

    def is_data(self, name: str, array: Array) -> bool:
        """Whether other numbers may stand in it without changing what the other inputs mean."""
        is_structure = _is_flags(name, array) or _POSITIONS.search(name) or _COUNTS.search(name)
        return name in self.roles and name != "labels" and not is_structure


def usual_lengths(options: list[Any]) -> list[Any]:
    return [n for n in options if n <= _USUAL] or options


def _is_within(length: int, limit: int, scaling: Any = None) -> bool:
    """Dynamic rotary scaling acts only beyond the limit."""
    is_dynamic = isinstance(scaling, dict) and "dynamic" in scaling.values()
    return length <= limit + 16 * is_dynamic


def _is_sound(name: str, array: Array) -> bool:
    is_wave = array.dtype.kind == "f" and array.ndim in (2, 3) and array.shape[-1] > _LONGEST
    return is_wave and bool(_SOUND.search(name))


def _is_flags(name: str, array: Array) -> bool:
    return is_mask(array) and not name.endswith(("ids", "labels")) and array.ndim > 1


def _is_square(array: Array) -> bool:
    """A mask between positions, such as a causal one."""
    if array.ndim != 2 or not len(array) == array.shape[1] > 2 or not is_mask(array):
        return False
    return bool(array[0, 1] != array[1, 0] and (array[1:, 1:] == array[:-1, :-1]).all())


def _padding(kind: str, batch: int, length: int, rng: np.random.Generator) -> Array:
    """Every sample has a real token, and in a batch one of them has no padding."""
    real = rng.integers(1, max(length, 2), batch) if kind != "none" else np.full(batch, length)
    if batch > 1:
        real[rng.integers(batch)] = length
    spare = length - real
    starts = {"left": spare, "ragged": rng.integers(0, spare + 1)}.get(kind, 0 * spare)
    places = np.arange(length) - starts[:, None]
    hidden: Array = (places < 0) | (places >= real[:, None])
    return hidden


def _tokens(
    shape: list[int], count: int, pad: int | None, hidden: Array | None, rng: np.random.Generator
) -> Array:
    """The pad token fills the padding. Among real tokens it occurs too, but not at either end."""
    # Neighbours differ: over two equal tokens, attention shows nothing.
    steps = rng.integers(1, max(count, 2), shape)
    ids: Array = (steps.cumsum(1) + rng.integers(count)) % count
    if pad is not None and 0 <= pad < count:
        hidden = np.zeros(shape, bool) if hidden is None else hidden
        outside = np.pad(hidden, ((0, 0), (1, 1)), constant_values=True)
        ids[(ids == pad) & (outside[:, 2:] | outside[:, :-2])] = (pad + 1) % count
        ids[hidden] = pad
    return ids


def _resized(name: str, array: Array, shape: list[int], rng: np.random.Generator) -> Array:
    """Numbers are drawn from the declared ones, so that they keep their range."""
    if not array.size or not array.ndim:
        return array
    if _POSITIONS.search(name) and array.dtype.kind in "iu":
        counted = array.min() + np.arange(shape[-1], dtype=array.dtype)
        return np.broadcast_to(counted, shape).copy()
    if _is_flags(name, array):
        if array.shape[-1] == array.shape[-2] > 1:
            last = array.shape[-1] - 1
            ahead = np.clip(np.arange(shape[-1]) - np.arange(shape[-2])[:, None], -last, last)
            array = array[..., np.maximum(-ahead, 0), np.maximum(ahead, 0)]
        for axis, size in enumerate(shape):
            array = array.take(range(size), axis, mode="wrap")
        return array
    return rng.choice(array.ravel(), shape)
