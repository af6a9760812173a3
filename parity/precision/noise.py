"""The noise floor: how far the reference itself is from the oracle when it runs in half precision.

For accumulated error it runs freely. For own error it runs as the port's isolated pass does: the
tensors that are replaced there with the oracle's, and no others, are replaced here. So a cell that
does the work of several modules is allowed the rounding of them all.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from parity.precision.gauging import Place, places_of
from parity.records import Call, Noise, Recording
from parity.result import Result
from parity.runs.trace import Trace

DRAWS = 4
_NARROW = 2
_SMALL_RUN, _SMALL_TENSOR, _FEW = 1 << 22, 256, 32


class NoiseFloor:
    def __init__(
        self,
        errors_in: Callable[[str, Recording, Collection[int] | None, int], dict[int, float]],
        dtype: str,
    ) -> None:
        """``errors_in`` is an oracle's."""
        self._errors_in, self._dtype = errors_in, dtype
        self._own: dict[Place, float] = {}
        self._accumulated: dict[Place, float] = {}
        self._draws = 0

    def draws_again(self, result: Result) -> bool:
        """Whether a result has failed so narrowly that one draw of the noise should not decide it.

        The next measurements then draw more.
        """
        if result.passed or self._draws > 1 or not _is_narrow(result):
            return False
        self._draws = DRAWS
        return True

    def measure_free(self, recording: Recording) -> None:
        """Until `measure_isolated`, it stands for the own error too, which it bounds."""
        self._draws = self._draws or _draws(recording)
        self._own = self._accumulated = self._measure(recording, None)
        self.mark(recording)

    def measure_isolated(self, recording: Recording, trace: Trace) -> None:
        """``trace`` is an isolated pass of the port."""
        views = [site.item.view for site in trace.sites if not site.failure]
        shown = [part for view in views if view for part in view.value.parts or (view.value,)]
        replaced = {value.content for value in shown}
        if trace.error:
            reached = max((value.time for value in shown), default=-1)
            replaced.update(value.content for value in recording.values[reached + 1 :])
        self._own = self._measure(recording, replaced)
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
        self, recording: Recording, replaced: Collection[int] | None
    ) -> dict[Place, float]:
        errors = self._errors_in(self._dtype, recording, replaced, self._draws)
        return {at: errors[v.content] for at, v in places_of(recording) if v.content in errors}


def _draws(recording: Recording) -> int:
    """The error of a few numbers may be small by chance, so it is drawn several times."""
    sizes = [value.size for value in recording.values if value.floating and not value.is_mask]
    is_chancy = any(1 < size < _SMALL_TENSOR for size in sizes)
    return DRAWS if is_chancy or sum(sizes) < _SMALL_RUN else 1


def _is_narrow(result: Result) -> bool:
    if result.culprits:
        return all((c.error or math.inf) < _NARROW * c.limit.value for c in result.culprits)
    drifts = [(layer.accumulated, layer.accumulated_limit) for layer in result.layers]
    drifts += [(output.measurement, output.limit) for output in result.outputs]
    return all(problem.kind == "accumulated" for problem in result.problems) and all(
        limit.judged(found) < _NARROW * limit.value for found, limit in drifts if found
    )


def _by_content(recording: Recording, errors: dict[Place, float]) -> dict[int, float]:
    return {
        value.content: errors[place] for place, value in places_of(recording) if place in errors
    }
