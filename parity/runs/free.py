"""The free pass: the port runs untouched, as a deployment would run it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from parity import trees
from parity.errors import ModelError
from parity.frameworks.adapter import Arguments
from parity.judging.measure import measure
from parity.pairing.outputs import Alignment, align
from parity.records import Node
from parity.result import Measurement
from parity.runs.bench import Bench
from parity.runs.trace import Item, Site, Trace


@dataclass
class FreeRun:
    measurements: dict[Site, Measurement] = field(default_factory=dict)
    """The accumulated error at the isolated pass's sites."""
    alignment: Alignment = field(default_factory=Alignment)
    finals: dict[str, tuple[trees.Slot, Measurement]] = field(default_factory=dict)
    calls: Counter[Node] = field(default_factory=Counter)
    error: ModelError | None = None


def run_free(bench: Bench, trace: Trace | None) -> FreeRun:
    """Measure at the sites that ``trace`` paired. Without one, nothing inside is watched."""
    port, run = bench.port, FreeRun()
    try:
        result = port.run(bench.feed.for_model(port), trace and _Watcher(bench, trace, run))
    except ModelError as error:
        run.error = error
        return run
    run.alignment = align(bench.recording.result, result, port.tensor_type)
    for pair in run.alignment.pairs:
        if pair.name not in run.alignment.mismatches and pair.value.size:
            run.finals[pair.name] = (pair.slot, measure(port.to_numpy(pair.tensor), pair.value))
    run.alignment.pairs.clear()
    return run


class _Watcher:
    def __init__(self, bench: Bench, trace: Trace, run: FreeRun) -> None:
        self._port = bench.port
        self._run = run
        self._frames = {(frame.node, frame.number): frame for frame in trace.frames}
        self._open: list[int] = []
        self._measured: dict[Item, Measurement] = {}

    def enter(self, node: Node, arguments: Arguments) -> Arguments:
        self._open.append(self._run.calls[node])
        self._run.calls[node] += 1
        return arguments

    def leave(self, node: Node, result: Any) -> Any:
        frame = self._frames.get((node, self._open.pop()))
        tensors = dict(trees.leaves(result, self._port.tensor_type))
        for site in frame.outputs if frame else ():
            view, tensor = site.view, tensors.get(site.slot)
            if view is None or tensor is None or tuple(tensor.shape) != view.layout.shape:
                continue
            found = None if site.failure else self._measured.get(site.item)
            found = found or measure(view.align(self._port.to_numpy(tensor)), view.value)
            self._run.measurements[site] = found
            if not site.failure:  # a tensor that is only handed on is measured once
                self._measured[site.item] = found
        return result

    def abandon(self) -> None:
        self._open.pop()
