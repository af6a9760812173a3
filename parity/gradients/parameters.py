"""Pair the port's parameters with the reference's, and find those that are held differently.

Numbers say which weights could be the same. Among several, such as fresh norms or cloned blocks,
the calls that were paired decide, and then the nearest gradient.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Literal

import numpy as np

from parity.gradients.arranging import (
    Arrangement,
    Part,
    alongside,
    by_elements,
    by_lines,
    whole,
)
from parity.gradients.flows import Flows
from parity.gradients.tolerance import Due, length
from parity.records import Array, Call, Node, Weight
from parity.runs.bench import Bench
from parity.runs.trace import Frame, Trace

if TYPE_CHECKING:
    from parity.frameworks.torch_gradients import TapedAdapter

_COVERED = 0.9
_SAME_GRADIENT = 1e-2

Oddity = Literal["frozen", "trainable", "untied", "tied"]


@dataclass(eq=False)
class Parameter:
    """One tensor of the port, however many cells hold it."""

    weight: Weight
    owners: list[Node] = field(default_factory=list)
    source: Arrangement | None = None
    due: Due | None = None
    """None where its gradient cannot be compared."""
    near: list[Weight] = field(default_factory=list)
    """The weights of the reference's calls that its cells were paired with."""

    @property
    def origins(self) -> list[Weight]:
        return [part.weight for part in self.source.parts] if self.source else []

    def judged(self, gradient: Array) -> Array:
        sure = self.source.sure if self.source else None
        return gradient if sure is None else np.where(sure, gradient, 0)


@dataclass(frozen=True)
class Misfit:
    """A parameter that one side trains or shares, and the other does not."""

    kind: Oddity
    cell: Node
    ours: Parameter | None
    theirs: Weight | None
    other: Parameter | None = None
    """The one that it should be tied to."""


