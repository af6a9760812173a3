"""Trace each wrong tensor back to the innermost cell whose own code made it wrong."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from parity.capture.probes import probe_indices
from parity.judging.twins import Twins
from parity.records import Node, Value
from parity.runs.bench import Bench
from parity.runs.trace import Frame, Item, Mismatch, Site, Trace


@dataclass(frozen=True)
class Fault:
    culprit: Frame
    site: Site
    """Where it was noticed."""
    mismatch: Mismatch
    handed_over: Site | None
    """Where the culprit's code first passed on something wrong, if known."""


def find_faults(bench: Bench, trace: Trace, unloaded: Collection[Node]) -> list[Fault]:
    """``unloaded`` are the cells that are already known to hold wrong weights."""
    failures = trace.failures
    if not failures:
        return []
    tracer = _Tracer(bench, trace, unloaded)
    previous = [-1, *(site.index for site in failures)]
    return [
        Fault(culprit, site, site.failure, handed_over)
        for site, after in zip(failures, previous, strict=False)
        for culprit, handed_over in [tracer.blame(site, after)]
        if site.failure
    ]


class _Tracer:
    def __init__(self, bench: Bench, trace: Trace, unloaded: Collection[Node]) -> None:
        self._bench = bench
        self._sites = trace.sites
        self._unloaded = unloaded
        self._twins = Twins(trace)
        self._ran = {frame.node for frame in trace.frames}
        troubled = {
            frame
            for site in trace.failures
            for start in (site.supplier, site.item.maker)
            if start
            for frame in start.lineage()
        }
        # A tensor from which some call made the right result cannot be wrong.
        self._cleared = {
            site.item
            for frame in trace.frames
            if frame not in troubled and _made_right(frame)
            for site in frame.inputs
        }

    def blame(self, site: Site, after: int) -> tuple[Frame, Site | None]:
        frame, item = site.frame, site.item
        if site.side == "output" and not frame.children and frame.parent:
            if all(given.view for given in frame.inputs if given.item.is_data):
                if self._called_for_another(frame):
                    return frame.parent, frame.inputs[0] if frame.inputs else None
                if frame.anchor:
                    return frame, None
        evidence = self._twins.consult(site, after)
        if evidence.culprit:
            return self._unloaded_part(evidence.culprit, site) or evidence.culprit, evidence.site
        assert site.failure
        if item.maker is None or (item.view and site.failure.measurement):
            return _misrouted(site, site.failure.expected.value, self._sites), site
        item = self._first_wrong(item, evidence.unverifiable)
        maker = item.maker or frame
        culprit = self._unloaded_part(maker, site) or _mask_lost(maker, site.failure)
        return culprit or maker, self._sites[item.born]

    def _called_for_another(self, frame: Frame) -> bool:
        """The cell stands where another, which holds the right weights and never ran, should."""
        if not (frame.anchor and frame.anchor.misplaced):
            return False
        holders = self._bench.anchors.holders_of(frame.anchor.calls[0])
        return bool(holders) and not self._ran.intersection(holders)

    def _unloaded_part(self, frame: Frame, site: Site) -> Frame | None:
        """A part of it with wrong weights, whose result went on uncorrected."""
        for child in frame.children:
            corrected = any(output.failure for output in child.outputs)
            if child.node in self._unloaded and child.start < site.index and not corrected:
                return child
        return None

    def _first_wrong(self, item: Item, unverifiable: Collection[Item]) -> Item:
        """Follow unexplained tensors upstream, to the one that was made from right ones."""
        while item.maker:
            sources = (s for s in self._sources(item) if self._suspicious(s, item, unverifiable))
            if (source := next(sources, None)) is None:
                break
            item = source
        return item

    def _sources(self, item: Item) -> Iterator[Item]:
        """What its maker had at hand since it last did something right, the latest first."""
        maker = item.maker
        assert maker
        for child in reversed(maker.children):
            if child.start > item.born or not child.start < child.end <= item.born:
                continue
            yield from (site.item for site in reversed(child.outputs) if not site.failure)
            if any(s.view and s.item.maker is maker and s.anchored for s in child.inputs):
                break
        yield from (site.item for site in maker.inputs if not site.failure)

    def _suspicious(self, source: Item, item: Item, unverifiable: Collection[Item]) -> bool:
        maker = item.maker
        assert maker
        if not source.is_data or source.explained or source in self._cleared or not source.maker:
            return False
        if source.born >= item.born:
            return False
        if maker.node.builtin or source.maker.anchor:
            return True
        earlier = [child for child in maker.children if child.start < child.end <= item.born]
        if earlier and any(site.item is source for site in earlier[-1].outputs):
            return True
        return source.size in self._bench.search.sizes and source not in unverifiable


