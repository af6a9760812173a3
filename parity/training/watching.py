"""What goes into and out of each layer in one pass, and where a half-precision pass goes wrong."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from parity import trees
from parity.capture.masks import Padding
from parity.frameworks.adapter import Adapter, Arguments
from parity.precision.formats import FLOAT16_MASK
from parity.records import Array, Node
from parity.training.objective import error_of


def plain_path(path: str) -> str:
    """O2 and O3 put cells of their own around the port and its norms."""
    return ".".join(name for name in path.split(".") if name != "_backbone")


def _path_of(node: Node) -> str | None:
    return None if node.kind.__name__ in ("_OutputTo16", "_OutputTo32") else plain_path(node.path)


@dataclass(frozen=True)
class Passing:
    maker: str
    """The layer whose own code computed it, unless it only passes it on."""
    values: Array


class Watch:
    """An observer. It notes the layers' dtypes and, if it ``keeps`` them, their tensors."""

    def __init__(self, adapter: Adapter, keeps: bool) -> None:
        self._adapter, self._keeps = adapter, keeps
        self._open: list[str] = []
        self._calls = Counter[tuple[Any, ...]]()
        self.dtypes: dict[str, str] = {}
        """Of the first result of each layer that holds weights or no other layers."""
        self.tensors: dict[tuple[Any, ...], Passing] = {}
        """In the order of the pass."""

    def enter(self, node: Node, arguments: Arguments) -> Arguments:
        if (path := _path_of(node)) is not None:
            self._hear((path, "input"), self._open[-1] if self._open else "", arguments)
            self._open.append(path)
        return arguments

    def leave(self, node: Node, result: Any) -> Any:
        if (path := _path_of(node)) is not None:
            dtypes = self._hear((path, "output"), self._open.pop(), result)
            if dtypes and (node.weights or not node.children):
                self.dtypes.setdefault(path, dtypes[0])
        return result

    def abandon(self) -> None:
        """The pass is given up."""

    def _hear(self, gate: tuple[str, str], maker: str, tree: Any) -> list[str]:
        adapter = self._adapter
        tensors = [t for _, t in trees.leaves(tree, adapter.tensor_type)]
        tensors = [tensor for tensor in tensors if "float" in adapter.dtype_of(tensor)]
        self._calls[gate] += 1
        for place, tensor in enumerate(tensors if self._keeps else ()):
            key = (*gate, self._calls[gate], place)
            self.tensors[key] = Passing(maker, adapter.to_numpy(tensor).copy())
        return list(map(adapter.dtype_of, tensors))


def first_wrong(
    full: Watch, half: Watch, padding: Padding, limit: float | None
) -> tuple[Passing, Array] | None:
    """The first tensor that is no longer finite or, with a limit, that is off by more.

    With it come its values in float32. A mask that has become -inf is not yet wrong.
    """
    for key, passing in half.tensors.items():
        if key in full.tensors and (due := full.tensors[key].values).shape == passing.values.shape:
            is_masked = (due <= FLOAT16_MASK) & (passing.values == -np.inf)
            if (np.isfinite(due) & ~np.isfinite(passing.values) & ~is_masked).any():
                return passing, due
            if limit is not None and error_of(due, passing.values, padding) > limit:
                return passing, due
    return None
