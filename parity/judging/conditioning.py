"""How exact the reference is itself, where it magnifies its own rounding.

A rotary angle is a float32 frequency times a position, so at position 4000 it is good to 1e-4 only,
and a deep trained model may magnify each layer's last bit as much. A port that rounds otherwise is
as right as the reference.
"""

from __future__ import annotations

import math
from collections import defaultdict
from contextlib import ExitStack
from glob import escape
from typing import TYPE_CHECKING, Any

import numpy as np

from parity import trees
from parity.capture.inputs import Feed
from parity.frameworks.adapter import Arguments
from parity.judging.limits import Limit
from parity.judging.measure import measure
from parity.precision.formats import UNITS, nudged
from parity.records import Call, Node, Recording, Rounding
from parity.result import ACCUMULATED_LIMIT, OWN_LIMIT, Result, passing_limit
from parity.runs.oracle import Oracle
from parity.runs.trace import Trace

if TYPE_CHECKING:
    from parity.frameworks.intercepting_torch import FunctionCall
    from parity.frameworks.torch_side import TorchAdapter

_FACTOR = 4
_LARGEST = 1e-2
_REASON = "The reference moves by {:.1e} there when the last bit of its tables does."
_MAGNIFIED = "The reference moves by up to {:.1e} when the last bit of each layer's result does."
_ANGLES = "The last bit of the reference's largest angle there is worth {:.1e}."
_LAST_BIT = np.float32(2**-23)
_LAST_BITS = 1 + _LAST_BIT * np.random.default_rng(0).choice([-1, 1], 65521).astype("f4")


def rounding_limits(
    result: Result, trace: Trace, reference: Oracle, recording: Recording
) -> list[Limit]:
    """Limits for drift, and for the cells that use such a table, if they have failed by little."""
    if result.environment.dtype in UNITS:  # the noise floor has measured it
        return []
    users: dict[str, int] = {}
    makers: dict[str, int] = {}
    for site in trace.failures:
        assert site.failure
        maker = site.failure.expected.value.maker
        if maker and site.item.cell:
            makers[site.item.cell.path] = maker.module.index
            users |= {site.item.cell.path: maker.module.index} if _uses_table(maker.module) else {}
    errors = [culprit.error for culprit in result.culprits if culprit.path in makers]
    errors += [] if result.culprits else [output.measurement.error for output in result.outputs]
    is_slight = any(error is not None and error < _LARGEST for error in errors)
    if result.passed or not is_slight:
        return []
    rounding = reference.rounding(recording)
    spreads, rules = defaultdict(float, rounding.tables), []
    for path, index in makers.items():
        if (limit := _limit(bit := rounding.angles.get(index, 0.0))) > OWN_LIMIT:
            rules.append(Limit(path=escape(path), own=limit, reason=_ANGLES.format(bit)))
    for path, index in users.items():
        if (limit := _limit(spreads[index])) > OWN_LIMIT:
            rules.append(Limit(path=escape(path), own=limit, reason=_REASON.format(spreads[index])))
    candidates = ((max(spreads.values(), default=0.0), _REASON), (rounding.layers, _MAGNIFIED))
    most, reason = max(candidates, key=lambda candidate: _limit(candidate[0]))
    if (limit := _limit(most)) > ACCUMULATED_LIMIT:
        rules.append(Limit(accumulated=limit, reason=reason.format(most)))
    return rules


def _limit(spread: float) -> float:
    """A greater spread means that the table is no mere rounding, as where it decides a choice."""
    return passing_limit(_FACTOR * spread) or 0.0 if spread < _LARGEST else 0.0


def _has_table(call: Call) -> bool:
    return not call.operator and any(not weight.required for weight in call.weights)


def _takes_table(call: Call) -> bool:
    makers = (value.maker for value in call.inputs.values() if value.maker)
    return any(_has_table(maker) and not any(w.required for w in maker.weights) for maker in makers)


def _uses_table(call: Call) -> bool:
    """It holds one, or takes what was made of one and does not merely hand that on."""
    inner = [child for child in call.children if not child.operator]
    is_last = _takes_table(call) and not any(map(_takes_table, inner))
    return is_last or _has_table(call) or any(_has_table(c) and not c.children for c in inner)


def rounding_of(reference: TorchAdapter, feed: Feed, recording: Recording) -> Rounding:
    from parity.frameworks.intercepting_torch import Intercepting

    gauge = _Gauge(reference, recording, rounds=True)
    with Intercepting(gauge.turn):
        reference.run(feed.for_model(reference), gauge)
    layers = max(filter(math.isfinite, gauge.spreads.values()), default=0.0)
    return Rounding(_table_spreads(reference, feed, recording), gauge.angles, layers)


def _table_spreads(reference: TorchAdapter, feed: Feed, recording: Recording) -> dict[int, float]:
    if not any(map(_has_table, recording.calls)):
        return {}
    gauge = _Gauge(reference, recording)
    with ExitStack() as undo:
        for weight, tensor in reference.tensors.items():
            if not weight.required and reference.dtype_of(tensor) == "float32":
                table = weight.read().copy()
                undo.callback(reference.overwrite, weight, table)
                dtype = reference.rounded_tables.get(weight)
                moved_table = nudged(table, dtype) if dtype else table * np.float32(1 + 2**-23)
                reference.overwrite(weight, np.asarray(moved_table))
        reference.run(feed.for_model(reference), gauge)
    return gauge.spreads


class _Gauge:
    def __init__(self, reference: TorchAdapter, recording: Recording, rounds: bool = False) -> None:
        """With ``rounds``, each layer with weights gives its result a bit higher or lower."""
        self.spreads: dict[int, float] = {}
        self.angles: dict[int, float] = {}
        self._rounds = rounds
        self._reference = reference
        self._calls = (call for call in recording.calls if not call.operator)
        self._open: list[Call | None] = []

    def enter(self, node: Node, arguments: Arguments) -> Arguments:
        self._open.append(next(self._calls, None))
        return arguments

    def leave(self, node: Node, result: Any) -> Any:
        call = self._open.pop()
        for slot, tensor in trees.leaves(result, self._reference.tensor_type):
            value = call.outputs.get(slot) if call else None
            if call and value and value.floating:
                moved = np.asarray(self._reference.to_numpy(tensor), order="C")
                error = measure(moved, value).error if moved.shape == value.shape else 0.0
                self.spreads[call.index] = max(self.spreads.get(call.index, 0.0), error)
        is_layer = self._rounds and node.weights and not node.children
        is_plain = isinstance(result, self._reference.tensor_type)
        if is_layer and is_plain and self._reference.dtype_of(result) == "float32":
            return result * self._reference.from_numpy(np.resize(_LAST_BITS, tuple(result.shape)))
        return result

    def turn(self, function: FunctionCall) -> Any:
        """Take each sine and cosine of an angle that is a bit larger, where no table makes it."""
        call = self._open[-1] if self._open else None
        if function.name not in ("sin", "cos") or not call or _uses_table(call):
            return function.make()
        angles = function.argument(0, "input")
        if self._reference.dtype_of(angles) != "float32" or not angles.numel():
            return function.make()
        bit = float(angles.abs().max() * _LAST_BIT)
        self.angles[call.index] = max(self.angles.get(call.index, 0.0), bit)
        is_in_place = function.function.__name__.endswith("_")
        return (
            function.make()
            if is_in_place
            else function.make_with(0, "input", angles * float(1 + _LAST_BIT))
        )

    def abandon(self) -> None:
        self._open.pop()
