"""One forward and backward pass of the port, with a gate wherever a tensor enters or leaves a cell.

Going forward, a gate lets the reference's numbers through, so that both sides differentiate at the
same point. Going back, it measures the gradient and puts the reference's in its place.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from parity import trees
from parity.capture.probes import identical, signature
from parity.frameworks.adapter import Arguments
from parity.gradients.expectations import Expectation, Expectations
from parity.gradients.kernels import ExactGradients
from parity.gradients.tolerance import Due, Reading, Tolerance
from parity.judging.measure import holds_masked_scores
from parity.judging.source import Place
from parity.records import Array, Node, Weight
from parity.runs.bench import Bench
from parity.runs.trace import Frame, Item, Launch, Site, Trace
from parity.runs.treatments import Treatment

if TYPE_CHECKING:
    from parity.frameworks.mindspore_gradients import Device, GradientAdapter

Target = Site | Weight
"""Where a gradient can be found wrong."""

_LIKE = 1e-2


@dataclass(frozen=True)
class Suspect:
    """One use of something that changes a gradient and leaves the forward pass alone."""

    frame: Frame
    device: Device
    number: int
    """Its place among those in the call's own code."""
    place: Place | None = field(compare=False)

    @property
    def is_custom(self) -> bool:
        """It has a backward pass of its own, as opposed to none."""
        return self.device not in ("stop", "copy")


@dataclass(frozen=True)
class Course:
    """What a pass does at the gates."""

    pins: bool = True
    """Replace the tensors."""
    isolates: bool = True
    """Measure and replace the gradients."""
    leaves: Collection[Target] = ()
    """Where a wrong gradient is let through."""
    forced: Collection[Site] = ()
    """Gates that no gradient may reach. They get zeros, so that there is something to replace."""
    exact: Collection[Frame] = ()
    """The calls whose kernels are exact."""
    kinks: Treatment | None = None
    """Makes each kink choose as the reference's does."""
    lifted: Collection[Suspect] = ()
    surveys: bool = False
    """Read the graph, and list the suspects."""


@dataclass
class Backward:
    """What a pass has shown."""

    course: Course
    readings: dict[Target, Reading] = field(default_factory=dict)
    parameters: dict[Weight, Array] = field(default_factory=dict)
    gates: list[Site] = field(default_factory=list)
    reached: set[Site] = field(default_factory=set)
    """The gates at which a gradient arrived. In a survey, one that is not all zeros."""
    non_finite: list[Site] = field(default_factory=list)
    inert: list[Site] = field(default_factory=list)
    """Sites whose floating-point tensor takes no gradient."""
    dark: set[Frame] = field(default_factory=set)
    """Calls that were made with the graph switched off."""
    upstream: dict[Site | Suspect, dict[Target, int]] = field(default_factory=dict)
    """Where the gradient goes next, with how doubtful the operators on the way are."""
    kernels: dict[Frame | None, Launch] = field(default_factory=dict)

    @property
    def failures(self) -> list[Target]:
        wrong = (target for target, reading in self.readings.items() if reading.is_wrong)
        return [target for target in wrong if target not in self.course.leaves]

    def is_settled(self, site: Site) -> bool:
        """Whether the right gradient went on from there."""
        reading = self.readings.get(site)
        return reading is not None and not (reading.is_wrong and site in self.course.leaves)


def scope_of(site: Site) -> Frame | None:
    """The call whose code gets the tensor from here, and so makes its gradient. None: the loss."""
    return site.frame if site.side == "input" else site.frame.parent


@dataclass
class Rig:
    """What the port's passes share."""

    bench: Bench
    port: GradientAdapter
    trace: Trace
    expectations: Expectations
    tolerance: Tolerance
    objective: Callable[[Any], Any]
    variables: Collection[trees.Slot]

    def run(self, course: Course) -> Backward:
        from parity.frameworks.mindspore_gradients import overruling

        port = self.port
        with ExitStack() as undo:
            gates = _Gates(self, course, undo)
            if course.kinks:
                undo.enter_context(course.kinks.applied())
            if course.surveys:
                undo.enter_context(overruling(gates.is_lifted))
                undo.callback(setattr, port, "lifts_bprop", port.lifts_bprop)
                port.lifts_bprop = partial(gates.is_lifted, "bprop", [])
            for node in {s.frame.node for s in course.lifted if s.number < 0}:
                undo.enter_context(port.without_backward_hooks(node))
            arguments = self.bench.feed.for_model(port)
            _, found = port.differentiate(arguments, gates.objective, self.variables, gates)
        return gates.finish(found)


