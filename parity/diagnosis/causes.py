"""Find the cause of each culprit. Nothing here runs for a port that agrees."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from parity.diagnosis import cures, loading
from parity.diagnosis.mistakes.attention import attentions
from parity.diagnosis.mistakes.mask_patterns import describe_replaced
from parity.diagnosis.order import misdirected, misplaced_norm, skipped_modules
from parity.diagnosis.origins import is_in_doubt, origin_of
from parity.diagnosis.patterns import pattern
from parity.diagnosis.registry import Diagnoser, Search
from parity.diagnosis.scene import Mistake, Scene
from parity.errors import origin, summarise
from parity.judging.blame import Fault
from parity.judging.culprits import Charge, Diagnosis
from parity.judging.echoes import has_stray_step
from parity.judging.measure import measure
from parity.records import Array, Node, Value, data
from parity.runs.bench import Bench
from parity.runs.focus import rerun
from parity.runs.oracle import Oracle
from parity.runs.probing import Probe
from parity.runs.trace import Site, Trace
from parity.runs.treatments import Treatment
from parity.steps import Step, read_only

_MOST_FAULTS = 2
"""How many of a culprit's wrong tensors are examined."""
_ALIKE = 10
"""A layer that was searched in vain is not searched in blocks whose error is within this factor."""
_RECENT = 48


