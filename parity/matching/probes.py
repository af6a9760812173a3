"""Random weights and inputs for the search, on which every wrong choice shows.

The reference's own would not do: in a fresh model every norm is 1, every bias 0 and attention all
but uniform, and in a trained one a few channels drown the others.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from parity.capture.inputs import Feed
from parity.matching.names import vector_role
from parity.records import Array, Entry
from parity.trees import Slot

if TYPE_CHECKING:
    from parity.frameworks.torch_side import TorchAdapter

_STEP = 4099
"""Matrices are overlapping windows on one run of noise, this far apart, so they take no memory."""
_PERIOD = 2_000_003
_FEW_KINDS = 8
"""A table this short holds token types or the like, and not words."""


def probe_weights(reference: TorchAdapter) -> dict[Entry, Array]:
    """Values for the parameters and running statistics. Masks and tables keep their own."""
    rng = np.random.default_rng(0)
    frozen = not any(entry.trainable for entry in reference.entries)
    probes, by_scale = {}, defaultdict(list)
    for entry, tensor in reference.entries.items():
        role = vector_role(entry.name)
        learnt = entry.trainable or (frozen and reference.is_parameter(entry))
        if not entry.floating or not (learnt or role in ("mean", "variance")):
            continue
        if sum(length > 1 for length in entry.shape) > 1:
            by_scale[round(math.log(_fan_in(entry, reference), 2))].append(entry)
            continue
        own, noise = reference.to_numpy(tensor), 0.3 * rng.standard_normal(entry.shape)
        positive = role == "variance" or (role not in ("mean", "bias") and (own > 0).mean() > 0.9)
        probes[entry] = np.asarray(np.exp(noise) if positive else noise, np.float32)
    for power, entries in by_scale.items():
        length = max(place * _STEP + entry.size for place, entry in enumerate(entries))
        noise = rng.standard_normal(min(length, _PERIOD), np.float32) * 2 ** (-power / 2)
        run = np.resize(noise, length)
        for place, entry in enumerate(entries):
            probes[entry] = run[place * _STEP :][: entry.size].reshape(entry.shape)
    return probes


def varied(feed: Feed, tables: Mapping[Slot, int]) -> Feed:
    """With random values for dummy inputs, on which attention has nothing to choose between."""
    rng = np.random.default_rng(0)

    def vary(slot: Slot, array: Array) -> Array:
        if tables.get(slot, 0) > _FEW_KINDS:
            return rng.integers(3, tables[slot], array.shape).astype(array.dtype)
        is_states = array.dtype.kind == "f" and array.ndim == 3 and "mask" not in str(slot)
        is_square = is_states and array.shape[1] == array.shape[2]  # perhaps a mask all the same
        is_dummy = is_states and not is_square and not np.ptp(array)
        return rng.standard_normal(array.shape).astype(array.dtype) if is_dummy else array

    return feed.changed(vary)


def _fan_in(entry: Entry, reference: TorchAdapter) -> int:
    lengths = [length for length in entry.shape if length > 1]
    if entry.owners[0].builtin or hasattr(reference.parts[entry.owners[0]], "in_features"):
        return entry.size // lengths[0]
    return min(lengths[-2:]) if len(lengths) < 4 else entry.size // lengths[0]