def _made_right(frame: Frame) -> bool:
    return any(
        site.item.view and site.item.born >= frame.start + len(frame.inputs)
        for site in frame.outputs
    )


def _mask_lost(frame: Frame, mismatch: Mismatch) -> Frame | None:
    """Who built a wrong mask for this cell, or had the right one and did not pass it on."""
    masks = [site.item for site in frame.inputs if site.item.mask]
    if any(item.mask == "carries" for item in masks):
        return None
    if inverted := [item for item in masks if item.mask == "inverted"]:
        return inverted[0].maker
    if not mismatch.padded_samples_only:
        return None
    makers = [item.maker for item in masks if item.maker]
    return next(filter(_knows_padding, (frame, *makers, *frame.lineage())), None)


def _knows_padding(frame: Frame) -> bool:
    given = [site.item for site in frame.inputs]
    lengths = (not item.floating and len(item.shape) == 1 and not item.mask for item in given)
    return any(item.mask == "carries" for item in given) or any(lengths)


def _misrouted(site: Site, expected: Value, sites: list[Site]) -> Frame:
    """A right tensor arrived where another was due: some cell on its way left out a step."""
    item = site.item
    consumers = list(site.supplier.lineage())
    producers = list(
        takewhile(lambda f: f not in consumers, item.maker.lineage() if item.maker else ())
    )
    top = producers[-1].parent if producers else item.maker or consumers[-1]
    assert top
    consumers = consumers[: consumers.index(top)]

    for frame in consumers:  # it was given what is missing, and surely for a reason
        if _could_have(frame, item, expected):
            return frame
    for passed in sites[item.born + 1 : site.index]:
        frame = passed.frame
        if passed.item is item and passed.side == "output" and not frame.children:
            if frame is not item.maker and _is_idle(frame, expected):
                return frame
    chain = [top, *reversed(producers)]
    due = [frame for frame in producers if frame.children and _returns(frame, expected)]
    if not due and not consumers and not top.node.builtin:
        return top
    chain = chain[chain.index(due[0]) :] if due else chain
    for frame, inner in zip(chain, chain[1:], strict=False):
        delegates = len(frame.children) > 1 and not _computes(frame)
        if not ((frame.node.builtin or delegates) and _could_have(inner, item, expected)):
            return frame
        if inner.anchor and inner.anchor.binding:
            return frame
    return chain[-1]


def _is_idle(frame: Frame, expected: Value) -> bool:
    """It did nothing where a reference module made that value. Dropout is meant to do nothing."""
    return _returns(frame, expected) and "drop" not in frame.node.kind.__name__.lower()


def _returns(frame: Frame, value: Value) -> bool:
    results = (result for call in frame.counterparts for result in call.outputs.values())
    return any(result.content == value.content for result in results)


def _computes(frame: Frame) -> bool:
    """Whether its own code does arithmetic between its blocks, or only hands tensors on."""
    blocks = [child for child in frame.children if child.children and child.span]
    start = blocks[0].end if blocks else frame.start
    return any(item.is_data and item.born >= start for item in frame.made)


def _could_have(frame: Frame, item: Item, expected: Value) -> bool:
    """Whether one of its inputs is the expected value, or the residual that ``item`` lacks."""
    if not item.view or item.view.value.size != expected.size:
        return False
    indices = probe_indices(expected.size)
    due, have = (value.load().take(indices) for value in (expected, item.view.value))
    for site in frame.inputs:
        if site.item is not item and site.view and site.view.value.size == expected.size:
            other = site.view.value.load().take(indices)
            if any(
                np.abs(due - sum_).max() <= 1e-4 * np.abs(due).max()
                for sum_ in (other, other + have)
            ):
                return True
    return False
