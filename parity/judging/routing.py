"""Blame for right tensors that arrive at the wrong place, and for masks that do not arrive."""

from __future__ import annotations

import inspect
from itertools import pairwise, takewhile
from typing import Any

import numpy as np

from parity.capture.probes import probe_indices
from parity.pairing.anchors import Anchors
from parity.pairing.siblings import role_of
from parity.records import Call, Moments, Shape, Value, data
from parity.runs.trace import Frame, Item, Mismatch, Site, Trace


def left_out_step(site: Site, expected: Value, trace: Trace) -> Frame:
    """A right tensor arrived where another was due: some cell on its way left out a step."""
    item = site.item
    consumers = list(site.supplier.lineage())
    upstream = item.maker.lineage() if item.maker else ()
    producers = list(takewhile(lambda frame: frame not in consumers, upstream))
    top = (producers[-1].parent if producers else item.maker) or consumers[-1]
    consumers = consumers[: consumers.index(top)]
    for frame in consumers:  # it was given what is missing, and surely for a reason
        if _could_have(frame, item, expected):
            return frame
    for passed in trace.sites[item.born + 1 : site.index]:
        if passed.item is item and passed.side == "output":
            frame = passed.frame
            was_given = frame.children and any(given.item is item for given in frame.inputs)
            if _is_idle(frame, expected) or (was_given and _could_have(frame, item, expected)):
                return frame
    due = [frame for frame in producers if frame.children and _returns(frame, expected)]
    for frame in () if due else consumers:
        if not frame.node.builtin and _makes(frame, item, expected):
            return frame
    if not due and not consumers and not top.node.builtin:
        return top
    chain = [top, *reversed(producers)]
    chain = chain[chain.index(due[0]) :] if due else chain
    for frame, inner in pairwise(chain):
        delegates = frame.node.builtin or (len(frame.children) > 1 and not _computes(frame))
        is_layer = inner.anchor is not None and inner.anchor.binding
        is_done = (
            item.view and item.view.value.time > expected.time and _returns(inner, item.view.value)
        )
        if is_layer or is_done or not delegates or not _could_have(inner, item, expected):
            return frame
    return chain[-1]


def owner_of_idle(site: Site, anchors: Anchors, trace: Trace) -> Frame | None:
    """Who never called the cell for the next layer on the way to the tensor that is due."""
    found, due = site.item.view, site.view
    if not found or not due:
        return None
    on_the_way = (c for c in anchors.weighted if found.value.time < c.start <= due.value.time)
    holders = next(map(anchors.holders_of, on_the_way), [])
    latest = {frame.node: frame for frame in trace.frames if frame.start <= site.index}
    ran = {frame.node for frame in trace.frames}
    owner = holders[0] if len(holders) == 1 and holders[0] not in ran else None
    while owner and owner not in latest:
        owner = owner.parent
    return latest[owner] if owner and not owner.builtin else None


def _is_idle(frame: Frame, expected: Value) -> bool:
    """It did nothing where a reference module made that value. Dropout is meant to do nothing."""
    is_dropout = "drop" in frame.node.kind.__name__.lower()
    return not frame.children and not is_dropout and _returns(frame, expected)


def _returns(frame: Frame, value: Value) -> bool:
    results = (result for call in frame.counterparts for result in call.outputs.values())
    return any(result.content == value.content for result in results)


def _makes(frame: Frame, item: Item, expected: Value) -> bool:
    """Whether its counterpart is given this tensor, and makes the expected one itself."""
    maker, inputs = expected.maker, {item.view.value.content} if item.view else set()
    while maker and maker not in frame.counterparts:
        maker = maker.parent
    return maker is not None and any(value.content in inputs for value in maker.inputs.values())


def _computes(frame: Frame) -> bool:
    """Whether its own code does arithmetic between its blocks, or only hands tensors on."""
    blocks = [child for child in frame.children if child.children and child.span]
    start = blocks[0].end if blocks else frame.start
    return any(item.is_data and item.born >= start for item in frame.made)


def _could_have(frame: Frame, item: Item, expected: Value) -> bool:
    """Whether it had at hand the expected value, or the residual that ``item`` lacks."""
    if not item.view or item.view.value.size != expected.size:
        return False
    indices = probe_indices(expected.size)
    due, have = (value.load().take(indices) for value in (expected, item.view.value))
    parts = [site for child in frame.children for site in child.outputs if not site.failure]
    for site in (*frame.inputs, *parts):
        if site.item is not item and site.view and site.view.value.size == expected.size:
            other = site.view.value.load().take(indices)
            gap = min(np.abs(due - other).max(), np.abs(due - other - have).max())
            if gap <= 1e-4 * np.abs(due).max():
                return True
    return False


