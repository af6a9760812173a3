"""Record one pass of the reference."""

from __future__ import annotations

import weakref
from contextlib import nullcontext
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

from parity import trees
from parity.capture.assembly import Assembly, CloseUp, Listener, Operation, Tensors
from parity.capture.contents import Contents, Seen
from parity.capture.inputs import Feed
from parity.capture.masks import Padding
from parity.capture.store import MEMORY, Store
from parity.frameworks.adapter import Arguments
from parity.records import Array, Moments, Node, Opaque, Recording

if TYPE_CHECKING:
    from parity.frameworks.torch_side import TorchAdapter

PLAIN = (bool, int, float, str, bytes, type(None))


def record(
    reference: TorchAdapter,
    feed: Feed,
    padding: Padding,
    close_up: CloseUp | None = None,
    memory: int = MEMORY,
) -> Recording:
    store = Store(memory)
    assembly = Assembly(reference.root, padding, close_up, store.release)
    recorder = Recorder(reference, padding, Contents(store.keep), assembly, bool(close_up))
    return assembly.finish(recorder.run(feed))


class Recorder:
    """Tells a listener of each module's call and, if asked, of each operator."""

    def __init__(
        self,
        reference: TorchAdapter,
        padding: Padding,
        contents: Contents,
        listener: Listener,
        operators: bool,
    ) -> None:
        self._reference, self._padding = reference, padding
        self._contents, self._listener, self._hears_operators = contents, listener, operators
        self._quiet = reference.unheard if operators else nullcontext
        self._open: list[Node] = []
        self._serials = count()
        self._tensors: dict[int, tuple[weakref.ref[Any], object, Seen]] = {}

    def run(self, feed: Feed) -> Any:
        """The model's result, as `Assembly.finish` takes it."""
        reference = self._reference
        arguments = feed.for_model(reference)
        operators = reference.operators(self._operator) if self._hears_operators else nullcontext()
        with operators, reference.hearing_dropout(self._dropout):
            result = reference.run(arguments, self)
        return self._outline(result)

    def enter(self, node: Node, arguments: Arguments) -> Arguments:
        with self._quiet():
            self._listener.enter(node, self._read(arguments))
        self._open.append(node)
        return arguments

    def leave(self, node: Node, result: Any) -> Any:
        self._open.pop()
        with self._quiet():
            self._listener.leave(self._read(result))
        return result

    def abandon(self) -> None:
        self._open.pop()
        self._listener.abandon()

    def _dropout(self, rate: float) -> None:
        """A rate of 0 says nothing: code often passes that outside training."""
        if self._open and rate:
            self._listener.dropout(rate)

    def _operator(self, name: str, arguments: list[Any], result: Any) -> None:
        reference = self._reference
        if not self._open or not isinstance(result, reference.tensor_type | tuple):
            return
        node = self._open[-1]
        if node.builtin and len(node.weights) <= 2 and not node.children:
            return  # one operator, whose result is the module's
        tensors = [tensor for _, tensor in trees.leaves(arguments, reference.tensor_type)]
        weights = [weight for tensor in tensors if (weight := reference.weight_in(tensor))]
        given = [tensor for tensor in tensors if not reference.weight_in(tensor)] if weights else []
        for _, tensor in trees.leaves(result, reference.tensor_type):
            array = reference.to_numpy(tensor)
            if array.dtype.kind != "f" or not array.size or reference.weight_in(tensor):
                continue
            is_moved = tensors and reference.rearranges(tensors[0], tensor)
            operation = Operation(
                name,
                weights,
                array.shape,
                array.nbytes,
                partial(self._moments, array[None]),
                partial(self._moments, array.swapaxes(0, 1) if array.ndim == 4 else ()),
                None if is_moved else partial(self._read_both, given, tensor),
            )
            self._listener.operator(operation)

    def _moments(self, parts: Any) -> list[Moments]:
        hidden = self._padding.hidden
        return [m for part in parts for m in Moments.with_and_without(part, hidden(part.shape))]

    def _read_both(self, given: list[Any], made: Any) -> tuple[Tensors, Tensors]:
        return self._read(given), self._read(made)

    def _read(self, tree: Any) -> Tensors:
        found = {}
        for slot, tensor in trees.leaves(tree, self._reference.tensor_type):
            stamp = self._reference.stamp(tensor)
            held, earlier, seen = self._tensors.get(id(tensor), (None, None, None))
            seen = seen if held and held() is tensor else None
            if not seen or stamp is None or stamp != earlier:
                if not (array := self._reference.to_numpy(tensor)).size:
                    continue
                seen = self._seen(array, seen.tensor if seen else next(self._serials))
                self._tensors[id(tensor)] = (weakref.ref(tensor), stamp, seen)
            found[slot] = seen
        return found

    def _seen(self, array: Array, serial: int) -> Seen:
        return Seen(self._contents.of(array), array.shape, serial)

    def _outline(self, result: Any) -> Any:
        if isinstance(result, self._reference.tensor_type):
            return self._seen(self._reference.to_numpy(result), next(self._serials))
        members = trees.branches(result)
        if members is None:
            return result if isinstance(result, PLAIN) else Opaque(type(result).__name__)
        return {key: self._outline(member) for key, member in members}
