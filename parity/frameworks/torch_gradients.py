"""Record the reference's backward pass by listening to its graph, which stays as it is."""

from __future__ import annotations

import re
import sys
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.hooks import RemovableHandle

from parity import trees
from parity.frameworks.adapter import Arguments, Observer, invoke
from parity.frameworks.intercepting_torch import FunctionCall, Intercepting
from parity.frameworks.torch_side import TorchAdapter, to_numpy
from parity.gradients.flows import Alteration, Flows, Tap, written_at
from parity.records import Array, Node, Weight
from parity.runs.trace import Side

_operators_so_far = torch._C._autograd._get_sequence_nr

_KINKED = re.compile(
    r"(leaky_|p)?relu6?|selu|hard\w+|softshrink|threshold|abs(olute)?|cl(amp|ip)(_min|_max)?"
    r"|[af]?(max|min)(imum)?|\w*max_pool.*|topk|sort|[gl][te]|(greater|less)(_equal)?"
)
"""The functions that choose a side, or an element."""
_FACTORS = {
    "Mul|Mm|Bmm|Mv|Dot|Matmul|Linear": (0, 1),
    "Addmm|Addmv|Baddbmm|Addcmul": (1, 2),
    ".*(Convolution|Norm|Prelu).*": (1,),
    "Lerp": (2,),
}
"""The operators that multiply, and which of their operands do."""
_LEAVE_0 = {"Add", "Sub", "Rsub", "Exp", "Sigmoid", "Softplus", "Softmax", "Cos"}
"""Those that make something else of 0."""


class TapedAdapter(TorchAdapter):
    """While it is `taping`, a run builds the graph."""

    tape: Tape | None = None

    @contextmanager
    def taping(self, variables: Collection[trees.Slot]) -> Iterator[Tape]:
        """``variables`` are the inputs that take a gradient."""
        self.tape = Tape(self, variables)
        try:
            yield self.tape
        finally:
            self.tape = None

    def run(self, arguments: Arguments, observer: Observer | None = None) -> Any:
        if not self.tape:
            return super().run(arguments, observer)
        self.tape.inner = observer
        return self.perform(partial(self.tape.forward, arguments), self.tape)

    def is_trainable(self, weight: Weight) -> bool:
        return bool(weight.required and self.tensors[weight].requires_grad)

    def has_backward_hooks(self, node: Node) -> bool:
        module = self.parts[node]
        return bool(module._backward_hooks or module._backward_pre_hooks)

    def at_kinks(self, arguments: Arguments) -> list[tuple[Array, tuple[float | None, ...]]]:
        """What one pass gives to such functions, each with the bounds if that is a clamp."""
        found = []

        def handle(call: FunctionCall) -> Any:
            given = (call.args, call.kwargs) if _KINKED.fullmatch(call.name) else ()
            for _, tensor in trees.leaves(given, torch.Tensor):
                if tensor.dtype == torch.float32 and tensor.numel() > 1:
                    found.append((np.array(to_numpy(tensor), order="C"), _bounds(call)))
            return call.make()

        with Intercepting(handle):
            self.run(arguments)
        return found

    @contextmanager
    def overruling(self, is_lifted: Callable[[Alteration], bool]) -> Iterator[None]:
        """Ask about each line that stops a gradient or hooks one. A lifted one does nothing."""

        def asking(kind: Any, usual: Any, lifted: Any = lambda tensor: tensor) -> Any:
            def call(tensor: Any, *args: Any, **kwargs: Any) -> Any:
                caller = sys._getframe(1)
                package = caller.f_globals.get("__name__", "").partition(".")[0]
                matters = package not in ("parity", "torch") and tensor.requires_grad
                place = caller.f_code.co_filename, caller.f_lineno
                if matters and is_lifted(Alteration(kind, place)):
                    return lifted(tensor)
                return usual(tensor, *args, **kwargs)

            return call

        tensor_type: Any = torch.Tensor
        data, idle = tensor_type.data, RemovableHandle(OrderedDict())
        stand_ins = {
            "detach": asking("detach", tensor_type.detach),
            "data": property(asking(".data", data.__get__), data.__set__),
            "register_hook": asking("hook", tensor_type.register_hook, lambda _: idle),
        }
        with ExitStack() as undo:
            for tensor in self.tensors.values():
                hooks = tensor._backward_hooks or {}
                for key, hook in list(hooks.items()):
                    if (place := written_at(hook)) and is_lifted(Alteration("hook", place)):
                        undo.callback(hooks.update, {key: hook})
                        hooks[key] = lambda _: None
            undo.enter_context(patch.multiple(torch.Tensor, **stand_ins))
            yield

    def with_gradient(self, tensor: Any, values: Array) -> Any:
        """A tensor of these values, whose gradient goes to that one."""
        return tensor + (self.from_numpy(values).to(tensor) - tensor).detach().nan_to_num(0, 0, 0)

    def replace_gradient(self, tensor: Any, values: Array) -> None:
        tensor.register_hook(lambda found: None if found is None else found.new_tensor(values))


