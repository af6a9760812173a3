"""Trace each wrong tensor back to the innermost cell whose own code made it wrong."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from parity import trees
from parity.judging.echoes import echoes
from parity.judging.routing import (
    is_unfinished_table,
    left_out_step,
    mask_lost,
    owner_of_idle,
    unfinished,
    wrong_arguments,
)
from parity.judging.twins import Twins
from parity.records import Call, Node, data
from parity.result import DIFFERENT_BEHAVIOUR
from parity.runs.bench import Bench
from parity.runs.trace import Frame, Item, Mismatch, Site, Trace

_NEAR = 4
"""How many of the faults before it a failure may echo."""


@dataclass(frozen=True)
class Fault:
    culprit: Frame
    site: Site
    """Where it was noticed."""
    mismatch: Mismatch
    handed_over: Site | None
    """Where the culprit's code first passed on something wrong, if known."""
    is_presumed: bool = False
    """The culprit made the first tensor that is known to be wrong, and nothing more is known."""
    by_mask: bool = False
    """It is blamed only for passing other masks than a sound block does."""

    is_echo: bool = False
    """It follows from the culprit's fault before it."""

    @property
    def first_seen(self) -> Site:
        return self.handed_over if self.is_presumed and self.handed_over else self.site


def find_faults(bench: Bench, trace: Trace, unloaded: Collection[Node]) -> list[Fault]:
    """``unloaded`` are the cells that are already known to hold wrong weights."""
    failures = trace.failures
    if not failures:
        return []
    tracer = _Tracer(bench, trace, unloaded)
    previous = [-1, *(site.index for site in failures)]
    faults: list[Fault] = []
    for site, after in zip(failures, previous, strict=False):
        assert site.failure
        first = next(
            (f for f in faults[::-1][:_NEAR] if echoes(site, f.site, f.culprit, trace)), None
        )
        if first:
            faults.append(Fault(first.culprit, site, site.failure, first.handed_over, is_echo=True))
        else:
            culprit, handed_over = tracer.blame(site, after)
            known = site in tracer.presumed, site in tracer.by_mask
            faults.append(Fault(culprit, site, site.failure, handed_over, *known))
    return faults


