"""Write down the reference's steps, so that its mistakes can be tried without it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from parity import aten
from parity.diagnosis.tracing import Follower
from parity.errors import ModelError
from parity.frameworks.adapter import Arguments
from parity.live import Live
from parity.recordings.index import Computed, Function, Graph, Stored
from parity.records import Array, Call, Node, Recording, Shape, Value, Weight
from parity.runs.probing import is_probed, shortened, synthetic
from parity.steps import Step

_MOST_KEPT = 16 << 20
"""The largest result that is kept of an operator that a replay cannot run."""


def probed_calls(recording: Recording) -> dict[tuple[Node, Shape], Call]:
    """By their module, and the short shape of their probes."""
    return {
        (call.node, shortened(next(iter(call.inputs.values())).shape, call)): call
        for call in recording.calls
        if is_probed(call)
    }


class Transcriber(Follower):
    """Each step lets go of its operands once it is written, so their tensors are freed."""

    def __init__(
        self,
        reference: Live,
        recording: Recording,
        modules: Mapping[Node, int],
        number_of: Callable[[Weight], int],
        keep: Callable[[Array], Stored],
    ) -> None:
        """``recording`` is a close-up of everything."""
        shown = {
            value.content
            for call in recording.calls
            for value in (*call.inputs.values(), *call.outputs.values())
            if not call.operator
        }
        super().__init__(
            reference.adapter, recording, {v.content for v in recording.values} - shown
        )
        self._live, self._recording = reference, recording
        self._modules, self._number_of, self._keep = modules, number_of, keep
        self._steps: list[Computed] = []
        self._numbers = weakref.WeakKeyDictionary[Step, int]()
        self._makers: dict[int, int] = {}
        self._functions: dict[tuple[Node, Shape], tuple[int, int]] = {}
        self._entered: dict[Call, int] = {}

    def graph(self) -> Graph:
        failure = ""
        try:
            self.follow(self._live.feed)
        except ModelError as error:
            failure = str(error).splitlines()[0]
        with self._live.answering():
            for node, shape in probed_calls(self._recording):
                self._add_function(node, shape)
        functions = [
            Function(self._modules[node], shape, *ends)
            for (node, shape), ends in self._functions.items()
        ]
        return Graph(self._steps, self._makers, functions, failure)

    def enter(self, node: Node, arguments: Arguments) -> Arguments:
        super().enter(node, arguments)
        if is_probed(self._open[-1]):
            self._entered[self._open[-1]] = len(self._steps) - 1
        return arguments

    def leave(self, node: Node, result: Any) -> Any:
        call = self._open[-1]
        super().leave(node, result)
        if call in self._entered:
            (value,) = call.inputs.values()
            ends = self._entered.pop(call), len(self._steps) - 1
            self._functions.setdefault((node, value.shape), ends)
        return result

    def _add_function(self, node: Node, shape: Shape) -> None:
        try:
            last = self._live.steps_of(node, synthetic(shape, 1))
        except Exception:  # it takes only its real shape, and a live probe would be left out too
            return
        with suppress(StopIteration):
            first = next(step for step in last.upstream() if step.name == "input")
            self._functions[node, shape] = self._number(first), self._number(last)

    def _seen(self, step: Step) -> None:
        super()._seen(step)
        self._number(step)

    def _as(self, step: Step, value: Value, is_inner: bool) -> Step:
        self._makers.setdefault(value.content, self._number(step))
        if is_inner:
            return step
        shown = Step("known", {"self": step}, origin=step.origin)
        self._number(shown, (value.content, value.shape))
        return shown

    def _number(self, step: Step, value: Stored | None = None) -> int:
        if step not in self._numbers:
            arguments = {
                name: plain_argument(given, lambda operand: {"step": self._number(operand)})
                for name, given in step.arguments.items()
            }
            can_run = step.run and aten.supports(step.name, arguments)
            is_due = not (value or step.weight or can_run)
            if is_due and (not step.run or step.value.nbytes <= _MOST_KEPT):
                value = self._keep(step.value)
            computed = Computed(
                step.name,
                arguments,
                step.part,
                sorted(step.origin),
                self._modules[step.module] if step.module else None,
                step.value.dtype.name if step.read and can_run else None,
                self._number_of(step.weight) if step.weight else None,
                value,
            )
            self._numbers[step] = len(self._steps)
            self._steps.append(computed)
            if step.read or step.name == "known":
                step.arguments = {}
                vars(step).pop("operands", None)
        return self._numbers[step]


def plain_argument(given: Any, tensor: Callable[[Step], Any]) -> Any:
    """torch's own objects, such as dtypes, become their names."""
    if isinstance(given, Step):
        return tensor(given)
    if isinstance(given, list | tuple):
        return [plain_argument(member, tensor) for member in given]
    is_plain = isinstance(given, bool | int | float | str | None)
    return given if is_plain else str(given).removeprefix("torch.")