class _Gates:
    def __init__(self, rig: Rig, course: Course, undo: ExitStack) -> None:
        self._rig, self._port, self._course = rig, rig.port, course
        self._found = Backward(course)
        self._frames = {(frame.node, frame.number): frame for frame in rig.trace.frames}
        self._numbers = Counter[Node]()
        self._open: list[Frame | None] = []
        self._expected: dict[Site, Expectation] = {}
        self._operators: dict[Any, Any] = {}
        self._suspects: dict[Suspect, list[Any]] = {}
        self._counts = Counter[Frame]()
        self._pinned: dict[Item, int] = {}
        """The id of the tensor that last came out of a gate with these numbers."""
        self._forced: list[Any] = []
        self._held: list[Any] = []
        """An operator leaves the graph with the last tensor that it made."""
        for cycle in (self._forced, self._held, self._operators, self._suspects):
            undo.callback(cycle.clear)  # it runs through MindSpore, where no collector sees it
        self._is_forward = True
        self._kernels = ExactGradients(rig.port, lambda: self._open[-1] if self._open else None)
        self._treating = undo.enter_context(ExitStack())
        self._treated: Frame | None = None

    def enter(self, node: Node, arguments: Arguments) -> Arguments:
        frame = self._frames.get((node, self._numbers[node])) if self._is_forward else None
        self._numbers[node] += 1
        self._open.append(frame)
        if not frame:
            return arguments
        if not self._port.is_recording():
            self._found.dark.add(frame)
        if self._course.surveys and self._port.has_backward_hooks(node):
            self._suspects[Suspect(frame, "hook", -1, None)] = []
        if frame in self._course.exact and not self._treated:
            self._treated = frame
            self._treating.enter_context(self._kernels.interception.on())
        return dict(self._through(frame, frame.inputs, arguments))

    def leave(self, node: Node, result: Any) -> Any:
        frame = self._open.pop()
        if frame and frame is self._treated:
            self._treated = None
            self._treating.close()
        return self._through(frame, frame.outputs, result) if frame else result

    def abandon(self) -> None:
        self._open.pop()

    def is_lifted(self, device: Device, tensors: list[Any]) -> bool:
        frame = self._open[-1] if self._open else None
        if not frame or not self._port.is_recording():
            return False
        place = None if device == "bprop" else self._port.call_site()
        suspect = Suspect(frame, device, self._counts[frame], place)
        self._counts[frame] += 1
        self._suspects[suspect] = list(map(self._port.operator_of, tensors))
        self._held += tensors
        return suspect in self._course.lifted

    def objective(self, result: Any) -> Any:
        self._is_forward = False
        loss = sum(((tensor * 0).sum() for tensor in self._forced), self._rig.objective(result))
        self._kernels.attach(loss)
        if self._course.surveys:
            self._survey()
        if any(self._port.parts[frame.node].has_bprop for frame in self._course.exact):
            self._treating.enter_context(self._kernels.interception.on())
        return loss

    def finish(self, parameters: dict[Weight, Array]) -> Backward:
        found = self._found
        found.parameters, found.kernels = parameters, self._kernels.worst_in
        for site, expected in self._expected.items() if self._course.isolates else ():
            if expected.bound and site not in found.readings:
                self._read(site, expected.bound, np.zeros(expected.bound.value.shape, "f"))
        return found

    def _survey(self) -> None:
        from parity.frameworks.mindspore_gradients import Walk

        port, upstream = self._port, self._found.upstream
        known = {weight: port.operator_of(tensor) for weight, tensor in port.trainable.items()}
        walk = Walk(known | self._operators)
        for site, operator in self._operators.items():
            upstream[site] = walk.beyond(operator)
            while walk.functions:  # one whose apply was looked up earlier has not been heard
                place, reached = walk.functions.pop()
                self._counts[site.supplier] += 1
                suspect = Suspect(site.supplier, "function", self._counts[site.supplier], place)
                upstream[suspect] = reached
        for suspect, operators in self._suspects.items():
            frame = suspect.frame
            targets = [target for operator in operators for target in walk.at(operator)]
            if not operators:  # the cell's own bprop, or its hooks
                targets += [*frame.inputs, *(w for n in frame.node.walk() for w in n.weights)]
            if suspect.number < 0:
                targets += [*frame.outputs, *(t for s in frame.inputs for t in upstream.get(s, ()))]
            upstream[suspect] = dict.fromkeys(targets, 0)

    def _through(self, frame: Frame, sites: list[Site], tree: Any) -> Any:
        """A tensor that is given twice gets one gate."""
        port, by_slot = self._port, {site.slot: site for site in sites if site.item.floating}
        tensors: dict[int, tuple[Site, Any]] = {}
        for slot, tensor in trees.leaves(tree, port.tensor_type) if by_slot else ():
            site = by_slot.get(slot)
            if site and tuple(tensor.shape) == site.item.shape and not port.is_parameter(tensor):
                tensors.setdefault(id(tensor), (site, tensor))
        items = [site.item for site, _ in tensors.values()]
        gated = {
            key: self._gate(site, tensor, is_shared=items.count(site.item) > 1)
            for key, (site, tensor) in tensors.items()
        }
        return trees.rebuild(tree, lambda _, leaf: gated.get(id(leaf), leaf)) if gated else tree

    def _gate(self, site: Site, tensor: Any, is_shared: bool) -> Any:
        port = self._port
        is_due = self._course.pins and self._pinned.get(site.item) != id(tensor)
        replacement = self._replacement(site, tensor) if is_due else None
        if not port.is_recording():
            return tensor if replacement is None else replacement
        if not port.takes_gradient(tensor):
            self._found.inert.append(site)
            return tensor if replacement is None else replacement
        expected = self._rig.expectations[site]
        self._expected[site] = Expectation(None) if is_shared else expected
        self._found.gates.append(site)
        gated = port.gate(tensor, replacement, partial(self._passing, site))
        self._pinned[site.item] = id(gated)
        if self._course.surveys:
            self._operators[site] = port.operator_of(gated)
            self._held.append(gated)
        if site in self._course.forced:
            self._forced.append(gated)
        return gated

    def _replacement(self, site: Site, tensor: Any) -> Any:
        view, own = site.item.view, site.item.own
        if not view or not own or not site.item.is_data or holds_masked_scores(view.value):
            return None
        port, value = self._port, view.value
        wanted = value.load()
        if value.hidden is not None and own.hidden_error > self._rig.bench.limits.noise:
            ours = view.align(port.to_numpy(tensor))  # it may count on its own
            wanted = np.where(value.hidden, ours, wanted)
        wanted = view.restore(wanted)
        if not own.max_abs and identical(port.to_numpy(tensor).ravel(), wanted.ravel()):
            return None
        return port.from_numpy(wanted, site.dtype)

    def _passing(self, site: Site, gradient: Any) -> Any:
        course, found, port = self._course, self._found, self._port
        if not course.isolates:
            return gradient
        array = port.to_numpy(gradient) if course.surveys else None
        if array is None or array.any():
            found.reached.add(site)
        if array is not None and not np.isfinite(array).all():
            found.non_finite.append(site)
        expected, view = self._expected[site], site.view
        if not view or not (expected.bound or expected.rivals):
            return gradient
        aligned = view.align(port.to_numpy(gradient) if array is None else array)
        reading = self._read(site, expected.bound, aligned) if expected.bound else None
        for rival in expected.rivals if not reading or reading.is_wrong else ():
            if _is_like(aligned, rival):
                other = self._rig.tolerance.read(rival, aligned, None)
                if not other.is_wrong:
                    reading = found.readings[site] = other
                    break
        if not reading or not reading.measurement.max_abs or not found.is_settled(site):
            return gradient
        return port.from_numpy(view.restore(reading.due.value.load()), port.dtype_of(gradient))

    def _read(self, site: Site, due: Due, aligned: Array) -> Reading:
        scope = scope_of(site)
        reading = self._rig.tolerance.read(due, aligned, scope.node if scope else None)
        self._found.readings[site] = reading
        return reading


def _is_like(found: Array, due: Due) -> bool:
    """By a few elements."""
    ours, theirs = (np.frombuffer(signature(x), x.dtype) for x in (found, due.value.load()))
    return bool(np.abs(ours - theirs).max() <= _LIKE * np.abs(theirs).max())
