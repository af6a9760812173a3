"""Run one call of the port again, alone and under a treatment, as far as one of its tensors.

The calls inside it whose results are known are not made, so this costs a fraction of a pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from parity import trees
from parity.errors import ModelError
from parity.frameworks.adapter import Arguments, Replay, invoke
from parity.judging.measure import holds_masked_scores, measure
from parity.records import Array, Node
from parity.result import Measurement
from parity.runs.bench import Bench
from parity.runs.trace import Frame, Site, Trace
from parity.runs.treatments import Treatment


class _Reached(BaseException):
    """Ends the run, past any handler in the port's code."""


def rerun(
    bench: Bench,
    trace: Trace,
    site: Site,
    treatment: Treatment,
    within: Frame | None = None,
    watch: Callable[[Site, Array], None] = lambda site, array: None,
    forced: Mapping[Site, Array] | None = None,
) -> Array | None:
    """The tensor at that site, or None if the run does not get there.

    The run includes ``within``, and ``watch`` sees the tensors on the way. ``forced`` are put in
    place of those at their sites.
    """
    found: list[Array] = []

    def see(seen: Site, array: Array) -> None:
        if seen is site:
            found.append(array.copy())
            raise _Reached
        watch(seen, array)

    first = min(site.item.born, within.start + len(within.inputs) if within else site.index)
    for frame in site.supplier.lineage():
        is_around = frame.start + len(frame.inputs) <= first and frame.inputs_known
        if frame.arguments is not None and (is_around or not frame.parent):
            focus = _Focus(site.index, len(trace.sites), see, forced or {})
            _run(bench, trace, frame, treatment, focus)
            break
    return found[0] if found else None


def error_under(
    bench: Bench, trace: Trace, site: Site, treatment: Treatment, within: Frame | None = None
) -> Measurement | None:
    array, view = rerun(bench, trace, site, treatment, within), site.view
    if array is None or view is None or array.shape != view.layout.shape:
        return None
    return measure(view.align(array), view.value)


def free_from(
    bench: Bench, trace: Trace, first: int, treatment: Treatment
) -> dict[Site, Measurement]:
    """The accumulated errors of a pass that is isolated only up to that site."""
    found: dict[Site, Measurement] = {}

    def see(site: Site, array: Array) -> None:
        view = site.view
        is_due = site.index >= first and site.side == "output"
        if is_due and view and array.shape == view.layout.shape:
            found[site] = measure(view.align(array), view.value)

    _run(bench, trace, trace.frames[0], treatment, _Focus(first, first, see, {}))
    return found


@dataclass(frozen=True)
class _Focus:
    wanted: int
    """No call is replayed that ends with this site or after it."""
    free: int
    """From this site on, nothing is replaced."""
    see: Callable[[Site, Array], None]
    forced: Mapping[Site, Array]


def _run(bench: Bench, trace: Trace, top: Frame, treatment: Treatment, focus: _Focus) -> None:
    port = bench.port
    arguments = top.arguments if top.parent else bench.feed.for_model(port)
    call = partial(invoke, port.parts[top.node], arguments or {})

    def work() -> None:
        with treatment.applied():
            call()

    with suppress(_Reached, ModelError):
        port.perform(work, _Observer(bench, trace, top, treatment, focus))


class _Observer:
    def __init__(
        self, bench: Bench, trace: Trace, top: Frame, treatment: Treatment, focus: _Focus
    ) -> None:
        self._port, self._noise = bench.port, bench.limits.noise_of
        self._overwrite = trace.plan.overwrite
        self._treatment, self._focus = treatment, focus
        self._due: list[Iterator[Frame]] = [iter([top])]
        self._open: list[Frame] = []
        self._is_over = False

    def enter(self, node: Node, arguments: Arguments) -> Arguments | Replay:
        with self._ending():
            frame = next(self._due[-1], None)
            if self._is_over or frame is None or frame.node is not node:
                raise _Reached  # the port may have taken another way this time
            arguments = dict(self._through(frame.inputs, arguments))
            if replay := self._replay(frame):
                return replay
            self._open.append(frame)
            self._due.append(iter(frame.children))
        return arguments

    def leave(self, node: Node, result: Any) -> Any:
        if not self._is_over:
            self._due.pop()
            with self._ending():
                return self._through(self._open.pop().outputs, result)
        return result

    def abandon(self) -> None:
        if not self._is_over:
            self._due.pop()
            self._open.pop()

    @contextmanager
    def _ending(self) -> Iterator[None]:
        """An exception through a cell with ``set_grad`` leaves MindSpore recording."""
        try:
            with self._treatment.interception.paused():
                yield
        except _Reached:
            self._is_over = True
            if not any(vars(part).get("requires_grad") for part in self._port.parts.values()):
                raise

    def _replay(self, frame: Frame) -> Replay | None:
        if frame.end > self._focus.wanted or frame.width is None or not frame.outputs:
            return None
        results: dict[trees.Slot, Any] = {}
        for site in frame.outputs:
            view, found = site.view, site.error
            if (
                not view
                or not found
                or not site.item.is_data
                or found.hidden_error > self._noise(view.value)
            ):
                return None
            if holds_masked_scores(view.value):
                return None
        for site in frame.outputs:
            assert site.view
            array = self._focus.forced.get(site, site.view.restore(site.view.value.load()))
            self._focus.see(site, array)
            results[site.slot] = self._port.from_numpy(array, self._treatment.dtype_for(site.dtype))
        if not frame.width:
            return Replay(results[()])
        slots = ((index,) for index in range(frame.width))
        return Replay(tuple(map(results.get, slots)))

    def _through(self, sites: list[Site], tree: Any) -> Any:
        port, swapped = self._port, {}
        tensors = dict(trees.leaves(tree, port.tensor_type))
        for site in sites:
            if (tensor := tensors.get(site.slot)) is None:
                continue
            array = port.to_numpy(tensor)
            self._focus.see(site, array)
            if site.index < self._focus.free and (due := self._due_at(site, array)) is not None:
                new = port.from_numpy(due, self._treatment.dtype_for(site.dtype))
                is_shared = site.is_shared(self._overwrite) and new.dtype == tensor.dtype
                if not (is_shared and port.rebind(tensor, new)):
                    swapped[site.slot] = new
        return trees.rebuild(tree, lambda slot, leaf: swapped.get(slot, leaf)) if swapped else tree

    def _due_at(self, site: Site, array: Array) -> Array | None:
        if site in self._focus.forced:
            return self._focus.forced[site]
        view = site.view
        if not view or (site.failure and view.layout.shape != array.shape):
            return view.value.load() if view else None
        if site.failure:
            return view.restore(view.value.load())
        if not site.item.is_data or view.layout.shape != array.shape:
            return None
        if holds_masked_scores(value := view.value):
            return None
        if value.hidden is None or not site.error or site.error.hidden_error <= self._noise(value):
            return view.restore(value.load())
        return view.restore(np.where(value.hidden, view.align(array), value.load()))