def unfinished(frame: Frame, trace: Trace) -> Frame | None:
    """The block that gave this cell its input, if it stopped short of its counterpart's result."""
    for site in frame.inputs:
        item = site.item
        blocks = [block for block in item.maker.lineage() if block.children] if item.maker else []
        for block in blocks if item.view else ():
            results = [v for call in block.counterparts[-1:] for v in data(call.outputs.values())]
            returned = any(result.item is item for result in block.outputs)
            if returned and results and results[0].content not in trace.reproduced:
                return left_out_step(site, results[0], trace)
    return None


def is_unfinished_table(item: Item, trace: Trace) -> bool:
    """Whether a cell that works from indices alone stopped short of its counterpart's result.

    Rotary cosines without their gain are such a table: the reference has them too, but only on
    its way.
    """
    cell, module = item.maker, item.view and item.view.value.maker
    if not cell or cell.children or cell.span or any(site.item.is_data for site in cell.inputs):
        return False
    if not module or any(w.required for call in (module, *module.children) for w in call.weights):
        return False
    results = data(module.outputs.values())
    return bool(results) and all(value.content not in trace.reproduced for value in results)


def wrong_arguments(frame: Frame, expected: Value, trace: Trace) -> bool:
    """Whether this cell without weights was given right tensors, but not the ones due."""
    if frame.span or frame.parent is None or not frame.inputs:
        return False
    crossed = any(_contradicts(frame, frame.parent, site) for site in frame.inputs)
    makers = expected.maker.children if expected.maker else []
    bypassed = not frame.counterparts and any(_is_missed(call, frame, trace) for call in makers)
    return crossed or bypassed


def _contradicts(frame: Frame, caller: Frame, site: Site) -> bool:
    """Whether an argument that is named for, say, the keys holds a projection of the values."""
    name: Any = site.slot[0]
    if isinstance(name, int):
        construct: Any = getattr(frame.node.kind, "construct", None)
        name = next(iter(list(inspect.signature(construct).parameters)[name + 1 :]), "")
    role = role_of(name)
    if not role or not site.view:
        return False
    maker = site.view.value.maker
    if maker and (source := role_of(maker.node.name)):
        return source != role
    given = Moments.of(site.view.value.load())
    for sibling in caller.children:
        results = [result.view.value for result in sibling.outputs if result.view]
        if sibling.anchor and any(Moments.of(value.load()).near(given) for value in results):
            source = role_of(sibling.anchor.calls[0].node.name) or role_of(sibling.node.name)
            return source not in (role, None)
    return False


def _is_missed(call: Call, frame: Frame, trace: Trace) -> bool:
    """Whether the reference does such a step as this cell, but on another tensor."""
    inputs, outputs = data(call.inputs.values()), data(call.outputs.values())
    sizes = {site.item.size for site in frame.outputs}
    return (
        not (call.operator or call.weights or call.node.weighted_below)
        and len(inputs) == sum(site.item.is_data for site in frame.inputs)
        and all(value.content in trace.reproduced for value in inputs)
        and any(v.size in sizes and v.content not in trace.reproduced for v in outputs)
    )


def mask_lost(frame: Frame, mismatch: Mismatch) -> Frame | None:
    """Who built a wrong mask for this cell, or had the right one and did not pass it on."""
    masks = [site.item for site in frame.inputs if site.item.mask]
    flags = [item for item in masks if not item.floating]
    if frame.node.builtin and mismatch.padded_samples_only and 0 < len(flags) < len(masks):
        return flags[0].maker  # MindSpore adds flags to a float mask as ones, which hide nothing
    if frame.node.builtin and mismatch.follows and not _holds(frame, mismatch.follows):
        # The framework's cells pass on whatever mask they are given.
        callers = (outer for outer in frame.lineage() if not outer.node.builtin)
        if caller := next((outer for outer in callers if _holds(outer, mismatch.follows)), None):
            return caller
    if any(item.mask == "carries" for item in masks):
        return None
    if inverted := [item for item in masks if item.mask == "inverted"]:
        return inverted[0].maker
    if not mismatch.padded_samples_only:
        return None
    makers = [item.maker for item in masks if item.maker]
    return next(filter(_knows_padding, (frame, *makers, *frame.lineage())), None)


def _holds(frame: Frame, masks: tuple[Shape, ...]) -> bool:
    """Whether it was given one of these padding masks, in some form."""
    lengths = {shape[-1] for shape in masks}
    items = (site.item for site in frame.inputs)
    return any(item.mask == "carries" and item.shape[-1] in lengths for item in items)


def _knows_padding(frame: Frame) -> bool:
    given = [site.item for site in frame.inputs]
    lengths = (not item.floating and len(item.shape) == 1 and not item.mask for item in given)
    return any(item.mask == "carries" for item in given) or any(lengths)
