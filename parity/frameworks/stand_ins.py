"""Run a MindSpore cell on weights that are made when its code asks for them, and not on its own."""

from __future__ import annotations

import dis
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from types import CodeType, FrameType
from typing import Any

import mindspore as ms
import numpy as np

from parity.frameworks.kernels import Interception, Kernel
from parity.frameworks.mindspore_side import MindSporeAdapter
from parity.records import Array, Entry

_VIEWS = ("Reshape", "Transpose", "ExpandDims", "Squeeze", "View")


def running_dtype(port: MindSporeAdapter, dtype: str) -> str:
    """Only Ascend has more than a few bfloat16 kernels."""
    return "float32" if dtype == "bfloat16" and not port.device.startswith("ascend") else dtype


def operators(listener: Callable[[Any], None]) -> AbstractContextManager[Any]:
    """A context in which the listener sees each new result, from MindSpore 2.10 on."""

    def handle(kernel: Kernel) -> Any:
        result = kernel.launch(kernel.arguments)
        if not kernel.name.startswith(_VIEWS):
            listener(result)
        return result

    return Interception(handle).on()


def _asks_only_form() -> bool:
    """Whether the code that reads a weight goes straight on to its dtype or shape."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_name == "__getattr__":
        frame = frame.f_back
    return frame is not None and _next_attribute(frame.f_code, frame.f_lasti) in ("dtype", "shape")


@cache
def _next_attribute(code: CodeType, offset: int) -> str | None:
    step = next((step for step in dis.get_instructions(code) if step.offset > offset), None)
    return step.argval if step and step.opname == "LOAD_ATTR" else None


@contextmanager
def stand_ins(port: MindSporeAdapter, supply: Callable[[Entry], Array]) -> Iterator[None]:
    """Call ``supply`` as each weight is first read. Afterwards every attribute is as before."""
    entries = {id(tensor): entry for entry, tensor in port.entries.items()}
    made: dict[int, Any] = {}

    def stand_in(tensor: Any) -> Any:
        if id(tensor) not in entries:
            return tensor
        if id(tensor) not in made:
            entry = entries[id(tensor)]
            value = ms.Tensor.from_numpy(np.require(supply(entry), requirements="C"))
            if (dtype := running_dtype(port, entry.dtype)) != port.dtype_of(value):
                value = value.astype(tensor.dtype if dtype == entry.dtype else ms.float32)
            is_parameter = isinstance(tensor, ms.Parameter)
            made[id(tensor)] = ms.Parameter(value, tensor.name, False) if is_parameter else value
        return made[id(tensor)]

    class Table(OrderedDict[str, Any]):
        def __getitem__(self, name: str) -> Any:
            tensor = super().__getitem__(name)
            is_glance = id(tensor) in entries and id(tensor) not in made and _asks_only_form()
            if is_glance and running_dtype(port, dtype := port.dtype_of(tensor)) == dtype:
                return tensor
            return stand_in(tensor)

    class Row(tuple[Any, ...]):
        def __getitem__(self, index: Any) -> Any:
            found = super().__getitem__(index)
            return Row(found) if isinstance(index, slice) else stand_in(found)

        def __iter__(self) -> Iterator[Any]:
            return map(stand_in, super().__iter__())

    before = [(vars(part), dict(vars(part))) for part in port.parts.values()]
    try:
        for attributes, _ in before:
            attributes["_init_flag"] = True  # or the first call would draw the cell's own weights
            for name, held in attributes.items():
                if isinstance(held, dict) and any(
                    id(member) in entries for member in held.values()
                ):
                    attributes[name] = Table(held)
                elif isinstance(held, tuple | list) and held and id(held[0]) in entries:
                    attributes[name] = Row(held)
        yield
    finally:
        for attributes, kept in before:
            attributes.clear()
            attributes.update(kept)
