"""Run one function of tensors in either framework, from NumPy arrays to NumPy arrays."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mindspore as ms
import numpy as np
import torch

from parity.frameworks import mindspore_side, torch_side
from parity.operators.records import Function
from parity.records import Array


@contextmanager
def isolated() -> Iterator[None]:
    """No backward graph that MindSpore has cached gets in or out, nor does a failed gradient."""
    with mindspore_side.fresh_state():
        pass
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)  # of deprecated calls, which are measured on purpose
    try:
        with mindspore_side.fresh_state("pynative"), torch_side.one_thread(), torch_side.seeded(0):
            yield
    finally:
        logging.disable(silenced)


def rounded(array: Array, dtype: str) -> Array:
    """The nearest numbers that the dtype holds, as float64."""
    if array.dtype.kind != "f":
        return array
    result: Array = torch.tensor(array).to(getattr(torch, dtype)).double().numpy()
    return result


def widened(function: Function, dtype: str) -> Function:
    """The MindSpore function, with casts to that dtype before it and back after it."""

    def run(*tensors: Any) -> Any:
        wide = mindspore_side.dtype_named(dtype)
        own = next(t.dtype for t in tensors if t.is_floating_point())
        return function(*(t.astype(wide) if t.dtype == own else t for t in tensors)).astype(own)

    return run


class TorchCall:
    def __init__(self, function: Function, arrays: Sequence[Array], dtype: str) -> None:
        kinds = {"f": getattr(torch, dtype), "i": torch.int64, "b": torch.bool}
        self._function = function
        self._tensors = [torch.tensor(array, dtype=kinds[array.dtype.kind]) for array in arrays]

    def value(self) -> Array:
        with torch.no_grad():
            return np.array(torch_side.to_numpy(self._function(*self._tensors)), np.float64)

    def gradients(self, positions: Sequence[int], weights: Array) -> list[Array]:
        """Of the output's weighted sum."""
        with torch.enable_grad():
            inputs = [self._tensors[position].requires_grad_() for position in positions]
            total = (self._function(*self._tensors).double() * torch.tensor(weights)).sum()
            gradients = torch.autograd.grad(total, inputs)
        return [np.array(torch_side.to_numpy(gradient), np.float64) for gradient in gradients]


class MindSporeCall:
    def __init__(self, function: Function, arrays: Sequence[Array], dtype: str) -> None:
        def tensor(array: Array) -> Any:
            if array.dtype.kind != "f":
                return ms.Tensor(array)
            return ms.Tensor(array.astype(np.float32)).astype(mindspore_side.dtype_named(dtype))

        self._function = function
        self._tensors = [tensor(array) for array in arrays]

    def value(self) -> Array:
        return np.array(mindspore_side.to_numpy(self._function(*self._tensors)), np.float64)

    def gradients(self, positions: Sequence[int], weights: Array) -> list[Array]:
        factors = ms.Tensor(weights.astype(np.float32))

        def total(*tensors: Any) -> Any:
            return (self._function(*tensors).astype(ms.float32) * factors).sum()

        found = ms.grad(total, tuple(positions))(*self._tensors)
        gradients = found if isinstance(found, tuple) else (found,)
        return [np.array(mindspore_side.to_numpy(gradient), np.float64) for gradient in gradients]
