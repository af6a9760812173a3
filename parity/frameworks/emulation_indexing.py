"""Index with tensors and lists as Ascend does, which is torch's way.

Other devices keep an older implementation. It gives some selections the wrong shape, writes to a
new tensor that no view shows, and passes a write to a selection on to the tensor it came from.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import mindspore as ms
import numpy as np
from mindspore.ops.auto_generate import gen_ops_prim

from parity.emulation import ledger
from parity.frameworks import emulation_bridge as bridge

Method = Callable[..., Any]


def reading(older: Method) -> Method:
    def read(tensor: Any, index: Any) -> Any:
        parts = _parts(index)
        if not any(map(_selects, parts)):
            return older(tensor, index)
        if _is_misread(parts):
            return _computed("Index", lambda source, at: source[at], tensor, parts)
        selection = older(tensor, index)
        selection.parent_tensor_ = None
        return selection

    return read


def writing(older: Method) -> Method:
    def write(tensor: Any, index: Any, value: Any) -> Any:
        parts = _parts(index)
        if not any(map(_selects, parts)) or not isinstance(value, ms.Tensor | int | float):
            return tensor if _is_void(tensor, parts) else older(tensor, index, value)
        whole = _computed("IndexPut", _put, tensor, parts, value)
        if bridge.is_recording() and (whole._requires_grad or tensor._requires_grad):
            return older(tensor, ..., whole)
        bridge.write(tensor, whole)
        if tensor.parent_tensor_ is not None:  # some slices are copies here
            tensor.parent_tensor_[tensor.index_of_parent_] = whole
        return tensor

    return write


def cutting_by_slices() -> list[tuple[Any, str, Method]]:
    """Stand-ins for the operators that cut a tensor into views: their gradients are wrong."""

    def stand_in(usual: Method, sliced: Method) -> Method:
        def cut(operator: Any, given: Sequence[Any]) -> Any:
            views, tensor = usual(operator, given), given[0]  # it checks the arguments
            if not (bridge.is_recording() and tensor._requires_grad and tensor.size):
                return views
            ledger.note(operator.name)
            return sliced(*given)

        return cut

    entries: dict[str, Method] = {
        "pyboost_split_tensor_view": _split,
        "pyboost_split_with_size_view": _split,
        "pyboost_unstack_ext_view": _unbind,
        "pyboost_select_ext_view": _along,
    }
    return [(gen_ops_prim, n, stand_in(getattr(gen_ops_prim, n), f)) for n, f in entries.items()]


def _split(tensor: Any, sizes: int | Sequence[int], dim: int) -> tuple[Any, ...]:
    length = tensor.shape[dim]
    ends = [*range(sizes, length, sizes), length] if isinstance(sizes, int) else accumulate(sizes)
    return tuple(_along(tensor, dim, slice(*span)) for span in pairwise([0, *ends]))


def _unbind(tensor: Any, dim: int) -> tuple[Any, ...]:
    return tuple(_along(tensor, dim, index) for index in range(tensor.shape[dim]))


def _along(tensor: Any, dim: int, part: int | slice) -> Any:
    return tensor[(*[slice(None)] * (dim % tensor.ndim), part)]


def _parts(index: Any) -> tuple[Any, ...]:
    is_tuple = isinstance(index, tuple) or (
        isinstance(index, list) and not all(isinstance(part, int) for part in index)
    )
    return tuple(index) if is_tuple else (index,)


def _selects(part: Any) -> bool:
    is_array = isinstance(part, ms.Tensor | np.ndarray)
    return part.ndim > 0 if is_array else isinstance(part, list | tuple)


def _is_misread(parts: Sequence[Any]) -> bool:
    """A mask beside other parts loses axes, and a number apart from a tensor moves them."""
    if len(parts) == 1:
        return False
    if any(isinstance(part, ms.Tensor) and part.dtype == ms.bool_ for part in parts):
        return True
    places = [n for n, part in enumerate(parts) if not _keeps_axis(part)]
    is_apart = places[-1] - places[0] >= len(places)
    return is_apart and not all(_selects(parts[n]) for n in places)


def _keeps_axis(part: Any) -> bool:
    return part is None or part is Ellipsis or isinstance(part, slice)


def _is_void(tensor: Any, parts: Sequence[Any]) -> bool:
    """Whether slices pick nothing. The CPU's copy may raise then."""
    if not all(map(_keeps_axis, parts)):
        return False
    return not np.broadcast_to(0, tensor.shape)[tuple(map(_plain, parts))].size


def _plain(part: Any) -> Any:
    if not isinstance(part, slice):
        return part
    return slice(*(n if n is None else int(n) for n in (part.start, part.stop, part.step)))


def _put(target: Any, at: Any, value: Any) -> Any:
    whole = target.clone()
    whole[at] = value if isinstance(value, int | float) else value.to(whole.dtype)
    return whole


def _computed(name: str, work: Method, tensor: Any, parts: Sequence[Any], *rest: Any) -> Any:
    arguments = [tensor, tuple(map(_plain, parts)), *rest]
    with bridge.differentiable() as twin_of:
        result = twin_of(bridge.compute(name, lambda given: work(*given), arguments))
    ledger.note(name)
    return result
