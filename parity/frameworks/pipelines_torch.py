"""Batches for torch."""

from typing import Any

import torch

from parity.records import Array


def tensor_of(array: Array) -> Any:
    tensor = torch.tensor(array)
    return tensor.long() if array.dtype.kind == "i" else tensor
