"""Run the reference along what the ranks computed.

At each joint its tensor is measured against the ranks', and then replaced with theirs. So no error
travels on, and the ranks run only once, which keeps their collective calls in step.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parity import trees
from parity.frameworks.adapter import Arguments
from parity.pairing.outputs import align
from parity.ranks.forms import Reading, read
from parity.ranks.joints import Holding, Joint, Pairing, Use
from parity.ranks.outlines import outline
from parity.ranks.subject import Subject
from parity.records import Array, Node
from parity.result import Bound, Measurement
from parity.runs.trace import Side

Treatment = Callable[[Reading], Array] | None
"""What goes on from a joint in place of the ranks' tensor. None leaves the joint out."""


@dataclass(frozen=True)
class Sight:
    joint: Joint
    rank: int
    kind: str
    found: Measurement
    limit: Bound
    reading: Reading | None
    """Kept where it fails."""

    @property
    def fails(self) -> bool:
        return not self.limit.admits(self.found)

    @property
    def holding(self) -> Holding:
        return self.joint.holdings[self.rank]


@dataclass
class Course:
    """One pass of the reference."""

    sights: dict[Joint, Sight] = field(default_factory=dict)
    mismatches: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def failures(self) -> list[Joint]:
        return [joint for joint, sight in self.sights.items() if sight.fails]


class Follower:
    """From one rank's point of view."""

    def __init__(self, subject: Subject, pairing: Pairing, rank: int) -> None:
        self.rank, self.pairing = rank, pairing
        self._subject, self._reference = subject, subject.reference
        self._padding = subject.padding_of(subject.feed)
        self._limits = [subject.limits_on(tape) for tape in pairing.tapes]
        self._uses = {(use.node, use.number): use for use in pairing.uses}
        self._finals: dict[str, Joint] = {}

    def run(self, plan: Mapping[Joint, Treatment], replacing: bool = True) -> Course:
        self._plan, self._replacing, self._course = plan, replacing, Course()
        self._numbers = Counter[Node]()
        self._open: list[Use | None] = []
        with np.errstate(all="ignore"):
            result = self._reference.run(self._subject.feed.for_model(self._reference), self)
            self._finish(outline(result, self._reference, self._padding))
        return self._course

    def enter(self, node: Node, arguments: Arguments) -> Arguments:
        self._open.append(self._uses.get((node, self._numbers[node])))
        self._numbers[node] += 1
        return dict(self._pass(self._open[-1], "input", arguments))

    def leave(self, node: Node, result: Any) -> Any:
        return self._pass(self._open.pop(), "output", result)

    def abandon(self) -> None:
        self._open.pop()

    def _pass(self, use: Use | None, side: Side, tree: Any) -> Any:
        from parity.frameworks.ranks_torch import substitute

        reference = self._reference
        joints = [joint for joint in self.pairing.joints[use] if joint.side == side] if use else []
        tensors = trees.leaves(tree, reference.tensor_type) if joints else []
        slot, tensor = next((leaf for leaf in tensors if leaf[1].is_floating_point()), ((), None))
        if tensor is None or not tensor.numel():
            return tree
        whole = before = reference.to_numpy(tensor).copy()
        for joint in joints:
            treatment = self._plan.get(joint, Reading.assembled)
            if treatment and (reading := self._see(joint, whole)) and self._replacing:
                new = treatment(reading)
                whole = new if reading.hidden is None else np.where(reading.hidden, whole, new)
        if whole is before:
            return tree
        # The caller may go on to use an input as its residual.
        new = substitute(reference, tensor, whole, shared=side == "input")
        return trees.rebuild(tree, lambda at, leaf: new if at == slot else leaf)

    def _see(self, joint: Joint, whole: Array) -> Reading | None:
        rank = self.rank if self.rank in joint.arrays else min(joint.arrays)
        node = joint.holdings[rank].take.node
        limit = self._limits[rank].accumulated(node)
        hidden = self._padding.hidden(whole.shape, whole.dtype.kind == "f")
        if not (outcome := read(joint, rank, whole, hidden, limit)):
            return None
        reading, found = outcome
        kept = None if limit.admits(found) or not self._replacing else reading
        self._course.sights[joint] = Sight(joint, rank, reading.form.kind, found, limit, kept)
        return reading

    def _finish(self, result: Any) -> None:
        tapes, course = self.pairing.tapes, self._course
        ranks = [len(tapes) - 1] if self.pairing.staged else range(len(tapes))
        alignments = {rank: align(result, tapes[rank].result, np.ndarray) for rank in ranks}
        own = alignments.get(self.rank) or alignments[ranks[0]]
        course.mismatches, course.notes = dict(own.mismatches), own.notes
        for pair in own.pairs:
            arrays = {
                rank: other.tensor
                for rank, alignment in alignments.items()
                for other in alignment.pairs
                if other.name == pair.name
            }
            holdings = {
                rank: Holding(rank, tapes[rank].top.children[0], [], self.pairing.last_strays[rank])
                for rank in arrays
            }
            joint = Joint(None, "output", holdings, arrays, pair.name)
            joint = self._finals.setdefault(pair.name, joint)
            is_due = pair.value.size and not self._subject.excuses("outputs", pair.name)
            if is_due and (reading := self._see(joint, pair.value.load())):
                course.mismatches.pop(pair.name, None)
                if reading.form.kind == "part":
                    course.notes.append(f"Output {pair.name!r} is left in parts, one on each rank.")
