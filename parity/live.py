"""A torch module as the oracle of a comparison."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from parity import trees
from parity.capture.assembly import CloseUp
from parity.capture.inputs import Feed
from parity.capture.recorder import record
from parity.capture.store import MEMORY
from parity.environment import environment_of
from parity.errors import ModelError, UsageError
from parity.frameworks.torch_side import TorchAdapter, one_thread, seeded
from parity.frameworks.torch_weights import unregistered
from parity.judging.conditioning import rounding_of
from parity.judging.measure import measure
from parity.judging.rates import Rates
from parity.pairing.fingerprints import Fingerprint, Links
from parity.precision.gauging import errors_in_half
from parity.precision.narrowing import narrow_in
from parity.precision.working import Working, working_in
from parity.records import Array, Node, Recording, Rounding, Value, Weight
from parity.result import ACCUMULATED_LIMIT, Environment
from parity.runs.oracle import Oracle
from parity.steps import Step
from parity.wording import some

if TYPE_CHECKING:
    from parity.frameworks.mindspore_side import MindSporeAdapter


class Live(Oracle):
    def __init__(self, adapter: TorchAdapter, feed: Feed, memory: int = MEMORY) -> None:
        if unloaded := adapter.unloaded():
            raise UsageError(
                f"The reference has no values for {some(unloaded)}: they are on the meta device. "
                "Load the whole model, on the CPU if a card has no room, and offload nothing."
            )
        super().__init__(adapter.root, feed, feed.named_arrays(adapter))
        self.adapter, self._memory, self._rates = adapter, memory, Rates(adapter)
        self._notes: list[str] = []
        self._chance = adapter.chance()

    def working_in(self, dtype: object, port: MindSporeAdapter) -> AbstractContextManager[Working]:
        return working_in(dtype, self.adapter, port, self.feed)

    def environment(self, port: MindSporeAdapter, dtype: str) -> Environment:
        return environment_of(self.adapter, port, dtype)

    def links(self, port: Iterable[Weight], dtype: str | None) -> Links:
        return Links(port, self.weights, dtype)

    def fingerprint(self, weight: Weight, dtype: str | None) -> Fingerprint:
        return Fingerprint(weight, dtype)

    def record(self, close_up: CloseUp | None = None) -> Recording:
        return record(self.adapter, self.feed, self.padding, close_up, self._memory)

    def errors_in(
        self, dtype: str, recording: Recording, replaced: Collection[int] | None, draws: int
    ) -> dict[int, float]:
        return errors_in_half(self.adapter, self.feed, dtype, recording, replaced, draws)

    def narrow_in(self, dtype: str) -> set[str]:
        return narrow_in(self.adapter, self.feed, dtype)

    def rounding(self, recording: Recording) -> Rounding:
        return rounding_of(self.adapter, self.feed, recording)

    def rate_of(self, node: Node) -> float | None:
        return self._rates.of(node)

    def rates_stated(self, nodes: Iterable[Node]) -> set[float]:
        return self._rates.stated(nodes)

    def respond(self, node: Node, array: Array) -> Array:
        adapter = self.adapter
        with adapter.beside(node):
            return adapter.to_numpy(adapter.parts[node](adapter.from_numpy(array, adapter.dtype)))

    def half_error(self, node: Node, array: Array, spread: float, dtype: str) -> float:
        from parity.frameworks.torch_steps import in_half

        found = in_half(self.adapter.parts[node], array, dtype)
        return measure(found, Value.of(self.respond(node, array))).error

    def steps_of(self, node: Node, array: Array) -> Step:
        from parity.diagnosis.tracing import steps_of

        with self.adapter.beside(node):
            return steps_of(self.adapter, node, array)

    def steps_to(
        self, wanted: Collection[Value], known: Collection[int], recording: Recording
    ) -> dict[Value, Step]:
        from parity.diagnosis.tracing import steps_to

        try:
            return steps_to(wanted, known, self.adapter, self.feed, recording)
        except ModelError as error:
            reason = str(error).splitlines()[0]
            self._notes.append(f"No known mistake could be tried on the reference. {reason}")
            return {}

    def remarks(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [*self._notes, unregistered(self.adapter.model)])))

    def require_weights(self, links: Links, excused: Collection[str]) -> None:
        """Both models are at hand, so each weight that differs has a culprit."""

    def require_repeatable(self, recording: Recording) -> None:
        adapter = self.adapter
        if adapter.chance() == self._chance:
            return
        again = dict(trees.leaves(adapter.run(self.feed.for_model(adapter)), adapter.tensor_type))
        for slot, value in trees.leaves(recording.result, Value):
            found = np.asarray(adapter.to_numpy(again[slot]) if slot in again else (), order="C")
            is_alike = found.shape == value.shape
            if value.size and not (is_alike and measure(found, value).error <= ACCUMULATED_LIMIT):
                raise UsageError(
                    "The reference draws random numbers in evaluation mode, and no two of its runs "
                    "agree. Give both models the noise as an input, or switch it off."
                )

    @contextmanager
    def answering(self) -> Iterator[None]:
        with self.adapter.held(0), seeded(0), one_thread():  # waking the others takes longer
            yield

    def idle(self) -> AbstractContextManager[Any]:
        return one_thread()  # torch's threads would spin
