"""Record the operators that the reference runs, as steps.

In inference mode torch shows each operator whole and under one name, however the code spells it.
"""

from __future__ import annotations

import copy
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from parity.aten import compute
from parity.frameworks.torch_side import TorchAdapter, to_numpy
from parity.records import Array, Node
from parity.steps import Origin, Step, read_only

_Geometry = tuple[tuple[int, ...], tuple[int, ...], int]
_PRODUCTS = ("linear", "matmul", "bmm", "mm", "addmm", "baddbmm", "einsum")
_SPELLINGS = {
    "view": "reshape",
    "unsafe_view": "reshape",
    "bmm": "matmul",
    "mm": "matmul",
    "swapaxes": "transpose",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "concat": "cat",
    "type_as": "to",
}


def _operator(name: str, *arguments: Any, **settings: Any) -> Array:
    """Run an aten operator on arrays."""
    with torch.inference_mode():
        found = getattr(torch.ops.aten, name)
        return to_numpy(found(*map(_given, arguments), **settings))


def _given(argument: Any) -> Any:
    if isinstance(argument, np.ndarray | np.floating):
        array = np.asarray(argument)
        array = array if min(array.strides, default=0) >= 0 else array.copy()
        with warnings.catch_warnings():  # that it is read-only; a writing operator gets a copy
            warnings.simplefilter("ignore")
            return torch.from_numpy(array)
    if isinstance(argument, list):
        return list(map(_given, argument))
    return torch.device("cpu") if isinstance(argument, torch.device) else argument


@cache
def _parameters(function: Any) -> list[tuple[str, bool, Any]]:
    return [(a.name, a.kwarg_only, a.default_value) for a in function._schema.arguments]


def _run(function: Any, spoken: set[str], index: int | None, arguments: dict[str, Any]) -> Array:
    """``spoken`` are the keywords that the call gave: a default does not always parse."""
    given = {name: _given(argument) for name, argument in arguments.items()}
    parameters = _parameters(function)
    ordered = [given[name] for name, is_keyword, _ in parameters if not is_keyword]
    named = {n: given[n] for n, k, usual in parameters if k and (n in spoken or given[n] != usual)}
    with torch.inference_mode():
        if function._schema.is_mutable:
            ordered[0] = ordered[0].clone()
        elif function is torch.ops.aten.view.default:
            function = torch.ops.aten.reshape.default
        result = function(*ordered, **named)
        return to_numpy(result if index is None else result[index])


def made(name: str, **arguments: Any) -> Step:
    """A step that the reference takes inside a fused operator."""
    step = Step(name, arguments, lambda given: _operator(name, *given.values()))
    step.origin = _origin(name, step.operands)
    return step


def _origin(name: str, operands: list[Step], is_integer: bool = False) -> Origin:
    if name.endswith("_like") or name.startswith("new_"):
        return frozenset()
    if name in ("to", "expand_as", "view_as", "reshape_as"):
        operands = operands[:1]
    origin: Origin = frozenset().union(*(operand.origin for operand in operands))
    if is_integer and name in ("ne", "eq") and origin == {"data"}:
        return frozenset({"mask"})  # token ids against the padding token
    is_product = name in _PRODUCTS or name.startswith("conv")
    return origin | {"mixed"} if is_product and "data" in origin else origin


def _geometry(tensor: Any) -> _Geometry:
    return tuple(tensor.shape), tuple(tensor.stride()), tensor.storage_offset()


class Tracer(TorchDispatchMode):
    """Knows the step behind each live tensor. Steps that nothing leads to any more are freed."""

    def __init__(
        self, reference: TorchAdapter, unfuse: Callable[[Step], Step], seen: Callable[[Step], None]
    ) -> None:
        super().__init__()
        self.module: Node | None = None
        self._reference, self._unfuse, self._seen = reference, unfuse, seen
        self._is_paused = False
        self._steps = WeakIdKeyDictionary()
        self._readers: dict[int, list[weakref.ref[Step]]] = defaultdict(list)
        self._writes: dict[int, list[tuple[Step, _Geometry]]] = defaultdict(list)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with torch.inference_mode(), self:
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def step_of(self, tensor: Any) -> Step:
        if tensor not in self._steps:
            weight = self._reference.weight_in(tensor)
            origin: Origin = frozenset({"weights"} if weight and weight.required else ())
            self.bind(
                tensor, Step("weight" if weight else "constant", origin=origin, weight=weight)
            )
        step, heard = self._steps[tensor]
        for part, place in self._writes.get(_address(tensor), [])[heard:]:
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            layout = {"whole": _geometry(tensor), "place": place, "size": size}
            given = {"self": step, "part": part, **layout}
            write = partial(compute, "overwrite")
            origin = step.origin | part.origin
            step = Step("overwrite", given, write, None, origin, self.module)
            self.bind(tensor, step)
        return step  # type: ignore[no-any-return]

    def bind(self, tensor: Any, step: Step) -> None:
        """From now on the tensor is that step's result."""
        address = _address(tensor)
        step.read = partial(to_numpy, tensor.detach())
        self._readers[address].append(weakref.ref(step))
        self._steps[tensor] = (step, len(self._writes.get(address, ())))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        parameters = _parameters(func)
        given = {name: kwargs.get(name, usual) for name, _, usual in parameters}
        given.update(zip(given, args, strict=False))
        arguments = {name: self._held(argument) for name, argument in given.items()}
        written = args[0] if func._schema.is_mutable and torch.is_tensor(args[0]) else None
        if written is not None and not func.__name__.startswith("detach"):
            self._spare(written)
        result = func(*args, **kwargs)
        name = func.__name__.partition(".")[0].strip("_")
        name = _SPELLINGS.get(name, name)
        is_several = isinstance(result, tuple | list)
        for index, tensor in enumerate(result if is_several else [result]):
            if not torch.is_tensor(tensor) or (written is None and args and tensor is args[0]):
                continue
            part = index if is_several else None
            run = partial(_run, func, set(kwargs), part)
            step = Step(name, arguments, run, module=self.module, part=part)
            step.origin = _origin(name, step.operands, not tensor.is_floating_point())
            step = self._unfuse(step)
            if written is not None and tensor.nbytes < tensor.untyped_storage().nbytes():
                self._writes[_address(tensor)].append((step, _geometry(tensor)))
            self.bind(tensor, step)
            self._seen(step)
        return result

    def _held(self, argument: Any) -> Any:
        if torch.is_tensor(argument):
            return self.step_of(argument)
        return list(map(self._held, argument)) if isinstance(argument, list | tuple) else argument

    def _spare(self, tensor: Any) -> None:
        """Copy the results that a write to this tensor would change."""
        for reader in self._readers.pop(_address(tensor), ()):
            if step := reader():
                step.value = read_only(step.value.copy())


def _address(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def in_half(module: Any, array: Array, dtype: str) -> Array:
    """What a copy of the module makes of the array in that dtype."""
    kind = getattr(torch, dtype)
    return to_numpy(copy.deepcopy(module).to("cpu", kind)(_given(array).to(kind)))
