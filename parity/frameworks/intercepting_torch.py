"""Stand between a torch reference and its functions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from parity.frameworks.torch_fused import opened


@dataclass(frozen=True)
class FunctionCall:
    name: str
    """Without the underscores of an operator or of a form that works in place."""
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def argument(self, position: int, *names: str, default: Any = None) -> Any:
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), default)

    def make(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def make_with(self, position: int, name: str, value: Any) -> Any:
        """With another value for one argument."""
        if position >= len(self.args):
            return self.function(*self.args, **{**self.kwargs, name: value})
        return self.function(
            *self.args[:position], value, *self.args[position + 1 :], **self.kwargs
        )


class Intercepting(TorchFunctionMode):
    """While it is on, ``handle`` gives each function's result."""

    def __init__(self, handle: Callable[[FunctionCall], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = FunctionCall(getattr(func, "__name__", "").strip("_"), func, args, kwargs or {})
        if torch._C._are_functorch_transforms_active():  # under vmap a tensor has no values
            return call.make()
        if call.name == "multi_head_attention_forward":
            return opened(self, func, args, call.kwargs)
        return self._handle(call)
