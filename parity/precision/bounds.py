"""From the noise of a value to the limits on a port's error there."""

from __future__ import annotations

from collections.abc import Iterator

from parity.precision.formats import UNITS
from parity.records import Noise, Value
from parity.result import Bound

FACTOR = 3
_LOOSEST_OWN = {"float16": 0.1, "bfloat16": 0.3}
_LOOSEST_ACCUMULATED = 0.9
"""However noisy the reference is, a tensor of zeros or of other indices must not pass."""


def own_bound(value: Value | None, general: Noise) -> Bound:
    error = max(noise.own for noise in _noises(value, general))
    return _bound(error, general.dtype, _LOOSEST_OWN[general.dtype], "own")


def accumulated_bound(value: Value | None, general: Noise) -> Bound:
    error = max(noise.accumulated for noise in _noises(value, general))
    return _bound(error, general.dtype, _LOOSEST_ACCUMULATED, "accumulated")


def _noises(value: Value | None, general: Noise) -> Iterator[Noise]:
    for part in (value and value.parts) or (value,):
        yield (part and part.noise) or general


def _bound(error: float, dtype: str, loosest: float, kind: str) -> Bound:
    if FACTOR * error > loosest:
        reason = f"The loosest limit in {dtype}, where the reference's {kind} error is {error:.1e}."
        return Bound(loosest, reason=reason)
    if error > UNITS[dtype]:
        reason = f"{FACTOR} times the reference's {kind} error in {dtype}, which is {error:.1e}."
        return Bound(FACTOR * error, reason=reason)
    reason = f"{FACTOR} times one rounding to {dtype}, which is {UNITS[dtype]:.1e}."
    return Bound(FACTOR * UNITS[dtype], reason=reason)
