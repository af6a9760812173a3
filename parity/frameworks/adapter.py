"""What the two adapters share: listing a model's parts and watching its calls."""

from __future__ import annotations

import inspect
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Protocol

from parity.errors import ModelError, StorageError, origin, summarise
from parity.records import Array, Entry, Node, Weight

Arguments = dict[Any, Any]
"""A call's arguments: positional ones under their numbers, then keywords under their names."""

_SMALL_STATE = 1 << 16
_ADVICE = {
    "reference": "Check that the reference runs on these inputs by itself.",
    "port": "Fix that code, or the inputs if they do not suit it, and compare again.",
}


@dataclass(frozen=True)
class Replay:
    """An observer's answer to a call whose result it knows. The call is not made."""

    result: Any


class Observer(Protocol):
    """Sees each call of a pass, and may change what goes in and comes out."""

    def enter(self, node: Node, arguments: Arguments) -> Arguments | Replay: ...

    def leave(self, node: Node, result: Any) -> Any: ...

    def abandon(self) -> None:
        """The innermost open call raised."""


def invoke(function: Callable[..., Any], arguments: Arguments) -> Any:
    keywords = {key: value for key, value in arguments.items() if isinstance(key, str)}
    return function(*[arguments[key] for key in arguments if key not in keywords], **keywords)


