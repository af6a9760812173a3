"""Run one of torch's attention kernels."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from parity.attention.kernels import Attend
from parity.frameworks import torch_side
from parity.frameworks.attention_running import Side, Tensors
from parity.frameworks.devices import Device
from parity.frameworks.torch_float32 import exact_float32
from parity.records import Array


class TorchSide(Side):
    version = torch_side.VERSION
    tensor_type = torch.Tensor

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._device = torch_side.find_device(device)
        self.allocator = getattr(torch, self._device.type)
        self.threads = int(torch.get_num_threads())
        self.exact_on = self._device if self.kind == "gpu" else torch.device("cpu")
        """Where float64 is computed. Ascend has none."""

    @contextmanager
    def isolated(self, timed: bool) -> Iterator[None]:
        """Timed, torch has its threads, as MindSpore has its own."""
        with ExitStack() as undo:
            undo.enter_context(exact_float32(self._device.type))
            undo.enter_context(warnings.catch_warnings())
            # Before it refuses a case, SDPA warns once for each of its back ends.
            warnings.filterwarnings("ignore", r"(?s).*sdp_utils")
            if not timed:
                undo.enter_context(torch_side.one_thread())
            if self.kind != "cpu":
                undo.enter_context(self.allocator.device(self._device))
            yield

    def _building(self) -> AbstractContextManager[Any]:
        """Tensors that ``build`` makes land on the device."""
        return self._device  # type: ignore[no-any-return]

    def to_numpy(self, tensor: Any) -> Array:
        return torch_side.to_numpy(tensor)

    def _tensor(self, array: Array, dtype: str) -> Any:
        values = np.ascontiguousarray(array)
        return torch.tensor(values, dtype=getattr(torch, dtype), device=self._device)

    def _pass(self, attend: Attend, tensors: Tensors) -> Callable[[], Tensors]:
        backward = len(tensors) > 3
        inputs = [tensor.requires_grad_(backward) for tensor in tensors[:3]]

        def run() -> Tensors:
            with torch.set_grad_enabled(backward):
                output = attend(*inputs)
            return [output, *(torch.autograd.grad(output, inputs, tensors[3]) if backward else ())]

        return run

    def _wait(self) -> None:
        self.allocator.synchronize(self._device)
