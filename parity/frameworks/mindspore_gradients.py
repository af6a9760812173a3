"""Differentiate a MindSpore port, stand in its backward pass, and read its graph."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any, Literal, NoReturn
from unittest.mock import patch

import mindspore as ms
from mindspore import ops
from mindspore.common._grad_function import _Function

from parity import trees
from parity.frameworks.adapter import Arguments, Observer, invoke
from parity.frameworks.mindspore_side import MindSporeAdapter
from parity.judging.source import Place
from parity.records import Array, Node, Weight

Device = Literal["stop", "copy", "bprop", "function", "hook"]
"""The ways in which code can change a gradient and leave the forward pass alone."""

_EXECUTOR = ms.common.api._pynative_executor
_MOVES = (
    *("Add", "BroadcastTo", "Cast", "Concat", "Contiguous", "ExpandDims", "Reshape", "Select"),
    *("Slice", "Split", "Squeeze", "StridedSlice", "Transpose", "View"),
)
_ARITHMETIC = (
    *("BatchMatMul", "BiasAdd", "Div", "MatMul", "Mean", "Mul", "Neg", "RealDiv", "ReduceMean"),
    *("ReduceSum", "Sub", "Sum"),
)


class _Stop(BaseException):
    """No handler in the port takes it for an error."""


class _Gate(_Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any, replacement: Any, passing: Callable[[Any], Any]) -> Any:
        ctx.passing = passing
        # An argument that is handed back counts as a view, and refuses an in-place write.
        return ops.stop_gradient(tensor if replacement is None else replacement)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return ctx.passing(gradient), None, None


def _is_ours(function: Any) -> bool:
    """A gate or an emulated operator, which is no custom function of the port's."""
    return isinstance(function, type) and function.__module__.startswith("parity.")


class _Context:
    """Takes what a custom function saves for a backward pass that it will not get."""

    needs_input_grad = (True,) * 32

    def __getattr__(self, name: str) -> Any:
        return lambda *_: None


