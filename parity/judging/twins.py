"""Compare a failing call with a sound call of the same code in another block.

The two should hand the same things to the same cells. Where they first do not, the fault lies.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache

from parity.records import Node
from parity.runs.trace import Frame, Item, Site, Trace

_Event = tuple[tuple[str, str], Frame, list[Site]]
"""A cell's path within the block and a side, the call that supplies the tensors, their sites."""


@dataclass
class TwinEvidence:
    culprit: Frame | None = None
    site: Site | None = None
    by_mask: bool = False
    """The two differ only in how many masks they hand over."""
    is_routed_alike: bool = False
    """In the sound block, the same cell makes the tensor that is wrong here."""
    unverifiable: set[Item] = field(default_factory=set)
    """Tensors that the reference has no counterpart for in the sound block either."""


class Twins:
    def __init__(self, trace: Trace, suspects: Iterable[Frame]) -> None:
        unsound = {frame for suspect in suspects for frame in suspect.lineage()}
        for site in trace.failures:
            unsound.update(site.item.maker.lineage() if site.item.maker else ())
            unsound.update(
                frame
                for frame in site.supplier.lineage()
                if not any(given.item is site.item for given in frame.inputs)
                or site.side == "output"
            )
        self._code = cache(self._code_of)
        self._sound: dict[Hashable, list[Frame]] = defaultdict(list)
        for frame in trace.frames:
            if frame.children and frame.end and frame not in unsound:
                for key in self._keys(frame):
                    self._sound[key].append(frame)

    def consult(self, failure: Site, after: int) -> TwinEvidence:
        """Look between the site with index ``after`` and the failure."""
        evidence = TwinEvidence()
        chains = (frame.lineage() for frame in (failure.item.maker, failure.supplier) if frame)
        for chain in chains:
            for frame in reversed(list(chain)):
                if twin := self._twin(frame):
                    _compare(frame, twin, failure, after, evidence)
                    if evidence.culprit:
                        return evidence
                    break
        return evidence

    def _code_of(self, node: Node) -> int:
        return hash((node.kind, *((child.name, self._code(child)) for child in node.children)))

    def _keys(self, frame: Frame) -> list[Hashable]:
        node = frame.node
        alike = (self._code(node), tuple(site.slot for site in frame.inputs))
        return [(alike, node.pattern), (alike, node.parent)]

    def _twin(self, frame: Frame) -> Frame | None:
        for key in self._keys(frame) if frame.children else ():
            if others := [other for other in self._sound.get(key, ()) if other is not frame]:
                return min(others, key=lambda other: abs(other.start - frame.start))
        return None


def _events(frame: Frame, path: str = "") -> Iterator[_Event]:
    for child in frame.children:
        inner = f"{path}/{child.node.path.removeprefix(frame.node.path)}"
        yield (inner, "input"), frame, child.inputs
        yield from _events(child, inner)
    yield (path, "output"), frame, frame.outputs


def _compare(frame: Frame, twin: Frame, failure: Site, after: int, evidence: TwinEvidence) -> None:
    ours, theirs = _Origins(frame), _Origins(twin)
    reached = frame.start
    for (place, supplier, sites), (other_place, _, others) in zip(
        _events(frame), _events(twin), strict=False
    ):
        reached = sites[0].index if sites else reached
        if reached > failure.index:
            return
        if place != other_place or len(sites) != len(others):
            is_reordered = place != other_place and failure.supplier is supplier
            if reached > after or is_reordered:
                evidence.culprit, evidence.site = supplier, sites[0] if sites else None
                counts = {sum(not site.item.mask for site in side) for side in (sites, others)}
                evidence.by_mask = place == other_place and len(counts) == 1
            if reached > after or place != other_place:
                return
        for number, (site, other) in enumerate(zip(sites, others, strict=False)):
            here, there = ours.of(site, (place, number)), theirs.of(other, (place, number))
            fresh = here == there == (place, number)
            if fresh and not other.item.explained:
                evidence.unverifiable.add(site.item)
            evidence.is_routed_alike |= site is failure and here == there
            if not after < site.index <= failure.index or site.anchored:
                continue
            if here != there or (
                fresh and site is not failure and _differs(site.item, other.item, others)
            ):
                evidence.culprit, evidence.site = supplier, site
                return


class _Origins:
    """Where in a block each tensor was first seen."""

    def __init__(self, frame: Frame) -> None:
        self._first: dict[Item, Hashable] = {}
        for number, site in enumerate(frame.inputs):
            self.of(site, number)

    def of(self, site: Site, place: Hashable) -> Hashable:
        item = site.item
        while item.replaces:
            item = item.replaces
        return self._first.setdefault(item, place)


def _differs(item: Item, sound: Item, beside: list[Site]) -> bool:
    if item.mask or sound.mask:
        return item.mask != sound.mask
    if item.view and sound.view:
        # One tensor may go by several operators' labels, but by only one module's.
        label, due = item.view.value.label, sound.view.value.label
        taken = any(site.view and site.view.value.label == label for site in beside)
        return label != due and (taken or label[1:2] == due[1:2] == ("output",))
    return sound.explained and not item.explained
