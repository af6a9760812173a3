"""What the reference does for a comparison on several ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from parity.frameworks.adapter import Arguments, invoke
from parity.frameworks.torch_side import TorchAdapter
from parity.records import Array


def gradients(
    reference: TorchAdapter, arguments: Arguments, loss: Callable[[Any], Any]
) -> dict[str, Array]:
    """By the name of each entry, with zeros where none arrives. The model keeps its own."""
    trained = {entry: tensor for entry, tensor in reference.entries.items() if entry.trainable}

    def work() -> Any:
        with torch.enable_grad():
            total = loss(invoke(reference.model, arguments))
            return torch.autograd.grad(total, list(trained.values()), allow_unused=True)

    found = dict(zip(trained, reference.perform(work, what="the loss"), strict=True))
    return {
        entry.name: np.zeros(entry.shape, np.float32) if g is None else reference.to_numpy(g)
        for entry in reference.entries
        for g in [found.get(entry)]
    }


def substitute(reference: TorchAdapter, tensor: Any, array: Array, shared: bool) -> Any:
    """A tensor of these numbers. If ``shared``, the caller's own variable gets them too."""
    new = reference.from_numpy(array, reference.dtype_of(tensor))
    if shared and 0 not in tensor.stride() and not reference.weight_in(tensor):
        return tensor.copy_(new)
    return new
