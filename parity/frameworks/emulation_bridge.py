"""Call a torch function on MindSpore's tensors, so that MindSpore can differentiate the call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mindspore as ms
import numpy as np
import torch

from parity import trees
from parity.errors import DeviceError, ParityError, summarise

EXECUTOR = ms.graph.api._pynative_executor
COPY = ms.Tensor.__base__.copy_

Meaning = Callable[[Sequence[Any]], Any]
"""An operator, as a function of its arguments with torch's tensors in place of MindSpore's."""


_twins: list[dict[int, Any]] = []
"""For each open entry, the results that have a gradient, by the address of their values."""


def is_recording() -> bool:
    return bool(EXECUTOR.grad_flag() and EXECUTOR.enable_grad())


@contextmanager
def differentiable() -> Iterator[Callable[[Any], Any]]:
    """A function that swaps the results of operators emulated meanwhile for ones with gradients."""
    twins: dict[int, Any] = {}

    def twin(_: trees.Slot, leaf: Any) -> Any:
        found = twins.get(leaf.data_ptr()) if isinstance(leaf, ms.Tensor) and leaf.size else None
        return found[1] if found and found[1].shape == leaf.shape else leaf

    _twins.append(twins)
    try:
        yield lambda result: trees.rebuild(result, twin) if twins else result
    finally:
        _twins.pop()


def compute(name: str, meaning: Meaning, arguments: Sequence[Any]) -> Any:
    """The operator's result. An in-place one gives its first argument, overwritten."""
    call = _Call(name, meaning, arguments)
    tracked: Sequence[Any] = ()
    if _twins and is_recording() and any(tensor._requires_grad for tensor in call.tensors):
        tracked = _Differentiable.apply(call, *call.tensors)
    with ms._no_grad():
        results = [_to_mindspore(result) for result in call.flat()] if tracked else call.forward()
        if call.is_in_place:
            results = [write(arguments[0], results[0])]
    for plain, twin in zip(results, tracked, strict=False):
        if plain.size:
            _twins[-1][plain.data_ptr()] = plain, twin
    remaining = iter(results)
    return trees.rebuild(call.results, lambda _, leaf: next(remaining))


class _Call:
    def __init__(self, name: str, meaning: Meaning, arguments: Sequence[Any]) -> None:
        self.name, self._meaning, self._arguments = name, meaning, arguments
        self.tensors = [tensor for _, tensor in trees.leaves(arguments, ms.Tensor)]
        self.is_in_place = "Inplace" in name
        self.results: Any = None
        self._leaves: list[Any] = []

    def forward(self, wanted: Sequence[bool] = ()) -> list[Any]:
        """The results, flat. ``wanted`` tells for each tensor whether it will need a gradient."""
        with torch.inference_mode(False), torch.set_grad_enabled(any(wanted)):
            given = [_to_torch(tensor) for tensor in self.tensors]
            if any(wanted):  # the port may overwrite these before the backward pass
                self._leaves = [
                    tensor.clone().requires_grad_(want and _is_differentiable(tensor))
                    for tensor, want in zip(given, wanted, strict=True)
                ]
                given = [leaf.clone() if leaf.requires_grad else leaf for leaf in self._leaves]
            if self.is_in_place:
                given[0] = given[0].clone()
            versions, supply = [tensor._version for tensor in given], iter(given)
            arguments = trees.rebuild(
                self._arguments, lambda _, x: next(supply) if isinstance(x, ms.Tensor) else x
            )
            try:
                results = self._meaning(arguments)
            except ParityError:
                raise
            except Exception as error:
                raise RuntimeError(f"The emulated {self.name} raised {summarise(error)}") from error
        self.results = tuple(results) if isinstance(results, tuple | list) else results
        for ours, theirs, before in zip(self.tensors, given, versions, strict=True):
            if theirs._version != before and not self.is_in_place:  # running statistics
                with ms._no_grad():
                    write(ours, _to_mindspore(theirs))
        return [_to_mindspore(result) for result in self.flat()]

    def backward(self, gradients: Sequence[Any]) -> list[Any]:
        if is_recording():
            raise DeviceError(
                f"The emulated {self.name} has first derivatives only. Take higher ones on a "
                "device that has its kernel."
            )
        pairs = [
            (result, _to_torch(gradient).to(result.dtype))
            for result, gradient in zip(self.flat(), gradients, strict=True)
            if result.requires_grad and gradient is not None
        ]
        wanted = [leaf for leaf in self._leaves if leaf.requires_grad]
        if not pairs:
            return [None] * len(self._leaves)
        results, weights = zip(*pairs, strict=True)
        try:
            found = iter(
                torch.autograd.grad(
                    results, wanted, weights, retain_graph=True, materialize_grads=True
                )
            )
        except (RuntimeError, NotImplementedError) as error:
            raise DeviceError(
                f"The emulated {self.name} has no gradient: {summarise(error)} Take gradients on a "
                "device that has its kernel."
            ) from error
        return [_to_mindspore(next(found)) if leaf.requires_grad else None for leaf in self._leaves]

    def flat(self) -> list[Any]:
        return [result for _, result in trees.leaves(self.results, torch.Tensor)]


class _Differentiable(ms.common._Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Any) -> tuple[Any, ...]:
        ctx.call = call
        return tuple(call.forward(ctx.needs_input_grad[1:]))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return (None, *ctx.call.backward(gradients))


def is_partial_view(tensor: Any) -> bool:
    """Whether the device's own copy would write to a duplicate of it, or refuse."""
    if tensor.has_init or not tensor.size:
        return False
    is_whole = tensor.is_contiguous() and not tensor.storage_offset()
    return not is_whole or bool(tensor.untyped_storage().nbytes() > tensor.nbytes)


def write(target: Any, value: Any) -> Any:
    device = ms.get_context("device_target")
    if not target.size:
        return target
    if device == "Ascend":  # its copy writes through a view, but not from the host's memory
        COPY(target, value.to("Ascend"))
    elif not is_partial_view(target):
        (COPY if device == "CPU" else ms.ops.assign)(target, value)
    elif device == "CPU":
        torch.from_dlpack(target.to_dlpack()).copy_(_to_torch(value))
    else:
        raise DeviceError(
            "On a GPU, an in-place write to a slice or a transposed view cannot be emulated. "
            "Assign instead, as in x[:, 0] = y, or emulate on the CPU."
        )
    return target


def _is_differentiable(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _to_torch(tensor: Any) -> Any:
    array = np.require(tensor.asnumpy(), requirements=["C", "W"])
    if tensor.dtype == ms.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _to_mindspore(tensor: Any) -> Any:
    if tensor.dtype == torch.bfloat16:
        return _to_mindspore(tensor.float()).astype(ms.bfloat16)
    return ms.Tensor(tensor.numpy(force=True))
