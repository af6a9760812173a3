"""Run one of MindSpore's attention kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mindspore as ms
import numpy as np

from parity.attention.kernels import Attend
from parity.frameworks import compiling, mindspore_side, operator_running
from parity.frameworks.attention_running import Side, Tensors
from parity.records import Array


class MindSporeSide(Side):
    version = mindspore_side.VERSION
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