class Parameters:
    def __init__(
        self,
        bench: Bench,
        trace: Trace,
        reference: TapedAdapter,
        flows: Flows,
        twins: Callable[[Call], list[Call]],
        excused: Collection[str],
    ) -> None:
        self.reference, self.flows, self._twins = reference, flows, twins
        self._bench, self._links, self._excused = bench, bench.links, excused
        self.frames: dict[Node, list[Frame]] = defaultdict(list)
        for frame in trace.frames:
            self.frames[frame.node].append(frame)
        held: dict[int, Parameter] = {}
        for node in bench.port.parts:
            for weight in node.weights:
                key = id(bench.port.tensors[weight])
                held.setdefault(key, Parameter(weight)).owners.append(node)
        self._all = list(held.values())
        self.trainable = [each for each in self._all if each.weight.required]
        self.of = {each.weight: each for each in self._all}
        first: dict[int, Weight] = {}
        self._first = {w: first.setdefault(id(t), w) for w, t in reference.tensors.items()}
        """A tied weight of the reference goes by its first name."""
        self.holders = {weight: node for node in reference.parts for weight in node.weights}
        self._claims: dict[Weight, list[tuple[Parameter, Part]]] = defaultdict(list)
        self.misfits: list[Misfit] = []
        self.unpaired: list[Parameter] = []

    def pair(self, gradients: Mapping[Weight, Array]) -> None:
        """``gradients`` are the port's."""
        ordered = sorted(self.trainable, key=lambda each: not self._links[each.weight].is_matrix)
        for each in ordered:
            each.near = self._near(each)
            self._choose(each, each.near, gradients[each.weight])
        # Those whose gradient is right go first, or one that is wrong might take their match.
        for within, each in product((_SAME_GRADIENT, math.inf), ordered):
            for pool in self._wider(each) if not each.source else ():
                if self._choose(each, pool, gradients[each.weight], True, within):
                    break
        for each in ordered:
            if not each.source and self._links[each.weight].constant is None:
                self._choose(each, list(self._first.values()), gradients[each.weight])
        for each in self.trainable:
            self._examine(each, gradients)
        self._find_untrained()

    def _near(self, parameter: Parameter) -> list[Weight]:
        frames = (frame for node in parameter.owners for frame in self.frames[node])
        calls = [call.module for frame in frames if frame.anchor for call in frame.anchor.calls]
        calls += [twin for call in calls for twin in self._twins(call)]
        return [self._first[weight] for call in calls for weight in call.weights]

    def _wider(self, parameter: Parameter) -> Iterator[list[Weight]]:
        """The weights of what each enclosing call stands for, then all."""
        node = parameter.owners[0]
        while node.parent and not self.frames[node]:
            node = node.parent
        for frame in self.frames[node][0].lineage() if self.frames[node] else ():
            calls = [*frame.counterparts, *(frame.anchor.calls if frame.anchor else ())]
            yield [self._first[w] for c in calls for part in c.node.walk() for w in part.weights]
        yield list(self._first.values())

    def _choose(
        self,
        each: Parameter,
        pool: Sequence[Weight],
        found: Array | None,
        only_free: bool = False,
        within: float = math.inf,
    ) -> bool:
        """``within``: how near the gradient must be, where that decides."""

        def rank(option: Arrangement) -> tuple[bool, bool, int]:
            frozen = not all(self.reference.is_trainable(part.weight) for part in option.parts)
            return bool(self._rivals(option)), frozen, -len(option.parts)

        def distance(option: Arrangement) -> float:
            due = option.make(self.flows.of_parameter)
            return length(np.nan_to_num(due - found)) / (length(np.nan_to_num(due)) or 1)

        options = list(self._options(each, list(dict.fromkeys(pool))))
        options = [option for option in options if not (only_free and self._rivals(option))]
        if not options:
            return False
        best = min(map(rank, options))
        options = [option for option in options if rank(option) == best]
        if options[1:] and found is not None:
            options = [min(options, key=distance)]
            if distance(options[0]) > within:
                return False
        each.source = options[0]
        for part in each.source.parts:
            self._claims[part.weight].append((each, part))
        return True

    def _options(self, each: Parameter, pool: list[Weight]) -> Iterator[Arrangement]:
        links, weight = self._links, each.weight
        mark, linked = links[weight], set(links.linked(weight))
        same = [other for other in pool if links[other].digest == mark.digest]
        options: list[Arrangement] = []
        if not mark.is_matrix:  # a bias goes with its matrix
            beside = (p for node in each.owners for w in node.weights if (p := self.of.get(w)))
            for matrix in (p for p in beside if p.source and links[p.weight].is_matrix):
                assert matrix.source
                options += alongside(weight, matrix.source, self._siblings)
                near = [w for origin in matrix.origins for w in self._siblings(origin) if w in same]
                options += [way for other in near for way in whole(weight, other)]
        if all(map(self._rivals, options)):
            options += [way for other in same for way in whole(weight, other)]
        if options or not linked:
            return iter(options)
        by_digest: dict[object, list[Weight]] = defaultdict(list)
        for other in sorted(pool, key=self._covered):
            if links[other].digest in linked:
                by_digest[links[other].digest].append(other)
        others = [links[same[0]] for same in by_digest.values()]
        options = list(by_lines(mark, others)) if mark.is_matrix else []
        if options or not others:
            return iter(options)
        return by_elements(weight, [other.weight for other in others])

    def _siblings(self, weight: Weight) -> list[Weight]:
        return [self._first[other] for other in self.holders[weight].weights if other.shape]

    def _rivals(self, option: Arrangement) -> list[Parameter]:
        """Those that have already taken the same numbers."""
        claims = ((part, claim) for part in option.parts for claim in self._claims[part.weight])
        return [holder for part, (holder, taken) in claims if part.overlaps(taken)]

    def _covered(self, weight: Weight) -> float:
        return sum(part.share for _, part in self._claims[weight])

    def _examine(self, each: Parameter, gradients: Mapping[Weight, Array]) -> None:
        def is_used(parameter: Parameter) -> bool:
            return bool(gradients[parameter.weight].any())

        source, cell = each.source, each.owners[0]
        if any(weight.name in self._excused for weight in (each.weight, *each.origins)):
            return
        if not source:
            self.unpaired.append(each)
            return
        if not any(map(self.reference.is_trainable, each.origins)):
            if is_used(each):
                self.misfits.append(Misfit("trainable", cell, each, each.origins[0]))
            return
        rivals = self._rivals(source)
        copies = [other for other in self.trainable if other in rivals] if rivals[1:] else [each]
        copies = list(filter(is_used, copies)) or copies[:1] if copies[1:] else copies
        if copies == [each]:
            terms = None if self._links[each.weight].is_matrix else partial(self._terms, each)
            each.due = Due(self.flows, lambda flows: source.make(flows.of_parameter), terms)
        elif each in copies[1:]:
            self.misfits.append(Misfit("untied", cell, each, each.origins[0], copies[0]))

    def _find_untrained(self) -> None:
        """The reference's parameters that get a gradient, and that the port does not train."""

        def lacking() -> list[Weight]:
            weights = dict.fromkeys(self._first[weight] for weight in self.flows.parameters)
            return [
                w for w in weights if self._covered(w) < _COVERED and w.name not in self._excused
            ]

        wanted = set(lacking())
        fixed = [each for each in self._all if not each.weight.required] if wanted else []
        for is_near in (True, False):
            for each in (each for each in fixed if not each.source):
                pools = [self._near(each)] if is_near else self._wider(each)
                pools = ([weight for weight in pool if weight in wanted] for pool in pools)
                if any(self._choose(each, pool, None, only_free=True) for pool in pools):
                    wanted.intersection_update(lacking())
                    if each.weight.name not in self._excused:
                        self.misfits.append(Misfit("frozen", each.owners[0], each, each.origins[0]))
        for weight in lacking():
            self._place_lacking(weight)
        for each in self.unpaired:
            if not self._links.linked(each.weight) and self._links[each.weight].constant is None:
                self.misfits.append(Misfit("trainable", each.owners[0], each, None))

    def _place_lacking(self, weight: Weight) -> None:
        mark = self._links[weight]
        cells = [
            node
            for node, frames in self.frames.items()
            if any(weight in c.weights for f in frames if f.anchor for c in f.anchor.calls)
        ]
        for each in self.trainable:
            if weight in each.near and self._links[each.weight].digest == mark.digest:
                each.due = None
                cell = next((node for node in cells if node in each.owners), each.owners[-1])
                self.misfits.append(Misfit("tied", cell, each, weight))
                return
        if not any(self._links[each.weight].constant == mark.constant for each in self.unpaired):
            self.misfits.append(Misfit("frozen", [*cells, self._bench.port.root][0], None, weight))

    def _terms(self, parameter: Parameter) -> float:
        """A bias's gradient is the sum, over all positions, of its module's."""
        squares, size = 0.0, sum(weight.size for weight in parameter.origins)
        for weight in parameter.origins:
            node: Node | None = self.holders[weight]
            while node and not self._bench.anchors.calls_of.get(node):
                node = node.parent
            for call in self._bench.anchors.calls_of[node] if node else ():
                terms = [((call.index, "output", slot), False) for slot in call.outputs]
                shares = self.flows.shares_of(terms)  # type: ignore[arg-type]
                squares += sum(float(np.square(share).sum()) for share in shares)
        return math.sqrt(squares / size) if math.isfinite(squares) else 0.0
