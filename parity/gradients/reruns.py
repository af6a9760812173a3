"""Run the reference's backward pass again: with other rounding, or without a stop or hook."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from parity import trees
from parity.errors import ModelError
from parity.frameworks.adapter import Arguments
from parity.gradients.flows import Alteration, Flows
from parity.gradients.objective import Objective
from parity.records import Array, Node
from parity.runs.bench import Bench

if TYPE_CHECKING:
    from parity.frameworks.torch_gradients import TapedAdapter

_FACTOR = 1.3
"""No power of 2, so that every sum on the way back rounds otherwise."""


@dataclass
class Reruns:
    bench: Bench
    reference: TapedAdapter
    flows: Flows
    objective: Objective
    variables: Collection[trees.Slot]

    def shaken(self, isolated: bool) -> Flows | None:
        """With the last bits of each layer's result changed. None if the reference raises then."""
        with suppress(ModelError):
            with self.reference.taping(self.variables) as tape:
                self._run(isolated)
            return tape.backward(self.objective.of_reference, _FACTOR)[1]
        return None

    def without(self, lifted: Alteration) -> Flows | None:
        """Isolated. None if the reference cannot do without it."""
        with self.reference.overruling(lambda alteration: alteration == lifted):
            return self.shaken(isolated=True)

    @cached_property
    def alterations(self) -> dict[Alteration, set[int | None]]:
        """Each with the indices of the calls whose code makes it."""
        found: dict[Alteration, set[int | None]] = {}

        def hear(alteration: Alteration) -> bool:
            found.setdefault(alteration, set()).add(tape.running)
            return False

        reference = self.reference
        with (
            suppress(ModelError),
            reference.taping(self.variables) as tape,
            reference.overruling(hear),
        ):
            self._run(isolated=True)
        return found

    def _run(self, isolated: bool) -> None:
        self.reference.run(self.bench.feed.for_model(self.reference), _Shaker(self, isolated))


class _Shaker:
    """Isolated, each result and its gradient start from the recorded ones."""

    def __init__(self, reruns: Reruns, isolated: bool) -> None:
        self._reference, self._flows, self._isolated = reruns.reference, reruns.flows, isolated
        self._calls = [call for call in reruns.bench.recording.calls if not call.operator]
        self._open: list[tuple[int, set[int]]] = []
        self._count = 0

    def enter(self, node: Node, arguments: Arguments) -> Arguments:
        given = trees.leaves(arguments, self._reference.tensor_type)
        self._open.append((self._count, {id(tensor) for _, tensor in given}))
        self._count += 1
        return arguments

    def leave(self, node: Node, result: Any) -> Any:
        reference, (index, given) = self._reference, self._open.pop()
        value = self._calls[index].outputs.get(()) if index < len(self._calls) else None
        is_new = isinstance(result, reference.tensor_type) and id(result) not in given
        if not (value and is_new and self._count == index + 1 and value.floating):
            return result
        if tuple(result.shape) != value.shape or "float" not in reference.dtype_of(result):
            return result
        start = value.load() if self._isolated else reference.to_numpy(result)
        result = reference.with_gradient(result, _shaken(start))
        if self._isolated and result.requires_grad:
            recorded = self._flows.gradient([((index, "output", ()), True)], value.shape)
            reference.replace_gradient(result, _FACTOR * recorded)
        return result

    def abandon(self) -> None:
        self._open.pop()


def _shaken(array: Array) -> Array:
    """Equal numbers stay equal and signs stay, so that no pooling or ReLU chooses otherwise."""
    bits = np.array(array, np.float32, ndmin=1).view(np.uint32)
    return (bits ^ ((bits >> 2) & 3)).view(np.float32).reshape(array.shape)
