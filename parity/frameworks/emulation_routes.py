"""Send the Tensor methods that a CPU answers in Python to the operators that Ascend launches.

On a CPU these either raise, or return the right value and leave the tensor as it was.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import CodeType
from typing import Any

import mindspore as ms
from mindspore.ops import tensor_method
from mindspore.ops.auto_generate import gen_ops_prim as operators

from parity.emulation import ledger
from parity.frameworks import emulation_indexing as indexing
from parity.frameworks.emulation_entries import replaced, wrapped_entries
from parity.frameworks.mindspore_side import data_through

Method = Callable[..., Any]


def _by_kind(of_tensor: Method, of_number: Method) -> Method:
    """One of two operators, by the last operand."""
    return lambda *given: (of_tensor if isinstance(given[-1], ms.Tensor) else of_number)(*given)


def _scaled(of_tensor: Method, of_number: Method) -> Method:
    def method(tensor: Any, other: Any, *, alpha: float = 1) -> Any:
        return (of_tensor if isinstance(other, ms.Tensor) else of_number)(tensor, other, alpha)

    return method


def _divide(tensor: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return _by_kind(operators.InplaceDiv(), operators.InplaceDivs())(tensor, other)
    kind = operators.InplaceDivMod if isinstance(other, ms.Tensor) else operators.InplaceDivMods
    return kind()(tensor, other, rounding_mode)


def _repeat(tensor: Any, *counts: Any, repeats: Any = None) -> Any:
    listed = repeats if repeats is not None else counts[0]
    return operators.Repeat()(tensor, listed if isinstance(listed, tuple | list) else counts)


def _convolution(of_numbers: Method, of_word: Method) -> Method:
    def convolve(
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        *rest: Any,
        **named: Any,
    ) -> Any:
        operator = of_word if isinstance(padding, str) else of_numbers
        return operator(input, weight, bias, stride, padding, *rest, **named)

    return convolve


def _names_dim(*_: Any, **named: Any) -> bool:
    return "dim" in named or "keepdim" in named


_IN_PLACE = {
    "add_": _scaled(operators.InplaceAddExt(), operators.InplaceAddsExt()),
    "sub_": _scaled(operators.InplaceSubExt(), operators.InplaceSubScalar()),
    "mul_": _by_kind(operators.InplaceMul(), operators.InplaceMuls()),
    "div_": _divide,
    "floor_divide_": _by_kind(operators.InplaceFloorDivide(), operators.InplaceFloorDivides()),
    "remainder_": _by_kind(
        operators.InplaceRemainderTensorTensor(), operators.InplaceRemainderTensorScalar()
    ),
}
_AUGMENTED = {
    "__iadd__": "add_",
    "__imul__": "mul_",
    "__itruediv__": "div_",
    "__ifloordiv__": "floor_divide_",
    "__imod__": "remainder_",
}
"""MindSpore's own aliases. ``-=`` is none: it rebinds on every device."""

_REFUSED: dict[str, Method] = {
    "deprecated_einsum": operators.EinsumExt(),
    "tensor_repeat": _repeat,
    "conv1d": _convolution(operators.Conv1DExt(), operators.Conv1DPadding()),
    "conv3d": _convolution(operators.Conv3DExt(), operators.Conv3DPadding()),
    "tensor_inplace_fill_diagonal": operators.InplaceFillDiagonal(),
    "tensor_kthvalue": operators.Kthvalue(),
    "tensor_put_": operators.InplacePut(),
    "tensor_new_full": lambda tensor, size, fill_value, *, dtype=None: operators.NewFull()(
        tensor, size, fill_value, dtype
    ),
    "tensor_index_copy_": operators.InplaceIndexCopy(),
    "tensor_index_fill_": _by_kind(
        operators.InplaceIndexFillTensor(), operators.InplaceIndexFillScalar()
    ),
    "tensor_bernoulli_": lambda tensor, p, seed, offset: (
        operators.InplaceBernoulliTensor
        if isinstance(p, ms.Tensor)
        else operators.InplaceBernoulliScalar
    )()(tensor, p, seed, offset),
    "tensor_view_dtype": operators.ViewDtype(),
    "tensor_diag": operators.DiagExt(),
}
"""MindSpore looks these up by name at each call, after it has matched the overload."""


_OLDER: dict[str, tuple[Method, Method]] = {
    "deprecated_tensor_dot": (lambda tensor, other: tensor.ndim == 1, operators.Dot()),
    "deprecated_tensor_nansum": (_names_dim, operators.Nansum()),
    "deprecated_tensor_count_nonzero": (_names_dim, operators.CountNonZero()),
}
"""These serve an older overload too. Each has the test for a call of the newer one."""


def _either(older: Method, is_newer: Method, newer: Method) -> Method:
    return lambda *given, **named: (newer if is_newer(*given, **named) else older)(*given, **named)


def _augmented(plain: Method, writing: Method) -> Method:
    def operator(tensor: Any, other: Any) -> Any:
        caller = sys._getframe(1)
        # Some of MindSpore's own code runs on no device where these write.
        is_own = caller.f_globals.get("__name__", "").partition(".")[0] == "mindspore"
        is_number = isinstance(other, ms.Tensor | int | float)
        writes = is_number and not is_own and not _assigns_item(caller.f_code, caller.f_lasti)
        return (writing if writes else plain)(tensor, other)

    return operator


@cache
def _assigns_item(code: CodeType, offset: int) -> bool:
    """In ``x[i] += y`` the assignment that follows does the writing, and passes a gradient."""
    later = (step.opname for step in dis.get_instructions(code) if step.offset > offset)
    stores = (name for name in later if not name.startswith(("SWAP", "ROT_")))
    return next(stores, None) in ("STORE_SUBSCR", "STORE_SLICE")


def _settable(parameter: Any, read: Callable[[], Any]) -> Any:
    """``data`` used to be the parameter itself, and initialisers still call its ``set_data``."""

    def set_data(*given: Any, **named: Any) -> Any:
        ledger.note("Tensor.set_data")
        return parameter.set_data(*given, **named)

    data = read()
    if data is not parameter:
        data.set_data = set_data
    return data


@contextmanager
def as_on_ascend() -> Iterator[None]:
    if ms.get_context("device_target") == "Ascend" or ledger.is_emulating():
        yield
        return
    changes = [
        *wrapped_entries(),
        *indexing.cutting_by_slices(),
        (ms.Parameter, "data", data_through(_settable)),
        (ms.Tensor, "_getitem_origin", indexing.reading(ms.Tensor._getitem_origin)),
        (ms.Tensor, "_setitem_origin", indexing.writing(ms.Tensor._setitem_origin)),
        *((tensor_method, name, route) for name, route in _REFUSED.items()),
        *((tensor_method, n, _either(getattr(tensor_method, n), *r)) for n, r in _OLDER.items()),
        *((ms.Tensor, name, route) for name, route in _IN_PLACE.items()),
        *(
            (ms.Tensor, name, _augmented(getattr(ms.Tensor, name), _IN_PLACE[alias]))
            for name, alias in _AUGMENTED.items()
        ),
    ]
    with replaced(changes):
        yield
