"""Give a rank its part of the weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from parity.errors import CheckpointError, suggest
from parity.records import Array, Entry
from parity.wording import some


def fitted(
    entries: Iterable[Entry], state: Mapping[str, Any], rank: int, ranks: int
) -> dict[Entry, Array]:
    """By name. An array that is too long on one axis is cut into parts, in rank order."""
    arrays, unfilled = {}, []
    for entry in entries:
        name = next((name for name in (entry.name, *entry.aliases) if name in state), None)
        if name is None:
            unfilled += [entry.name] * entry.trainable
            continue
        given = state[name]
        whole = np.asarray(given.asnumpy() if hasattr(given, "asnumpy") else given)
        arrays[entry] = _cut(whole, entry, rank, ranks)
    if unfilled:
        raise CheckpointError(
            f"There are no weights named {some(unfilled)}.{suggest(unfilled[0], state)} Give "
            "weights=, a function from the whole model's weights, the rank and the number of "
            "ranks to a dict under this cell's names."
        )
    return arrays


def _cut(whole: Array, entry: Entry, rank: int, ranks: int) -> Array:
    if whole.shape == entry.shape:
        return whole
    for axis in range(whole.ndim):
        part = np.array_split(whole, ranks, axis)[rank]
        if part.shape == entry.shape:
            return part
    raise CheckpointError(
        f"{entry.name} has the shape {entry.shape}, which is neither its weight's {whole.shape} "
        f"nor one of {ranks} parts of that. Correct the cell, or cut that weight in weights=."
    )