class GradientAdapter(MindSporeAdapter):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.lifts_bprop: Callable[[], bool] = lambda: False
        """Asked in each watched call of a cell with a ``bprop``: is that to be ignored?"""

    @cached_property
    def trainable(self) -> dict[Weight, Any]:
        """Each parameter that an optimizer would get, under its first name."""
        found: dict[int, tuple[Weight, Any]] = {}
        for weight, tensor in self.tensors.items():
            if weight.required:
                found.setdefault(id(tensor), (weight, tensor))
        return dict(found.values())

    def differentiate(
        self,
        arguments: Arguments,
        objective: Callable[[Any], Any],
        variables: Collection[trees.Slot] = (),
        observer: Observer | None = None,
    ) -> tuple[float, dict[Weight, Array]]:
        """The objective of the model's result, and the gradients of the parameters."""
        varied = [leaf for slot, leaf in trees.leaves(arguments, ms.Tensor) if slot in variables]

        def loss(*_: Any) -> Any:
            return objective(invoke(self.model, arguments))

        return self._gradients(loss, varied, list(self.trainable), observer)

    def differentiate_until(
        self,
        arguments: Arguments,
        observer: Observer,
        objective: Callable[[], Any],
        weights: list[Weight],
    ) -> dict[Weight, Array]:
        """The gradients of a pass that the observer may `stop`."""

        def loss(*_: Any) -> Any:
            with suppress(_Stop):
                invoke(self.model, arguments)
            return objective()

        return self._gradients(loss, [], list(dict.fromkeys(weights)), observer)[1]

    def stop(self) -> NoReturn:
        raise _Stop

    def _gradients(
        self,
        loss: Callable[..., Any],
        varied: list[Any],
        weights: list[Weight],
        observer: Observer | None,
    ) -> tuple[float, dict[Weight, Array]]:
        def work() -> Any:
            given = (ms.Tensor(0.0), *varied)  # MindSpore wants something to differentiate by
            tensors = [self.tensors[weight] for weight in weights]
            return ms.value_and_grad(loss, tuple(range(len(given))), tensors or None)(*given)

        try:
            value, found = self.perform(work, observer, "its backward pass")
        except BaseException:
            _EXECUTOR.clear_res()  # or the gradient flag stays on, and some optimizers do nothing
            raise
        arrays = map(self.to_numpy, found[1]) if weights else ()
        return self.to_numpy(value).item(), dict(zip(weights, arrays, strict=True))

    def is_recording(self) -> bool:
        return bool(_EXECUTOR.requires_grad())

    def takes_gradient(self, tensor: Any) -> bool:
        return bool(tensor._requires_grad)

    def is_parameter(self, tensor: Any) -> bool:
        return isinstance(tensor, ms.Parameter)

    def gate(self, tensor: Any, replacement: Any, passing: Callable[[Any], Any]) -> Any:
        """The tensor or its replacement. Its gradient goes back through ``passing``."""
        return _Gate.apply(tensor, replacement, passing)

    def operator_of(self, tensor: Any) -> Any:
        """The node of the backward graph that takes this tensor's gradient, if any."""
        return tensor._grad_node if tensor._requires_grad else None

    def edge_of(self, tensor: Any) -> tuple[int, int]:
        return tensor._grad_node._unique_id(), tensor._output_index

    def operators_before(self, loss: Any) -> list[tuple[Any, tuple[str, int, int]]]:
        """In the order in which they ran, each with its name and the edge of its first operand."""
        found, waiting = {}, [self.operator_of(loss)]
        while waiting:
            operator = waiting.pop()
            if operator and not operator.is_leaf() and operator._unique_id() not in found:
                found[operator._unique_id()] = operator
                waiting += [earlier for earlier, _ in operator.next_functions]
        return [
            (operator, (operator.name(), source._unique_id(), position))
            for operator in sorted(found.values(), key=lambda each: each._sequence_nr())
            for source, position in operator.next_functions[:1]
            if source
        ]

    def hooks_on(self, weight: Weight) -> list[Any]:
        return list(self.tensors[weight].hooks())

    def through(self, hooks: list[Any], gradient: Array) -> Array | None:
        """What these hooks make of a gradient. None if they do not work outside a backward pass."""
        tensor = self.from_numpy(gradient)
        try:
            for hook in hooks:
                made = hook(tensor)
                tensor = tensor if made is None else made
            return self.to_numpy(tensor).reshape(gradient.shape)
        except Exception:
            return None

    def has_backward_hooks(self, node: Node) -> bool:
        cell = self.parts[node]
        return bool(cell._backward_hook or cell._backward_pre_hook)

    @contextmanager
    def without_backward_hooks(self, node: Node) -> Iterator[None]:
        cell = self.parts[node]
        with (
            patch.dict(cell._backward_hook, clear=True),
            patch.dict(cell._backward_pre_hook, clear=True),
        ):
            yield

    @contextmanager
    def _watching(
        self, observer: Observer, raised: list[tuple[BaseException, Node]]
    ) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(super()._watching(observer, raised))
            for node, cell in self.parts.items():
                attributes = vars(cell)
                if cell.has_bprop:
                    attributes["_call_custom_bprop"] = partial(self._around_bprop, node, observer)
                    undo.callback(attributes.pop, "_call_custom_bprop")
                if "_recompute_cell" in cell._cells:  # it would run out of sight
                    undo.callback(attributes.pop, "_recompute_cell")
                    attributes["_recompute_cell"] = None
            yield

    def _around_bprop(self, node: Node, observer: Observer, /, *args: Any, **kwargs: Any) -> Any:
        """Watch from outside: the ``construct`` of such a cell is not in the graph."""
        cell = self.parts[node]
        watched = cell.construct
        arguments = observer.enter(node, {**dict(enumerate(args)), **kwargs})
        assert isinstance(arguments, dict)
        vars(cell)["construct"] = watched.__wrapped__
        try:
            custom = partial(type(cell)._call_custom_bprop, cell)
            result = invoke(cell.construct if self.lifts_bprop() else custom, arguments)
        except Exception:
            observer.abandon()
            raise
        finally:
            vars(cell)["construct"] = watched
        return observer.leave(node, result)


