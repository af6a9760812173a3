"""Stand between a MindSpore port and its kernels, from MindSpore 2.10 on."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

_MIXED = "mixed_precision_type"
_IN_PLACE = ("add_", "sub_", "mul_", "div_", "clamp_", "masked_fill_")


@dataclass(frozen=True)
class Kernel:
    """One launch of an operator."""

    name: str
    arguments: list[Any]
    launch: Callable[[list[Any]], Any]
    attributes: dict[str, Any] | None = None
    """The settings of an operator of the older kind. The others have theirs as arguments."""

    def launch_widened(self, arguments: list[Any]) -> Any:
        """With float32 for half precision. Fused attention refuses that, so torch computes it."""
        if "Attention" not in self.name or not find_spec("torch"):
            return self.launch(arguments)
        from parity.frameworks import emulation

        return emulation.computed(self, arguments)


class Interception:
    """While it is on, ``handle`` gives each operator's result.

    What an inner one launches goes to the next outer one. Other operators that a handler calls go
    straight to the device.
    """

    def __init__(self, handle: Callable[[Kernel], Any]) -> None:
        self.handle = handle
        self.is_paused = False

    @contextmanager
    def on(self) -> Iterator[None]:
        with ExitStack() as undo:
            # They share one mode: MindSpore would pass only a handler's first launch to the next.
            if (nest := _NEST.get()) is None:
                undo.callback(_NEST.reset, _NEST.set(nest := []))
                undo.enter_context(_mode_for(nest))
            nest.append(self)
            undo.callback(nest.pop)
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before


_NEST: ContextVar[list[Interception] | None] = ContextVar("nest", default=None)
"""Those that are on, the outermost first."""


def _mode_for(nest: list[Interception]) -> AbstractContextManager[Any]:
    import mindspore as ms

    if not hasattr(ms, "MsDispatchMode"):
        return nullcontext()

    class Mode(ms.MsDispatchMode):
        def __ms_dispatch__(self, func: Any, args: Any, kwargs: Any = None) -> Any:
            is_older = len(args) == 3 and hasattr(args[0], "add_prim_attr")
            attributes = args[0].attrs if is_older else None

            def on_device(given: list[Any]) -> Any:
                return func(*args[:2], tuple(given)) if is_older else func(*given, **(kwargs or {}))

            launch: Callable[[list[Any]], Any] = on_device
            for each in nest:
                if not each.is_paused:
                    launch = partial(_handled, each, func.name, launch, attributes)
            return launch(list(args[2] if is_older else args))

    return Mode()


def _handled(by: Interception, name: str, onward: Any, attributes: Any, given: list[Any]) -> Any:
    return by.handle(Kernel(name, given, onward, attributes))


@contextmanager
def not_lowered(cells: Iterable[Any]) -> Iterator[None]:
    """Without ``to_float``, which casts inside some launches."""
    with ExitStack() as undo:
        for cell in cells:
            attributes: dict[str, Any] = vars(cell)
            if attributes.get(_MIXED):
                undo.callback(attributes.update, {_MIXED: attributes[_MIXED]})
                attributes[_MIXED] = None
        yield


def widened(tensor: Any) -> Any:
    return tensor.float()


def overwrite(tensor: Any, value: Any) -> None:
    """Write into the tensor's own memory. A GPU has no kernel for ``copy_``."""
    import mindspore as ms

    if ms.get_context("device_target") == "GPU":
        ms.ops.assign(tensor, value)
    else:
        tensor.copy_(value)


@contextmanager
def writing_in_place(ignored: Callable[[str], bool]) -> Iterator[None]:
    """``ignored`` hears of each ``add_`` or the like that does nothing, and may want it to."""
    import mindspore as ms

    def writing(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def write(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            result = method(tensor, *args, **kwargs)
            is_lost = not isinstance(tensor, ms.Parameter) and _differ(result, tensor)
            if is_lost and ignored(name):
                overwrite(tensor, result)
            return result

        return write

    with ExitStack() as undo:
        for name in _IN_PLACE:
            if method := getattr(ms.Tensor, name, None):
                undo.enter_context(patch.object(ms.Tensor, name, writing(name, method)))
        yield


def _differ(one: Any, other: Any) -> bool:
    """NaN in both is no difference."""
    return bool((one != other).logical_and((one == one).logical_or(other == other)).any())


@contextmanager
def hearing_dropout(heard: Callable[[Any, float], None]) -> Iterator[None]:
    """Tell of each idle dropout function in a cell's own code, with the cell and the rate."""
    from mindspore import mint, ops

    def hearing(dropout: Callable[..., Any]) -> Callable[..., Any]:
        def call(input: Any, p: float = 0.5, training: bool = True, *args: Any, **kw: Any) -> Any:
            code = (caller := sys._getframe(1)).f_code
            if not training and code.co_argcount and "training" in code.co_names:
                heard(caller.f_locals.get(code.co_varnames[0]), p)
            return dropout(input, p, training, *args, **kw)

        return call

    with ExitStack() as undo:
        for module in (ops, mint.nn.functional):
            undo.enter_context(patch.object(module, "dropout", hearing(module.dropout)))
        yield
