"""Recognise each tensor of an isolated pass, measure it, and choose what takes its place."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from parity.capture.masks import is_mask
from parity.capture.probes import identical, signature
from parity.judging.measure import exact, holds_masked_scores, measure
from parity.pairing.attention_masks import intended_mask
from parity.pairing.channels import broadcast
from parity.pairing.layouts import Layout, View, layouts
from parity.pairing.search import Match
from parity.precision.formats import overflows
from parity.records import Array, Moments, Shape, Value
from parity.result import DIFFERENT_BEHAVIOUR, Measurement
from parity.runs.bench import Bench
from parity.runs.tolerances import Tolerances
from parity.runs.trace import Frame, Item, Mismatch, Side, Site, Trace
from parity.trees import Slot

_TRIES = 3


@dataclass
class Sighting:
    """A site while its tensor is still at hand."""

    site: Site
    tensor: Any
    array: Array
    replacement: Array | None = None

    @property
    def item(self) -> Item:
        return self.site.item


class Checker:
    def __init__(self, bench: Bench, trace: Trace) -> None:
        self._bench = bench
        self._search = bench.search
        self._trace = trace
        self._noise = bench.limits.noise_of
        self._tolerance = Tolerances(bench.limits)
        self._has_overflowed = False
        self._items: dict[tuple[Shape, bytes], Item] = {}
        self._usual: dict[tuple[Shape, Shape | None], Layout] = {}
        self.time = 0
        """The place in the recording that the port has reached."""

    def see(self, frame: Frame, side: Side, slot: Slot, tensor: Any, array: Array) -> Sighting:
        """Log a tensor, as the item that it was before or as a new one."""
        sites = self._trace.sites
        key = (array.shape, signature(array))
        item, replacement = self._items.get(key), None
        if item and item.view and item.mask is None:
            aligned = item.view.align(array)
            if not identical(np.asarray(aligned, order="C"), item.view.value.load()):
                again = measure(aligned, item.view.value)
                if again.error <= max(
                    self._noise(item.view.value), item.own.error if item.own else 0
                ):
                    replacement = self._replacement(item, array, item.view, again)
                else:
                    item = None
        elif item and item.checksum != _checksum(array):
            item = None
        if item is None:
            maker = frame if side == "output" else frame.parent
            mask = self._bench.padding.read(array) if is_mask(array) else None
            item = Item(maker, len(sites), array.shape, array.dtype.kind in "fc", mask)
            self._items[key] = item
            if maker:
                maker.made.append(item)
        sites.append(Site(frame, side, slot, len(sites), item))
        return Sighting(sites[-1], tensor, array, replacement)

    def finish(self, seen: Sighting) -> None:
        """Note what will be needed of a tensor that goes on unrecognised."""
        item = seen.item
        if item.born == seen.site.index and (item.view is None or item.mask):
            item.checksum = _checksum(seen.array)
            if item.is_data and self._bench.recording.moments:
                found = Moments.with_and_without(seen.array, self._bench.padding.hidden(item.shape))
                within = self._tolerance.moments(seen.array, item.maker)
                item.rearranged = any(self._search.holds_same_numbers(m, within) for m in found)

    def replaced(self, seen: Sighting, array: Array) -> None:
        """From now on this array stands for the sighting's item."""
        item = seen.item
        if failure := seen.site.failure:
            item = Item(item.maker, item.born, array.shape, item.floating, replaces=item)
            item.view, item.mask = failure.expected, seen.item.mask
            item.checksum = _checksum(array)
            item.own = failure.measurement and exact(failure.measurement)
        self._items[array.shape, signature(array)] = item

    def recognise(self, seen: Sighting) -> None:
        """Look for the tensor among the reference's. Not finding it is no failure."""
        site = seen.site
        new = site.item.is_data and site.item.born == site.index
        if new and not site.view and not site.left:
            self._accept(seen, self._nearby(seen), anchored=False)

    def fits(self, seen: Sighting, values: Iterable[Value]) -> bool | None:
        matches = self._search.views(seen.array, values)
        return any(d <= self._tolerance.fitting(v.value) for d, v in matches) if matches else None

    def expect(self, seen: Sighting, values: Iterable[Value], certain: bool = False) -> None:
        """The tensor must be one of these values: the plain form first, then rearranged ones."""
        site, item = seen.site, seen.item
        tried: list[Value] = []
        groups: list[list[Match]] = []
        for value in values:
            tried.append(value)
            held = item.view and item.view.value
            if held and held.content == value.content and not held.parts and not value.parts:
                site.anchored = True
                return
            hidden = self._bench.padding.hidden(item.shape, item.floating)
            matches = self._search.views(seen.array, [value, *broadcast(value, item.shape, hidden)])
            if self._accept(seen, matches, anchored=True):
                return
            # An expert that got one token has no tensor for a port that gives it every token.
            is_one_row = item.is_data and value.shape == (1, *item.shape[-1:]) != item.shape
            is_among = is_one_row and np.isclose(seen.array, value.load(), 1e-3, 1e-5).all(-1).any()
            groups.append([] if is_among else matches)
        if not tried:
            return
        other = None if item.view else self._confirm(seen, self._nearby(seen))
        known = item.view or (other and other[0])
        onward = site.side == "output" and not certain
        if onward and known and known.value.time > tried[0].time:
            return self._settle(seen, *other, certain=True) if other else None
        matches = [match for group in (*groups[1:], groups[0]) for match in group]
        if not matches:
            return self._misshapen(seen, tried[0], certain)
        distance, view = min(matches, key=lambda match: match[0])
        customary = self._customary(item.shape, matches[0][1].value)
        usual = next(d for d, way in matches if way == customary)
        if distance > min(usual / 2, 0.7):  # no clear winner
            view = customary
        if onward:  # the cell may also do the next step, such as the activation
            view = self.nearest_after(seen, tried[0].time, distance / 10) or view
        found = view, measure(view.align(seen.array), view.value)
        self._settle(seen, *found, certain, anchored=True, is_other_value=bool(known))

    def expect_exactly(self, seen: Sighting, value: Value) -> None:
        """The tensor is a final output: no other layout or value will do."""
        view = View.plain(value)
        held = seen.site.view
        if seen.array.shape != value.shape:
            self._fail(seen, Mismatch(view, None, certain=True))
        elif held and held == view:
            seen.site.anchored = not seen.site.failure
        elif not seen.site.failure:
            found = measure(seen.array, value)
            self._settle(seen, view, found, True, anchored=True, is_other_value=bool(held))

    def correct_mask(self, seen: Sighting) -> None:
        """A mask that the port has just built must block what the reference's does."""
        item = seen.item
        if not item.mask or item.born != seen.site.index or not item.maker:
            return
        recorded = (value for value in self._bench.recording.values if value.is_mask)
        if (intended := intended_mask(seen.array, recorded)) is not None:
            hidden = self._bench.padding.hidden(item.shape)
            value = Value(lambda: intended, item.shape, item.floating, None, 0, -1, hidden=hidden)
            if (found := measure(seen.array, value)).error:
                self._fail(seen, Mismatch(View.plain(value), found, certain=True))

    def suspect(self, seen: Sighting, values: Iterable[Value]) -> None:
        """The tensor need not be one of these values, but if it nearly is, it should be."""
        matches = self._search.views(seen.array, values)
        if near := [view.value for distance, view in matches if distance < DIFFERENT_BEHAVIOUR]:
            self.expect(seen, near[:1])

    def nearest_after(self, seen: Sighting, time: int, within: float) -> View | None:
        """The nearest of the values from after that time which the port has yet to show."""
        matches = self._search.nearby(seen.array, self.time, min(within, DIFFERENT_BEHAVIOUR))
        for _, view in matches:
            if view.value.time > time and view.value.content not in self._trace.reproduced:
                return view
        return None

    def _customary(self, shape: Shape, value: Value) -> View:
        """The value in the layout that such tensors have had so far."""
        possible = layouts(shape, value.shape)
        seen = (self._usual.get((shape, theirs)) for theirs in (value.shape, None))
        return View(value, next((way for way in seen if way and way in possible), possible[0]))

    def _nearby(self, seen: Sighting) -> list[Match]:
        within = self._tolerance.probed
        return self._search.nearby(seen.array, self.time, within) if seen.item.is_data else []

    def _accept(self, seen: Sighting, matches: list[Match], anchored: bool) -> bool:
        """Take the tensor for the one of these values that it equals but for rounding, if any."""
        if found := self._confirm(seen, matches):
            self._settle(seen, *found, certain=True, anchored=anchored)
        return found is not None

    def _confirm(self, seen: Sighting, matches: list[Match]) -> tuple[View, Measurement] | None:
        close = [match for match in matches if match[0] <= self._tolerance.probed]
        for _, view in sorted(close, key=lambda match: match[0])[:_TRIES]:
            found = measure(view.align(seen.array), view.value)
            if found.error <= self._noise(view.value):
                return view, found
        return None

    def _misshapen(self, seen: Sighting, value: Value, certain: bool) -> None:
        site = seen.site
        site.misshapen = True
        alike = len(value.shape) == seen.array.ndim and site.key not in self._trace.plan.leave
        if certain or (self._trace.plan.reshape and alike):
            self._fail(seen, Mismatch(View.plain(value), None, certain))

    def _settle(
        self,
        seen: Sighting,
        view: View,
        found: Measurement,
        certain: bool,
        anchored: bool = False,
        is_other_value: bool = False,
    ) -> None:
        site, item = seen.site, seen.item
        if self._bench.limits.own(item.cell, value=view.value).admits(found):
            site.anchored = anchored
            if item.view is None:
                item.view, item.own = view, found
            self._usual[item.shape, view.value.shape] = self._usual[item.shape, None] = view.layout
            self._reach(view.value)
            seen.replacement = self._replacement(item, seen.array, view, found)
        elif self._has_overflowed and found.different_behaviour:  # an echo of that overflow
            item.view = item.view or view
            self._reach(view.value)
            seen.replacement = view.restore(view.value.load())
        elif site.key in self._trace.plan.leave and not certain:
            site.left = True
        else:
            aligned = view.align(seen.array)
            confined = self._padded_samples_only(aligned, view.value)
            follows = self._masks_followed(aligned, view.value)
            self._fail(seen, Mismatch(view, found, certain, is_other_value, confined, follows))

    def _fail(self, seen: Sighting, mismatch: Mismatch) -> None:
        view = mismatch.expected
        mismatch.found = seen.array.copy()
        seen.site.failure = mismatch
        seen.site.anchored = False
        seen.replacement = view.restore(view.value.load())
        self._reach(view.value)
        if mismatch.measurement and mismatch.measurement.non_finite:
            dtype = self._bench.port.dtype_of(seen.tensor)
            is_masked = holds_masked_scores(view.value)
            self._has_overflowed |= overflows(seen.replacement, dtype) and not is_masked

    def _reach(self, value: Value) -> None:
        self._trace.reproduce(value)
        self.time = max(self.time, value.time)

    def _replacement(
        self, item: Item, array: Array, view: View, found: Measurement
    ) -> Array | None:
        """The reference's numbers in place of ones that agree with them, if any differ."""
        value = view.value
        if not item.is_data or not (found.max_abs or found.hidden_error):
            return None
        if holds_masked_scores(value):
            return None
        wanted = value.load()
        if value.hidden is not None and found.hidden_error > self._noise(value):
            # The port may count on what it put at hidden positions, such as zeros.
            aligned = view.align(array)
            finite = np.isfinite(aligned)
            item.hides_non_finite |= bool((~finite & np.isfinite(wanted)).any())
            wanted = np.where(value.hidden & finite, aligned, wanted)
        return view.restore(wanted)

    def _masks_followed(self, aligned: Array, value: Value) -> tuple[Shape, ...]:
        """A source's padding shows in a tensor of the target's length only by its samples."""
        masks = self._bench.padding.masks
        if not masks or not value.floating:
            return ()
        gaps = _visible_gaps(aligned, value)
        is_off = gaps > min(self._tolerance.element(value) * np.abs(value.load()).max(), _low(gaps))
        return tuple(
            shape
            for shape, hidden in masks.items()
            for axis, length in enumerate(value.shape[:2])
            if length == len(hidden) and not hidden.any(1).all()
            if np.array_equal(
                np.moveaxis(is_off, axis, 0).reshape(length, -1).any(1), hidden.any(1)
            )
        )

    def _padded_samples_only(self, aligned: Array, value: Value) -> bool:
        """Whether every sample without padding agrees. True where there is no such sample."""
        hidden = value.hidden
        if hidden is None or not value.floating:
            return False
        spanned = [axis for axis, length in enumerate(hidden.shape) if length > 1]
        masks = self._bench.padding.masks
        lengths = {length for _, length in masks}
        axis = next((a for a in reversed(spanned) if hidden.shape[a] in lengths), None)
        if axis is None:
            return False
        whole = np.broadcast_to(~hidden.any(axis, keepdims=True), value.shape)
        gaps, scale = _visible_gaps(aligned, value), np.abs(value.load()[whole]).max(initial=0)
        return bool(
            gaps[whole].max(initial=0) <= min(self._tolerance.element(value) * scale, _low(gaps))
        )


def _visible_gaps(aligned: Array, value: Value) -> Array:
    gaps: Array = np.abs(aligned - value.load())
    return gaps if value.hidden is None else np.where(value.hidden, 0, gaps)


def _low(gaps: Array) -> float:
    """A slight error of all samples may cross the tolerance in only some, and this in all."""
    worst = float(gaps.max())
    return worst / 3 if worst < np.inf else np.inf


def _checksum(array: Array) -> bytes:
    word = np.uint32 if array.nbytes % 4 == 0 else np.uint8
    return bytes(array.reshape(-1).view(word).sum(dtype=np.uint32).tobytes())
