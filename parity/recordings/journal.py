"""The events of the reference's pass: noted once, and played to any number of assemblies."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from parity.capture.assembly import Assembly, CloseUp, Operation, Tensors
from parity.capture.contents import Content, Seen
from parity.capture.masks import Padding
from parity.recordings import nesting
from parity.recordings.index import Drop, Enter, Event, Leave, Operate, Sighting, Summary
from parity.records import Moments, Node, Recording, Weight

_ALLOWANCE = 64 << 20
"""So many bytes of operators' results are kept whatever they are."""
_MOST_HEADS = 128


class Journal:
    """Past the allowance, it leaves out the steps inside a leaf, such as those of a written-out
    activation, and results far larger than any that a module shows, as long attention has."""

    def __init__(self, modules: Mapping[Node, int], number_of: Callable[[Weight], int]) -> None:
        self.events: list[Event] = []
        self._modules, self._number_of = modules, number_of
        self._open: list[Node] = []
        self._allowance, self._largest = _ALLOWANCE, 0

    def enter(self, node: Node, given: Tensors) -> None:
        self._open.append(node)
        self.events.append(Enter(self._modules[node], _sightings(given)))

    def leave(self, made: Tensors) -> None:
        self._open.pop()
        self._largest = max([self._largest, *(math.prod(seen.shape) for seen in made.values())])
        self.events.append(Leave(_sightings(made)))

    def abandon(self) -> None:
        self._open.pop()
        self.events.append(Leave(None))

    def dropout(self, rate: float) -> None:
        self.events.append(Drop(rate))

    def operator(self, operation: Operation) -> None:
        tensors, shape = None, operation.shape
        if operation.tensors and self._affords(operation):
            given, made = operation.tensors()
            tensors = _sightings(given), _sightings(made)
        has_heads = len(shape) == 4 and shape[1] <= _MOST_HEADS
        event = Operate(
            operation.name,
            list(map(self._number_of, operation.weights)),
            shape,
            operation.nbytes,
            _summaries(operation.moments()),
            _summaries(operation.moments_by_head() if has_heads else []),
            tensors,
            bool(operation.tensors and not tensors),
        )
        self.events.append(event)

    def _affords(self, operation: Operation) -> bool:
        is_glue = self._open[-1].children and math.prod(operation.shape) <= 2 * self._largest
        if is_glue or any(len(weight.shape) > 1 for weight in operation.weights):
            return True
        if is_affordable := operation.nbytes <= self._allowance:
            self._allowance -= operation.nbytes
        return is_affordable


def _sightings(tensors: Tensors) -> list[Sighting]:
    return [
        (tuple(map(nesting.key_of, slot)), seen.content.number, seen.shape, seen.tensor)
        for slot, seen in tensors.items()
    ]


def _summaries(moments: list[Moments]) -> list[Summary]:
    return [(each.mean, each.rms, each.peak) for each in moments]


def encode_result(result: Any) -> Any:
    return nesting.encode(result, Seen, lambda seen: [seen.content.number, seen.shape])


@dataclass
class Player:
    events: Sequence[Event]
    result: Any
    nodes: Sequence[Node]
    weights: Sequence[Weight]
    contents: Sequence[Content]
    padding: Padding

    def play(
        self, close_up: CloseUp | None, missed: Callable[[Node], None] = lambda node: None
    ) -> Recording:
        """``missed`` hears of each module whose close-up lacks a tensor that it asks for."""
        assembly = Assembly(self.nodes[0], self.padding, close_up, lambda: None)
        open_: list[tuple[int, Node]] = []
        entered = 0
        for event in self.events:
            if isinstance(event, Enter):
                open_.append((entered, self.nodes[event.module]))
                entered += 1
                assembly.enter(self.nodes[event.module], self._tensors(event.given))
            elif isinstance(event, Leave):
                open_.pop()
                if event.made is None:
                    assembly.abandon()
                else:
                    assembly.leave(self._tensors(event.made))
            elif isinstance(event, Drop):
                assembly.dropout(event.rate)
            elif close_up:
                assembly.operator(self._operation(event))
                is_wanted = open_[-1][0] in close_up.calls
                if event.is_left_out and is_wanted and math.prod(event.shape) in close_up.sizes:
                    missed(open_[-1][1])
        result = nesting.decode(self.result, lambda at: Seen(self.contents[at[0]], (*at[1],), -1))
        return assembly.finish(result)

    def _tensors(self, sightings: list[Sighting]) -> Tensors:
        return {slot: Seen(self.contents[n], shape, tensor) for slot, n, shape, tensor in sightings}

    def _operation(self, event: Operate) -> Operation:
        def moments(summaries: list[Summary]) -> list[Moments]:
            return [Moments(*summary) for summary in summaries]

        both = event.tensors
        return Operation(
            event.name,
            [self.weights[number] for number in event.weights],
            event.shape,
            event.nbytes,
            partial(moments, event.moments),
            partial(moments, event.moments_by_head),
            (lambda: (self._tensors(both[0]), self._tensors(both[1]))) if both else None,
        )
