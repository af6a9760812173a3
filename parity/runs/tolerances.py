"""How near a tensor must be, on less evidence than a full measurement, to count as a value."""

from __future__ import annotations

from parity.judging.limits import LimitTable
from parity.precision.formats import UNITS, format_of
from parity.records import SAME_MOMENTS, Array, Value
from parity.runs.trace import Frame

_PROBED = 30
"""A few probed elements may be this many times further off than the whole tensor."""
_FURTHEST = 0.3
"""In half precision, that multiple would take in the tensors of neighbouring layers."""


class Tolerances:
    def __init__(self, limits: LimitTable) -> None:
        self._limits = limits
        self.probed = min(_PROBED * limits.noise, max(_FURTHEST, 2 * limits.noise))
        """Beyond this distance on the probed elements, a full measurement is not worth making."""

    def moments(self, array: Array, maker: Frame | None) -> float:
        """A table that is made from positions alone has been rounded once at the most."""
        if not self._limits.is_half:
            return SAME_MOMENTS
        unit = UNITS[self._limits.dtype]
        if not maker or maker.span or any(site.item.is_data for site in maker.inputs):
            return unit
        return unit / 4 if format_of(array) in UNITS else SAME_MOMENTS

    def fitting(self, value: Value) -> float:
        """The distance on the probed elements, where no full measurement follows."""
        return 4 * self._limits.noise_of(value) if self._limits.is_half else self.probed

    def element(self, value: Value) -> float:
        """For one element, relative to the largest."""
        return (1 if self._limits.is_half else 10) * self._limits.noise_of(value)
