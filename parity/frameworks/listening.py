"""Follow a pass tensor by tensor, which is all that a compiled graph allows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from parity import trees
from parity.frameworks.adapter import Adapter, Arguments
from parity.records import Array, Node

Gate = tuple[Any, ...]
"""Where a tensor passes into or out of a call: ``"input"`` or ``"output"``, then its slot."""


class Listener(Protocol):
    def begin(self, node: Node) -> None: ...

    def tensor(self, gate: Gate, array: Array) -> Array | None:
        """Hear a tensor of the innermost open call, and give one of its shape to replace it."""

    def end(self) -> None: ...


class Listening:
    """The observer that tells a listener of the calls that Python makes."""

    def __init__(
        self,
        model: Adapter,
        listener: Listener,
        gates: Mapping[Node, set[Gate]],
        replacing: bool = True,
    ) -> None:
        self._model = model
        self._listener = listener
        self._gates = gates
        self._replacing = replacing

    def enter(self, node: Node, arguments: Arguments) -> Arguments:
        self._listener.begin(node)
        return dict(self._through(node, "input", arguments))

    def leave(self, node: Node, result: Any) -> Any:
        result = self._through(node, "output", result)
        self._listener.end()
        return result

    def abandon(self) -> None:
        self._listener.end()

    def _through(self, node: Node, side: str, tree: Any) -> Any:
        model, gates = self._model, self._gates.get(node, ())

        def heard(slot: trees.Slot, leaf: Any) -> Any:
            if not isinstance(leaf, model.tensor_type) or (side, *slot) not in gates:
                return leaf
            given = self._listener.tensor((side, *slot), model.to_numpy(leaf))
            if given is None or not self._replacing:
                return leaf
            return model.from_numpy(given, model.dtype_of(leaf))

        return trees.rebuild(tree, heard)
