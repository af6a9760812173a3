"""Clear the slight errors that are the device's and not the port's: exact kernels cure them."""

from __future__ import annotations

from collections import defaultdict
from glob import escape

from parity.judging.limits import Limit
from parity.precision.formats import UNITS
from parity.result import Bound, Measurement, Result, passing_limit
from parity.runs.bench import Bench
from parity.runs.focus import error_under, free_from
from parity.runs.free import FreeRun
from parity.runs.trace import Launch, Site, Trace
from parity.runs.treatments import ExactKernels, Treatment
from parity.wording import some

_SLIGHT = 300
"""An inexact kernel misses a limit by less than this factor, and by less than `_MOST`."""
_MOST = 0.2
_MARGIN = 1.5
"""Compiled code may round a little otherwise."""


def is_inexact(kernel: Launch) -> bool:
    """Rather than wrong."""
    return kernel.figure <= max(1e-3, 64 * UNITS.get(kernel.dtype, 0))


def _is_slight(found: Measurement | None, limit: Bound) -> bool:
    return found is not None and found.error < min(_SLIGHT * limit.value, _MOST)


def _words(kernel: Launch, device: str) -> str:
    return f"MindSpore's {kernel.dtype} {kernel.name} on {device} is up to {kernel.figure:.1e} off"


def allowance(error: float, kernel: Launch, device: str) -> Bound:
    return Bound(passing_limit(_MARGIN * error) or 0, reason=f"{_words(kernel, device)}.")


def kernel_note(kernel: Launch, device: str, where: str) -> str:
    return (
        f"kernel: {_words(kernel, device)}, in {where}. The port agrees when that is exact, so it "
        "is not held against it."
    )


def clear_inexact(bench: Bench, trace: Trace) -> Trace:
    """A limit that the user has set stands."""
    for site in trace.failures:
        failure, item = site.failure, site.item
        assert failure
        found, limit = (
            failure.measurement,
            bench.limits.own(item.cell, value=failure.expected.value),
        )
        if item.view or not item.is_data or not bench.limits.is_default(item.cell):
            continue
        if not found or not _is_slight(found, limit) or limit.admits(found):
            continue
        tried, key = trace.plan.kernels, (site.key, found.error, limit.value)
        if key not in tried:
            tried[key] = _kernel_behind(bench, trace, site, limit)
        if kernel := tried[key]:
            item.view, item.own = failure.expected, found
            item.limit = allowance(found.error, kernel, bench.port.device)
            site.failure, site.anchored = None, True
            trace.inexact.append((site, kernel))
    return trace


def _kernel_behind(bench: Bench, trace: Trace, site: Site, limit: Bound) -> Launch | None:
    exact = ExactKernels(bench.port)
    cured = error_under(bench, trace, site, exact)
    if not (cured and limit.admits(cured) and exact.worst and is_inexact(exact.worst)):
        return None
    # The port may simply be right the second time.
    again = error_under(bench, trace, site, Treatment(bench.port))
    return exact.worst if again and again.error > min(limit.value, 2 * cured.error) else None


def drift_limits(
    bench: Bench, trace: Trace, free: FreeRun, result: Result
) -> tuple[list[Limit], Launch | None]:
    """Accumulated limits for the layers that miss theirs only by the kernels, and the worst one."""
    over = {
        site: found
        for site, found in free.measurements.items()
        if not _limit_at(bench, site).admits(found)
    }
    is_slight = all(_is_slight(found, _limit_at(bench, site)) for site, found in over.items())
    is_ours = all(
        bench.limits.is_default(s.frame.node, s.item.cell, accumulated=True) for s in over
    )
    if result.culprits or not over or not is_slight or not is_ours:
        return [], None
    born = [site.item.born for site, _ in trace.inexact]
    first = min(born) if born and min(born) <= min(site.index for site in over) else 0
    exact = ExactKernels(bench.port)
    cured = free_from(bench, trace, first, exact)
    if not all(site in cured and _limit_at(bench, site).admits(cured[site]) for site in over):
        return [], None
    if not exact.worst or not is_inexact(exact.worst):
        return [], None
    # A rule holds for all calls and results of a cell, also for those that were within theirs.
    worst = dict.fromkeys((site.frame.node.path for site in over), 0.0)
    for site, found in free.measurements.items():
        for cell in (site.frame.node, site.item.cell):
            if cell and cell.path in worst:
                worst[cell.path] = max(worst[cell.path], found.error)
    reason = f"{_words(exact.worst, bench.port.device)}."
    return [
        Limit(path=escape(path), accumulated=passing_limit(_MARGIN * error), reason=reason)
        for path, error in worst.items()
    ], exact.worst


def _limit_at(bench: Bench, site: Site) -> Bound:
    value = site.view.value if site.view else None
    return bench.limits.accumulated(site.frame.node, site.item.cell, value=value)


def kernel_notes(trace: Trace, drifting: Launch | None, result: Result) -> list[str]:
    groups: dict[str, list[tuple[str, Launch]]] = defaultdict(list)
    guilty, device = {culprit.path for culprit in result.culprits}, result.environment.device
    for site, kernel in trace.inexact:
        if (path := site.item.cell.path if site.item.cell else "") not in guilty:
            groups[kernel.name].append((path, kernel))
    if drifting and not groups:
        groups[drifting.name].append(("", drifting))
    return [
        kernel_note(
            max((kernel for _, kernel in group), key=lambda kernel: kernel.figure),
            device,
            some(dict.fromkeys(path or "the model" for path, _ in group)),
        )
        for group in groups.values()
    ]
