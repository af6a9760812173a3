"""The noise floor: how far the reference itself is from the oracle when it runs in half precision.

For accumulated error it runs freely. For own error it runs as the port's isolated pass does: the
tensors that are replaced there with the oracle's, and no others, are replaced here. So a cell that
does the work of several modules is allowed the rounding of them all.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from parity import trees
from parity.capture.inputs import Feed
from parity.errors import ModelError
from parity.frameworks.adapter import Arguments
from parity.judging.measure import holds_masked_scores, measure
from parity.precision.formats import UNITS, narrowed, nudged
from parity.records import Array, Call, Node, Noise, Recording, Value
from parity.result import Result
from parity.runs.trace import Trace

if TYPE_CHECKING:
    from parity.frameworks.torch_side import TorchAdapter

_Place = tuple[Node, int, str, trees.Slot]
"""Names a tensor at a module's boundary in every pass alike."""

_DRAWS = 4
_NARROW = 2
_SMALL_RUN, _SMALL_TENSOR, _FEW = 1 << 22, 256, 32
_BROKEN_OWN = {"float16": 0.1, "bfloat16": 0.25}
_BROKEN_FREE = 0.7
"""From these errors on, the reference has not rounded but overflowed, or chosen another branch."""


class NoiseFloor:
    def __init__(self, reference: TorchAdapter, feed: Feed, dtype: str) -> None:
        self._reference, self._feed, self._dtype = reference, feed, dtype
        self._own: dict[_Place, float] = {}
        self._accumulated: dict[_Place, float] = {}
        self._draws = 0

    def draws_again(self, result: Result) -> bool:
        """Whether a result has failed so narrowly that one draw of the noise should not decide it.

        The next measurements then draw more.
        """
        if result.passed or self._draws > 1 or not _is_narrow(result):
            return False
        self._draws = _DRAWS
        return True

    def measure_free(self, recording: Recording) -> None:
        """Until `measure_isolated`, it stands for the own error too, which it bounds."""
        self._draws = self._draws or _draws(recording)
        self._own = self._accumulated = self._measure(recording, (), _BROKEN_FREE)
        self.mark(recording)

    def measure_isolated(self, recording: Recording, trace: Trace) -> None:
        """``trace`` is an isolated pass of the port."""
        views = [site.item.view for site in trace.sites if not site.failure]
        shown = [part for view in views if view for part in view.value.parts or (view.value,)]
        replaced = {value.content for value in shown}
        if trace.error:
            reached = max((value.time for value in shown), default=-1)
            replaced.update(value.content for value in recording.values[reached + 1 :])
        self._own = self._measure(recording, replaced, _BROKEN_OWN[self._dtype])
        self.mark(recording)

    @property
    def largest(self) -> Noise:
        own, accumulated = (max(e.values(), default=0.0) for e in (self._own, self._accumulated))
        return Noise(self._dtype, own, max(own, accumulated))

    def mark(self, recording: Recording) -> Recording:
        """Give each value of this recording of the oracle its noise."""
        own, accumulated = (_by_content(recording, e) for e in (self._own, self._accumulated))
        alike: dict[tuple[Any, ...], float] = defaultdict(float)
        around: dict[Call | None, float] = defaultdict(float)
        for value in recording.values:
            error = own.get(value.content, 0.0)
            alike[value.label] = max(alike[value.label], error)
            around[value.maker] = max(around[value.maker], error)
        so_far = before = 0.0
        for value in recording.values:
            # What an operator made, or what overflowed, goes by its neighbours.
            error = own.get(value.content, alike[value.label] or around[value.maker])
            so_far = max(so_far, drift := accumulated.get(value.content, so_far))
            if value.size < _FEW:  # such as a loss, whose error even several draws may miss
                drift = max(drift, before)
            elif value.content in accumulated:
                before = drift
            value.noise = Noise(self._dtype, error, max(error, drift))
        return recording

    def _measure(
        self, recording: Recording, replaced: Collection[int], broken: float
    ) -> dict[_Place, float]:
        from parity.frameworks import half_torch

        reference, dtype = self._reference, self._dtype
        places = dict(_places(recording))
        for value in recording.values:
            value.noise = value.noise or Noise(dtype, 0.0, 0.0)
        errors: dict[int, float] = defaultdict(float)

        def run() -> None:
            gauge = _Gauge(reference, dtype, places, replaced, broken, half_torch.rebind)
            reference.run(self._feed.for_model(reference), gauge)
            for content, error in gauge.errors.items():
                errors[content] = max(errors[content], error)

        tables = {w: nudged(w.read(), was) for w, was in reference.rounded_tables.items()}
        try:
            with half_torch.lowered(reference, dtype, tables) as rounding:
                for draw in range(self._draws):
                    with rounding(draw):
                        run()
        except ModelError:  # it cannot be cast, so only what its modules return is rounded
            run()
        return {place: errors[v.content] for place, v in places.items() if v.content in errors}


def _draws(recording: Recording) -> int:
    """The error of a few numbers may be small by chance, so it is drawn several times."""
    sizes = [value.size for value in recording.values if value.floating and not value.is_mask]
    is_chancy = any(1 < size < _SMALL_TENSOR for size in sizes)
    return _DRAWS if is_chancy or sum(sizes) < _SMALL_RUN else 1


def _is_narrow(result: Result) -> bool:
    if result.culprits:
        return all((c.error or math.inf) < _NARROW * c.limit.value for c in result.culprits)
    drifts = [(layer.accumulated, layer.accumulated_limit) for layer in result.layers]
    drifts += [(output.measurement, output.limit) for output in result.outputs]
    return all(problem.kind == "accumulated" for problem in result.problems) and all(
        limit.judged(found) < _NARROW * limit.value for found, limit in drifts if found
    )


def _places(recording: Recording) -> Iterator[tuple[_Place, Value]]:
    for call in recording.calls:
        for side, values in (("input", call.inputs), ("output", call.outputs)):
            for slot, value in values.items() if not call.operator else ():
                if value.floating and not value.is_mask:
                    yield (call.node, call.number, side, slot), value


def _by_content(recording: Recording, errors: dict[_Place, float]) -> dict[int, float]:
    return {value.content: errors[place] for place, value in _places(recording) if place in errors}


class _Gauge:
    """Measures the reference's run in half precision, and mends it where it breaks."""

    def __init__(
        self,
        reference: TorchAdapter,
        dtype: str,
        places: dict[_Place, Value],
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
