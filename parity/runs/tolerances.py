"""How near a tensor must be, on less evidence than a full measurement, to count as a value."""

from __future__ import annotations

from parity.judging.limits import LimitTable
from parity.precision.formats import UNITS
from parity.records import SAME_MOMENTS, Value

_PROBED = 30
"""A few probed elements may be this many times further off than the whole tensor."""
_FURTHEST = 0.3
"""In half precision, that multiple would take in the tensors of neighbouring layers."""


class Tolerances:
    def __init__(self, limits: LimitTable) -> None:
        self._limits = limits
        self.probed = min(_PROBED * limits.noise, max(_FURTHEST, 2 * limits.noise))
        """Beyond this distance on the probed elements, a full measurement is not worth making."""
        self.moments = UNITS[limits.dtype] if limits.is_half else SAME_MOMENTS

    def fitting(self, value: Value) -> float:
        """The distance on the probed elements, where no full measurement follows."""
        return 4 * self._limits.noise_of(value) if self._limits.is_half else self.probed

    def element(self, value: Value) -> float:
        """For one element, relative to the largest."""
        return (1 if self._limits.is_half else 10) * self._limits.noise_of(value)
