"""Compare a port with itself: tape a pass that is known to be right, and hold another one to it.

Both passes have the same cells, so every tensor has its counterpart and is replaced with it. A
tensor that still differs was made wrong by the very code that handed it over.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from parity import trees
from parity.capture.probes import identical, signature
from parity.frameworks.adapter import Arguments
from parity.frameworks.listening import Gate, Listener
from parity.judging.measure import measure
from parity.records import Array, Node, Shape, Value
from parity.result import Bound, Measurement

if TYPE_CHECKING:
    from parity.frameworks.mindspore_side import MindSporeAdapter

_SUDDEN = 30

Hidden = Callable[[Shape, bool], Array | None]
"""From a tensor's shape, and whether it is floating, to its positions that are not judged."""


@dataclass(eq=False)
class Take:
    """One call of a cell on a tape."""

    node: Node
    parent: Take | None
    called_at: tuple[str, int] | None
    children: list[Take] = field(default_factory=list)
    arrays: dict[Gate, Array] = field(default_factory=dict)
    given: set[Any] = field(default_factory=set)
    """Its arguments that are not None."""
    entries: set[Gate] = field(default_factory=set)
    """The input tensors that lie directly in a plain list or dict."""
    numbers: dict[Any, int] = field(default_factory=dict)
    """Its arguments that are plain integers."""
    changed: set[Any] = field(default_factory=set)
    """The arguments that it changed in place. The caller counts on that, so they stay."""

    def walk(self) -> Iterator[Take]:
        yield self
        for child in self.children:
            yield from child.walk()


def record_tape(port: MindSporeAdapter, work: Callable[[], Any]) -> Take:
    """The top take stands for ``work``, whose calls are its children."""
    recorder = _Recorder(port)
    port.perform(work, recorder)
    return recorder.top


def play(take: Take, arrays: Mapping[Take, Mapping[Gate, Array]], listener: Listener) -> None:
    """Tell a listener of a call that was taped."""
    listener.begin(take.node)
    for side, children in (("input", take.children), ("output", [])):
        for gate, array in arrays[take].items():
            if gate[0] == side:
                listener.tensor(gate, array)
        for child in children:
            play(child, arrays, listener)
    listener.end()


def gates_of(tape: Take, replacing: bool = True) -> dict[Node, set[Gate]]:
    """For each cell, its tensors or, if ``replacing``, those that can be replaced with copies."""
    gates: dict[Node, set[Gate]] = defaultdict(set)
    for take in tape.walk():
        gates[take.node].update(take.arrays)
    for take in tape.walk() if replacing else ():
        gates[take.node] -= {g for g in take.arrays if g[0] == "input" and g[1] in take.changed}
    return dict(gates)


class _Recorder:
    def __init__(self, port: MindSporeAdapter) -> None:
        self.top = Take(port.root, None, None)
        self._port = port
        self._open: list[tuple[Take, Arguments]] = [(self.top, {})]
        self._kept: dict[tuple[Any, ...], Array] = {}

    def enter(self, node: Node, arguments: Arguments) -> Arguments:
        parent = self._open[-1][0]
        take = Take(node, parent, self._port.call_site(), arrays=self._read("input", arguments))
        take.given = {key for key, given in arguments.items() if given is not None}
        held = {key for key, given in arguments.items() if type(given) in (list, dict)}
        take.entries = {gate for gate in take.arrays if len(gate) == 3 and gate[1] in held}
        take.numbers = {key: given for key, given in arguments.items() if type(given) is int}
        parent.children.append(take)
        self._open.append((take, arguments))
        return arguments

    def leave(self, node: Node, result: Any) -> Any:
        take, arguments = self._open.pop()
        before, after = take.arrays, self._read("input", arguments)
        take.changed = {g[1] for g in {*before, *after} if before.get(g) is not after.get(g)}
        take.arrays.update(self._read("output", result))
        return result

    def abandon(self) -> None:
        self._open.pop()

    def _read(self, side: str, tree: Any) -> dict[Gate, Array]:
        """Copies of the tensors. Equal ones share a copy."""
        arrays = {}
        for slot, tensor in trees.leaves(tree, self._port.tensor_type):
            if (array := np.asarray(self._port.to_numpy(tensor), order="C")).size:
                key: tuple[Any, ...] = (array.shape, signature(array))
                while key in self._kept and not identical(self._kept[key], array):
                    key += (None,)
                if key not in self._kept:
                    self._kept[key] = array.copy()
                arrays[(side, *slot)] = self._kept[key]
        return arrays


