"""Which positions the attention mask hides, and what the masks inside a model say of them."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Literal

import numpy as np

from parity.errors import UsageError
from parity.records import Array, Shape

MaskKind = Literal["carries", "blind", "inverted"]
"""What a mask says of the padding: it hides it, it does not, or it hides real tokens."""

_BLOCKING = -100.0
"""Added to an attention score, this much leaves nothing after the softmax."""

_KEEPS = re.compile(r"(^|\.)((decoder|encoder)_)?attention_mask$")
_TARGET = re.compile(r"(^|\.)(decoder|dec|tgt|trg|target)(?![a-z])")
_HIDES = re.compile(r"key_padding_mask$")
_EITHER = re.compile(
    r"(^|\.)((src|tgt|source|target|input|token|key|seq)_)?"
    r"((att|attn|attention|pad|padding|keep|valid)_?)?(masks?|keep|valid|pad|padding|is_pad)$"
)


def is_mask(array: Array) -> bool:
    """Whether it holds only flags, or only zeros and values that block attention."""
    if array.dtype == bool:
        return True
    if array.dtype.kind == "c" or not array.size:
        return False
    first = array.item(0)
    if not (first in (0, 1) or first <= _BLOCKING):
        return False
    return _two_valued(array.flat[:256]) and _two_valued(array)


def _two_valued(array: Array) -> bool:
    zero = array == 0
    return bool((zero | (array == 1)).all() or (zero | (array <= _BLOCKING)).all())


class Padding:
    """The hidden positions of the inputs: one (batch, length) array for each sequence length."""

    def __init__(self, inputs: Mapping[str, Array], channels: Collection[int]) -> None:
        self._channels = channels
        self._by_shape: dict[Shape, Array | None] = {}
        self.masks: dict[Shape, Array] = {}
        found = {
            name: hidden
            for name, array in inputs.items()
            if (hidden := hidden_by(name, array)) is not None
        }
        # Source and target of one length cannot be told apart: hide only what both hide.
        if not any(map(_TARGET.search, found)):
            for name in filter(_TARGET.search, inputs):
                found[name] = np.zeros(inputs[name].shape[:2], bool)
                found[f"{name}, sequence first"] = found[name].T
        for hidden in found.values():
            self.masks[hidden.shape] = hidden & self.masks.get(hidden.shape, True)
        self.masks = {shape: hidden for shape, hidden in self.masks.items() if hidden.any()}

    def hidden(self, shape: Shape, floating: bool = True) -> Array | None:
        """The hidden elements of a tensor of this shape, broadcastable to it."""
        if not floating:
            return self.masks.get(shape)
        if shape not in self._by_shape:
            found = (self._spread(mask, shape) for mask in self.masks.values())
            self._by_shape[shape] = next((mask for mask in found if mask is not None), None)
        return self._by_shape[shape]

    def _spread(self, mask: Array, shape: Shape) -> Array | None:
        batch, length = mask.shape
        rank = len(shape)
        if rank >= 2 and shape[0] == batch:
            # The last axis is the sequence's only if it cannot be taken for channels.
            axes = range(1, rank - 1 if length in self._channels else rank)
            for axis in axes:
                if shape[axis] == length:
                    return np.expand_dims(mask, [a for a in range(1, rank) if a != axis])
        if rank >= 3 and shape[:2] == (length, batch):
            return np.expand_dims(mask.T, list(range(2, rank)))
        if rank == 2 and shape[0] == batch * length:
            return mask.reshape(-1, 1)
        return None

    def read(self, mask: Array) -> MaskKind:
        """What a mask inside the port, with keys on its last axis, says of the padding."""
        for hidden in self.masks.values():
            batch, length = hidden.shape
            if mask.ndim < 2 or mask.shape[-1] != length or mask.shape[0] % batch:
                continue
            rows = mask.reshape(batch, -1, length)
            additive = mask.dtype != bool and rows.min() < 0
            for blocked in [rows < 0] if additive else [rows == 0, rows != 0]:
                if mask.ndim > 2 and mask.shape[-2] == length:  # hidden queries may see anything
                    blocked = blocked | np.tile(hidden, rows.shape[1] // length)[..., None]
                unseen = blocked.all(1)
                if additive and (unseen & ~hidden).any():
                    return "inverted"
                if (unseen == hidden).all():
                    return "carries"
        return "blind"


def is_guessed(name: str) -> bool:
    """Whether a mask of this name is taken for padding by its looks alone."""
    return not (_KEEPS.search(name) or _HIDES.search(name) or "pad" in name)


def hidden_by(name: str, array: Array) -> Array | None:
    if array.ndim != 2 or not is_mask(array):
        return None
    hidden: Array
    if _KEEPS.search(name):
        hidden = array < 0 if array.min() < 0 else array == 0
    elif _HIDES.search(name):
        hidden = array != 0
    elif _EITHER.search(name):
        # The name does not tell the polarity. The longest row, which has no padding, does.
        full = array[(array == array[:, :1]).all(1), 0]
        if not full.size or full.min() != full.max():
            return None
        hidden = array != full[0]
        if (np.diff(hidden, axis=1).sum(1) > 1).any() or _is_triangle(hidden):
            return None
    else:
        return None
    if hidden.all():
        raise UsageError(
            f"Input {name!r} hides every position, so nothing could be judged. Check its polarity."
        )
    return hidden


def _is_triangle(hidden: Array) -> bool:
    """A causal mask, which hides no position as a whole."""
    rows, columns = hidden.shape
    return rows == columns > 2 and np.array_equal(hidden, ~np.tri(rows, dtype=bool))
