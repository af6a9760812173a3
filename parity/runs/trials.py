"""Test a failing pass's findings by running the port again under other treatments.

A mismatch has three innocent explanations: the two models draw a layer's boundary differently, it
echoes an earlier fault, or two cells were paired crosswise. The trials below rule them out. A port
that agrees everywhere needs none of them.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from itertools import pairwise

from parity.capture.assembly import CloseUp
from parity.frameworks.kernels import hearing_dropout
from parity.pairing.siblings import crossed_siblings
from parity.records import Node, Recording
from parity.runs.bench import Bench
from parity.runs.focus import error_under
from parity.runs.inexact import clear_inexact
from parity.runs.isolated import run_isolated
from parity.runs.overwriting import with_copies
from parity.runs.trace import Plan, Site, SiteKey, Trace
from parity.runs.treatments import Treatment

_GROSS, _GROSS_IN_HALF = 1e-2, 0.2
_ROUNDS = _REPEATED = 4
_CLOSE_UP_CALLS = 24
_CLOSE_UP_BYTES = 64 << 20


def isolate(
    bench: Bench, plan: Plan, excused: Collection[Node], record: Callable[[CloseUp], Recording]
) -> Trace:
    """The isolated pass whose failures are all real. ``excused`` cells may lack a weight."""
    trace = _run(bench, plan)
    first = trace.failures[:_REPEATED] if not trace.error else []
    if fickle := next((s for s in first if _is_right_the_second_time(bench, trace, s)), None):
        copying = with_copies(trace, partial(_run, bench))
        if not copying and fickle is first[0]:
            return replace(trace, is_unrepeatable=True)
        trace = copying or trace
    trace = _drop_boundaries(bench, _widen(bench, trace), excused)
    if not trace.failures and not trace.error:
        return trace
    if (reshaped := _replace_shapes(bench, trace)) is not trace:
        trace = _drop_boundaries(bench, reshaped, excused)
    trace = _correct_masks(bench, _join_halves(bench, trace))
    if (closer := _look_closer(bench, trace, record)) is not trace:
        known = {site.key for site in trace.failures}
        is_news = any(site.key not in known for site in closer.failures)
        trace = _drop_boundaries(bench, closer, excused) if is_news else closer
    return _drop_echoes(bench, _uncross(bench, trace))


def isolate_again(bench: Bench, first: Trace) -> Trace | None:
    """For a port that agreed in its first pass and not in the next: a pass in which it fails."""
    trace = _drop_echoes(bench, _run(bench, first.plan))
    return replace(trace, is_unrepeatable=True) if trace.failures and not trace.error else None


def _run(bench: Bench, plan: Plan) -> Trace:
    rates: dict[int, list[float]] = {}
    with hearing_dropout(lambda cell, rate: rates.setdefault(id(cell), []).append(rate)):
        trace = run_isolated(bench, plan)
    trace.rates = rates
    return clear_inexact(bench, trace)


def _is_right_the_second_time(bench: Bench, trace: Trace, site: Site) -> bool:
    """Then a trial would take that for its own doing."""
    again, first = error_under(bench, trace, site, Treatment(bench.port)), site.error
    limit = bench.limits.own(site.item.cell, value=site.view.value if site.view else None)
    return bool(again and first and limit.admits(again) and again.error < first.error / 10)


def _widen(bench: Bench, trace: Trace) -> Trace:
    """A cell that hands on half precision makes the next ones compute in it."""
    if bench.limits.is_half or not any("float16" in site.dtype for site in trace.failures[:-1]):
        return trace
    trial = _run(bench, replace(trace.plan, widen=True))
    return trial if len(trial.failures) < len(trace.failures) and not trial.error else trace


def _drop_boundaries(bench: Bench, trace: Trace, excused: Collection[Node]) -> Trace:
    """Let mismatches through, and keep doing so where the port is then right again.

    A real fault let through here is not lost: it fails at the next anchor, and is traced back.
    """
    for _ in range(_ROUNDS):
        failures = trace.failures
        doubtful = {
            site.key: site
            for site in failures
            if site.failure
            and not site.failure.certain
            and (
                site is not failures[-1] or trace.error or _is_gross(site) or _lacks(site, excused)
            )
        }
        if not doubtful:
            break
        trial = _run(bench, replace(trace.plan, leave=trace.plan.leave | set(doubtful)))
        failed = {site.key for site in failures}
        harmless = {
            site.key
            for site in trial.sites
            if site.key in doubtful
            and (site.left or site.misshapen)
            and _heals(doubtful[site.key], site, trial, failed, bool(trace.error), excused)
        }
        if not harmless:
            break
        # The same layer of another block has the same boundary, whatever else is wrong there.
        patterns = set(map(_pattern, harmless))
        harmless |= {key for key, site in doubtful.items() if _pattern(key) in patterns}
        plan = replace(trace.plan, leave=trace.plan.leave | harmless)
        used = {site.key for site in trial.sites if site.left or site.misshapen} & set(doubtful)
        trace = replace(trial, plan=plan) if used <= harmless else _run(bench, plan)
    return trace


def _heals(
    before: Site,
    site: Site,
    trial: Trace,
    failed: Collection[SiteKey],
    raised: bool,
    excused: Collection[Node],
) -> bool:
    """Whether the port was better off with its own tensor than with the reference's."""
    assert before.failure
    agreed, due = False, before.failure.expected.value
    for later in map(trial.sites.__getitem__, range(site.index + 1, len(trial.sites))):
        if later.failure and not (agreed and later.key in failed):
            return False
        if (view := later.item.view) and not later.left and not later.failure:
            catches_up = later.item.born == later.index and view.value is due
            if later.key in failed or catches_up:
                return True
        if agreed and (later.left or later.failure):
            break
        agreed |= later.anchored
    else:
        if trial.error:
            return False
        if raised:
            return True
    # Neither did any harm. A weighted cell still answers for its result, seen or not.
    answers = site.side == "output" and site.frame.anchor is not None
    harmless = before.failure.is_other_value or not answers
    return _lacks(site, excused) or (_is_gross(before) and harmless)