class Tape:
    """The observer that notes where each call's tensors lie in the graph."""

    def __init__(self, reference: TapedAdapter, variables: Collection[trees.Slot]) -> None:
        self.inner: Observer | None = None
        self.result: Any = None
        self._reference, self._variables = reference, variables
        rows = ((node, vars(part).get("padding_idx")) for node, part in reference.parts.items())
        self._flows = Flows(padding_rows={n: r for n, r in rows if n.weights and type(r) is int})
        self._leaves: list[Any] = []
        self._tensors: dict[tuple[Any, int], int] = {}
        self._open: list[tuple[int, list[Tap]]] = []
        self._calls = 0
        self._turns: list[tuple[int, int]] = []
        """From which operator on each call's own code ran."""

    def forward(self, arguments: Arguments) -> Any:
        def varied(slot: trees.Slot, leaf: Any) -> Any:
            if slot not in self._variables:
                return leaf
            self._leaves.append(leaf.requires_grad_())
            return leaf.clone()  # the model may change it in place

        def at_once(function: Any, keeps_seed: bool, *given: Any) -> Any:
            """A re-entrant checkpoint would build its graph only on the way back."""
            return function(*given)

        with torch.enable_grad(), ExitStack() as undo:
            undo.enter_context(patch.object(CheckpointFunction, "apply", at_once))
            if any(isinstance(part, torch.nn.RNNBase) for part in self._reference.parts.values()):
                # cuDNN's recurrent layers have no backward pass in evaluation mode.
                undo.callback(
                    setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled
                )
                torch.backends.cudnn.enabled = False
            self.result = invoke(self._reference.model, trees.rebuild(arguments, varied))
        return self.result

    @property
    def running(self) -> int | None:
        """The index of the call whose own code is."""
        return self._open[-1][0] if self._open else None

    def enter(self, node: Node, arguments: Arguments) -> Any:
        self._open.append((self._calls, self._tap(self._calls, "input", arguments)))
        self._turns.append((_operators_so_far(), self._calls))
        self._calls += 1
        return self.inner.enter(node, arguments) if self.inner else arguments

    def leave(self, node: Node, result: Any) -> Any:
        # Linear returns a view. Changed in place, that would drop out of the graph.
        is_view = isinstance(result, torch.Tensor) and result._base is not None
        if is_view and node.weights and not node.children:
            result = result.clone()
        result = self.inner.leave(node, result) if self.inner else result
        index, inputs = self._open.pop()
        self._tap(index, "output", result)
        for tap in inputs:
            tap.end = _operators_so_far()
        self._turns.append((_operators_so_far(), self._open[-1][0] if self._open else -1))
        return result

    def abandon(self) -> None:
        self._open.pop()
        if self.inner:
            self.inner.abandon()

    def backward(self, objective: Callable[[Any], Any], factor: float = 1.0) -> tuple[float, Flows]:
        """The objective's value and its gradients, which pass through the graph times a factor."""
        with torch.enable_grad():
            loss = objective(self.result)
            if loss.requires_grad:
                work = partial(self._differentiate, loss * factor, factor)
                self._reference.perform(work, what="its backward pass")
        self.result = None
        self._tensors.clear()
        return float(loss.detach()), self._flows

    def _differentiate(self, loss: Any, factor: float) -> None:
        def read(gradient: Any) -> Array:
            return to_numpy(gradient if factor == 1 else gradient / factor)

        reference = self._reference
        weights = list(filter(reference.is_trainable, reference.tensors))
        takers = _takers(loss)
        with ExitStack() as undo:
            for operator in takers:
                if hook := self._listener(operator, read):
                    undo.callback(operator.register_hook(hook).remove)
            wanted = [*(reference.tensors[weight] for weight in weights), *self._leaves]
            found = torch.autograd.grad(loss, wanted, allow_unused=True)
        gradients = zip(weights, found, strict=False)
        self._flows.parameters = {weight: read(g) for weight, g in gradients if g is not None}
        leaves = {id(each.variable): each for each in takers if hasattr(each, "variable")}
        for weight in self._flows.parameters:
            if _multiplies(leaves.get(id(reference.tensors[weight])), takers):
                self._flows.factors.add(weight)

    def _listener(self, operator: Any, read: Callable[[Any], Array]) -> Any:
        number, shares = operator._sequence_nr(), self._flows.shares
        if isinstance(operator, BackwardCFunction):
            turn = bisect_right(self._turns, number, key=lambda turn: turn[0]) - 1
            self._flows.customs[self._turns[turn][1]] = operator.name().removesuffix("Backward")
        tapped = [
            (position, self._tensors[edge])
            for position, edge in enumerate(operator.next_functions)
            if edge in self._tensors
        ]

        def hear(sent: tuple[Any, ...], _: Any) -> None:
            for position, tensor in tapped:
                if sent[position] is not None:
                    shares[tensor].append((number, read(sent[position])))

        return tapped and hear

    def _tap(self, index: int, side: Side, tree: Any) -> list[Tap]:
        taps = []
        for slot, tensor in trees.leaves(tree, torch.Tensor):
            number = None
            if tensor.requires_grad:
                edge = get_gradient_edge(tensor)
                number = self._tensors.setdefault((edge.node, edge.output_nr), len(self._tensors))
            taps.append(Tap(number, _operators_so_far(), is_dark=not torch.is_grad_enabled()))
            self._flows.taps[index, side, slot] = taps[-1]
        return taps


