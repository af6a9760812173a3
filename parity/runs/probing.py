"""Try each paired norm and activation on inputs that the user's may not reach."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import numpy as np

from parity.frameworks.adapter import invoke
from parity.judging.measure import measure
from parity.pairing.layouts import View
from parity.records import Array, Call, Node, Shape, Value, Weight
from parity.result import Bound, Measurement
from parity.runs.bench import Bench
from parity.runs.oracle import Oracle
from parity.runs.trace import Frame, Trace
from parity.runs.treatments import ExactKernels, Treatment

_NORM_SPREADS = (1e-3, 3e2)
"""Epsilon shows at the first. The squares of the second overflow float16."""
_ACTIVATION_SPREADS = (2.0, 20.0)
_SHORT = 3

Views = tuple[View, View]
"""The reference's input and result, as the cell lays them out."""


@dataclass
class Probe:
    """A cell and its counterpart, on one synthetic input."""

    bench: Bench
    reference: Oracle
    frame: Frame
    call: Call
    views: Views
    shape: Shape
    spread: float
    what: ClassVar[str] = "output"

    @property
    def given(self) -> Array:
        return synthetic(self.shape, self.spread)

    @property
    def limit(self) -> Bound:
        return self.bench.limits.own(self.frame.node, value=self.views[1].value)

    def due(self, given: Array | None = None) -> Value:
        array = self.reference.respond(self.call.node, self.given if given is None else given)
        return Value(lambda: array, array.shape, True, self.call, 0, -1)

    def attempt(self, treatment: Treatment | None = None) -> Array:
        """The cell's result, in the reference's layout."""
        port, site = self.bench.port, self.frame.inputs[0]
        first, last = self.views
        is_whole = self.shape == first.value.shape
        dtype = treatment.dtype_for(site.dtype) if treatment else site.dtype
        tensor = port.from_numpy(first.restore(self.given) if is_whole else self.given, dtype)
        cell, arguments = port.parts[self.frame.node], {site.slot[0]: tensor}
        if treatment:
            with port.held(), port.uncompiled(), treatment.applied():
                array = port.to_numpy(invoke(cell, arguments))
        else:
            array = port.to_numpy(invoke(cell, arguments))
        return last.align(array) if is_whole else array.reshape(self.shape)

    def error(self, treatment: Treatment | None = None) -> Measurement | None:
        """None if it is within the limit."""
        ours, due = self.attempt(treatment), self.due()
        if self.is_plainly_right(ours, due.load()):
            return None
        found = measure(ours, due)
        return None if self.limit.admits(found) else found

    def is_plainly_right(self, ours: Array, theirs: Array) -> bool:
        return bool(np.abs(ours - theirs).max() <= self.limit.value * np.abs(theirs).mean())


def failed_probes(
    bench: Bench, trace: Trace, reference: Oracle
) -> Iterator[tuple[Probe, Measurement]]:
    """At most one for each cell."""
    tried, failed = set[tuple[Node, Node]](), set[Node]()
    for frame in filter(_is_simple, trace.frames):
        pair = None if frame.node in failed else _by_values(frame) or _by_weights(frame)
        if not pair or (frame.node, pair[0].node) in tried or bench.limits.own(frame.node).absolute:
            continue
        call, views = pair
        tried.add((frame.node, call.node))
        made = frame.outputs[0]
        is_remade = made.item.is_remade or (made.view and made.view.value.is_remade)
        if is_remade and not is_norm(call):
            continue  # either side may finish the activation outside it
        shape = _shape(views[0], call)
        probes = [Probe(bench, reference, frame, call, views, shape, s) for s in spreads_for(call)]
        for probe in () if _pass_together(probes) else probes:
            if found := _failure(probe):
                failed.add(frame.node)
                yield probe, found
                break


def _pass_together(probes: list[Probe]) -> bool:
    """A call of the port costs far more than so few numbers do, so they go in as one batch."""
    first = probes[0]
    port, site = first.bench.port, first.frame.inputs[0]
    if first.shape == first.views[0].value.shape or first.shape[0] > _SHORT:
        return False
    batch = port.from_numpy(np.concatenate([probe.given for probe in probes]), site.dtype)
    try:
        dues = [probe.due().load() for probe in probes]
        found = port.to_numpy(invoke(port.parts[first.frame.node], {site.slot[0]: batch}))
        return all(map(first.is_plainly_right, found.reshape(len(dues), *first.shape), dues))
    except Exception:  # each is tried alone next
        return False


