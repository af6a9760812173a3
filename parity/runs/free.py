"""The free pass: the port runs untouched, as a deployment would run it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from parity import trees
from parity.chunks import CHUNK, meanwhile
from parity.errors import ModelError
from parity.frameworks.adapter import Adapter, Arguments
from parity.judging.measure import measure
from parity.pairing.layouts import View
from parity.pairing.outputs import Alignment, align
from parity.records import Array, Node, Value
from parity.result import Measurement
from parity.runs.bench import Bench
from parity.runs.trace import Item, Site, Trace

_MOST_WAITING = 2


@dataclass
class FreeRun:
    measurements: dict[Site, Measurement] = field(default_factory=dict)
    """The accumulated error at the isolated pass's sites."""
    alignment: Alignment = field(default_factory=Alignment)
    finals: dict[str, tuple[trees.Slot, Measurement]] = field(default_factory=dict)
    values: dict[str, Value] = field(default_factory=dict)
    """The reference's side of each final output."""
    error: ModelError | None = None


def run_free(bench: Bench, trace: Trace | None) -> FreeRun:
    """Measure at the sites that ``trace`` paired. Without one, nothing inside is watched."""
    port, gauge = bench.port, Gauge()
    watcher = _Watcher(port, trace, gauge) if trace else None
    try:
        result = port.run(bench.feed.for_model(port), watcher)
    except ModelError as error:
        return FreeRun(gauge.measurements(), error=error)
    return replace(measure_finals(bench, result), measurements=gauge.measurements())


def measure_finals(bench: Bench, result: Any) -> FreeRun:
    port = bench.port
    run = FreeRun(alignment=align(bench.recording.result, result, port.tensor_type))
    for pair in run.alignment.pairs:
        if pair.name not in run.alignment.mismatches and pair.value.size:
            run.finals[pair.name] = (pair.slot, measure(port.to_numpy(pair.tensor), pair.value))
            run.values[pair.name] = pair.value
    run.alignment.pairs.clear()
    return run


class Gauge:
    """Measures the tensors at paired sites, the large ones while the port runs on."""

    def __init__(self) -> None:
        self._subjects: dict[Site, Site | Item] = {}
        self._measured: dict[Site | Item, Measurement | Future[Measurement]] = {}
        self._queue: list[Future[Measurement]] = []

    def note(self, site: Site, read: Callable[[], Array]) -> None:
        # A tensor that is only handed on is measured once.
        subject = self._subjects[site] = site if site.failure else site.item
        if site.view and subject not in self._measured:
            self._measured[subject] = self._measure(read(), site.view)

    def measurements(self) -> dict[Site, Measurement]:
        found = {site: self._measured[subject] for site, subject in self._subjects.items()}
        return {site: m.result() if isinstance(m, Future) else m for site, m in found.items()}

    def _measure(self, array: Array, view: View) -> Measurement | Future[Measurement]:
        if array.size < CHUNK:
            return measure(view.align(array), view.value)
        if len(self._queue) >= _MOST_WAITING:
            self._queue.pop(0).result()
        copy = view.align(array).copy()  # the port may go on to change it in place
        self._queue.append(meanwhile(partial(measure, copy, view.value)))
        return self._queue[-1]


class _Watcher:
    def __init__(self, port: Adapter, trace: Trace, gauge: Gauge) -> None:
        self._port = port
        self._gauge = gauge
        self._frames = {(frame.node, frame.number): frame for frame in trace.frames}
        self._numbers = Counter[Node]()
        self._open: list[int] = []

    def enter(self, node: Node, arguments: Arguments) -> Arguments:
        self._open.append(self._numbers[node])
        self._numbers[node] += 1
        return arguments

    def leave(self, node: Node, result: Any) -> Any:
        frame = self._frames.get((node, self._open.pop()))
        tensors = dict(trees.leaves(result, self._port.tensor_type))
        for site in frame.outputs if frame else ():
            view, tensor = site.view, tensors.get(site.slot)
            if view and tensor is not None and tuple(tensor.shape) == view.layout.shape:
                self._gauge.note(site, partial(self._port.glance, tensor))
        return result

    def abandon(self) -> None:
        self._open.pop()
