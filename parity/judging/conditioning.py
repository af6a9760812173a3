"""How exact the reference is itself, where it multiplies a table's last bit by a long position.

A rotary angle is a float32 frequency times a position, so at position 4000 it is good to 1e-4 only.
A port that rounds that product otherwise, or not at all, is as right as the reference.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from glob import escape
from typing import TYPE_CHECKING

import numpy as np

from parity.judging.limits import Limit
from parity.judging.measure import measure
from parity.precision.formats import UNITS, nudged
from parity.records import Call, Recording
from parity.result import ACCUMULATED_LIMIT, OWN_LIMIT, Result, passing_limit
from parity.runs.trace import Trace

if TYPE_CHECKING:
    from parity.frameworks.torch_side import TorchAdapter

_FACTOR = 4
_LARGEST = 1e-2
_REASON = "The reference moves by {:.1e} there when the last bit of its tables does."


def rounding_limits(
    result: Result,
    trace: Trace,
    reference: TorchAdapter,
    recording: Recording,
    record: Callable[[], Recording],
) -> list[Limit]:
    """Limits for the cells that use such a table, if they have failed by little."""
    if result.environment.dtype in UNITS:  # the noise floor has measured it
        return []
    users = {}
    for site in trace.failures:
        assert site.failure
        maker = site.failure.expected.value.maker
        if maker and _uses_table(maker.module) and site.item.cell:
            users[site.item.cell.path] = maker.module.index
    errors = [culprit.error for culprit in result.culprits if culprit.path in users]
    errors += [] if result.culprits else [output.measurement.error for output in result.outputs]
    is_slight = any(error is not None and error < _LARGEST for error in errors)
    if result.passed or not is_slight or not any(map(_has_table, recording.calls)):
        return []
    spreads = _spreads(reference, recording, record)
    rules = []
    for path, index in users.items():
        if (limit := _limit(spreads[index])) > OWN_LIMIT:
            rules.append(Limit(path=escape(path), own=limit, reason=_REASON.format(spreads[index])))
    if (limit := _limit(most := max(spreads.values(), default=0.0))) > ACCUMULATED_LIMIT:
        rules.append(Limit(accumulated=limit, reason=_REASON.format(most)))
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


def _spreads(
    reference: TorchAdapter, recording: Recording, record: Callable[[], Recording]
) -> dict[int, float]:
    """By the index of each call: how far its result moves."""
    with ExitStack() as undo:
        for weight, tensor in reference.tensors.items():
            if not weight.required and reference.dtype_of(tensor) == "float32":
                table = weight.read().copy()
                undo.callback(reference.overwrite, weight, table)
                dtype = reference.rounded_tables.get(weight)
                moved_table = nudged(table, dtype) if dtype else table * np.float32(1 + 2**-23)
                reference.overwrite(weight, np.asarray(moved_table))
        again = record()
        undo.callback(again.release)
        calls = (call for call in recording.calls if not call.operator)
        spreads: dict[int, float] = defaultdict(float)
        for call, other in zip(calls, again.calls, strict=False):
            for slot, value in call.outputs.items():
                moved = other.outputs.get(slot)
                if moved and value.floating and moved.shape == value.shape:
                    error = measure(moved.load(), value).error
                    spreads[call.index] = max(spreads[call.index], error)
        return spreads