class _Call(Protocol):
    @property
    def node(self) -> Node: ...

    @property
    def children(self) -> Sequence[Any]: ...


class Cursor[C: _Call]:
    """A listener that keeps its place in the calls of an earlier pass."""

    def __init__(self, first: Sequence[C]) -> None:
        self.heard: set[C] = set()
        self._open: list[C | None] = []
        self._ahead: list[list[C]] = [list(first)]

    @property
    def call(self) -> C | None:
        """The counterpart of the innermost open call, if the earlier pass made such a call."""
        return self._open[-1]

    def begin(self, node: Node) -> None:
        ahead = self._ahead[-1]
        call = next((call for call in ahead if call.node is node), None)
        # Under lazy_inline all blocks share one graph, and it names the first.
        call = call or next((call for call in ahead if call.node.pattern == node.pattern), None)
        if call:
            ahead.remove(call)
            self.heard.add(call)
        self._open.append(call)
        self._ahead.append(list(call.children) if call else [])

    def end(self) -> None:
        self._open.pop()
        self._ahead.pop()


@dataclass(frozen=True, eq=False)
class Difference:
    take: Take
    gate: Gate
    shape: Shape | None
    """None if the tensor is missing from its list or dict."""
    measurement: Measurement | None
    """None if the shapes differ."""
    before: float = 0.0
    """The largest error of any tensor before it."""

    @property
    def is_sudden(self) -> bool:
        """In a pass where nothing is replaced: rounding does not build up as fast as this."""
        return not self.measurement or self.measurement.error > _SUDDEN * self.before

    @property
    def supplier(self) -> Take:
        """The call whose code handed the tensor over."""
        return self.take if self.gate[0] == "output" else self.take.parent or self.take


def against(array: Array, due: Array, hidden: Hidden) -> Measurement:
    floating = due.dtype.kind in "fc"
    unjudged = hidden(due.shape, floating)
    return measure(array, Value(lambda: due, due.shape, floating, None, 0, -1, hidden=unjudged))


class Follower(Cursor[Take]):
    """Measures each tensor against the tape's, and puts the tape's in its place."""

    def __init__(self, tape: Take, hidden: Hidden, limit: Callable[[Node], Bound]) -> None:
        super().__init__(tape.children)
        self.differences: list[Difference] = []
        self._hidden = hidden
        self._limit = limit
        self._largest = 0.0
        self._unheard: dict[Take, set[Gate]] = {}

    def begin(self, node: Node) -> None:
        super().begin(node)
        if (take := self.call) and take.parent and take.parent.parent:
            due = take.entries & take.arrays.keys()
            self._unheard[take] = {gate for gate in due if gate[1] not in take.changed}

    def end(self) -> None:
        """A call that was not given all it needs is not to blame for what it did."""
        if (take := self.call) and (missing := self._unheard.pop(take, None)):
            inside = set(take.walk())
            if wrong := [d for d in self.differences if d.supplier in inside]:
                del self.differences[self.differences.index(wrong[0]) :]
                self.differences.append(Difference(take, min(missing, key=str), None, None))
        super().end()

    def tensor(self, gate: Gate, array: Array) -> Array | None:
        take = self.call
        if take is None or (due := take.arrays.get(gate)) is None:
            return None
        self._unheard.get(take, set()).discard(gate)
        if due.shape != array.shape:
            self.differences.append(Difference(take, gate, array.shape, None))
            return None
        if identical(np.asarray(array, order="C"), due):
            return None
        found = against(array, due, self._hidden)
        difference = Difference(take, gate, array.shape, found, self._largest)
        self._largest = max(self._largest, found.error)
        if not self._limit(difference.supplier.node).admits(found):
            self.differences.append(difference)
        return due