def _join_halves(bench: Bench, trace: Trace) -> Trace:
    """Where a boundary lies elsewhere and that very layer has a fault, nothing heals.

    The replacement then makes a second failure, or a worse one, before anything agrees again.
    """
    pairs = [
        (first, second)
        for first, second in pairwise(trace.failures)
        if first.side == "output" and first.frame.anchor and first.error and _is_gross(first)
        if second.item.replaces is first.item
        or (second.item.maker is not first.frame and not _agrees_between(trace, first, second))
        if second.error
    ]
    if not pairs:
        return trace
    left = {first.key for first, _ in pairs}
    trial = _run(bench, replace(trace.plan, leave=trace.plan.leave | left))
    after = {site.key: site.error for site in trial.failures}

    def is_better(first: Site, second: Site) -> bool:
        if second.key in left and second.key not in after:  # the next pair decides
            return True
        before, now = second.error, after.get(second.key)
        is_smaller = before and now and now.error < 0.7 * before.error
        return bool(is_smaller or (now and second.item.replaces is first.item))

    is_fewer = set(after) < {site.key for site in trace.failures} and not trial.error
    return trial if is_fewer and all(is_better(*pair) for pair in pairs) else trace


def _agrees_between(trace: Trace, first: Site, second: Site) -> bool:
    return any(site.anchored for site in trace.sites[first.index : second.index])


def _is_gross(site: Site) -> bool:
    found = site.error
    gross = _GROSS_IN_HALF if site.view and site.view.value.noise else _GROSS
    return found is None or (found.error >= gross and not found.non_finite)


def _lacks(site: Site, excused: Collection[Node]) -> bool:
    anchor = site.frame.anchor
    nodes = [site.frame.node, *(call.node for call in anchor.calls)] if anchor else []
    return any(node in excused for node in nodes)


def _pattern(key: SiteKey) -> tuple[object, ...]:
    return (key[0].pattern, key[0].name, key[0].kind, *key[2:])


