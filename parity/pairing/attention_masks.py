"""The mask that the port should have built, in the port's own convention."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from parity.precision.formats import FLOAT16_MASK, LARGEST_FLOAT16
from parity.records import Array, Shape, Value


def intended_mask(mask: Array, recorded: Iterable[Value]) -> Array | None:
    """For a (query, key) mask that is not the nearest of the reference's, what that would be.

    A reference that shows no such mask may still be causal, so the triangle is tried then.
    """
    if mask.ndim < 2 or min(mask.shape[-2:]) < 2:
        return None
    masks = (value.load() for value in recorded if value.shape[-2:] == mask.shape[-2:])
    options = [blocked_by(other) for other in masks]
    if not options and mask.shape[-1] == mask.shape[-2]:
        options = [~np.tri(mask.shape[-1], dtype=bool)]
    ours = blocked_by(mask)
    fitting = [_fitted(option, mask.shape) for option in options]
    blocked = min(fitting, key=lambda option: int((option != ours).sum()), default=ours)
    if (blocked == ours).all():
        return None
    if _is_additive(mask):
        fill = mask.min() if -LARGEST_FLOAT16 <= mask.min() <= FLOAT16_MASK else -1e9
        return np.where(blocked, np.where(ours, mask, fill), 0).astype(mask.dtype)
    return np.where(blocked == ours, mask, mask == 0).astype(mask.dtype)


def _is_additive(mask: Array) -> bool:
    return mask.dtype.kind == "f" and mask.max() <= 0


def blocked_by(mask: Array) -> Array:
    """Flags come in either polarity. Most tokens may attend to themselves, which tells it."""
    if _is_additive(mask):
        return mask < 0
    diagonal = np.diagonal(mask, mask.shape[-1] - mask.shape[-2], -2, -1)
    blocked: Array = mask == 0 if diagonal.mean() > 0.5 else mask != 0
    return blocked


def _fitted(blocked: Array, shape: Shape) -> Array:
    """Over axes that the port's mask lacks, such as the batch, keep what all have in common."""
    blocked = blocked.reshape(-1, *blocked.shape[-2:])
    if len(shape) == 2 or shape[0] != len(blocked):
        blocked = blocked.all(0, keepdims=True)
    leading = (len(blocked),) + (1,) * (len(shape) - 3) if len(shape) > 2 else ()
    return np.broadcast_to(blocked.reshape(leading + shape[-2:]), shape)
