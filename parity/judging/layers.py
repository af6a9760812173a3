"""One record for each compared call of the port, and a list of all that was not compared."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Literal

from parity.judging.blame import Fault
from parity.judging.measure import exact
from parity.pairing.layouts import value_of
from parity.records import Call, Node, Value
from parity.result import DIFFERENT_BEHAVIOUR, Bound, Layer, Measurement, Unpaired
from parity.runs.bench import Bench
from parity.runs.free import FreeRun
from parity.runs.trace import Frame, Trace

Judged = tuple[Measurement | None, Bound]


def layer_records(
    bench: Bench,
    trace: Trace,
    free: FreeRun,
    faults: list[Fault],
    tolerated: list[Fault],
    guilty: Collection[Node],
) -> dict[Frame, Layer]:
    """In the order in which the calls ended. ``guilty`` cells have wrong weights."""
    blamed: dict[Frame, list[Fault]] = defaultdict(list)
    for fault in faults:
        blamed[fault.culprit].append(fault)
    admitted: dict[Frame, list[Fault]] = defaultdict(list)
    for fault in tolerated:
        if (found := fault.mismatch.measurement) and not found.non_finite:
            admitted[fault.culprit].append(fault)
    limits = bench.limits
    layers = {}
    for frame in _in_order_of_return(trace.frames[:1]):
        node = frame.node
        shown = [site for site in frame.outputs if site.view]
        if not shown and frame not in blamed:
            continue
        own: list[Judged] = [
            (f.mismatch.measurement, limits.own(node, value=f.mismatch.expected.value))
            for f in (*blamed.get(frame, ()), *admitted.get(frame, ()))
        ]
        own += [
            (item.own, item.limit or limits.own(node, value=value_of(item.view)))
            for item in frame.made
            if item.own
        ]
        if not own:  # it only hands on what its parts made
            own += [
                (exact(site.error), limits.own(node, value=value_of(site.view)))
                for site in shown[:1]
                if site.error
            ]
        accumulated: list[Judged] = [
            (
                free.measurements[site],
                limits.accumulated(node, site.item.cell, value=value_of(site.view)),
            )
            for site in shown
            if site in free.measurements
        ]
        own_error, own_limit = _worst(own, limits.own(node))
        drift, drift_limit = _worst(accumulated, limits.accumulated(node))
        drifted = drift is not None and not drift_limit.admits(drift)
        wrong = frame in blamed or node in guilty
        layers[frame] = Layer(
            path=node.path,
            call=frame.number,
            type=node.kind.__name__,
            reference_paths=reference_paths(frame, blamed.get(frame, ())),
            status="culprit" if wrong else "affected" if drifted else "agrees",
            different_behaviour=(frame in blamed and own_error is None)
            or any(m and m.error >= DIFFERENT_BEHAVIOUR for m in (own_error, drift)),
            own=own_error,
            own_limit=own_limit,
            accumulated=drift,
            accumulated_limit=drift_limit,
        )
    return layers


def reference_paths(frame: Frame, faults: Iterable[Fault] = ()) -> tuple[str, ...]:
    """The modules that the call stands for or, failing that, whose code computes the same."""
    if frame.parent is None:
        return ("",)
    if frame.anchor and not frame.node.weighted_below:
        return tuple(dict.fromkeys(call.node.path for call in frame.anchor.calls))
    results = [site.view.value for site in frame.outputs if site.view]
    contents = {value.content for value in results}
    for call in frame.counterparts:
        if any(value.content in contents for value in call.outputs.values()):
            return (call.node.path,)
    if frame.counterparts and frame.span:
        return (frame.counterparts[0].node.path,)
    values = [fault.mismatch.expected.value for fault in faults] + results
    return (_home(values[0]),) if values else ()


def unpaired_layers(bench: Bench, trace: Trace, compared: Collection[Frame]) -> list[Unpaired]:
    ended, after = 0, {}
    for frame in _in_order_of_return(trace.frames[:1]):
        after[frame], ended = ended, ended + (frame in compared)
    reason = "the reference has no tensor like its result"
    found = [
        replace(_unpaired("port", frame.node, reason), after=after.get(frame))
        for frame in trace.frames
        if frame not in compared
    ]
    ran = {frame.node for frame in trace.frames}
    found += [
        _unpaired("port", node, "it was never called")
        for node in bench.port.root.walk()
        if node not in ran and not node.children
    ]
    found += [
        _unpaired("reference", call.node, "the port has no tensor like its result")
        for call in bench.recording.calls
        if _is_leaf(call) and not any(v.content in trace.reproduced for v in call.outputs.values())
    ]
    return list(dict.fromkeys(found))


def _is_leaf(call: Call) -> bool:
    return not call.operator and all(child.operator for child in call.children)


def _unpaired(side: Literal["port", "reference"], node: Node, reason: str) -> Unpaired:
    return Unpaired(side, node.path, node.kind.__name__, reason)


def _in_order_of_return(frames: list[Frame]) -> Iterator[Frame]:
    for frame in frames:
        yield from _in_order_of_return(frame.children)
        yield frame


def _home(value: Value) -> str:
    return value.maker.node.path if value.maker else ""


def _worst(judged: list[Judged], otherwise: Bound) -> Judged:
    def excess(entry: Judged) -> float:
        found, bound = entry
        return float("inf") if found is None else bound.excess(found)

    return max(judged, key=excess, default=(None, otherwise))
