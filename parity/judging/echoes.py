"""Failures that only repeat an earlier one, since no replacement could come between the two."""

from __future__ import annotations

from parity.pairing.layouts import value_of
from parity.runs.trace import Frame, Item, Site, Trace


def echoes(site: Site, earlier: Site, culprit: Frame, trace: Trace) -> bool:
    """``culprit`` is that of the earlier failure."""
    if site.ends_leaf and site.frame.counterparts:
        return False
    if site.item is earlier.item and value_of(site.view) is value_of(earlier.view):
        return True
    if not earlier.item.view and _is_made_of(site.item, earlier.item):
        return True
    return _follows_result(site, earlier, culprit, trace)


def _is_made_of(item: Item, wrong: Item) -> bool:
    """By cells without parts, before that tensor was found wrong."""
    maker = item.maker
    if not maker or maker.children or item.view or item.born <= wrong.born:
        return False
    given = (site.item for site in maker.inputs if not site.failure)
    return any(source is wrong or _is_made_of(source, wrong) for source in given)


def _follows_result(site: Site, earlier: Site, culprit: Frame, trace: Trace) -> bool:
    """The culprit did two steps in the wrong order, so mending the first spoilt its result."""
    if earlier.side != "input" or not earlier.index < culprit.end <= site.index:
        return False
    due = {value.content for call in culprit.counterparts for value in call.outputs.values()}
    returned = [result for result in culprit.outputs if result.item.is_data]
    is_settled = any(s.failure or (s.view and s.view.value.content in due) for s in returned)
    if is_settled or not returned or not has_stray_step(culprit):
        return False
    taken = {given.item for given in site.item.maker.inputs} if site.item.maker else set()
    is_mended = any(later.anchored for later in trace.sites[culprit.end : site.index])
    return not is_mended or any(result.item in taken for result in returned)


def has_stray_step(frame: Frame) -> bool:
    """A part without weights made something that the reference does not have."""
    results = (site for child in frame.children if not child.span for site in child.outputs)
    return any(s.item.born == s.index and s.item.is_data and not s.view for s in results)
