"""Stand between a MindSpore port and its kernels, from MindSpore 2.10 on."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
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


class Interception:
    """While it is on, ``handle`` gives each operator's result."""

    def __init__(self, handle: Callable[[Kernel], Any]) -> None:
        self._handle = handle
        self._is_paused = False

    @contextmanager
    def on(self) -> Iterator[None]:
        import mindspore as ms

        if not hasattr(ms, "MsDispatchMode"):
            yield
            return
        dispatch = self._dispatch

        class Mode(ms.MsDispatchMode):
            def __ms_dispatch__(self, func: Any, args: Any, kwargs: Any = None) -> Any:
                return dispatch(func, args, kwargs or {})

        with Mode():
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_paused:
            return func(*args, **kwargs)
        if len(args) == 3 and hasattr(args[0], "add_prim_attr"):  # the older kind of operator
            return self._handle(
                Kernel(func.name, list(args[2]), lambda given: func(*args[:2], tuple(given)))
            )
        return self._handle(Kernel(func.name, list(args), lambda given: func(*given, **kwargs)))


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


@contextmanager
def writing_in_place(ignored: Callable[[str], bool]) -> Iterator[None]:
    """``ignored`` hears of each ``add_`` or the like that does nothing, and may want it to."""

    import mindspore as ms

    def writing(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def write(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            result = method(tensor, *args, **kwargs)
            is_lost = not isinstance(tensor, ms.Parameter) and _differ(result, tensor)
            if is_lost and ignored(name):
                tensor.copy_(result)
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
    """Tell of each idle ``ops.dropout`` in a cell's own code, with the cell and the rate."""
    from mindspore import ops

    dropout = ops.dropout

    def hearing(
        input: Any, p: float = 0.5, training: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        caller = sys._getframe(1)
        if not training and caller.f_code.co_argcount and "training" in caller.f_code.co_names:
            heard(caller.f_locals.get(caller.f_code.co_varnames[0]), p)
        return dropout(input, p, training, *args, **kwargs)

    with patch.object(ops, "dropout", hearing):
        yield