class Adapter(ABC):
    """One model, seen without regard to its framework."""

    side: ClassVar[str]
    package: ClassVar[str]
    method: ClassVar[str]
    tensor_type: ClassVar[type]

    def __init__(self, model: Any) -> None:
        self.model = model
        self.parts: dict[Node, Any] = {}
        self.tensors: dict[Weight, Any] = {}
        self._is_held = False
        self.root = self._list("", model, None, set())
        floats = Counter[str]()
        for weight, tensor in self.tensors.items():
            floats[self.dtype_of(tensor)] += weight.size * weight.required
        self.dtype = floats.most_common(1)[0][0] if floats else None
        """The dtype of most of the weights, or None for a model without any."""

    @property
    @abstractmethod
    def device(self) -> str: ...

    @abstractmethod
    def to_numpy(self, tensor: Any) -> Array:
        """The tensor's values, which may share its memory. Half precision becomes float32."""

    def glance(self, tensor: Any) -> Array:
        """The same with no copy where one can be spared. It may be read-only and strided."""
        return self.to_numpy(tensor)

    @abstractmethod
    def from_numpy(self, array: Array, dtype: str | None = None) -> Any:
        """A tensor on the model's device that shares no memory with the array."""

    @abstractmethod
    def dtype_of(self, tensor: Any) -> str: ...

    @abstractmethod
    def overwrite(self, weight: Weight, array: Array) -> None: ...

    @staticmethod
    @abstractmethod
    def framework_attributes() -> frozenset[str]:
        """The attributes that the framework keeps on every part for its own use."""

    @abstractmethod
    def _children(self, part: Any) -> Iterable[tuple[str, Any]]: ...

    @abstractmethod
    def _state(self, part: Any) -> Iterable[tuple[str, Any, bool]]:
        """A part's own parameters and buffers, each with whether it needs a counterpart."""

    @abstractmethod
    def _saved(self, part: Any) -> Iterable[tuple[str, Any]]:
        """A part's own parameters and persistent buffers."""

    @abstractmethod
    def evaluating(self) -> AbstractContextManager[None]:
        """Evaluation mode and exact arithmetic, undone on exit."""

    @abstractmethod
    def wait(self) -> None:
        """Raise now any error of an operator that was launched asynchronously."""

    def variable(self, tree: Any) -> Any:
        """Tensors that a compiler must not take for constants."""
        return tree

    def _watchable(self, part: Any) -> bool:
        return True

    def _list(self, path: str, part: Any, parent: Node | None, seen: set[int]) -> Node:
        seen.add(id(part))
        method = getattr(type(part), self.method, None)
        builtin = str(getattr(method, "__module__", "")).partition(".")[0] == self.package
        node = Node(path, type(part), parent, builtin)
        self.parts[node] = part
        prefix = f"{path}." if path else ""
        inherited = self.framework_attributes()
        attributes: Iterable[tuple[str, Any, bool]] = (
            (name, value, False)
            for name, value in vars(part).items()
            if name not in inherited
            # MindSpore keeps a cell's initialiser as a lazy tensor, which reading would fill.
            if isinstance(value, self.tensor_type) and not getattr(value, "has_init", False)
        )
        own: set[int] = set()
        for name, tensor, required in (*self._state(part), *attributes):
            if tensor is not None and id(tensor) not in own and "float" in self.dtype_of(tensor):
                own.add(id(tensor))
                read = partial(self.to_numpy, tensor)
                weight = Weight(prefix + name, tuple(tensor.shape), required, read)
                if weight.size:
                    node.weights.append(weight)
                    self.tensors[weight] = tensor
        for name, child in self._children(part):
            if child is not None and id(child) not in seen:
                node.children.append(self._list(prefix + name, child, node, seen))
        return node

    @cached_property
    def entries(self) -> dict[Entry, Any]:
        """What a checkpoint of the model holds, with the tensors."""
        found: dict[int, tuple[Entry, Any]] = {}
        for node, part in self.parts.items():
            for leaf, tensor in self._saved(part):
                name = f"{node.path}.{leaf}" if node.path else leaf
                if id(tensor) in found:
                    found[id(tensor)][0].owners.append(node)
                    found[id(tensor)][0].aliases.append(name)
                elif tensor is not None and all(tensor.shape):
                    dtype = self.dtype_of(tensor)
                    trainable = "float" in dtype and bool(getattr(tensor, "requires_grad", False))
                    entry = Entry(name, tuple(tensor.shape), dtype, trainable, [node])
                    found[id(tensor)] = (entry, tensor)
        return dict(found.values())

    def signature(self) -> inspect.Signature | None:
        try:
            return inspect.signature(getattr(self.model, self.method))
        except (TypeError, ValueError):  # TorchScript methods have none
            return None

    @contextmanager
    def held(self, most: float = math.inf) -> Iterator[None]:
        """Evaluation mode for several calls that build on one another's state, as a cache does.

        Afterwards the buffers of at most that size are as before.
        """
        if self._is_held:
            yield
            return
        with self.evaluating(), self._state_kept(most):
            self._is_held = True
            try:
                yield
            finally:
                self._is_held = False

    def run(self, arguments: Arguments, observer: Observer | None = None) -> Any:
        """Call the model once in evaluation mode, and leave it as it was."""
        return self.perform(partial(invoke, self.model, arguments), observer)

    def perform(
        self, work: Callable[[], Any], observer: Observer | None = None, what: str = ""
    ) -> Any:
        """The same for any code that calls the model or its parts. ``what`` names it in errors."""
        raised: list[tuple[BaseException, Node]] = []
        watching = self._watching(observer, raised) if observer else nullcontext()
        with self.held(_SMALL_STATE), watching:
            try:
                result = work()
                self.wait()
                return result
            except StorageError:
                raise
            except Exception as error:
                causes = (error, error.__cause__)
                node = next((node for seen, node in raised if seen in causes), None)
                raise self._failure(node or self.root, error, what) from error
            finally:
                raised.clear()

    def _failure(self, node: Node, error: Exception, what: str) -> ModelError:
        place = f"layer {node.path!r}" if node.path else what or f"its top-level {self.method}()"
        return ModelError(
            f"The {self.side} raised in {place} ({node.kind.__name__}): {summarise(error)}\n"
            f"{origin(error)}{_ADVICE[self.side]}",
            self.side,
            node.path,
        )

    @contextmanager
    def _state_kept(self, most: float) -> Iterator[None]:
        """Put back running statistics and counters that a pass changes even in evaluation mode."""
        saved = [
            (weight, weight.read().copy())
            for weight in self.tensors
            if not weight.required and weight.size <= most
        ]
        try:
            yield
        finally:
            for weight, before in saved:
                if weight.read().tobytes() != before.tobytes():
                    self.overwrite(weight, before)

    @contextmanager
    def _watching(
        self, observer: Observer, raised: list[tuple[BaseException, Node]]
    ) -> Iterator[None]:
        """Shadow each part's forward method on the instance.

        Framework hooks would miss direct calls of the method, and MindSpore drops the forward
        hooks of a cell that has a ``bprop``.
        """
        shadowed: list[tuple[dict[str, Any], Any]] = []
        try:
            for node, part in self.parts.items():
                if self._watchable(part):
                    watched = self._watch(node, observer, raised)
                    shadowed.append((vars(part), vars(part).get(self.method)))
                    vars(part)[self.method] = watched
            yield
        finally:
            for attributes, before in shadowed:
                if before is None:
                    del attributes[self.method]
                else:
                    attributes[self.method] = before

    def _watch(
        self, node: Node, observer: Observer, raised: list[tuple[BaseException, Node]]
    ) -> Callable[..., Any]:
        method = getattr(self.parts[node], self.method)

        def watched(*args: Any, **kwargs: Any) -> Any:
            arguments = observer.enter(node, {**dict(enumerate(args)), **kwargs})
            if isinstance(arguments, Replay):
                return arguments.result
            try:
                result = invoke(method, arguments)
                self.wait()
            except Exception as error:
                raised.append((error, node))
                observer.abandon()
                raise
            return observer.leave(node, result)

        watched.__wrapped__ = method  # type: ignore[attr-defined]
        return watched
