"""Run the reference once more, for the steps that lead to the values that the port got wrong."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from parity import trees
from parity.capture.inputs import Feed
from parity.capture.masks import is_mask
from parity.capture.probes import probe_indices
from parity.diagnosis.joining import assembled, contents_of
from parity.diagnosis.unfusing import unfuse
from parity.frameworks.adapter import Arguments, invoke
from parity.frameworks.torch_side import TorchAdapter
from parity.frameworks.torch_steps import Tracer
from parity.records import Array, Call, Node, Recording, Value
from parity.steps import Origin, Step


class _Found(BaseException):
    """Ends the pass, past any handler in the reference's code."""


def steps_to(
    wanted: Collection[Value],
    known: Collection[int],
    reference: TorchAdapter,
    feed: Feed,
    recording: Recording,
) -> dict[Value, Step]:
    """The last step of each wanted value. Its operands lead back to the ``known`` contents."""
    finder = _Finder(reference, recording, contents_of(wanted), known)
    finder.follow(feed)
    return assembled(wanted, finder.found)


def steps_of(reference: TorchAdapter, node: Node, array: Array) -> Step:
    """The last step of one module on this input."""
    tracer = Tracer(reference, unfuse, lambda step: None)
    tensor = reference.from_numpy(array)
    tracer.bind(tensor, Step("input", origin=frozenset({"data"})))
    with reference.held(), tracer.tracing():
        result = reference.parts[node](tensor)
    return tracer.step_of(result)


def _origin_of_input(name: str, array: Array) -> Origin:
    if "position" in name:
        return frozenset()
    is_flags = is_mask(array) and not any(word in name for word in ("type", "segment", "label"))
    return frozenset({"mask" if is_flags else "data"})


class Follower(ABC):
    """Meets the recorded values again: by their place at a module, by their numbers inside one."""

    def __init__(
        self, reference: TorchAdapter, recording: Recording, wanted: Collection[int]
    ) -> None:
        """``wanted`` are the contents to look for among the operators' results."""
        self._reference, self._wanted = reference, wanted
        self._tracer = Tracer(reference, unfuse, self._seen)
        self._calls = (call for call in recording.calls if not call.operator)
        self._open: list[Call] = []
        self._inner: dict[Call, list[Value]] = defaultdict(list)
        for call in recording.calls:
            values = (*call.inputs.values(), *call.outputs.values()) if call.operator else ()
            self._inner[call.module] += [value for value in values if value.content in wanted]

    @abstractmethod
    def _as(self, step: Step, value: Value, is_inner: bool) -> Step:
        """The step that the reference's later ones are to start from."""

    def follow(self, feed: Feed) -> None:
        reference, tracer = self._reference, self._tracer
        arguments = feed.for_model(reference)
        tensors = (tensor for _, tensor in trees.leaves(arguments, reference.tensor_type))
        for tensor, named in zip(tensors, feed.named_arrays(reference).items(), strict=True):
            tracer.bind(tensor, Step("input", origin=_origin_of_input(*named)))

        def run() -> None:
            with tracer.tracing():
                invoke(reference.model, arguments)

        with suppress(_Found):
            reference.perform(run, self)

    def enter(self, node: Node, arguments: Arguments) -> Arguments:
        call = next(self._calls, None)
        if call is None or call.node is not node:
            raise _Found  # the reference has taken another way this time
        self._meet(arguments, call.inputs)
        self._open.append(call)
        self._tracer.module = node
        return arguments

    def leave(self, node: Node, result: Any) -> Any:
        self._meet(result, self._open.pop().outputs)
        self._tracer.module = self._open[-1].node if self._open else None
        return result

    def abandon(self) -> None:
        self._open.pop()

    def _meet(self, tree: Any, values: dict[trees.Slot, Value]) -> None:
        with self._tracer.paused():
            for slot, tensor in trees.leaves(tree, self._reference.tensor_type):
                if slot in values:
                    step = self._tracer.step_of(tensor)
                    if (other := self._as(step, values[slot], False)) is not step:
                        self._tracer.bind(tensor, other)

    def _seen(self, step: Step) -> None:
        """Inside a module. A fused operator's own steps count too."""
        values = self._inner[self._open[-1]] if self._open else []
        for inner in (*_unfused(step), step) if values else ():
            if value := _equal(inner, values):
                self._as(inner, value, True)


class _Finder(Follower):
    def __init__(
        self,
        reference: TorchAdapter,
        recording: Recording,
        wanted: Collection[int],
        known: Collection[int],
    ) -> None:
        super().__init__(reference, recording, wanted)
        self.found: dict[int, Step] = {}
        self._known = known

    def _as(self, step: Step, value: Value, is_inner: bool) -> Step:
        if value.content in self._wanted:
            self.found.setdefault(value.content, step)
            if len(self.found) == len(self._wanted):
                raise _Found
        if value.content not in self._known or value.is_mask or not step.operands:
            return step
        return Step("known", origin=step.origin, module=value.maker.node if value.maker else None)


def _unfused(step: Step) -> Iterator[Step]:
    for operand in step.operands:
        if operand.read is None:
            yield from _unfused(operand)
            yield operand


def _equal(step: Step, values: Iterable[Value]) -> Value | None:
    for value in values:
        if value.shape == step.shape and value.size:
            places = probe_indices(value.size)
            ours, theirs = (np.maximum(a.flat[places], -1e9) for a in (step.value, value.load()))
            if np.abs(ours - theirs).max() <= 2e-6 * np.abs(theirs[theirs > -1e9]).max(initial=0):
                return value
    return None
