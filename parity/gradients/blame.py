"""Trace each wrong gradient to the innermost cell whose own code or parameters made it wrong."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from parity.gradients import causes
from parity.gradients.flows import Alteration, Flows
from parity.gradients.kernels import is_merely_inexact
from parity.gradients.padding import padding_rows
from parity.gradients.passes import Backward, Suspect, Target, scope_of
from parity.gradients.regions import Graph, Region
from parity.gradients.tolerance import Due, Reading
from parity.gradients.trials import Trials
from parity.judging.culprits import Diagnosis
from parity.records import Node, Weight
from parity.runs.trace import Frame, Site

if TYPE_CHECKING:
    from parity.frameworks.torch_gradients import TapedAdapter

_MOST_ALTERATIONS = 6


@dataclass(frozen=True)
class Fault:
    cell: Node
    frame: Frame | None
    diagnosis: Diagnosis
    target: Target | None = None
    reading: Reading | None = None
    reference: Node | None = None
    """The reference's module, where the call does not tell."""


def find_faults(trials: Trials, found: Backward) -> list[Fault]:
    parameters, device = trials.parameters, trials.rig.port.device
    faults = [
        Fault(
            misfit.cell,
            next(iter(parameters.frames[misfit.cell]), None),
            causes.misfit(misfit),
            misfit.ours.weight if misfit.ours else None,
            reference=parameters.holders[misfit.theirs] if misfit.theirs else None,
        )
        for misfit in parameters.misfits
    ]
    faults += [
        Fault(e.frame.node, e.frame, causes.kernel(e.kernel, device), reading=e.reading)
        for e in trials.kernels
        if not is_merely_inexact(e.kernel)
    ]
    return faults + (_Tracer(trials, found).faults() if found.failures else [])


