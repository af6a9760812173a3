"""Write the result of a gradient comparison."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from parity.gradients import causes
from parity.gradients.blame import Fault
from parity.gradients.kernels import is_merely_inexact
from parity.gradients.passes import Backward, Target, scope_of
from parity.gradients.tolerance import Reading, Tolerance
from parity.gradients.trials import Trials
from parity.judging.culprits import code_around, how_far
from parity.judging.layers import reference_paths
from parity.judging.source import locate
from parity.records import Node, Weight
from parity.reproducing import this_process
from parity.result import (
    Culprit,
    Layer,
    ParameterGradient,
    Problem,
    Result,
    Unpaired,
    passing_limit,
)
from parity.runs.inexact import kernel_note
from parity.runs.trace import Frame, Site
from parity.wording import sentences, some

_OF_WEIGHTS = ("frozen-parameter", "trainable-parameter", "untied-parameter", "tied-parameter")
_UNPROVEN = ("unknown", "kernel")
"""The causes that are no proof of a mistake in the port, so that a looser limit may be right."""


@dataclass
class Verdict:
    trials: Trials
    isolated: Backward
    free: dict[Target, Reading]
    faults: list[Fault]

    def result(self, forward: Result, may_be_empty: bool) -> Result:
        """``forward`` is that of the forward pass, which agreed."""
        layers = dict(self._layers())
        frames = self.trials.rig.trace.frames
        unchecked = [
            Unpaired("port", f.node.path, f.node.kind.__name__, "none of its gradients has a match")
            for f in frames
            if f not in layers and any(site in self.isolated.gates for site in f.outputs)
        ]
        return replace(
            forward,
            culprits=self._culprits(),
            layers=list(layers.values()),
            unpaired=list(dict.fromkeys(unchecked)),
            problems=[] if self.faults else list(self._problems(may_be_empty)),
            notes=list(dict.fromkeys([*forward.notes, *self._notes()])),
            gradients=list(self._gradients()),
        )

    def _culprits(self) -> list[Culprit]:
        """In the order in which their calls ended."""
        charges: dict[Node, list[Fault]] = defaultdict(list)
        for fault in sorted(self.faults, key=lambda f: f.frame.end if f.frame else math.inf):
            charges[fault.cell].append(fault)
        return [self._culprit(cell, faults) for cell, faults in charges.items()]

    def _culprit(self, cell: Node, faults: list[Fault]) -> Culprit:
        lead = max(faults, key=_telling)
        diagnosis, reading, frame = lead.diagnosis, lead.reading, lead.frame
        relation = self._relation(lead)
        told = [diagnosis.evidence, *(fault.diagnosis.evidence for fault in faults)]
        if reading:
            told.append(f"{_spelt(lead)} {how_far(reading.measurement)} {relation}".strip())
        told.append(diagnosis.fix and f"Fix: {diagnosis.fix}")
        place = None if cell.builtin else diagnosis.place
        place = place or locate(cell, frame, None, diagnosis.cause in _OF_WEIGHTS)
        paths = (reference_paths(frame) if frame and frame.node is cell else ()) or (
            (lead.reference.path,) if lead.reference else ()
        )
        error = reading.limit.judged(reading.measurement) if reading else None
        return Culprit(
            path=cell.path,
            reference_path=paths[0] if paths else None,
            cause=diagnosis.cause,
            explanation="\n".join(dict.fromkeys(filter(None, told))),
            file=place[0] if place else None,
            line=place[1] if place else None,
            error=error,
            limit=reading.limit if reading else self.trials.rig.tolerance.limit(cell),
            passing_limit=passing_limit(error) if error and diagnosis.cause in _UNPROVEN else None,
            different_behaviour=bool(reading and reading.measurement.different_behaviour),
            evidence=diagnosis.evidence or relation,
            fix=diagnosis.fix,
            code=code_around(place),
            command=this_process(),
            measurement=reading.measurement if reading else None,
        )

    def _relation(self, fault: Fault) -> str:
        masks = self.trials.rig.bench.padding.masks
        batch = next((shape[0] for shape in masks), 0) * isinstance(fault.target, Site)
        lengths = {length for _, length in masks}
        return causes.relation(fault.reading, lengths, batch) if fault.reading else ""

    def _layers(self) -> Iterator[tuple[Frame, Layer]]:
        """A call answers for the gradients that its code sends back, and for its parameters'."""
        parameters, isolated = self.trials.parameters, self.isolated
        own: dict[Frame | None, list[Reading]] = defaultdict(list)
        accumulated: dict[Frame | None, list[Reading]] = defaultdict(list)
        for target, reading in isolated.readings.items():
            if isinstance(target, Site) and not reading.is_wrong:
                own[scope_of(target)].append(reading)
            for cell in parameters.of[target].owners if isinstance(target, Weight) else ():
                for frame in parameters.frames[cell] if not reading.is_void else ():
                    own[frame] += [reading] * (not reading.is_wrong)
                    accumulated[frame].append(self.free[target])
        for fault in self.faults:
            own[fault.frame] += [fault.reading] if fault.reading else []
        guilty = {fault.frame for fault in self.faults}
        drifting = Tolerance(self.trials.rig.bench.limits, accumulated=True)
        for frame in sorted(self.trials.rig.trace.frames, key=lambda f: (f.end, -f.start)):
            worst, drift = (_worst(group[frame]) for group in (own, accumulated))
            if not worst and frame not in guilty:
                continue
            node, is_affected = frame.node, bool(drift and drift.is_wrong)
            yield (
                frame,
                Layer(
                    path=node.path,
                    call=frame.number,
                    type=node.kind.__name__,
                    reference_paths=reference_paths(frame) or ("",),
                    status="culprit"
                    if frame in guilty
                    else "affected"
                    if is_affected
                    else "agrees",
                    different_behaviour=any(
                        r and r.is_wrong and r.measurement.different_behaviour
                        for r in (worst, drift)
                    ),
                    own=worst.measurement if worst else None,
                    own_limit=worst.limit if worst else self.trials.rig.tolerance.limit(node),
                    accumulated=drift.measurement if drift else None,
                    accumulated_limit=drift.limit if drift else drifting.limit(node),
                ),
            )

    def _gradients(self) -> Iterator[ParameterGradient]:
        charged = {fault.target for fault in self.faults}
        usual = Tolerance(self.trials.rig.bench.limits, accumulated=True)
        for each in self.trials.parameters.of.values():
            weight, names = each.weight, tuple(origin.name for origin in each.origins)
            reading, limit = self.free.get(weight), usual.limit(each.owners[0])
            measured = (reading.measurement, reading.limit) if reading else (None, limit)
            if weight in charged:
                yield ParameterGradient(weight.name, names, "culprit", *measured)
            elif reading and reading.is_wrong:
                yield ParameterGradient(weight.name, names, "affected", *measured)
            elif reading:
                status = "zero" if reading.is_void else "agrees"
                yield ParameterGradient(weight.name, names, status, *measured)  # type: ignore[arg-type]
            elif not weight.required and self._is_parameter(weight):
                yield ParameterGradient(weight.name, names, "frozen", *measured)

    def _is_parameter(self, weight: Weight) -> bool:
        port = self.trials.rig.port
        return port.is_parameter(port.tensors[weight])

    def _problems(self, may_be_empty: bool) -> Iterator[Problem]:
        wrong = {t.name: r for t, r in self.free.items() if r.is_wrong and isinstance(t, Weight)}
        if worst := _worst(list(wrong.values())):
            error = worst.limit.judged(worst.measurement)
            yield Problem(
                "accumulated",
                f"Every layer's backward pass agrees in isolation, but in the free run the "
                f"gradients of {some(wrong, 3)} are up to {error:.1e} off, over the limit of "
                f"{worst.limit.value:.0e}. Look at code that is compiled or recomputed.",
            )
        if not may_be_empty and not any(
            r.measurement.scale for r in self.isolated.readings.values()
        ):
            yield Problem(
                "empty",
                "No gradient could be compared: the reference's are all 0. Check that the loss "
                "depends on the parameters.",
            )

    def _notes(self) -> Iterator[str]:
        trials, parameters = self.trials, self.trials.parameters
        groups = defaultdict(list)
        for effect in trials.kernels:
            if is_merely_inexact(effect.kernel) and effect.kernel.figure > 1e-5:
                groups[effect.kernel.name].append(effect)
        for effects in groups.values():
            worst = max((effect.kernel for effect in effects), key=lambda kernel: kernel.figure)
            where = some(dict.fromkeys(e.frame.node.path or "the model" for e in effects))
            yield kernel_note(worst, trials.rig.port.device, where)
        charged = {fault.target for fault in self.faults}
        unpaired = [each.weight.name for each in parameters.unpaired if each.weight not in charged]
        text = "The gradients of {} were not compared: no counterpart could be told by its numbers."
        yield from sentences({text: unpaired})


def _telling(fault: Fault) -> tuple[bool, bool, float]:
    """Beside a gradient that is 0 in theory, any error is huge and says little."""
    is_known, reading = fault.diagnosis.cause != "unknown", fault.reading
    return (is_known, not reading.is_void, reading.excess) if reading else (is_known, False, 0.0)


def _worst(readings: list[Reading]) -> Reading | None:
    """What is 0 in theory, or nearly, has no relative error to show."""

    def rank(reading: Reading) -> tuple[bool, bool, float]:
        return reading.is_wrong, not (reading.is_void or reading.limit.absolute), reading.excess

    return max(readings, key=rank, default=None)


def _spelt(fault: Fault) -> str:
    target = fault.target
    if not isinstance(target, Site):
        return f"The gradient of {target.name}" if target else "The gradient that it sends back"
    if target.frame is fault.frame:
        return f"The gradient of its {target.side}"
    return f"The gradient of the {target.side} of {target.frame.node.path or 'the model'}"