def _failure(probe: Probe) -> Measurement | None:
    try:
        found = probe.error()
        if found is None:
            return None

        if not probe.error(ExactKernels(probe.bench.port)):
            return None  # the kernel's doing, on numbers that the model does not meet
        # The two may agree only at the shape that the model uses.
        if not probe.frame.outputs[0].failure and not _agree_on_a_slice(probe):
            return None
        return None if _reference_fails_too(probe, found) else found
    except Exception:  # either needs more than this one tensor, or its real shape
        return None


def _agree_on_a_slice(probe: Probe) -> bool:
    class Slice(Probe):
        @property
        def given(self) -> Array:
            whole = self.views[0].value.load()
            return np.ascontiguousarray(whole[tuple(map(slice, self.shape))])

    found = Slice(**vars(probe)).error()
    return found is None or found.error < 100 * probe.limit.value


def _reference_fails_too(probe: Probe, found: Measurement) -> bool:
    """Its own code may be ill-conditioned on such input, or overflow in half precision."""
    dtype = probe.frame.inputs[0].dtype
    if "float16" not in dtype:
        nudged = probe.due(probe.given * np.float32(1 + 2**-23)).load()
        return 4 * measure(nudged, probe.due()).error >= found.error
    theirs = probe.reference.half_error(probe.call.node, probe.given, probe.spread, dtype)
    return 3 * theirs >= found.error


def _is_simple(frame: Frame) -> bool:
    """A cell without parts or matrices that makes one tensor of another of its size."""
    if frame.children or not frame.parent or len(frame.inputs) != 1 or frame.width != 0:
        return False
    if not frame.outputs or not all(map(_is_vector, frame.node.weights)):
        return False
    first, last = frame.inputs[0], frame.outputs[0]
    if not first.item.is_data or len(first.slot) > 1 or first.item.size != last.item.size:
        return False
    return not (first.failure or (frame.anchor and frame.anchor.misplaced))


def _is_vector(weight: Weight) -> bool:
    return weight.size == max(weight.shape, default=1)


def _by_values(frame: Frame) -> tuple[Call, Views] | None:
    first, last = frame.inputs[0].view, frame.outputs[0].view
    if not first or not last or first.value.shape != last.value.shape:
        return None
    for call in frame.counterparts:
        theirs = [{v.content for v in side.values()} for side in (call.inputs, call.outputs)]
        if theirs == [{first.value.content}, {last.value.content}] and is_probed(call):
            return call, (first, last)
    return None


def _by_weights(frame: Frame) -> tuple[Call, Views] | None:
    """A norm that works on other rows than the reference's, such as the unpadded tokens alone."""
    anchor, site = frame.anchor, frame.inputs[0]
    if site.view or not anchor or not anchor.shares or not is_probed(call := anchor.calls[0]):
        return None
    (given,), (made,) = call.inputs.values(), call.outputs.values()
    is_alike = site.item.shape[-1:] == given.shape[-1:] == (call.weights[0].size,)
    return (call, (View.plain(given), View.plain(made))) if is_alike else None


def is_probed(call: Call) -> bool:
    """Whether this call of the reference may be the counterpart in a probe."""
    is_plain = all(weight.required and _is_vector(weight) for weight in call.weights)
    if not is_plain or call.operator or call.node.weighted_below:
        return False
    given, made = (list(side.values()) for side in (call.inputs, call.outputs))
    if len(given) != 1 or len(made) != 1:
        return False
    return given[0].shape == made[0].shape and given[0].content != made[0].content


def is_norm(call: Call) -> bool:
    return bool(call.weights) or "norm" in call.node.kind.__name__.lower()


def spreads_for(call: Call) -> tuple[float, ...]:
    return _NORM_SPREADS if is_norm(call) else _ACTIVATION_SPREADS


def _shape(view: View, call: Call) -> Shape:
    """The real one, cut short if both sides lay it alike."""
    shape = view.value.shape
    is_alike = view.layout.shape == shape and len(view.layout.split) <= 1
    return shortened(shape, call) if is_alike else shape


def shortened(shape: Shape, call: Call) -> Shape:
    """Along the axes that are not channels."""
    channels = {length for weight in call.weights for length in weight.shape} - {1}
    is_kept = [length in channels for length in shape]
    if not any(is_kept):
        is_kept = [
            axis == len(shape) - 1 or (axis == 1 and len(shape) > 3) for axis in range(len(shape))
        ]
    return tuple(n if kept else min(n, _SHORT) for n, kept in zip(shape, is_kept, strict=True))


def synthetic(shape: Shape, spread: float) -> Array:
    return np.asarray(_noise(shape) * np.float32(spread))


@lru_cache(maxsize=8)
def _noise(shape: Shape) -> Array:
    return np.random.default_rng(0).standard_normal(shape, np.float32)