class _Tracer:
    def __init__(self, bench: Bench, trace: Trace, unloaded: Collection[Node]) -> None:
        self._bench = bench
        self._trace = trace
        self._unloaded = unloaded
        self.presumed: set[Site] = set()
        self.by_mask: set[Site] = set()
        self._skippers = {
            site: owner_of_idle(site, bench.anchors, trace)
            or left_out_step(site, site.failure.expected.value, trace)
            for site in trace.failures
            if site.failure and (site.item.maker is None or site.item.view)
        }
        self._twins = Twins(trace, self._skippers.values())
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
            if not site.failure
        }
        self._replaced_at = {site.item: site.index for site in reversed(trace.failures)}

    def blame(self, site: Site, after: int) -> tuple[Frame, Site | None]:
        frame, item, failure = site.frame, site.item, site.failure
        assert failure
        if item.mask and item.maker and item.born == site.index and failure.certain:
            return item.maker, site
        if source := self._brought_nan(site, failure):
            return source.maker or frame, self._trace.sites[source.born]
        if site.ends_leaf and frame.parent and frame.counterparts:
            if maker := self._wrong_indices(frame):
                return maker, frame.inputs[0]
            expected = failure.expected.value
            is_misused = self._called_for_another(frame) or self._loaded_as_elsewhere(frame)
            is_misused = is_misused or self._spreads_padding(frame, failure)
            if is_misused or wrong_arguments(frame, expected, self._trace):
                return frame.parent, frame.inputs[0] if frame.inputs else None
            self.presumed.add(site)
            return frame, None
        # Once the code between cells has been seen to be right again, all before that is settled.
        between = reversed(self._trace.sites[after + 1 : site.index])
        sound = (s for s in between if s.anchored and s.side == "input" and s.item.born == s.index)
        evidence = self._twins.consult(site, next((s.index for s in sound), after))
        if evidence.culprit:
            odd = evidence.site
            if evidence.by_mask:
                self.by_mask.add(site)
            if odd is None or odd.item.born != odd.index or odd.item.explained or odd.item.mask:
                return self._behind(evidence.culprit, site, failure) or evidence.culprit, odd
            item = odd.item
        elif site in self._skippers and not (evidence.is_routed_alike and _is_leaf_s(item)):
            lame = (
                s.frame
                for s in self._trace.sites[item.born : site.index]
                if s.item is item and s.side == "output"
            )
            unloaded = (cell for cell in lame if cell.node in self._unloaded and cell.children)
            return next(unloaded, self._skippers[site]), site
        item = self._first_wrong(item, evidence.unverifiable)
        item = self._beside(item, evidence.unverifiable) or item
        maker = item.maker or frame
        culprit = self._behind(maker, site, failure)
        if not culprit and wrong_arguments(maker, failure.expected.value, self._trace):
            return maker.parent or maker, maker.inputs[0]
        if not culprit and maker.counterparts and (counter := self._wrong_indices(maker)):
            return counter, maker.inputs[0]
        is_unpaired = not maker.span and not maker.counterparts
        if not culprit and (is_unpaired or self._was_let_off(maker)):
            culprit = unfinished(maker, self._trace)
        if not (culprit or maker.inputs_known or maker.node in self._unloaded):
            # The framework's cells are not blamed on a guess.
            culprit = next((outer for outer in maker.lineage() if not outer.node.builtin), None)
        if not culprit:
            self.presumed.add(site)
        return culprit or maker, self._trace.sites[item.born]

    def _was_let_off(self, frame: Frame) -> bool:
        """A part took the cell's input for the one due, as a norm does at any scale."""
        given = {site.item for site in frame.inputs}
        inner = self._trace.sites[frame.start : frame.end]
        return any(site.left and site.item in given for site in inner)

    def _brought_nan(self, site: Site, failure: Mismatch) -> Item | None:
        """An unpaired tensor, such as a mask, that had NaN in it when it came in."""
        port, maker = self._bench.port, site.item.maker
        if not (failure.measurement and failure.measurement.non_finite and maker):
            return None
        tensors = dict(trees.leaves(maker.arguments, port.tensor_type))
        for given in maker.inputs:
            is_unpaired = given.slot in tensors and given.item.maker and not given.view
            if is_unpaired and np.isnan(port.to_numpy(tensors[given.slot])).any():
                return given.item
        return None

    def _wrong_indices(self, frame: Frame) -> Frame | None:
        """Who made the indices for the framework's own table, which holds the right weights."""
        is_sound = frame.anchor and not frame.anchor.misplaced and frame.node not in self._unloaded
        if not (frame.node.builtin and is_sound and len(frame.inputs) == 1):
            return None
        (site,) = frame.inputs
        return None if site.item.floating or site.anchored else site.item.maker

    def _called_for_another(self, frame: Frame) -> bool:
        """The cell stands where another, which holds the right weights and never ran, should."""
        if not (frame.anchor and frame.anchor.misplaced):
            return False
        holders = self._bench.anchors.holders_of(frame.anchor.calls[0])
        return bool(holders) and not self._ran.intersection(holders)

    def _loaded_as_elsewhere(self, frame: Frame) -> bool:
        """It holds what its like hold in sound blocks, so it was given another's input."""
        if not (frame.anchor and frame.anchor.misplaced):
            return False
        anchors, node = self._bench.anchors, frame.node
        linked = (digest for weight in node.weights for digest in anchors.links.linked(weight))
        homes = {_role(call.node) for digest in linked for call in anchors.users.get(digest, ())}
        alike = (
            f for f in self._trace.frames if f.node is not node and _role(f.node) == _role(node)
        )
        usual = {_role(f.anchor.calls[0].node) for f in alike if f.anchor and _made_right(f)}
        return bool(usual) and usual == homes and _role(frame.anchor.calls[0].node) not in usual

    def _spreads_padding(self, frame: Frame, failure: Mismatch) -> bool:
        """A framework's convolution mixes in whatever its caller left at the hidden positions."""
        if not frame.node.builtin or len(frame.inputs) != 1 or not failure.padded_samples_only:
            return False
        found = frame.inputs[0].item.own
        return found is not None and found.hidden_error > DIFFERENT_BEHAVIOUR

    def _beside(self, item: Item, unverifiable: Collection[Item]) -> Item | None:
        """What an earlier part gave in place of its counterpart's result, as a router may."""
        for part in item.maker.children if item.maker else ():
            results = data(v for call in part.counterparts[-1:] for v in call.outputs.values())
            sizes = {value.size for value in results if value.content not in self._trace.reproduced}
            for site in part.outputs if part.span and part.end <= item.born else ():
                made = site.item
                is_odd = (
                    made.is_data and made.maker is part and not (made.explained or site.failure)
                )
                if is_odd and made.size in sizes and made not in {*unverifiable, *self._cleared}:
                    return made
        return None

    def _behind(self, frame: Frame, site: Site, failure: Mismatch) -> Frame | None:
        """Who let this call down: a part with wrong weights, or whoever owed it the mask."""
        tied = failure.expected.value.maker
        for part in _parts(frame) if self._unloaded else ():
            corrected = any(output.failure for output in part.outputs)
            used_again = tied is not None and any(self._shares(c, tied) for c in part.counterparts)
            is_wrong = part.node in self._unloaded and part.start < site.index
            if is_wrong and (used_again or not corrected):
                return part
        return mask_lost(frame, failure)

    def _shares(self, call: Call, other: Call) -> bool:
        """Whether two modules are tied, as an embedding and a language-model head are."""
        links = self._bench.links
        held = {links[weight].digest for weight in call.weights if links[weight].is_matrix}
        return call is not other and any(links[weight].digest in held for weight in other.weights)

    def _first_wrong(self, item: Item, unverifiable: Collection[Item]) -> Item:
        """Follow unexplained tensors upstream, to the one that was made from right ones."""
        while item.maker and not (item.cell in self._unloaded and not item.maker.children):
            sources = (s for s in self._sources(item) if self._suspicious(s, item, unverifiable))
            if (source := next(sources, None) or self._through(item, unverifiable)) is None:
                break
            item = source
        return item

    def _through(self, item: Item, unverifiable: Collection[Item]) -> Item | None:
        """A wrong tensor that went into a cell with the right weights that could not be checked."""
        for source in self._sources(item) if self._bench.recording.moments else ():
            cell = source.maker
            if cell and cell.anchor and not cell.children and not source.explained:
                given = (site.item for site in cell.inputs if not site.view)
                return next((g for g in given if self._suspicious(g, item, unverifiable)), None)
        return None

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
        if not source.is_data or source in self._cleared or not source.maker:
            return False
        if source.born >= item.born or self._replaced_at.get(source, item.born) < item.born:
            return False
        if source.explained:
            return is_unfinished_table(source, self._trace)
        if _is_by_product(source):
            return False
        if (cell := source.maker).anchor and not cell.children:
            # A cell with the right weights that could not be checked is no suspect for that.
            checkable = any(site.anchored for site in cell.inputs) or cell.anchor.misplaced
            checkable |= not cell.anchor.binding and bool(cell.counterparts) and cell.inputs_known
            return checkable or cell.node in self._unloaded or any(s.left for s in cell.outputs)
        if maker.node.builtin or cell.anchor:
            return True
        earlier = [child for child in maker.children if child.start < child.end <= item.born]
        if earlier and any(site.item is source for site in earlier[-1].outputs):
            peers = [child for child in earlier if child.node.kind is earlier[-1].node.kind]
            if not any(
                s.item.is_data and not s.item.explained for p in peers[:-1] for s in p.outputs
            ):
                return True
        return source.size in self._bench.search.sizes and source not in unverifiable


def _role(node: Node) -> tuple[str, str]:
    return node.pattern, node.name


def _is_leaf_s(item: Item) -> bool:
    """Whether a cell without parts or weights made it."""
    return item.maker is not None and not item.maker.children and not item.maker.span


def _is_by_product(item: Item) -> bool:
    """Whether its maker returned it beside a right result of another kind, as it would a cache."""
    assert item.maker
    returned, start = [site.item for site in item.maker.outputs], item.maker.start
    ranks = {len(other.shape) for other in returned if other.view and other.born > start}
    return item in returned and bool(ranks) and len(item.shape) > max(ranks)


def _parts(frame: Frame) -> Iterator[Frame]:
    """The calls inside it, but for those in blocks whose results were right."""
    for child in frame.children:
        yield child
        if not any(site.view for site in child.outputs):
            yield from _parts(child)


def _made_right(frame: Frame) -> bool:
    return any(
        site.item.view and site.item.born >= frame.start + len(frame.inputs)
        for site in frame.outputs
    )
