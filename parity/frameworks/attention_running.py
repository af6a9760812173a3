"""Run an attention kernel in either framework, forward or backward, and wait for its device."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import mindspore as ms
import numpy as np
import torch

from parity.attention.cases import AttentionCase
from parity.attention.kernels import Attend, AttentionKernel
from parity.errors import lacking_kernel
from parity.frameworks import compiling, mindspore_side, operator_running, torch_side
from parity.frameworks.devices import Device
from parity.records import Array

Tensors = Sequence[Any]
"""The output and, after a backward pass, the gradients of queries, keys and values."""

_NO_MEMORY = re.compile(
    r"out of memory|can't allocate memory|memory not enough|memory isn't enough"
    r"|(alloc|allocate|malloc) (device )?memory failed",
    re.IGNORECASE,
)
_NO_BACK_END = re.compile(r"No available kernel|No viable backend")


def torch_threads() -> int:
    return int(torch.get_num_threads())


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


def lacking(error: Exception) -> str | None:
    """The reason, if a framework says that it has no kernel for these arguments."""
    if name := lacking_kernel(error):
        return f"MindSpore has no {name} kernel for it on this device"
    if _NO_BACK_END.search(str(error)):
        return "torch says that this back end does not take it on this device"
    return None


class Side(ABC):
    tensor_type: type
    allocator: Any
    """The module with the device's memory statistics."""

    def __init__(self, device: Device) -> None:
        self.kind = device.kind
        self._input_bytes = 0

    @abstractmethod
    def isolated(self, timed: bool) -> AbstractContextManager[None]:
        """The context in which a kernel is built and run."""

    @abstractmethod
    def to_numpy(self, tensor: Any) -> Array: ...

    @abstractmethod
    def _tensor(self, array: Array, dtype: str) -> Any: ...

    @abstractmethod
    def _pass(self, attend: Attend, tensors: Tensors) -> Callable[[], Tensors]: ...

    @abstractmethod
    def _wait(self) -> None: ...

    def _building(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def prepare(
        self, kernel: AttentionKernel, case: AttentionCase, arrays: Sequence[Array]
    ) -> Callable[[], Tensors]:
        """A call that returns when the device is done. A fourth array is the output's gradient."""
        with self._building():
            attend = kernel.build(case)
        if not callable(attend):
            raise TypeError("build must return a function of the queries, keys and values")
        tensors = [self._tensor(array, case.dtype) for array in arrays]
        self._input_bytes = sum(tensor.nbytes for tensor in tensors)
        run = self._pass(attend, tensors)
        self._wait()

        def call() -> Tensors:
            results = run()
            self._wait()
            return results

        return call

    def misfit(self, output: Any, dtype: str) -> str | None:
        if not isinstance(output, self.tensor_type):
            return f"it returns a {type(output).__name__}, not one tensor of its framework"
        found = str(getattr(output, "dtype", "")).lower().removeprefix("torch.")
        return None if found == dtype else f"it returns {found}, not {dtype}"

    def peak_of(self, call: Callable[[], Tensors]) -> tuple[Tensors, int | None]:
        """On a card: the inputs, and the most that the allocator handed out during the call."""
        self.allocator.reset_peak_memory_stats()
        before = self.allocator.memory_allocated()
        results = call()
        return results, int(self.allocator.max_memory_allocated() - before + self._input_bytes)


class MindSporeSide(Side):
    tensor_type = ms.Tensor
    allocator = ms.runtime

    @contextmanager
    def isolated(self, timed: bool) -> Iterator[None]:
        """No cached backward graph or compiled function passes from one case to the next."""
        with operator_running.isolated(), compiling.graphs_forgotten(()):
            yield

    def to_numpy(self, tensor: Any) -> Array:
        return mindspore_side.to_numpy(tensor)

    def _tensor(self, array: Array, dtype: str) -> Any:
        tensor = ms.Tensor(np.ascontiguousarray(array)).astype(mindspore_side.dtype_named(dtype))
        return tensor * 1  # the result of an operator lies on the device

    def _pass(self, attend: Attend, tensors: Tensors) -> Callable[[], Tensors]:
        if len(tensors) == 3:
            return lambda: [attend(*tensors)]

        outputs = []

        def forward(query: Any, key: Any, value: Any) -> Any:
            outputs.append(attend(query, key, value))
            return outputs[-1]

        # ms.vjp would run the forward pass twice.
        backward = ms.ops.GradOperation(get_all=True, sens_param=True)(forward)

        def run() -> Tensors:
            gradients = backward(*tensors)
            return [outputs.pop(), *gradients]

        return run

    def _wait(self) -> None:
        ms.common.api._pynative_executor.sync()  # which raises pending errors; the next only logs
        if self.kind != "cpu":
            ms.runtime.synchronize()


class TorchSide(Side):
    tensor_type = torch.Tensor

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._device = torch_side.find_device(device)
        self.allocator = getattr(torch, self._device.type)

    @contextmanager
    def isolated(self, timed: bool) -> Iterator[None]:
        """Timed, torch has its threads, as MindSpore has its own."""
        on_card = nullcontext() if self.kind == "cpu" else self.allocator.device(self._device)
        with nullcontext() if timed else torch_side.one_thread(), on_card:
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
