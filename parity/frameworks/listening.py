"""Follow a pass tensor by tensor, which is all that a compiled graph allows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, Protocol, get_args

from parity import trees
from parity.frameworks.adapter import Adapter, Arguments
from parity.records import Array, Node

Gate = tuple[Any, ...]
"""Where a tensor passes into or out of a call: ``"input"`` or ``"output"``, then its slot."""

Tap = Literal["operator", "interpreter", "overhearing"]
TAPS: tuple[Tap, ...] = get_args(Tap)
"""The ways into a graph, the best first.

The operator compiles several times faster than the interpreter's call, but suits only a graph that
is static throughout. Overhearing replaces nothing, so it copies no tensor that two cells share.
"""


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
        self.listener = listener
        self._gates = gates
        self._replacing = replacing

    def enter(self, node: Node, arguments: Arguments) -> Arguments:
        self.listener.begin(node)
        return dict(self._through(node, "input", arguments))

    def leave(self, node: Node, result: Any) -> Any:
        result = self._through(node, "output", result)
        self.listener.end()
        return result

    def abandon(self) -> None:
        self.listener.end()

    def heard(self, gate: Gate, tensor: Any) -> Any:
        """The tensor that goes on."""
        model = self._model
        array = model.to_numpy(tensor)
        given = self.listener.tensor(gate, array) if array.size else None
        if given is None or not self._replacing:
            return tensor
        return model.from_numpy(given, model.dtype_of(tensor))

    def _through(self, node: Node, side: str, tree: Any) -> Any:
        gates = self._gates.get(node, ())

        def heard(slot: trees.Slot, leaf: Any) -> Any:
            is_tapped = isinstance(leaf, self._model.tensor_type) and (side, *slot) in gates
            return self.heard((side, *slot), leaf) if is_tapped else leaf

        return trees.rebuild(tree, heard)
