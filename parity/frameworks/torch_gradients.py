"""Record the reference's backward pass by listening to its graph, which stays as it is."""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from parity import trees
from parity.frameworks.adapter import Arguments, Observer, invoke
from parity.frameworks.torch_side import TorchAdapter, to_numpy
from parity.gradients.flows import Flows, Tap
from parity.judging.source import Place
from parity.records import Array, Node, Weight
from parity.runs.trace import Side

_operators_so_far = torch._C._autograd._get_sequence_nr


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

    def padding_row(self, node: Node) -> int | None:
        row = getattr(self.parts[node], "padding_idx", None)
        return row if isinstance(row, int) and node.weights else None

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
        self._flows = Flows()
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

        with torch.enable_grad():
            self.result = invoke(self._reference.model, trees.rebuild(arguments, varied))
        return self.result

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
        with ExitStack() as undo:
            for operator in _operators(loss):
                if hook := self._listener(operator, read):
                    undo.callback(operator.register_hook(hook).remove)
            wanted = [*(reference.tensors[weight] for weight in weights), *self._leaves]
            found = torch.autograd.grad(loss, wanted, allow_unused=True)
        gradients = zip(weights, found, strict=False)
        self._flows.parameters = {weight: read(g) for weight, g in gradients if g is not None}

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


def _operators(loss: Any) -> set[Any]:
    found, waiting = {loss.grad_fn}, [loss.grad_fn]
    while waiting:
        for operator, _ in waiting.pop().next_functions:
            if operator is not None and operator not in found:
                found.add(operator)
                waiting.append(operator)
    return found


@contextmanager
def overruling_detach(is_lifted: Callable[[Place], bool]) -> Iterator[None]:
    """Ask about each ``detach`` that stops a gradient, by its line. A lifted one does nothing."""
    detach = torch.Tensor.detach

    def asking(tensor: Any) -> Any:
        caller = sys._getframe(1)
        package = caller.f_globals.get("__name__", "").partition(".")[0]
        matters = tensor.requires_grad and package not in ("parity", "torch")
        if matters and is_lifted((caller.f_code.co_filename, caller.f_lineno)):
            return tensor
        return detach(tensor)

    with patch.object(torch.Tensor, "detach", asking):
        yield
