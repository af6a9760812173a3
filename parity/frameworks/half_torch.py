"""Run the reference in another dtype than it was given in, and put it back."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from parity import trees
from parity.errors import DeviceError, ModelError
from parity.frameworks.torch_fused import Attention, opened
from parity.frameworks.torch_side import TorchAdapter
from parity.precision.formats import UNITS
from parity.records import Array, Weight

_PRODUCTS = {
    *("linear", "matmul", "rmatmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "tensordot"),
    *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)),
}
"""Accelerators sum these in float32. Torch's CPU kernels for them are up to 100 times slower."""
_ATEN_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward"}


@contextmanager
def raised(reference: TorchAdapter, arrays: Mapping[Weight, Array]) -> Iterator[None]:
    """With float32 in place of half precision, and these values in place of the weights' own."""
    casts = {id(t): (t, torch.float32) for t in reference.tensors.values() if t.itemsize < 4}
    dtype = "float64" if reference.dtype == "float64" else "float32"
    arithmetic = _Raised if reference.dtype in UNITS else nullcontext
    with _holding(reference, casts, arrays, dtype, arithmetic):
        yield


@contextmanager
def lowered(
    reference: TorchAdapter, dtype: str, tables: Mapping[Weight, Array]
) -> Iterator[Callable[[int], TorchFunctionMode]]:
    """Cast as ``from_pretrained`` does, which leaves the tables that no checkpoint holds.

    Run the model inside the context that the given function makes. Each number that it is called
    with rounds in another way, and 0 to the nearest.
    """
    half = getattr(torch, dtype)
    spared = set(getattr(reference.model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == "float16":
        spared.update(getattr(reference.model, "_keep_in_fp32_modules", None) or ())
    casts = {
        id(tensor): (tensor, half)
        for entry, tensor in reference.entries.items()
        if entry.floating and spared.isdisjoint(entry.name.split("."))
    }
    with _holding(reference, casts, tables, dtype):
        warnings.simplefilter("ignore")
        yield lambda draw: _InHalf(half, draw)


def tables_before_cast(reference: TorchAdapter) -> dict[Weight, Array]:
    """What ``half()`` has rounded, where a module of transformers makes it from its config."""
    found, rounded = {}, {id(reference.tensors[w]): w for w in reference.rounded_tables}
    for part in reference.parts.values():
        held = {n: t for n, t in part.named_buffers(recurse=False) if id(t) in rounded}
        is_theirs = type(part).__module__.startswith("transformers.")
        if held and is_theirs and not any(True for _ in part.parameters()):
            with suppress(AttributeError, TypeError):  # it takes more than a config
                for name, table in type(part)(part.config).named_buffers(recurse=False):
                    if name in held and torch.equal(table.to(held[name]), held[name]):
                        found[rounded[id(held[name])]] = reference.to_numpy(table)
    return found


def rebind(tensor: Any, array: Array) -> None:
    """Make the tensor show these numbers to all who hold it, in float32 if they would overflow."""
    values = torch.tensor(array, device=tensor.device)
    with suppress(RuntimeError):  # a nested or sparse tensor stays as it is
        _set(tensor, _narrowed(values, tensor.dtype))


@contextmanager
def _holding(
    reference: TorchAdapter,
    casts: Mapping[int, tuple[Any, torch.dtype]],
    arrays: Mapping[Weight, Array],
    dtype: str,
    arithmetic: Callable[[], Any] = nullcontext,
) -> Iterator[None]:
    with _needing_room(reference), warnings.catch_warnings(), ExitStack() as undo:
        warnings.filterwarnings("ignore", "RNN module weights")  # that cuDNN has to gather them
        changes = {key: (tensor, tensor.data.to(kind)) for key, (tensor, kind) in casts.items()}
        for weight, array in arrays.items():
            tensor = reference.tensors[weight]
            kind = torch.promote_types(tensor.dtype, torch.float32)
            changes[id(tensor)] = (tensor, torch.tensor(array, dtype=kind, device=tensor.device))
        undo.callback(setattr, reference, "dtype", reference.dtype)
        undo.callback(setattr, reference, "arithmetic", reference.arithmetic)
        reference.dtype, reference.arithmetic = dtype, arithmetic
        for tensor, values in changes.values():
            undo.callback(_set, tensor, tensor.data)
            _set(tensor, values)
        yield


@contextmanager
def _needing_room(reference: TorchAdapter) -> Iterator[None]:
    """A pass that ran out of memory must not be taken for one that cannot run in that dtype."""
    try:
        yield
    except (ModelError, torch.OutOfMemoryError) as error:
        if not any(isinstance(e, torch.OutOfMemoryError) for e in (error, error.__cause__)):
            raise
        raise DeviceError(
            f"{reference.device} ran out of memory. To judge half precision, it holds the "
            "reference's weights in float32 and in that dtype, beside those that were given. Run "
            "the reference on the CPU, or with fewer layers or a smaller input."
        ) from error


def _set(tensor: Any, values: Any) -> None:
    with torch.inference_mode(is_frozen := tensor.is_inference()):
        tensor.data = values if values.is_inference() == is_frozen else values.clone()


def _narrowed(tensor: Any, dtype: torch.dtype) -> Any:
    narrow = tensor.to(dtype)
    if dtype != torch.float16 or not tensor.numel():
        return narrow
    least, most = torch.aminmax(tensor)
    fits = max(-least, most) <= torch.finfo(dtype).max or (narrow.isinf() == tensor.isinf()).all()
    return narrow if fits else torch.where(narrow.isinf(), tensor, narrow.to(tensor.dtype))


class _Raised(TorchFunctionMode):
    """A model in half precision may also name that dtype in its code."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def wide(given: Any) -> Any:
            return torch.float32 if given is torch.float16 or given is torch.bfloat16 else given

        if func is torch.Tensor.half or func is torch.Tensor.bfloat16:
            func = torch.Tensor.float
        elif func is torch.Tensor.view:  # with a dtype, it reads the bits
            return func(*args, **(kwargs or {}))
        return func(*map(wide, args), **{key: wide(v) for key, v in (kwargs or {}).items()})


class _InHalf(TorchFunctionMode):
    """Half precision as an accelerator computes it, also for code that was written for float32."""

    def __init__(self, dtype: torch.dtype, draw: int) -> None:
        super().__init__()
        self._dtype = dtype
        self._dither = torch.Generator().manual_seed(draw) if draw else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        spelt = getattr(func, "__name__", "")
        name = spelt.strip("_")
        if name == "multi_head_attention_forward":
            return opened(self, func, args, kwargs)
        if name == "scaled_dot_product_attention" and self._has_half((args, kwargs)):
            return self._attention(Attention(*args, **kwargs))
        in_place = name == "setitem" or spelt == f"{name}_" or "out" in kwargs
        if name in _PRODUCTS and not in_place and self._has_half((args, kwargs)):
            return self._widely(func, args, kwargs)
        try:
            return func(*args, **kwargs)
        except (RuntimeError, ValueError):  # it has no such kernel, or refuses mixed dtypes
            if not self._has_half((args, kwargs)):
                raise
        if not in_place:
            return self._widely(func, args, kwargs)
        rest, kwargs = _each_float((args[1:], kwargs), lambda tensor: tensor.to(args[0].dtype))
        return func(args[0], *rest, **kwargs)

    def _has_half(self, tree: Any) -> bool:
        return any(tensor.dtype == self._dtype for _, tensor in trees.leaves(tree, torch.Tensor))

    def _widely(self, func: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = _each_float((args, kwargs), lambda t: _narrowed(t, self._dtype).float())
        return _each_float(func(*args, **kwargs), self._rounded)

    def _rounded(self, tensor: Any) -> Any:
        if self._dither:
            shifts = torch.rand(tensor.shape, generator=self._dither, device="cpu").to(
                tensor.device
            )
            tensor = tensor * (1 + (shifts - 0.5) * (torch.finfo(self._dtype).eps / 2))
        return _narrowed(tensor, self._dtype)

    def _attention(self, given: Attention) -> Any:
        """Step by step, as a port does it. The fused kernel never rounds its scores."""

        def step(name: str, result: Any) -> Any:
            is_sum = name in ("products", "probabilities")
            return (self._rounded(result) if is_sum else _narrowed(result, self._dtype)).float()

        wide = Attention(*_each_float(list(given), torch.Tensor.float))
        return self._rounded(wide.probabilities(step) @ wide.for_each_head(wide.value))


class SummingWidely(TorchDispatchMode):
    """Products of half precision in float32, rounded once. It reaches the backward pass too."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kinds = {given.dtype for given in args if torch.is_tensor(given)}
        is_half = kinds in ({torch.float16}, {torch.bfloat16})
        if not is_half or func.overloadpacket.__name__ not in _ATEN_PRODUCTS or kwargs:
            return func(*args, **(kwargs or {}))
        (kind,) = kinds
        return _each_float(func(*_each_float(args, torch.Tensor.float)), lambda x: x.to(kind))


def _each_float(tree: Any, change: Callable[[Any], Any]) -> Any:
    return trees.rebuild(
        tree, lambda _, x: change(x) if torch.is_tensor(x) and x.is_floating_point() else x
    )