@cache
def clamp_passes_on_bound() -> bool:
    """Whether an element that lies exactly on a bound gets its gradient. Releases differ."""
    with torch.inference_mode(False), torch.enable_grad():
        on = torch.zeros((), requires_grad=True)
        return bool(torch.autograd.grad(on.clamp(min=0), on)[0])


def _bounds(call: FunctionCall) -> tuple[float | None, ...]:
    if not call.name.startswith(("clamp", "clip")):
        return ()
    is_upper = call.name == "clamp_max"
    bounds = None if is_upper else call.argument(1, "min"), call.argument(2 - is_upper, "max")
    return tuple(bound if isinstance(bound, int | float) else None for bound in bounds)


def _takers(loss: Any) -> dict[Any, list[tuple[Any, int]]]:
    """Each operator of the graph, with those that take its results, and as which operand."""
    found: dict[Any, list[tuple[Any, int]]] = {loss.grad_fn: []}
    waiting = [loss.grad_fn]
    while waiting:
        taker = waiting.pop()
        for position, (operator, _) in enumerate(taker.next_functions):
            if operator is not None:
                waiting += [operator] * (operator not in found)
                found.setdefault(operator, []).append((taker, position))
    return found


def _multiplies(source: Any, takers: dict[Any, list[tuple[Any, int]]]) -> bool:
    """Whether a weight, or something made of it alone, is a factor. A bias is none."""
    waiting, seen = [source], set()
    while waiting:
        for taker, position in takers.get(waiting.pop(), ()):
            name = taker.name().partition("Backward")[0]
            if position in _factors_of(name):
                return True
            is_alone = sum(operator is not None for operator, _ in taker.next_functions) == 1
            if is_alone and taker not in seen and not _factors_of(name) and name not in _LEAVE_0:
                seen.add(taker)
                waiting.append(taker)
    return False


@cache
def _factors_of(name: str) -> tuple[int, ...]:
    return next((found for names, found in _FACTORS.items() if re.fullmatch(names, name)), ())
