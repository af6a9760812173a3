"""Judge the gradients of the free pass, which are the ones that an optimizer would get."""

from __future__ import annotations

from dataclasses import replace

from parity.gradients.passes import Backward, Course, Target
from parity.gradients.tolerance import Reading, Tolerance
from parity.gradients.trials import Trials
from parity.records import Array, Weight
from parity.result import Bound, passing_limit
from parity.wording import some

_MARGIN = 1.5
_ROUNDING = (
    "They agree when each layer starts from the reference's numbers, so the cause is the forward "
    "pass's rounding, as at the kink of a ReLU or a clamp."
)


def read_free(
    trials: Trials, gradients: dict[Weight, Array], isolated: Backward, is_explained: bool
) -> tuple[dict[Target, Reading], list[str]]:
    """The readings, and a note for those that are over the limit through no fault of the port."""
    tolerance = Tolerance(trials.rig.bench.limits, accumulated=True)
    readings = trials.read(gradients, tolerance)
    if _wrong(readings):
        gradients = trials.run_freely() or gradients
        readings = trials.read(gradients, tolerance)
    if is_explained or not _wrong(readings):
        return readings, []
    tolerance.shaken = trials.reruns.shaken(isolated=False)
    readings = trials.read(gradients, tolerance)
    if not (wrong := _wrong(readings)):
        return readings, []
    course = isolated.course
    pinned = trials.run(Course(isolates=False, exact=course.exact, kinks=course.kinks))
    if not pinned or _wrong(trials.read(pinned.parameters, tolerance)):
        return readings, []
    # Watching alone must not have cured it, as it would a fault of compiled or recomputed code.
    watched = trials.run(Course(pins=False, isolates=False))
    still = _wrong(trials.read(watched.parameters, tolerance)) if watched else []
    if len(set(wrong) & set(still)) < len(wrong) / 2:
        return readings, []
    worst = max(readings[weight].measurement.error for weight in wrong)
    if not (limit := passing_limit(_MARGIN * worst)):
        return readings, []
    for weight in wrong:
        readings[weight] = replace(
            readings[weight], limit=Bound(limit, reason=_ROUNDING), found=None
        )
    names = some((weight.name for weight in wrong), 3)
    return readings, [
        f"In the free run, the gradients of {names} are up to {worst:.1e} off. {_ROUNDING}"
    ]


def _wrong(readings: dict[Target, Reading]) -> list[Weight]:
    return [t for t, reading in readings.items() if reading.is_wrong and isinstance(t, Weight)]
