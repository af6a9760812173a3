"""The isolated pass: measure what enters and leaves each cell, then put the reference's there."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from parity import trees
from parity.errors import ModelError
from parity.frameworks.adapter import Arguments
from parity.judging.measure import measure
from parity.pairing.anchors import Anchor, Pairer
from parity.pairing.outputs import align
from parity.precision.formats import format_of, narrowed
from parity.records import Array, Call, Node, Value, data
from parity.result import DIFFERENT_BEHAVIOUR
from parity.runs.bench import Bench
from parity.runs.checker import Checker, Sighting
from parity.runs.trace import Frame, Plan, Side, Trace

_WRITTEN = 1e-3
"""A smaller change is the pass's own replacement."""


def run_isolated(bench: Bench, plan: Plan) -> Trace:
    observer = _Isolation(bench, Trace(plan))
    try:
        bench.port.run(bench.feed.for_model(bench.port), observer)
    except ModelError as error:
        observer.trace.error = error
    return observer.trace


class _Isolation:
    def __init__(self, bench: Bench, trace: Trace) -> None:
        self.trace = trace
        self._bench = bench
        self._port = bench.port
        self._anchors = bench.anchors
        self._pairer = Pairer(bench.anchors, trace.plan.pins)
        self._checker = Checker(bench, trace)
        self._open: list[Frame] = []
        self._numbers = Counter[Node]()
        self._last_failure = -1
        self._copies: dict[Frame, list[tuple[Any, Array]]] = {}

    def enter(self, node: Node, arguments: Arguments) -> Arguments:
        parent = self._open[-1] if self._open else None
        place = self._port.call_site()
        frame = Frame(node, self._numbers[node], parent, place, len(self.trace.sites))
        self._numbers[node] += 1
        self.trace.frames.append(frame)
        if parent:
            parent.children.append(frame)
        self._open.append(frame)
        sightings = self._see(frame, "input", arguments)
        for seen in sightings:
            self._checker.recognise(seen)
        principal = _principal(sightings)
        frame.anchor = self._pair(frame, principal[0] if principal else None)
        if frame.anchor:
            self._take(frame, frame.anchor)
            if frame.anchor.binding:
                self._expect_inputs(frame.anchor, sightings)
        frame.arguments = dict(self._replace(arguments, sightings))
        return self._copied(frame) if node in self.trace.plan.copies else frame.arguments

    def leave(self, node: Node, result: Any) -> Any:
        frame = self._open.pop()
        for copy, given in self._copies.pop(frame, ()):
            if measure(self._port.to_numpy(copy), Value.of(given)).error > _WRITTEN:
                self.trace.writers.setdefault(node, frame)
        sightings = self._see(frame, "output", result)
        if frame.anchor and frame.anchor.binding:
            frame.counterparts = frame.anchor.calls
        elif frame.span:
            frame.counterparts = self._anchors.by_span.get(frame.span, [])
        else:
            frame.counterparts = self._taking_same_input(frame)
        if frame.parent is None:
            self._expect_final(sightings, result)
        else:
            self._expect_outputs(frame, [seen for seen in sightings if seen.item.floating])
        frame.end = len(self.trace.sites)
        frame.width = _width(result, self._port.tensor_type)
        result = self._replace(result, sightings)
        if self._last_failure < frame.start and frame.parent:
            frame.arguments = None
        return result

    def abandon(self) -> None:
        self._open.pop().end = len(self.trace.sites)

    def _copied(self, frame: Frame) -> Arguments:
        port, copies = self._port, self._copies.setdefault(frame, [])

        def copy(slot: trees.Slot, leaf: Any) -> Any:
            if not (isinstance(leaf, port.tensor_type) and "float" in port.dtype_of(leaf)):
                return leaf
            given = port.to_numpy(leaf).copy()
            new = port.from_numpy(given, port.dtype_of(leaf))
            if given.size:
                copies.append((new, given))
            return new

        return dict(trees.rebuild(frame.arguments, copy))

    def _see(self, frame: Frame, side: Side, tree: Any) -> list[Sighting]:
        sightings = [
            self._checker.see(frame, side, slot, tensor, array)
            for slot, tensor in trees.leaves(tree, self._port.tensor_type)
            if (array := np.asarray(self._port.glance(tensor), order="C")).size
        ]
        sites = frame.inputs if side == "input" else frame.outputs
        sites += [seen.site for seen in sightings]
        for seen in sightings if self.trace.plan.masks and frame.parent else ():
            self._checker.correct_mask(seen)
        return sightings

    def _pair(self, frame: Frame, first: Sighting | None) -> Anchor | None:
        def fits(call: Call) -> bool | None:
            return self._checker.fits(first, call.inputs.values()) if first else None

        given = first.site.view.value if first and first.site.view else None
        time = self._checker.time
        return self._pairer.pair(frame.node, frame.number, given, fits, time)

    def _take(self, frame: Frame, anchor: Anchor) -> None:
        """Move on to the anchor's place in the recording, and count it to the enclosing calls."""
        self._checker.time = anchor.calls[0].start
        rank = self._anchors.rank
        if ranks := [rank[call.module] for call in anchor.calls if call.module in rank]:
            for outer in frame.lineage():
                first, last = outer.span or (ranks[0], ranks[0])
                outer.span = (min(first, *ranks), max(last, *ranks))

    def _expect_inputs(self, anchor: Anchor, sightings: list[Sighting]) -> None:
        everything = list(anchor.calls[0].inputs.values())
        values = data(everything) or everything
        if with_states := _with_states(anchor.calls[0], sightings):
            sightings, values = with_states
        else:
            sightings = _principal(sightings)
        if len(sightings) == 1 and len({value.content for value in values}) == 1:
            values = values[:1]
        if len(values) == len(sightings):
            for seen, value in zip(sightings, values, strict=True):
                if seen.item.floating == value.floating and not seen.site.failure:
                    self._checker.expect(seen, anchor.inputs(value))

    def _expect_outputs(self, frame: Frame, sightings: list[Sighting]) -> None:
        checker, anchor = self._checker, frame.anchor
        results = [value for call in frame.counterparts for value in data(call.outputs.values())]
        if anchor and anchor.binding:
            checker.time = anchor.calls[-1].end
            shown = any(value.content in self.trace.reproduced for value in results)
            if anchor.pinned or not (frame.children and shown):
                paired = len(sightings) == len(data(anchor.calls[-1].outputs.values()))
                for position, seen in enumerate(sightings if paired else sightings[:1]):
                    checker.expect(seen, anchor.outputs(position), certain=anchor.pinned)
        for seen in sightings:
            checker.recognise(seen)
        unknown = [
            seen
            for seen in sightings
            if seen.item.is_data and not (seen.site.view or seen.site.left or seen.site.misshapen)
        ]
        for seen in unknown:
            if frame.span or frame.children:
                checker.suspect(seen, results)
            elif seen.item.maker is frame:
                self._expect_of_leaf(frame, seen, results)

    def _expect_of_leaf(self, frame: Frame, seen: Sighting, results: list[Value]) -> None:
        """A cell without weights is bound by the module that had the same input."""
        checker = self._checker
        given = [site.view.value for site in frame.inputs if site.view]
        fresh = [value for value in results if value.content not in self.trace.reproduced]
        if fresh and len(frame.outputs) > 1:
            checker.suspect(seen, fresh)
        elif fresh:
            fitting = [value for value in fresh if value.size == seen.array.size]
            checker.expect(seen, (fitting or fresh)[:1])
        elif self._bench.recording.moments and given and frame.inputs_known:
            time = max(value.time for value in given)
            if view := checker.nearest_after(seen, time, DIFFERENT_BEHAVIOUR):
                checker.expect(seen, [view.value])

    def _taking_same_input(self, frame: Frame) -> list[Call]:
        given = {
            site.view.value.content for site in frame.inputs if site.view and site.item.is_data
        }
        if not given or not frame.inputs_known:
            return []
        return [
            call
            for call in self._anchors.consumers.get(next(iter(given)), ())
            if call not in self._anchors.spans
            and {value.content for value in data(call.inputs.values())} == given
        ]

    def _expect_final(self, sightings: list[Sighting], result: Any) -> None:
        by_slot = {seen.site.slot: seen for seen in sightings}
        for pair in align(self._bench.recording.result, result, self._port.tensor_type).pairs:
            if pair.slot in by_slot:
                self._checker.expect_exactly(by_slot[pair.slot], pair.value)

    def _replace(self, tree: Any, sightings: list[Sighting]) -> Any:
        """Put each replacement in its tensor's place."""
        port, limits = self._port, self._bench.limits
        swapped: dict[trees.Slot, Any] = {}
        for seen in sightings:
            self._checker.finish(seen)
            seen.site.dtype = port.dtype_of(seen.tensor)
            item = seen.item
            item.is_remade |= item.holder not in (0, id(seen.tensor))
            item.holder = id(seen.tensor)
            if seen.site.failure:
                self._last_failure = seen.site.index
        for seen in sightings:
            if seen.replacement is None:
                continue
            site = seen.site
            widen = self.trace.plan.widen and site.failure and "float16" in site.dtype
            dtype = "float32" if widen else site.dtype
            if dtype == "float32" and limits.is_half and format_of(seen.array) == limits.dtype:
                # Or the port's next cast there and back would make another tensor of it.
                seen.replacement = narrowed(seen.replacement, limits.dtype)
            new = port.from_numpy(seen.replacement, dtype)
            kept_whole = dtype == "float32" and seen.replacement.dtype == np.float32
            self._checker.replaced(seen, seen.replacement if kept_whole else port.to_numpy(new))
            shared = site.is_shared(self.trace.plan.overwrite) and not widen
            if not (shared and port.rebind(seen.tensor, new)):
                swapped[site.slot] = new
                seen.item.holder = id(new)
        return trees.rebuild(tree, lambda slot, leaf: swapped.get(slot, leaf)) if swapped else tree


def _width(result: Any, kind: type) -> int | None:
    if isinstance(result, kind):
        return 0
    is_flat = type(result) is tuple and all(m is None or isinstance(m, kind) for m in result)
    return len(result) or None if is_flat else None


def _with_states(call: Call, given: list[Sighting]) -> tuple[list[Sighting], list[Value]] | None:
    """A recurrent step's inputs. A state of zeros looks like a mask, but has a result's shape."""
    made = {value.shape for value in data(call.outputs.values())}
    ours = [s for s in given if s.item.is_data or (s.item.floating and s.item.shape in made)]
    theirs = [v for v in call.inputs.values() if v.floating and (not v.is_mask or v.shape in made)]
    flat = [seen.array for seen in ours if seen.item.mask]
    flat += [value.load() for value in theirs if value.is_mask]
    is_alike = [seen.item.shape for seen in ours] == [value.shape for value in theirs]
    return (ours, theirs) if flat and is_alike and not any(map(np.ptp, flat)) else None


def _principal(sightings: list[Sighting]) -> list[Sighting]:
    """The inputs that carry activations or, for a cell that takes none, its indices."""
    return [seen for seen in sightings if seen.item.is_data] or sightings