class Causes:
    def __init__(
        self,
        bench: Bench,
        trace: Trace,
        reference: Oracle,
        diagnosers: list[Diagnoser],
        probes: Mapping[Node, Probe],
    ) -> None:
        self._bench, self._trace, self._reference, self._probes = bench, trace, reference, probes
        self._search = Search(diagnosers)
        self._misses: dict[str, list[float]] = defaultdict(list)
        self._ran = {frame.node for frame in trace.frames}
        self._faults: list[Fault] = []
        self._now = 0
        """The place in the recording that the port had reached at the fault in hand."""
        self._known: dict[Site | Node, Diagnosis | None] = {}
        self._holders: dict[Node, Node] = {}
        """Parts that could not be checked, and hold the weight for which their user was charged."""

    def diagnose(self, charges: dict[Node, Charge]) -> list[str]:
        """Give each charge its diagnosis. The result is notes for the user."""
        for charge in charges.values():
            self._faults += charge.faults[:_MOST_FAULTS]
        with np.errstate(all="ignore"):
            for node, charge in charges.items():
                charge.diagnosis = self._of(node, charge)
        for node, holder in self._holders.items():
            if node in charges and holder not in charges:
                charges[holder] = charges.pop(node)
        return list(dict.fromkeys(self._search.notes))

    def _of(self, node: Node, charge: Charge) -> Diagnosis | None:
        links = self._bench.links
        frames = (frame for frame in self._trace.frames if frame.node is node)
        if charge.misplaced and (found := loading.misplaced(next(frames), links)):
            return found
        is_lone = any(each.side == "port" for each in charge.weights)
        if is_lone or (charge.weights and not charge.faults):
            return loading.lone(charge, links, self._reference)
        unknown = None
        for found in self._examinations(node, charge):
            if found and found.cause != "unknown":
                if found.cause == "activation" and _has_moved_a_step(charge):
                    found = replace(found, fix="Move the activation to where the reference has it.")
                is_lacking = charge.weights and found.cause != "weight-swapped"
                return loading.lone(charge, links, self._reference) if is_lacking else found
            unknown = unknown or found
        return loading.lone(charge, links, self._reference) if charge.weights else unknown

    def _examinations(self, node: Node, charge: Charge) -> Iterator[Diagnosis | None]:
        """An error near the noise hides its constant, and a probe's does not."""
        faults = [(f.site, partial(self._of_fault, f)) for f in charge.faults[:_MOST_FAULTS]]
        probe = [(node, partial(self._of_probe, p)) for p in [self._probes.get(node)] if p]
        errors = [fault.mismatch.measurement for fault in charge.faults]
        is_slight = all(found and found.error < 1e-3 for found in errors)
        both: list[tuple[Site | Node, Callable[[], Diagnosis | None]]]
        both = [*probe, *faults] if is_slight else [*faults, *probe]
        for key, examine in both:
            if key not in self._known:
                self._known[key] = None
                try:
                    self._known[key] = examine()
                except Exception as error:  # the verdict stands without a cause
                    raised = f"{summarise(error)} {origin(error)}".strip()
                    self._search.notes.append(f"A cause could not be sought: {raised}")
            yield self._known[key]

    def _of_fault(self, fault: Fault) -> Diagnosis | None:
        site, view, found = fault.site, fault.mismatch.expected, fault.mismatch.found
        if found is None:
            return None
        if site.item.mask and view.value.maker is None:
            words = describe_replaced(found, view.value.load(), self._padding)
            return Diagnosis("attention-mask", *words)
        doubtful: dict[Site, Array] = {}

        def watch(seen: Site, array: Array) -> None:
            is_earlier = seen.index < fault.first_seen.index
            if fault.is_presumed and is_earlier and seen not in doubtful and is_in_doubt(seen):
                doubtful[seen] = array.copy()

        def aligned(array: Array) -> Array:
            return view.align(array) if array.shape == view.layout.shape else array

        def attempt(treatment: Treatment) -> Array | None:
            array = rerun(self._bench, self._trace, site, treatment, fault.culprit, watch)
            return None if array is None else aligned(array)

        def place(scene: Scene, mistake: Mistake) -> None:
            if first := origin_of(fault, scene, mistake, doubtful.items(), self._trace):
                self._trace.origins[fault.first_seen] = first
            changed = {step.weight.name for step in mistake.changes if step.weight}
            held = {ours for ours, twin in scene.weights if twin and twin.name in changed}
            holders = [part for part in node.walk() if held.intersection(part.weights)]
            is_idle = len(holders) == 1 and holders[0] not in self._ran
            is_of_weights = mistake.cause.startswith("weight") and nodes[-1] is node
            if is_of_weights and not holders:  # a part that ran on other rows than the reference's
                holders = [part for part in node.walk() if loading.holds(part, mistake)]
                is_idle = len(holders) == 1
            if is_idle and is_of_weights:
                self._holders[node] = holders[0]

        node = fault.culprit.node
        limit = self._bench.limits.own(node, value=view.value)
        patient = cures.Patient(self._bench.port, attempt, aligned(found), view.value, limit)
        nodes = [node, site.frame.node] if site.ends_leaf else [node]
        earlier = self._trace.sites[max(site.index - _RECENT, 0) : site.index + 1]
        self._now = max(seen.view.value.time for seen in earlier if seen.view)
        diagnosis = self._examine(nodes, patient, lambda: self._steps.get(view.value), place)
        cause = diagnosis.cause if diagnosis else "unknown"
        if cause not in ("wiring", "residual", "unknown"):
            return diagnosis
        return (
            skipped_modules(site, self._bench, self._trace)
            or misplaced_norm(fault.culprit, self._bench)
            or (misdirected(fault) if cause == "unknown" else None)
            or diagnosis
        )

    def _of_probe(self, probe: Probe) -> Diagnosis | None:
        port = self._bench.port
        with self._reference.answering():
            due = probe.due()
        found = probe.attempt(Treatment(port))
        patient = cures.Patient(port, probe.attempt, found, due, probe.limit)
        steps = partial(self._reference.steps_of, probe.call.node, probe.given)
        return self._examine([probe.frame.node], patient, steps)

    def _examine(
        self,
        nodes: list[Node],
        patient: cures.Patient,
        steps: Callable[[], Step | None],
        place: Callable[[Scene, Mistake], None] = lambda scene, mistake: None,
    ) -> Diagnosis | None:
        """``nodes`` are the culprit, and any cell that it called for the tensor."""
        if self._trace.is_unrepeatable:
            return cures.UNREPEATABLE
        if found := cures.overheard(patient):
            return found
        target, layer = steps(), f"{nodes[0].pattern} {patient.value.label}"
        scene = self._scene(nodes, patient, target) if target else None
        error = (scene.error if scene else math.inf) or math.inf
        is_worthwhile = not any(1 / _ALIKE < error / e < _ALIKE for e in self._misses[layer])
        fits = patient.found.shape == patient.value.shape
        is_nan = fits and bool(measure(patient.found, patient.value).non_finite)
        with self._reference.idle():
            mistake = (
                None if is_nan else scene and self._search.reproduced(scene, layer, is_worthwhile)
            )
        if scene and mistake and (patient.is_repeatable or mistake.cause == "dropout"):
            place(scene, mistake)
            if mistake.cause == "weight-swapped" and nodes[-1] is not nodes[0]:
                evidence = f"It calls {nodes[-1].name}, where the reference calls another layer."
                return Diagnosis("wiring", evidence, "Call the cell that holds that one's weights.")
            cause = mistake.cause if fits else "shape"
            return Diagnosis(cause, mistake.evidence, mistake.fix)
        if not patient.is_repeatable:
            return cures.UNREPEATABLE
        if not fits:
            return None
        if is_worthwhile and (found := cures.kernel(patient)):
            return found
        self._misses[layer].append(error)
        if is_nan:
            return cures.non_finite(patient.heard.non_finite)
        return Diagnosis("unknown", self._pattern(patient, scene), "")

    def _pattern(self, patient: cures.Patient, scene: Scene | None) -> str:
        mixed = [a.part("value") for a in scene.shared(attentions) if a.mixing] if scene else []
        heads = mixed[-1].shape[1] if mixed and patient.found.ndim == 3 else 0
        is_image = any(a.ndim == 4 for a in self._inputs) and not (
            scene and scene.shared(attentions)
        )
        lengths = {array.shape[1] for array in self._inputs if array.ndim > 1}
        found, value, limit = patient.found, patient.value, patient.limit.value
        return pattern(found, value, limit, self._batch, lengths, heads, is_image)

    def _scene(self, nodes: list[Node], patient: cures.Patient, target: Step) -> Scene:
        value, limits = patient.value, self._bench.limits
        return Scene(
            target,
            read_only(patient.found),
            value,
            limits.noise if patient.limit.absolute else patient.limit.value,
            self._at_hand(value) if value.content >= 0 else [],
            [
                held
                for node in dict.fromkeys(nodes)
                for held in loading.holdings(node, self._bench.links, self._ran)
            ],
            self._padding,
            patient.heard.scores,
            self._batch,
        )

    def _at_hand(self, value: Value) -> list[tuple[str, Array]]:
        values = self._bench.recording.values[max(self._now - _RECENT, 0) : self._now + 1]
        others = (other for other in reversed(data(values)) if other.content != value.content)
        return [(_name_of(other, value), read_only(other.load())) for other in others]

    @cached_property
    def _steps(self) -> dict[Value, Step]:
        wanted = [fault.mismatch.expected.value for fault in self._faults]
        return self._reference.steps_to(wanted, self._trace.reproduced, self._bench.recording)

    @cached_property
    def _inputs(self) -> list[Array]:
        return list(self._reference.inputs.values())

    @cached_property
    def _batch(self) -> int:
        lengths = [shape[0] for shape in self._padding] + [len(a) for a in self._inputs if a.ndim]
        return next(iter(lengths), 1)

    @property
    def _padding(self) -> dict[tuple[int, ...], Array]:
        return self._bench.padding.masks


def _has_moved_a_step(charge: Charge) -> bool:
    return any(fault.is_echo and has_stray_step(fault.culprit) for fault in charge.faults)


def _name_of(value: Value, due: Value) -> str:
    """In words that are alike for every block."""
    maker, around = value.maker, due.maker
    if maker is None:
        return "the model's input"
    while around and around.parent:
        if around.node.children and value in around.inputs.values():
            return f"the input of the reference's {around.node.kind.__name__}"
        around = around.parent
    if any(made.content == value.content for made in maker.outputs.values()):
        return f"the result of {_called(maker.node)}"
    taker = next((call for call in maker.children if value in call.inputs.values()), None)
    return f"the input of {_called(taker.node)}" if taker else "an earlier tensor"


def _called(node: Node) -> str:
    return f"a {node.kind.__name__}" if node.name.isdigit() else node.name or "the model"
