"""Run the reference in half precision, and measure it against its own recording in float32."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from parity import trees
from parity.capture.inputs import Feed
from parity.errors import ModelError
from parity.frameworks.adapter import Arguments
from parity.judging.measure import holds_masked_scores, measure
from parity.precision.formats import UNITS, narrowed, nudged
from parity.records import Array, Node, Noise, Recording, Value

if TYPE_CHECKING:
    from parity.frameworks.torch_side import TorchAdapter

Place = tuple[Node, int, str, trees.Slot]
"""Names a tensor at a module's boundary in every pass alike."""

_BROKEN_OWN = {"float16": 0.1, "bfloat16": 0.25}
_BROKEN_FREE = 0.7
"""From these errors on, the reference has not rounded but overflowed, or chosen another branch."""


def errors_in_half(
    reference: TorchAdapter,
    feed: Feed,
    dtype: str,
    recording: Recording,
    replaced: Collection[int] | None,
    draws: int,
) -> dict[int, float]:
    """By content, the worst of several ways to round. With nothing ``replaced``, it runs freely."""
    from parity.frameworks import half_torch

    places = dict(places_of(recording))
    broken = _BROKEN_FREE if replaced is None else _BROKEN_OWN[dtype]
    for value in recording.values:
        value.noise = value.noise or Noise(dtype, 0.0, 0.0)
    errors: dict[int, float] = {}

    def run() -> None:
        gauge = _Gauge(reference, dtype, places, replaced or (), broken, half_torch.rebind)
        reference.run(feed.for_model(reference), gauge)
        for content, error in gauge.errors.items():
            errors[content] = max(errors.get(content, 0.0), error)

    tables = {w: nudged(w.read(), was) for w, was in reference.rounded_tables.items()}
    try:
        with half_torch.lowered(reference, dtype, tables) as rounding:
            for draw in range(draws):
                with rounding(draw):
                    run()
    except ModelError:  # it cannot be cast, so only what its modules return is rounded
        run()
    return errors


def places_of(recording: Recording) -> Iterator[tuple[Place, Value]]:
    for call in recording.calls:
        for side, values in (("input", call.inputs), ("output", call.outputs)):
            for slot, value in values.items() if not call.operator else ():
                if value.floating and not value.is_mask:
                    yield (call.node, call.number, side, slot), value


class _Gauge:
    """Measures the reference's run in half precision, and mends it where it breaks."""

    def __init__(
        self,
        reference: TorchAdapter,
        dtype: str,
        places: dict[Place, Value],
        replaced: Collection[int],
        broken: float,
        rebind: Callable[[Any, Array], None],
    ) -> None:
        self.errors: dict[int, float] = {}
        self._reference, self._dtype, self._places = reference, dtype, places
        self._replaced, self._broken, self._rebind = replaced, broken, rebind
        self._numbers = Counter[Node]()
        self._open: list[int] = []
        self._lost = 0.0
        """The accumulated error that mending has taken out of a free run."""

    def enter(self, node: Node, arguments: Arguments) -> Arguments:
        self._open.append(self._numbers[node])
        self._numbers[node] += 1
        self._see(node, "input", arguments)
        return arguments

    def leave(self, node: Node, result: Any) -> Any:
        self._see(node, "output", result)
        self._open.pop()
        return result

    def abandon(self) -> None:
        self._open.pop()

    def _see(self, node: Node, side: str, tree: Any) -> None:
        reference = self._reference
        with reference.unheard():
            for slot, tensor in trees.leaves(tree, reference.tensor_type):
                value = self._places.get((node, self._open[-1], side, slot))
                if value is None:
                    continue
                # A float32 table may promote all that follows it, where a port casts the table.
                has_weights = node.weighted_below or any(w.required for w in node.weights)
                is_layer = side == "output" and has_weights
                is_promoted = is_layer and reference.dtype_of(tensor) not in UNITS
                if value.content in self.errors and not is_promoted:
                    if value.content not in self._replaced:
                        continue
                    new = value.load() if tuple(tensor.shape) == value.shape else None
                else:
                    new = self._measured(reference.to_numpy(tensor), value, is_promoted)
                if not (new is None or reference.weight_in(tensor) or holds_masked_scores(value)):
                    self._rebind(tensor, narrowed(new, self._dtype) if is_layer else new)

    def _measured(self, array: Array, value: Value, is_promoted: bool) -> Array | None:
        """Note its error. The result is what takes its place, if anything does."""
        if array.shape != value.shape:
            return None
        array = narrowed(array, self._dtype) if is_promoted else array
        found = measure(array, value)
        if not found.error < self._broken:
            self._lost = 0.0 if self._replaced else max(self.errors.values(), default=0.0)
            return value.load()
        self.errors.setdefault(value.content, max(found.error, self._lost))
        if value.content in self._replaced:
            return value.load()
        if not math.isfinite(found.hidden_error):
            return np.where(np.isfinite(array), array, value.load())
        return array if is_promoted else None
