"""A MindSpore cell's weights, bit for bit."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np

from parity.conversion.tensors import Inventory, Tensor
from parity.frameworks.mindspore_side import MindSporeAdapter
from parity.records import Array


def inventory(cell: Any) -> Inventory:
    entries = MindSporeAdapter(cell).entries
    return Inventory(
        {e.name: Tensor(e.dtype, e.shape, partial(_bits_of, t)) for e, t in entries.items()},
        frozenset(entry.name for entry in entries if entry.trainable),
        {alias: entry.name for entry in entries for alias in entry.aliases},
        {e.name: str(t.name) for e, t in entries.items() if isinstance(t, ms.Parameter)},
    )


def without_values(cell: Any) -> list[str]:
    """The parameters that were built lazily and have been neither loaded nor initialised."""
    return [entry.name for entry, t in MindSporeAdapter(cell).entries.items() if t.has_init]


def load_plainly(cell: Any, path: Path) -> tuple[list[str], list[str]]:
    """Load a checkpoint as a user would. Returns the names not loaded, and those not used."""
    parameters = ms.load_checkpoint(str(path), format=path.suffix[1:])
    unloaded, unused = ms.load_param_into_net(cell, parameters)
    return unloaded, unused


def _bits_of(tensor: Any) -> Array:
    array: Array = tensor.asnumpy()
    return array.view(np.uint16) if tensor.dtype == ms.bfloat16 else array