class _Tracer:
    def __init__(self, trials: Trials, found: Backward) -> None:
        self._trials, self._found = trials, found
        self._expectations, self._parameters = trials.rig.expectations, trials.parameters
        self._reference: TapedAdapter = trials.reruns.reference
        self._rows = padding_rows(self._parameters)
        self._faults: list[Fault] = []
        self._without: dict[Alteration, Flows | None] = {}

    def faults(self) -> list[Fault]:
        found, graph = self._found, Graph(self._found)
        if not found.course.surveys:  # without the graph, no cause can be told
            return list(map(self._unexplained, found.failures))
        cures = self._trials.cures(found)
        rest = []
        for target in found.failures:
            if fault := self._padding_row(target) or self._hooked(target):
                self._faults.append(fault)
            elif target in cures:
                for suspect in cures[target]:
                    self._add(suspect.frame, target, causes.cured(suspect))
            else:
                rest.append(graph.region(target))
        for region in sorted(rest, key=lambda region: len(region.frames)):
            self._trace(region)
        return self._faults

    def _add(self, frame: Frame, target: Target, diagnosis: Diagnosis) -> None:
        reading = self._found.readings[target]
        self._faults.append(Fault(frame.node, frame, diagnosis, target, reading))

    def _unexplained(self, target: Target) -> Fault:
        reading = self._found.readings[target]
        if isinstance(target, Weight):
            return self._of_parameter(target, causes.UNKNOWN)
        frame = scope_of(target) or target.frame
        return Fault(frame.node, frame, causes.UNKNOWN, target, reading)

    def _of_parameter(self, weight: Weight, diagnosis: Diagnosis) -> Fault:
        cell = self._parameters.of[weight].owners[0]
        frame = next(iter(self._parameters.frames[cell]), None)
        return Fault(cell, frame, diagnosis, weight, self._found.readings[weight])

    def _hooked(self, target: Target) -> Fault | None:
        """The hooks on a parameter make the port's gradient of the reference's."""
        port, reading = self._trials.rig.port, self._found.readings[target]
        if not isinstance(target, Weight) or not (hooks := port.hooks_on(target)):
            return None
        made = port.through(hooks, reading.due.value.load())
        if made is None or not _explains(Due(reading.due.flows, lambda _: made), reading):
            return None
        return self._of_parameter(target, causes.hooked(target.name, hooks[0]))

    def _padding_row(self, target: Target) -> Fault | None:
        """Only that row is wrong. With a tied head, the reference's row need not be 0."""
        reading = self._found.readings[target]
        tolerance = self._trials.rig.tolerance
        for row in self._rows:
            each = row.parameter
            if each.weight is not target or reading.found is None:
                continue
            mended = np.where(row.in_port(), reading.due.value.load(), reading.found)
            if not tolerance.read(reading.due, mended, each.owners[0]).is_wrong:
                frames = [f for node in each.owners for f in self._parameters.frames[node]]
                paired = (f for f in frames if any(c.node is row.module for c in f.counterparts))
                frame = next(paired, frames[0] if frames else None)
                cell, cause = (
                    frame.node if frame else each.owners[0],
                    causes.padding_row(row.number),
                )
                return Fault(cell, frame, cause, target, reading, row.module)
        return None

    def _trace(self, region: Region) -> None:
        target, reading = region.target, self._found.readings[region.target]
        if isinstance(target, Site) and not scope_of(target):
            return self._add(target.frame, target, causes.LOSS)
        if isinstance(target, Weight) and not region.frames:
            return self._trace_unconnected(region, target)
        for fault in self._faults:
            if fault.frame in region.frames and fault.diagnosis.cause != "padding-row":
                assert fault.frame
                return self._add(fault.frame, target, fault.diagnosis)
        frame, diagnosis = self._by_evidence(region) or (self._likeliest(region), None)
        if not diagnosis and (hook := self._behind(reading)) and hook.kind == "hook":
            frame, diagnosis = self._place_for(hook, frame), causes.lacks_hook(hook.place)
        return self._add(frame, target, diagnosis or self._cause(frame, region, reading))

    def _trace_unconnected(self, region: Region, weight: Weight) -> None:
        """No operator in the graph takes the parameter."""
        cell = self._parameters.of[weight].owners[0]
        frames = self._parameters.frames
        user = cell
        while user.parent and not frames[user]:
            user = user.parent
        lit = next(f for f in frames[user][0].lineage() if f not in self._found.dark)
        bprop = next((s for s in region.suspects if s.device in ("bprop", "copy")), None)
        earlier = (f for f in self._faults if f.frame and f.frame in lit.lineage())
        if bprop:
            self._add(bprop.frame, weight, causes.uncured(bprop))
        elif lit is not frames[user][0]:
            self._add(lit, weight, causes.DARK)
        elif fault := next((f for f in earlier if f.diagnosis.cause == "stop-gradient"), None):
            self._add(fault.frame or lit, weight, fault.diagnosis)
        else:
            reading = self._found.readings[weight]
            self._faults.append(Fault(cell, lit, causes.SEVERED, weight, reading))

    def _by_evidence(self, region: Region) -> tuple[Frame, Diagnosis | None] | None:
        found, target = self._found, region.target
        reading = found.readings[target]
        start = target.index if isinstance(target, Site) else -1
        if reading.measurement.non_finite:
            first = next((site for site in found.non_finite if site in region.gates), None)
            frame = (first and scope_of(first)) or self._likeliest(region)
            bprop = next((s for s in region.suspects if s.frame is frame and s.is_custom), None)
            return frame, causes.uncured(bprop) if bprop else causes.NON_FINITE
        gates = [*region.gates, target] if isinstance(target, Site) else region.gates
        for site in sorted(gates, key=lambda site: site.index):
            if self._expectations[site].is_cut and site in found.reached:
                code = scope_of(site) if site is target else site.supplier
                stop = self._behind(reading)
                stop = stop if stop and stop.kind != "hook" else None
                return code or site.frame, causes.unstopped(stop, reading)
        dark = (f.parent for f in found.dark if f.start > start and f.parent not in found.dark)
        customs = [s.frame for s in found.upstream if isinstance(s, Suspect) and s.is_custom]
        for frame in sorted(filter(None, dark), key=lambda frame: frame.start):
            if frame in region.frames and frame not in customs and self._hides_gradient(frame):
                return frame, causes.DARK
        for site in found.inert:
            is_due = site.view and self._expectations.takes_gradient(site.view.value)
            is_near = site.index > start and site.supplier in region.frames
            if is_near and is_due and not self._expectations[site].is_cut and self._is_first(site):
                copy = (
                    s for s in region.suspects if s.device == "copy" and s.frame is site.supplier
                )
                return site.supplier, next(map(causes.uncured, copy), causes.SEVERED)
        for suspect in sorted(region.suspects, key=lambda suspect: suspect.device == "copy"):
            if suspect.device != "stop":
                return suspect.frame, causes.uncured(suspect)
        dead = [g for g in region.gates if g.side == "input" and g not in found.reached]
        return (dead[-1].frame, None) if dead and not reading.measurement.port_variance else None

    def _hides_gradient(self, frame: Frame) -> bool:
        """Some part that it calls outside the graph gets a gradient in the reference."""
        results = (s for f in frame.children if f in self._found.dark for s in f.outputs)
        return any(s.view and self._expectations.takes_gradient(s.view.value) for s in results)

    def _is_first(self, site: Site) -> bool:
        """The code that handed over this inert tensor did not get it so."""
        code = site.supplier
        earlier = [*code.inputs, *(s for c in code.children for s in c.outputs)]
        same = [s for s in earlier if s.index < site.index and s.item is site.item]
        return not any(s in self._found.inert for s in same)

    def _likeliest(self, region: Region) -> Frame:
        """The user's code with the most doubtful operators. Of several, their caller."""
        computing = [frame for frame, doubt in region.frames.items() if doubt]
        written = {frame: region.frames[frame] for frame in computing if not frame.node.builtin}
        if written:
            return _around(f for f, doubt in written.items() if doubt == max(written.values()))
        if isinstance(region.target, Weight) and computing:
            return computing[0]
        return _around([frame for frame in computing if not frame.anchor] or region.frames)

    def _cause(self, frame: Frame, region: Region, reading: Reading) -> Diagnosis:
        if stop := self._behind(reading):
            return causes.unstopped(stop, reading)
        if any(self._has_hooks(call.node) for call in frame.counterparts):
            return causes.lacks_hook(None)
        customs = self._trials.reruns.flows.customs
        calls = (inner for call in frame.counterparts for inner in (call, *call.children))
        if name := next((customs[call.index] for call in calls if call.index in customs), None):
            return causes.lacks_bprop(name)
        target = region.target
        if isinstance(target, Site) and not self._is_connected(target):
            return causes.SEVERED
        is_kernel = frame.node.builtin and not frame.node.children and isinstance(target, Site)
        is_kernel &= all(each.kind != "hook" for each in self._trials.reruns.alterations)
        if is_kernel and all(call.node.builtin for call in frame.counterparts):
            return causes.builtin(frame.node, self._trials.rig.port.device)
        return causes.UNKNOWN

    def _has_hooks(self, module: Node) -> bool:
        return module in self._reference.parts and self._reference.has_backward_hooks(module)

    def _is_connected(self, site: Site) -> bool:
        upstream = self._found.upstream
        return any(site in targets for gate, targets in upstream.items() if isinstance(gate, Site))

    def _behind(self, reading: Reading) -> Alteration | None:
        """The line without which the reference has the port's gradient."""
        reruns = self._trials.reruns
        for alteration in list(reruns.alterations)[:_MOST_ALTERATIONS]:
            if alteration not in self._without:
                self._without[alteration] = reruns.without(alteration)
            flows = self._without[alteration]
            if flows and _explains(Due(flows, reading.due.make), reading):
                return alteration
        return None

    def _place_for(self, hook: Alteration, near: Frame) -> Frame:
        """The call that stands for the one that sets the hook. Its effect shows before that."""
        setters = self._trials.reruns.alterations[hook]
        if setters == {None}:  # it is on a parameter
            return near
        frames = [
            frame
            for frame in self._trials.rig.trace.frames
            if frame.children or not frame.node.builtin
            if any(call.index in setters for call in frame.counterparts)
        ]

        def distance(frame: Frame) -> tuple[int, int]:
            return max(frame.start - near.end, near.end - frame.end - 1, 0), -frame.start

        caller = near.parent if near.node.builtin and near.parent else near
        return min(frames, key=distance, default=caller)


def _explains(other: Due, reading: Reading) -> bool:
    """The port's wrong gradient is that other one."""
    assert reading.found is not None
    return other.measure(reading.found).error < min(1e-3, reading.measurement.error / 10)


def _around(frames: Iterable[Frame]) -> Frame:
    """The innermost call that holds them all."""
    first, *others = (list(frame.lineage()) for frame in frames)
    return next(frame for frame in first if all(frame in lineage for lineage in others))