def _replace_shapes(bench: Bench, trace: Trace) -> Trace:
    """Another shape is mostly another way to write the layer. In a failing port it may not be."""
    odd = [site for site in trace.sites if site.misshapen and not site.view]
    if not odd:
        return trace
    trial = _run(bench, plan := replace(trace.plan, reshape=True))
    if padded := {site.key for site in odd if _is_padded_outside(site, trial)}:
        trial = _run(bench, replace(plan, leave=plan.leave | padded))
    reached = len(trial.frames) >= len(trace.frames) and (trace.error or not trial.error)
    found = any(site.error is None and site.frame.parent for site in trial.failures)
    return trial if reached and found else trace


def _is_padded_outside(site: Site, trial: Trace) -> bool:
    """A layer gives the right shape for this input, and not for the reference's: only one pads."""
    shaped = {result.key for result in site.frame.outputs if result.error and not result.misshapen}
    is_layer = site.side == "input" and not site.frame.children
    return is_layer and any(other.misshapen and other.key in shaped for other in trial.sites)


def _correct_masks(bench: Bench, trace: Trace) -> Trace:
    """One wrong mask makes every attention fail. A mask that is merely different fixes none."""
    built = (site.item for site in trace.sites if site.item.mask and site.item.maker)
    if not any(min(item.shape[-2:], default=0) > 1 for item in built if len(item.shape) > 1):
        return trace
    if all(site.ends_leaf and site.frame.anchor for site in trace.failures):
        return trace
    trial = _run(bench, replace(trace.plan, masks=True))
    others = {site.key for site in trial.failures if not site.item.mask}
    return trial if others < {site.key for site in trace.failures} and not trial.error else trace


def _look_closer(bench: Bench, trace: Trace, record: Callable[[CloseUp], Recording]) -> Trace:
    """Record the reference's operators too, to check tensors that no module's boundary shows."""
    failures = [site.failure for site in trace.failures if site.failure]
    unknown = {
        site.item
        for site in trace.sites
        if site.item.is_data and not site.view and site.item.born == site.index
    }
    if not unknown or all(site.ends_leaf and site.frame.counterparts for site in trace.failures):
        return trace
    calls: set[int] = set()
    modules = [call for call in bench.recording.calls if not call.operator]
    for failure in failures:
        if maker := failure.expected.value.maker:
            time = failure.expected.value.time
            middle = bisect_left(modules, time, key=lambda call: call.start)
            calls.update(range(middle - _CLOSE_UP_CALLS, middle + _CLOSE_UP_CALLS), [maker.index])
            while maker := maker.parent:
                calls.add(maker.index)
    sizes = {item.size for item in unknown}
    recorded = sum(4 * value.size for value in bench.recording.values)
    bench.unload()
    bench.load(record(CloseUp(calls, sizes, max(_CLOSE_UP_BYTES, recorded // 4))))
    return _run(bench, trace.plan)


def _uncross(bench: Bench, trace: Trace) -> Trace:
    """Cells that hold each other's weights pair crosswise, and their caller takes the blame."""
    pins = crossed_siblings(trace, bench.anchors)
    if not pins:
        return trace
    trial = _run(bench, replace(trace.plan, pins={**pins, **trace.plan.pins}))
    others = [site for site in trial.failures if site.frame.node not in pins]
    before = [site for site in trace.failures if site.frame.node not in pins]
    return trial if len(others) < len(before) and not trial.error else trace


def _drop_echoes(bench: Bench, trace: Trace) -> Trace:
    """A caller that passed the wrong tensor, as after a lost residual, may go on using it."""
    failures = trace.failures
    if not any(site.side == "input" and site.item.view for site in failures[:-1]):
        return trace
    trial = _run(bench, replace(trace.plan, overwrite=True))
    if trial.error:
        return trace
    remaining = {site.key for site in trial.failures}
    if remaining <= {site.key for site in failures}:
        return trial
    for site in failures:
        if site.key not in remaining:
            site.failure = None
    return trace
