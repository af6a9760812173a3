"""The passes of a port that runs compiled, wholly or in part.

The uncompiled passes have paired its tensors with the reference's. These passes measure the same
tensors inside the graph, and hold the graph to the uncompiled port to find where it goes astray.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from parity.capture.masks import is_mask
from parity.errors import ModelError
from parity.frameworks.adapter import invoke
from parity.frameworks.listening import TAPS, Gate, Listener, Tap
from parity.judging.measure import holds_masked_scores, measure
from parity.pairing.layouts import value_of
from parity.records import Array, Node
from parity.result import Measurement
from parity.runs.bench import Bench
from parity.runs.free import FreeRun, Gauge, measure_finals, run_free
from parity.runs.tape import Cursor, Difference, Follower, Take, gates_of, record_tape
from parity.runs.trace import Frame, Site, Trace

_Run = Callable[[Listener], Any]


class DisturbedError(ModelError):
    """The taps change what the graph computes, as where they move an update of a parameter."""


@dataclass
class CompiledRun:
    final: FreeRun
    """The port as its user runs it, with nothing added to its graphs."""
    free: FreeRun | None = None
    """The accumulated errors inside the graphs, if they could be measured."""
    own: dict[Site, Measurement] = field(default_factory=dict)
    differences: list[Difference] = field(default_factory=list)
    """Where the compiled port is not the uncompiled one."""
    only_untapped: list[Difference] = field(default_factory=list)
    """The same, for cells that agree as soon as their parts are tapped."""
    unheard: list[Frame] = field(default_factory=list)
    obstacle: ModelError | None = None
    """Why no graph with taps could be run."""
    is_overheard: bool = False
    """The graph bore no copying of its tensors, so only their accumulated errors are known."""


def run_compiled(bench: Bench, trace: Trace, reset: Callable[[], None]) -> CompiledRun:
    """``reset`` takes from the cells whatever uncompiled passes have left in their attributes.

    That would make up for the side effects that a graph drops.
    """
    from parity.frameworks.compiling import graphs_forgotten

    port = bench.port
    with graphs_forgotten(port.parts.values()) as forget:
        reset()
        # A graph that keeps something of its first input is right only on that input.
        try:
            port.run(bench.feed.changed(lambda _, array: _another(array)).for_model(port))
        except ModelError:
            forget()  # MindSpore would not run it again
        run = CompiledRun(run_free(bench, None))
        if not run.final.error and all(site.error for site in trace.failures):
            reset()
            try:
                _Inspection(bench, trace, run, reset).complete()
            except ModelError as error:
                run.obstacle = error
    reset()
    return run


def _another(array: Array) -> Array:
    """As valid an input, of the same shape."""
    if not array.ndim or (is_mask(array) and array.shape[:1] == array.shape[1:]):
        return array
    rolled = np.roll(array, 1, 0)
    return rolled / 2 if array.dtype.kind == "f" and not is_mask(array) else rolled


class _Inspection:
    def __init__(
        self, bench: Bench, trace: Trace, run: CompiledRun, reset: Callable[[], None]
    ) -> None:
        self._bench, self._trace, self._run, self._reset = bench, trace, run, reset
        self._tape = record_tape(bench.port, self._call())
        self._gates = gates_of(self._tape)
        self._tap = TAPS[0]

    def complete(self) -> None:
        run = self._run
        self._find_tap()
        found = {outer for d in run.differences for outer in _lineage(d.supplier)}
        if self._bench.port.mode == "jit":  # its own graphs may hold other constants or weights
            closed = self._with_taps(self._gates, False, lambda go: self._isolated(go)[1])
            run.only_untapped = [d for d in closed if d.supplier not in found]
        if not (run.differences or run.only_untapped or self._trace.failures):
            run.only_untapped = self._with_fewer_taps() if self._drifts(run.final) else []

    def _find_tap(self) -> None:
        """Take the first kind with which the port gives the result that it gives without.

        The interpreter's is also taken if it mends a wrong port, for `_with_fewer_taps`.
        """
        for self._tap in TAPS:
            self._run.is_overheard = self._tap == "overhearing"
            gates = gates_of(self._tape, not self._run.is_overheard)
            try:
                return self._with_taps(gates, True, self._inside)
            except ModelError:
                if self._run.is_overheard:
                    raise

    def _inside(self, go: _Run) -> None:
        run, top = self._run, self._trace.frames[0]
        watcher = _Watcher(top)
        try:
            free = measure_finals(self._bench, go(watcher))
        finally:
            measurements = watcher.gauge.measurements()
        if top.children and len(watcher.heard) == 1 and self._bench.port.mode == "graph":
            raise ModelError("It ran, and no tap was heard.")
        is_wrong = self._drifts(run.final)
        if self._drifts(free) != is_wrong and not (is_wrong and self._tap == "interpreter"):
            raise DisturbedError("With taps it gives another result.")
        for site, found in list(measurements.items()) if self._trace.failures else ():
            if found.different_behaviour and not site.failure and not self._drifts(run.final):
                site.item.view = None  # a cell that is wrong only uncompiled was paired wrongly
                del measurements[site]
        run.own, run.differences = self._isolated(go)
        free.measurements, run.free = measurements, free
        run.unheard = [frame for frame in self._trace.frames if frame not in watcher.heard]

    def _isolated(self, go: _Run) -> tuple[dict[Site, Measurement], list[Difference]]:
        if self._run.is_overheard:
            return {}, self._follow(go)
        isolation = _Isolation(self._trace.frames[0])
        go(isolation)
        limits = self._bench.limits
        is_wrong = self._drifts(self._run.final) or any(
            not (site.item.limit or limits.own(site.item.cell, value=value_of(site.view))).admits(
                found
            )
            for site, found in isolation.own.items()
        )
        return isolation.own, self._follow(go) if is_wrong else []

    def _follow(self, go: _Run) -> list[Difference]:
        follower = Follower(self._tape, self._bench.padding.hidden, self._bench.limits.own)
        go(follower)
        if not self._run.is_overheard:
            return follower.differences
        # Nothing was replaced: rounding has built up, and all after the first fault is its echo.
        sudden = [difference for difference in follower.differences if difference.is_sudden]
        return (sudden or follower.differences * self._drifts(self._run.final))[:1]

    def _with_fewer_taps(self) -> list[Difference]:
        """A tap can prevent the fusion or folding that is wrong. Take them out by levels."""
        depths = {take.node: len(_lineage(take)) for take in self._tape.walk()}
        for depth in reversed(range(2, max(depths.values()))):
            gates = {node: held for node, held in self._gates.items() if depths[node] <= depth}
            if differences := self._with_taps(gates, True, self._follow):
                return differences
        return self._with_taps({self._tape.node: self._gates[self._tape.node]}, False, self._follow)

    def _with_taps[T](
        self, gates: Mapping[Node, set[Gate]], anew: bool, work: Callable[[_Run], T]
    ) -> T:
        from parity.frameworks.taps import tapping

        self._reset()
        # Only a new graph can be made to refuse what the operator does not bear.
        tap: Tap = "interpreter" if self._tap == "operator" and not anew else self._tap
        with tapping(self._bench.port, gates, anew, tap) as run:
            return work(lambda listener: run(self._call(), listener))

    def _call(self) -> Callable[[], Any]:
        port = self._bench.port
        return partial(invoke, port.model, self._bench.feed.for_model(port))

    def _drifts(self, free: FreeRun) -> bool:
        limits, root = self._bench.limits, self._bench.port.root
        makers = {site.slot: site.item.cell for site in self._trace.frames[0].outputs}
        return any(
            not limits.accumulated(root, makers.get(slot), value=free.values[name]).admits(found)
            for name, (slot, found) in free.finals.items()
        )


def _lineage(take: Take) -> list[Take]:
    return [take, *(_lineage(take.parent) if take.parent else ())]


class _Paired(Cursor[Frame]):
    def site(self, gate: Gate, array: Array) -> Site | None:
        """The uncompiled pass's site, if it was paired and had this shape."""
        for site in (*self.call.inputs, *self.call.outputs) if self.call else ():
            if (site.side, *site.slot) == gate and site.view:
                return site if site.view.layout.shape == array.shape else None
        return None


class _Watcher(_Paired):
    def __init__(self, top: Frame) -> None:
        super().__init__([top])
        self.gauge = Gauge()

    def tensor(self, gate: Gate, array: Array) -> None:
        if gate[0] == "output" and (site := self.site(gate, array)):
            self.gauge.note(site, lambda: array)


class _Isolation(_Paired):
    def __init__(self, top: Frame) -> None:
        super().__init__([top])
        self.own: dict[Site, Measurement] = {}

    def tensor(self, gate: Gate, array: Array) -> Array | None:
        if not (site := self.site(gate, array)) or not (view := site.view):
            return None
        aligned, value = view.align(array), view.value
        self.own[site] = found = measure(aligned, value)
        if not found.max_abs or holds_masked_scores(value):
            return None
        # The port may count on what it put at hidden positions.
        hidden = False if value.hidden is None else value.hidden
        return view.restore(np.where(hidden, aligned, value.load()))
