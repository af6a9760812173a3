"""Where a port can keep tensors outside its instance: in its classes and its modules."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from parity import trees
from parity.errors import is_library
from parity.frameworks.adapter import Adapter


@dataclass(frozen=True)
class Store:
    owner: Any
    attribute: str

    def __str__(self) -> str:
        return f"{self.owner.__name__}.{self.attribute}"

    @property
    def _held(self) -> Any:
        held = vars(self.owner)[self.attribute]
        return held.__func__ if isinstance(held, staticmethod | classmethod) else held

    def is_filled(self, port: Adapter) -> bool:
        if _is_cached(held := self._held):
            return bool(held.cache_info().currsize)
        kinds = (port.tensor_type, np.ndarray)
        with suppress(RecursionError):  # a container may hold itself
            return isinstance(held, (dict, list, tuple, *kinds)) and any(trees.leaves(held, kinds))
        return False

    @contextmanager
    def emptied(self) -> Iterator[None]:
        """As it was before its first use. All but a function's cache is put back afterwards."""
        if _is_cached(held := self._held):
            held.cache_clear()
            yield
            return
        empty = held.copy() if isinstance(held, dict | list) else None
        if empty is not None:
            empty.clear()
        setattr(self.owner, self.attribute, empty)
        try:
            yield
        finally:
            setattr(self.owner, self.attribute, held)


def stores_of(port: Adapter) -> list[Store]:
    """The filled ones in the cells' classes, their modules, and what those import of the user's."""
    classes = [kind for node in port.parts for kind in node.kind.__mro__ if _is_own(kind)]
    modules = _modules(classes)
    named = [held for module in modules for held in vars(module).values() if _is_own(held)]
    classes += [held for held in named if isinstance(held, type)]
    owners = dict.fromkeys([*classes, *modules, *_modules(named)])
    stores = (Store(owner, name) for owner in owners for name in list(vars(owner)))
    return [store for store in stores if store.attribute[:2] != "__" and store.is_filled(port)]


def _is_cached(held: Any) -> bool:
    return hasattr(type(held), "cache_info")


def _is_own(held: Any) -> bool:
    return isinstance(held, type | FunctionType | ModuleType) and not is_library(_home(held))


def _home(held: Any) -> str:
    return str(held.__name__ if isinstance(held, ModuleType) else held.__module__)


def _modules(things: list[Any]) -> list[ModuleType]:
    return [sys.modules[name] for name in dict.fromkeys(map(_home, things)) if name in sys.modules]
