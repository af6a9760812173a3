"""Record one pass of the reference."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from parity import trees
from parity.capture.inputs import Feed
from parity.capture.masks import Padding, is_mask
from parity.capture.probes import identical, signature
from parity.capture.store import Store
from parity.frameworks.adapter import Arguments
from parity.records import Array, Call, Moments, Node, Opaque, Recording, Shape, Value

if TYPE_CHECKING:
    from parity.frameworks.torch_side import TorchAdapter

_PLAIN = (bool, int, float, str, bytes, type(None))


@dataclass(frozen=True)
class CloseUp:
    """Which operators' results to keep, to place a fault that lies between two cells."""

    calls: Collection[int]
    """The numbers, in order of entry, of the module calls whose operators matter."""
    sizes: Collection[int]
    """The sizes of the port's tensors that nothing has explained."""
    budget: int
    """The most bytes to spend."""


def record(
    reference: TorchAdapter, feed: Feed, padding: Padding, close_up: CloseUp | None = None
) -> Recording:
    recorder = _Recorder(reference, padding, close_up)
    arguments = feed.for_model(reference)
    operators = reference.operators(recorder.operator) if close_up else nullcontext()
    with operators, reference.hearing_dropout(recorder.dropout):
        result = reference.run(arguments, recorder)
    return recorder.finish(result)


def _reshaped(load: Callable[[], Array], shape: Shape) -> Callable[[], Array]:
    return lambda: load().reshape(shape)


class _Recorder:
    def __init__(self, reference: TorchAdapter, padding: Padding, close_up: CloseUp | None) -> None:
        self._reference = reference
        self._padding = padding
        self._close_up = close_up
        self._quiet = reference.unheard if close_up else nullcontext
        self._budget = close_up.budget if close_up else 0
        self._store = Store()
        self._recording = Recording(reference.root, self._store.release)
        self._open: list[Call] = []
        self._modules = 0
        self._numbers = Counter[Node]()
        self._operators = Counter[Call]()
        self._known: dict[tuple[int, bytes], list[Value]] = defaultdict(list)
        self._tensors: dict[int, tuple[weakref.ref[Any], object, Value]] = {}
        self._unlabelled: set[Value] = set()

    def enter(self, node: Node, arguments: Arguments) -> Arguments:
        parent = self._open[-1] if self._open else None
        call = Call(node, self._numbers[node], self._modules, parent, weights=list(node.weights))
        self._numbers[node] += 1
        self._modules += 1
        with self._quiet():
            call.inputs = self._values(arguments, parent, (node.pattern, "input"))
        self._begin(call)
        self._open.append(call)
        return arguments

    def leave(self, node: Node, result: Any) -> Any:
        call = self._open.pop()
        with self._quiet():
            call.outputs = self._values(result, call, (node.pattern, "output"))
        call.end = len(self._recording.values)
        return result

    def abandon(self) -> None:
        self._open.pop()

    def dropout(self, rate: float) -> None:
        """A rate of 0 says nothing: code often passes that outside training."""
        if self._open and rate:
            self._open[-1].rates.append(rate)

    def operator(self, name: str, arguments: list[Any], result: Any) -> None:
        reference, close_up = self._reference, self._close_up
        if not self._open or not close_up or not isinstance(result, reference.tensor_type | tuple):
            return
        module = self._open[-1]
        if module.node.builtin and len(module.weights) <= 2 and not module.node.children:
            return  # one operator, whose result is the module's
        tensors = [tensor for _, tensor in trees.leaves(arguments, reference.tensor_type)]
        weights = [weight for tensor in tensors if (weight := reference.weight_in(tensor))]
        for _, tensor in trees.leaves(result, reference.tensor_type):
            array = reference.to_numpy(tensor)
            if array.dtype.kind != "f" or not array.size or reference.weight_in(tensor):
                continue
            self._operators[module] += 1
            self._summarise(array, close_up)
            if tensors and reference.rearranges(tensors[0], tensor):
                continue  # a reshape or transposition, which pairing sees through
            wanted = array.size in close_up.sizes or weights
            if module.index not in close_up.calls or not wanted or array.nbytes > self._budget:
                continue
            self._budget -= array.nbytes
            label = (module.node.pattern, self._operators[module])
            call = Call(module.node, module.number, module.index, module, name, weights)
            if weights:
                given = [tensor for tensor in tensors if not reference.weight_in(tensor)]
                call.inputs = self._values(given, module, label, provisional=True)
            self._begin(call)
            call.outputs = self._values(tensor, module, label, provisional=True)
            call.end = len(self._recording.values)

    def _summarise(self, array: Array, close_up: CloseUp) -> None:
        parts = [array]
        if array.ndim == 4 and array.size // array.shape[1] in close_up.sizes:
            parts += list(array.swapaxes(0, 1))  # the port may have a cell for each head
        for part in parts:
            found = Moments.with_and_without(part, self._padding.hidden(part.shape))
            self._recording.moments += [(part.size, moments) for moments in found]

    def finish(self, result: Any) -> Recording:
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
        if isinstance(result, self._reference.tensor_type):
            root = self._recording.calls[0] if self._recording.calls else None
            return self._value(self._reference.to_numpy(result), root, ("result",))
        members = trees.branches(result)
        if members is None:
            return result if isinstance(result, _PLAIN) else Opaque(type(result).__name__)
        return {key: self._outline(member) for key, member in members}

    def _begin(self, call: Call) -> None:
        call.start = len(self._recording.values)
        self._recording.calls.append(call)
        if call.parent:
            call.parent.children.append(call)

    def _values(
        self, tree: Any, maker: Call | None, label: tuple[Any, ...], provisional: bool = False
    ) -> dict[trees.Slot, Value]:
        values = {}
        for slot, tensor in trees.leaves(tree, self._reference.tensor_type):
            stamp = self._reference.stamp(tensor)
            seen, earlier, value = self._tensors.get(id(tensor), (None, None, None))
            if not (seen and seen() is tensor and stamp is not None and stamp == earlier and value):
                if not (array := self._reference.to_numpy(tensor)).size:
                    continue
                count = len(self._recording.values)
                value = self._value(array, maker, (*label, *slot))
                is_another = not provisional and not (seen and seen() is tensor)
                value.is_remade |= is_another and value.time < count
                self._tensors[id(tensor)] = (weakref.ref(tensor), stamp, value)
            # A module's boundary names a value alike in every block, inside the close-up or not.
            if not provisional and value in self._unlabelled:
                self._unlabelled.remove(value)
                value.label = (*label, *slot)
            values[slot] = value
        return values

    def _value(self, array: Array, maker: Call | None, label: tuple[Any, ...]) -> Value:
        """The record of this array: an earlier one if it holds the same."""
        array = np.asarray(array, order="C")
        values = self._recording.values
        alike = self._known[array.size, signature(array) if array.size else b""]
        same = next((value for value in alike[::-1][:4] if identical(value.load(), array)), None)
        value = same and next(
            (v for v in alike if v.content == same.content and v.shape == array.shape), None
        )
        if not value:
            floating = array.dtype.kind in "fc"
            value = Value(
                load=_reshaped(same.load, array.shape) if same else self._store.keep(array),
                shape=array.shape,
                floating=floating,
                maker=maker,
                time=len(values),
                content=same.content if same else len(values),
                label=label,
                hidden=self._padding.hidden(array.shape, floating),
                is_mask=is_mask(array),
            )
            values.append(value)
            alike.append(value)
            self._unlabelled.add(value)
        return value