class Walk:
    """Follows the backward graph from an operator to the nearest things that are ``known``.

    With each comes the most doubtful kind of operator on the way: 0 for moves and additions, 1 for
    arithmetic, and 2 for any other.
    """

    def __init__(self, known: Mapping[Any, Any]) -> None:
        self._names = {op._unique_id(): name for name, op in known.items() if op}
        self._reached: dict[int, dict[Any, int]] = {}
        self.functions: list[tuple[Place | None, dict[Any, int]]] = []
        """The custom functions that it has passed: their ``backward``, and what they reach."""

    def beyond(self, operator: Any) -> dict[Any, int]:
        found: dict[Any, int] = {}
        for earlier, _ in operator.next_functions:
            for name, doubt in self.at(earlier).items():
                found[name] = max(doubt, found.get(name, 0))
        return found

    def at(self, operator: Any) -> dict[Any, int]:
        if operator is None:
            return {}
        number = operator._unique_id()
        if number in self._names:
            return {self._names[number]: 0}
        if number not in self._reached:
            kind, found = operator.name(), self.beyond(operator)
            least = 0 if kind.startswith(_MOVES) else 1 if kind.startswith(_ARITHMETIC) else 2
            self._reached[number] = {name: max(doubt, least) for name, doubt in found.items()}
            if isinstance(operator, _Function.__base__):
                kinds = [each for each in _Function.__subclasses__() if each.__name__ == kind]
                codes = (each.backward.__code__ for each in kinds)
                place = next(((code.co_filename, code.co_firstlineno) for code in codes), None)
                if not any(map(_is_ours, kinds)):
                    self.functions.append((place, found))
        return self._reached[number]


@contextmanager
def overruling(is_lifted: Callable[[Device, list[Any]], bool]) -> Iterator[None]:
    """Ask about each operator that alters the gradient of some tensors. A lifted one does not."""

    def asking(device: Device, usual: Any, lifted: Any) -> Any:
        def call(owner: Any, *args: Any, **kwargs: Any) -> Any:
            tensors = [t for _, t in trees.leaves((owner, args), ms.Tensor) if t._requires_grad]
            skips = not _is_ours(owner) and tensors and is_lifted(device, tensors)
            return (lifted if skips else usual)(owner, *args, **kwargs)

        return call

    def identity(_: Any, *given: Any) -> Any:
        return given if given[1:] else given[0]

    def plainly(function: Any, *args: Any, **kwargs: Any) -> Any:
        takes_context = function.setup_context == _Function.setup_context
        return function.forward(*[_Context()] * takes_context, *args, **kwargs)

    operators: tuple[tuple[Any, Device], ...] = (
        (ops.StopGradient, "stop"),
        (ops.InsertGradientOf, "hook"),
        (ops.HookBackward, "hook"),
    )

    def users(device: Device, usual: Any, lifted: Any) -> Any:
        """MindSpore and parity make these calls too."""
        asked = asking(device, usual, lifted)

        def call(tensor: Any) -> Any:
            package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
            return (usual if package in ("mindspore", "parity") else asked)(tensor)

        return call

    hook = asking("hook", ms.Tensor.register_hook, lambda *_: _Context())
    apply = asking("function", vars(_Function)["apply"].__func__, plainly)
    with ExitStack() as undo:
        for kind, device in operators:
            call = asking(device, kind.__call__, identity)
            undo.enter_context(patch.object(kind, "__call__", call))
        for name in ("asnumpy", "numpy"):
            usual = getattr(ms.Tensor, name)
            undo.enter_context(patch.object(ms.Tensor, name, users("copy", usual, usual)))
        for kind in (ms.Parameter, ms.Tensor):
            data = inspect.getattr_static(kind, "data")
            read = users("stop", data.__get__, lambda tensor: tensor)
            undo.enter_context(patch.object(kind, "data", property(read, data.__set__)))
        undo.enter_context(patch.object(ms.Tensor, "register_hook", hook))
        undo.enter_context(patch.object(_Function, "apply", classmethod(apply)))
        yield
