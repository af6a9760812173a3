"""Run an attention kernel in either framework, forward or backward, and wait for its device."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from parity.attention.cases import AttentionCase
from parity.attention.kernels import Attend, AttentionKernel
from parity.errors import lacking_kernel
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
    version: str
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

    def answers(self) -> bool:
        """A card on which a kernel has failed refuses all later work of that process."""
        for _ in range(2):  # the first wait may only deliver an error that was pending
            with suppress(Exception):
                self._wait()
                return True
        return False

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
