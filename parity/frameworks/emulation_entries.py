"""Stand where Python enters MindSpore's operators, for two things that dispatch cannot do.

Before dispatch a view is replaced with a copy, so a write would be lost. After it MindSpore
attaches its own backward operator, whose kernel is missing too and cannot be filled in.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import MethodDescriptorType
from typing import Any

import mindspore as ms
import torch
from mindspore.ops import functional_overload
from mindspore.ops.auto_generate import pyboost_inner_prim

from parity.errors import DeviceError
from parity.frameworks import emulation_bridge as bridge

Entry = Callable[..., Any]


@contextmanager
def replaced(changes: list[tuple[Any, str, Any]]) -> Iterator[None]:
    """Set each attribute for a while. `unittest.mock` would take a thousand of them too slowly."""
    with ExitStack() as undo:
        for owner, name, value in changes:
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, value)
        yield


@cache
def wrapped_entries() -> list[tuple[Any, str, Entry]]:
    """Each way in, with what takes its place."""
    changes: list[tuple[Any, str, Entry]] = []
    for title, module in list(sys.modules.items()):
        if title.startswith(("mindspore.ops.", "mindspore.mint.")):
            for name, entry in vars(module).items():
                if name.startswith("pyboost_") and callable(entry):
                    writes = "_inplace_" in name
                    changes.append((module, name, (_listed if writes else _tracking)(entry)))
    for name, entry in vars(functional_overload).items():
        if name.endswith("_instance"):
            changes.append((functional_overload, name, _tracking(entry)))
    for name, kind in vars(pyboost_inner_prim).items():
        if name.startswith("_Pyboost") and isinstance(kind, type):
            changes.append((kind, "__call__", _tracking(kind.__call__)))
    for name, method in vars(ms.Tensor.__base__).items():
        is_operator = isinstance(method, MethodDescriptorType) and name not in vars(ms.Tensor)
        if is_operator and _is_torchs(name):
            changes.append((ms.Tensor, name, (_writing if name[-1] == "_" else _tracking)(method)))
    return changes


def _is_torchs(name: str) -> bool:
    is_plumbing = name.startswith(("_", "is_")) or name in ("set_", "requires_grad_", "stride")
    return not is_plumbing and hasattr(torch.Tensor, name) and hasattr(torch.ops.aten, name)


def _tracking(entry: Entry) -> Entry:
    """Give the result that carries the emulated operator's own gradient."""

    def enter(*given: Any, **named: Any) -> Any:
        if not bridge.is_recording():
            return entry(*given, **named)
        with bridge.differentiable() as twin_of:
            return twin_of(entry(*given, **named))

    return enter


def _writing(entry: Entry) -> Entry:
    """Let an in-place operator work on a copy, and write that back."""
    tracking = _tracking(entry)

    def enter(target: Any, *given: Any, **named: Any) -> Any:
        is_partial = bridge.is_partial_view(target)
        given = tuple(map(_whole, given))
        if not is_partial and (entry is bridge.COPY or not bridge.is_recording()):
            return entry(target, *given, **named)
        value = tracking(target.clone(), *given, **named)
        if is_partial and bridge.is_recording() and value._requires_grad:
            raise DeviceError(
                "On this device no gradient passes through an in-place write to a slice or a "
                "transposed view. Assign instead, as in x = x * y or x[:, 0] = y."
            )
        return bridge.write(target, value)

    return enter


def _whole(operand: Any) -> Any:
    """MindSpore would copy a view too, with a warning."""
    if isinstance(operand, list):
        return list(map(_whole, operand))
    is_view = isinstance(operand, ms.Tensor) and bridge.is_partial_view(operand)
    return operand.clone() if is_view else operand


def _listed(entry: Entry) -> Entry:
    """The same for an entry that takes the operator and a list of its arguments."""
    writing = _writing(lambda target, operator, rest: entry(operator, [target, *rest]))
    return lambda operator, given: writing(given[0], operator, given[1:])
