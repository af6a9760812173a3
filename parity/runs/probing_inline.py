"""Probe an activation that is a module in the reference, and a line of some cell in the port.

The port runs as far as that line, with larger numbers in place of the tensor that the line takes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from parity.records import Array, Call, Node, Value
from parity.result import Measurement
from parity.runs.bench import Bench
from parity.runs.focus import rerun
from parity.runs.oracle import Oracle
from parity.runs.probing import Probe, is_norm, is_probed, spreads_for
from parity.runs.trace import Site, Trace
from parity.runs.treatments import ExactKernels, Treatment

_GROSS = 1e-3
"""A slighter difference shows on the user's input too, or is rounding."""


@dataclass
class _InlineProbe(Probe):
    trace: Trace
    source: Site
    result: Site
    what = "activation"

    def due(self, given: Array | None = None) -> Value:
        return replace(super().due(given), hidden=self.views[1].value.hidden)

    def attempt(self, treatment: Treatment | None = None) -> Array:
        first, last = self.views
        forced = {self.source: first.restore(self.given)}
        treatment = treatment or Treatment(self.bench.port)
        array = rerun(self.bench, self.trace, self.result, treatment, forced=forced)
        if array is None:
            raise LookupError("The port takes another way on other numbers.")
        return last.align(array)


def failed_inline_probes(
    bench: Bench, trace: Trace, reference: Oracle
) -> Iterator[tuple[Probe, Measurement]]:
    """Each kind of activation is tried once in each class of cell, and wherever it then fails."""
    sound = set[tuple[type, type]]()
    failed = set[Node]()
    for site in trace.sites if not bench.limits.is_half else ():
        frame, call = site.item.maker, _activation_behind(site)
        if not (frame and call and site.view) or frame.node in failed:
            continue
        kinds = frame.node.kind, call.node.kind
        if kinds in sound or frame.node.builtin or not (source := _source(site, call)):
            continue
        assert source.view
        views, shape, spread = (
            (source.view, site.view),
            site.view.value.shape,
            spreads_for(call)[-1],
        )
        probe = _InlineProbe(
            bench, reference, frame, call, views, shape, spread, trace, source, site
        )
        if found := _failure(probe):
            failed.add(frame.node)
            yield probe, found
        else:
            sound.add(kinds)


def _activation_behind(site: Site) -> Call | None:
    """The reference's module that makes this tensor, where the port's has no cell of its own."""
    item, frame = site.item, site.item.maker
    if item.born != site.index or not item.view or not frame or not frame.children:
        return None
    call = item.view.value.maker
    if not call or call.children or is_norm(call) or not is_probed(call):
        return None
    values = *call.inputs.values(), *call.outputs.values()
    return None if any(value.is_remade for value in values) else call


def _source(site: Site, call: Call) -> Site | None:
    """Where the cell last came by the activation's input."""
    frame, (given,) = site.item.maker, call.inputs.values()
    assert frame
    sites = [*frame.inputs, *(result for child in frame.children for result in child.outputs)]
    sound = (s for s in reversed(sites) if s.index < site.index and not s.failure)
    return next((s for s in sound if s.view and s.view.value is given), None)


def _failure(probe: _InlineProbe) -> Measurement | None:
    try:
        found = probe.error()
        if not found or found.error < _GROSS:
            return None
        if probe.is_plainly_right(probe.attempt(), probe.views[1].value.load()):
            return None  # the line takes that tensor from elsewhere
        return found if probe.error(ExactKernels(probe.bench.port)) else None
    except Exception:  # either needs more than this one tensor
        return None
