"""Run the port in another dtype than it was built in, and put it back."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import mindspore as ms
from mindspore import ops

from parity import trees
from parity.emulation import ledger
from parity.errors import DeviceError
from parity.frameworks import compiling
from parity.frameworks.kernels import Interception, Kernel
from parity.frameworks.mindspore_side import (
    VERSION,
    MindSporeAdapter,
    dtype_named,
    forget_operators,
)
from parity.records import Node, Weight

_PRODUCT = re.compile(r"MatMul|Conv|Dense|Linear|mm$|BiasAdd|Einsum|Attention", re.IGNORECASE)


def require_matmul(dtype: str) -> None:
    """Raise unless MindSpore can multiply matrices of this dtype on its present device."""
    target = str(ms.get_context("device_target"))
    if not ledger.is_emulating() and not _has_matmul(dtype, target):
        other = "float16" if dtype == "bfloat16" else "float32"
        raise DeviceError(
            f"The port cannot run in {dtype}: MindSpore {VERSION} has no {dtype} matmul on this "
            f"{target}. Use {other} here, or a device that has one."
        )


@cache
def _has_matmul(dtype: str, target: str) -> bool:
    try:
        with compiling.hushed():
            square = ops.ones((2, 2), ms.float32).astype(dtype_named(dtype))
            ops.matmul(square, square).float().asnumpy()
    except (TypeError, RuntimeError):
        return False
    return True


@contextmanager
def cast(port: MindSporeAdapter, dtype: str) -> Iterator[None]:
    """The parameters in this dtype. Afterwards each has its own memory again."""
    kind = dtype_named(dtype)
    chosen = {
        id(tensor): tensor
        for node in port.parts
        for weight in node.weights
        if (tensor := port.tensors[weight]).dtype != kind
        and (dtype == "float32" or _is_cast(port, node, weight))
    }
    with ExitStack() as undo:
        undo.callback(forget_operators)
        undo.callback(setattr, port, "dtype", port.dtype)
        port.dtype = dtype
        for tensor in chosen.values():
            if tensor.has_init:
                tensor.init_data()
            undo.callback(tensor.assign_value, ops.stop_gradient(tensor))
            tensor.assign_value(tensor.astype(kind))
        forget_operators()
        undo.enter_context(compiling.set_aside(port.parts.values()))
        yield


def _is_cast(port: MindSporeAdapter, node: Node, weight: Weight) -> bool:
    """Tables such as rotary frequencies stay, and so does a cell that is set to float32."""
    if vars(port.parts[node]).get("fp32") or not isinstance(port.tensors[weight], ms.Parameter):
        return False
    return weight.required or node.builtin or not weight.read().any()  # a cache starts as zeros


@contextmanager
def reconciling(port: MindSporeAdapter, listener: Callable[[], None]) -> Iterator[None]:
    """Let uncompiled operators take the mixed dtypes that they would refuse.

    As under autocast, a product takes the narrower one, and anything else the wider one. The
    listener hears of each such call.
    """

    def handle(kernel: Kernel) -> Any:
        tensors = (tensor for _, tensor in trees.leaves(kernel.arguments, ms.Tensor))
        if len({tensor.dtype for tensor in tensors if _is_float(tensor)}) < 2:
            return kernel.launch(kernel.arguments)
        with suppress(TypeError, RuntimeError), compiling.hushed():
            result = kernel.launch(kernel.arguments)
            port.wait()
            return result
        kind = dtype_named(port.dtype or "float32") if _PRODUCT.search(kernel.name) else ms.float32
        alike = trees.rebuild(kernel.arguments, lambda _, x: x.astype(kind) if _is_float(x) else x)
        listener()
        return kernel.launch(alike)

    with Interception(handle).on():
        yield


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, ms.Tensor) and leaf.dtype in (ms.float32, ms.float16, ms.bfloat16)
