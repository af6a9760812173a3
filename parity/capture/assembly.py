"""Put a `Recording` together from the events of a pass, as they happen or as a file has them."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass
from typing import Any, Protocol

from parity.capture.contents import Load, Seen
from parity.capture.masks import Padding
from parity.judging.measure import MASKED
from parity.records import Call, Moments, Node, Recording, Shape, Value, Weight
from parity.trees import Slot

Tensors = dict[Slot, Seen]


@dataclass(frozen=True)
class CloseUp:
    """Which operators' results to keep, to place a fault that lies between two cells."""

    calls: Container[int]
    """The numbers, in order of entry, of the module calls whose operators matter."""
    sizes: Collection[int]
    """The sizes of the port's tensors that nothing has explained."""
    budget: float
    """The most bytes to spend."""


@dataclass(frozen=True)
class Operation:
    """One result of an operator. Nothing is read until it is asked for."""

    name: str
    weights: list[Weight]
    shape: Shape
    nbytes: int
    moments: Callable[[], list[Moments]]
    moments_by_head: Callable[[], list[Moments]]
    """Of each slice along the second of four axes."""
    tensors: Callable[[], tuple[Tensors, Tensors]] | None
    """The operands, if it takes weights, and the result. None for a mere reshape or transposition,
    which pairing sees through."""


class Listener(Protocol):
    def enter(self, node: Node, given: Tensors) -> None: ...

    def leave(self, made: Tensors) -> None: ...

    def abandon(self) -> None: ...

    def dropout(self, rate: float) -> None: ...

    def operator(self, operation: Operation) -> None: ...


def _is_masked_where_hidden(value: Value) -> bool:
    """Scores over the positions, as a span's start. That the padding cannot win is the result."""
    hidden = value.hidden
    if hidden is None or hidden.shape != value.shape or not value.floating or value.is_mask:
        return False
    return bool((value.load()[hidden].real <= MASKED).all())


def _reshaped(load: Load, shape: Shape) -> Load:
    return lambda: load().reshape(shape)


class Assembly:
    def __init__(
        self, root: Node, padding: Padding, close_up: CloseUp | None, release: Callable[[], None]
    ) -> None:
        self._padding = padding
        self._close_up = close_up
        self._budget = close_up.budget if close_up else 0
        self._recording = Recording(root, release)
        self._open: list[Call] = []
        self._modules = 0
        self._numbers = Counter[Node]()
        self._operators = Counter[Call]()
        self._known: dict[tuple[int, Shape], Value] = {}
        self._tensors: set[int] = set()
        self._unlabelled: set[Value] = set()

    def enter(self, node: Node, given: Tensors) -> None:
        parent = self._open[-1] if self._open else None
        call = Call(node, self._numbers[node], self._modules, parent, weights=list(node.weights))
        self._numbers[node] += 1
        self._modules += 1
        call.inputs = self._values(given, parent, (node.pattern, "input"))
        self._begin(call)
        self._open.append(call)

    def leave(self, made: Tensors) -> None:
        call = self._open.pop()
        call.outputs = self._values(made, call, (call.node.pattern, "output"))
        call.end = len(self._recording.values)

    def abandon(self) -> None:
        self._open.pop()

    def dropout(self, rate: float) -> None:
        self._open[-1].rates.append(rate)

    def operator(self, operation: Operation) -> None:
        if not (close_up := self._close_up):
            return
        module, shape = self._open[-1], operation.shape
        size, moments = math.prod(shape), self._recording.moments
        self._operators[module] += 1
        moments += [(size, found) for found in operation.moments()]
        if len(shape) == 4 and size // shape[1] in close_up.sizes:  # a cell for each head
            moments += [(size // shape[1], found) for found in operation.moments_by_head()]
        is_wanted = (size in close_up.sizes or operation.weights) and module.index in close_up.calls
        if not operation.tensors or not is_wanted or operation.nbytes > self._budget:
            return
        self._budget -= operation.nbytes
        label = (module.node.pattern, self._operators[module])
        given, made = operation.tensors()
        name, weights = operation.name, operation.weights
        call = Call(module.node, module.number, module.index, module, name, weights)
        call.inputs = self._values(given, module, label, provisional=True)
        self._begin(call)
        call.outputs = self._values(made, module, label, provisional=True)
        call.end = len(self._recording.values)

    def finish(self, result: Any) -> Recording:
        """``result`` is the model's, as nested dicts with a `Seen` for each tensor."""
        recording = self._recording
        recording.result = self._outline(result)
        # A module that is never called, as attention's out_proj, works through its ancestor.
        calls: dict[Node, list[Call]] = defaultdict(list)
        for call in recording.calls:
            if not call.operator:
                calls[call.node].append(call)
        for node in recording.root.walk():
            user = node
            while user not in calls and user.parent:
                user = user.parent
            if user is not node:
                for call in calls.get(user, ()):
                    call.weights += node.weights
        return recording

    def _outline(self, result: Any) -> Any:
        if isinstance(result, Seen):
            value = self._value(result, next(iter(self._recording.calls), None), ("result",))
            value.hidden = None if _is_masked_where_hidden(value) else value.hidden
            return value
        if isinstance(result, dict):
            return {key: self._outline(member) for key, member in result.items()}
        return result

    def _begin(self, call: Call) -> None:
        call.start = len(self._recording.values)
        self._recording.calls.append(call)
        if call.parent:
            call.parent.children.append(call)

    def _values(
        self,
        tensors: Tensors,
        maker: Call | None,
        label: tuple[Any, ...],
        provisional: bool = False,
    ) -> dict[Slot, Value]:
        values = {}
        for slot, seen in tensors.items():
            count = len(self._recording.values)
            value = values[slot] = self._value(seen, maker, (*label, *slot))
            is_another = not provisional and seen.tensor not in self._tensors
            value.is_remade |= is_another and value.time < count
            self._tensors.add(seen.tensor)
            # A module's boundary names a value alike in every block, inside the close-up or not.
            if not provisional and value in self._unlabelled:
                self._unlabelled.remove(value)
                value.label = (*label, *slot)
        return values

    def _value(self, seen: Seen, maker: Call | None, label: tuple[Any, ...]) -> Value:
        content, shape, values = seen.content, seen.shape, self._recording.values
        if (value := self._known.get((content.number, shape))) is None:
            value = self._known[content.number, shape] = Value(
                load=content.load if shape == content.shape else _reshaped(content.load, shape),
                shape=shape,
                floating=content.floating,
                maker=maker,
                time=len(values),
                content=content.number,
                label=label,
                hidden=self._padding.hidden(shape, content.floating),
                is_mask=content.is_mask,
            )
            values.append(value)
            self._unlabelled.add(value)
        return value
