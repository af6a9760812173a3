"""Trace each joint that fails on a rank to a cell, and name the cause by reproducing it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise, takewhile

import numpy as np

from parity.ranks import holdings, mistakes
from parity.ranks.following import Follower, Sight, Treatment
from parity.ranks.forms import Reading
from parity.ranks.holdings import Flaw
from parity.ranks.joints import Joint, Use, is_matrix
from parity.ranks.verdict import Cause, Charge, common_ancestor, lineage
from parity.records import Array, Node
from parity.runs.tape import Take
from parity.wording import some

_NEAR = 3
_NON_FINITE = Cause("non-finite", "It gives NaN or infinity where the reference does not.")
_OTHER_LAYERS = Cause(
    "wrong-shard",
    "This stage holds the weights of layers that belong elsewhere, in place of its own.",
    "Add the number of the stage's first layer to its layers' numbers when you load them.",
    True,
)
_REPEATED = Cause(
    "repeated-layer",
    "It runs a layer that has already run.",
    "Give each layer to one stage only.",
    True,
)
_MISSING = Cause(
    "missing-layer",
    "Layers that the reference runs before this point run on no rank.",
    "Let each stage begin where the one before it ends, and the last one end the model.",
)


Plan = dict[Joint, Treatment]


@dataclass(frozen=True)
class Theory:
    """The failure would go if these joints were treated so."""

    plan: Plan
    culprit: tuple[Node, int, Cause]


class Blame:
    def __init__(self, follower: Follower, left_out: list[Joint], flaws: list[Flaw]) -> None:
        """``flaws``: what is already known of the weights."""
        self._follower, self._pairing, self._flaws = follower, follower.pairing, flaws
        self._ranks = len(follower.pairing.tapes)
        self._plan: Plan = dict.fromkeys(left_out)
        self.course = follower.run(self._plan)
        self._charged: dict[Joint, Charge] = {}
        self._settled: set[Joint] = set()
        while waiting := [joint for joint in self.course.failures if joint not in self._settled]:
            self._settle([joint for joint in waiting if joint.label == waiting[0].label])
            if any(charge.cause is _NON_FINITE for charge in self._charged.values()):
                break  # it spoils all that follows

    @property
    def charges(self) -> list[Charge]:
        """Just before a known fault, a layer's other boundary cannot be told from a second one."""
        charges = dict(self._charged)
        for joint, after in pairwise(self.course.sights):
            names = [charges[j].cause.name for j in (joint, after) if j in charges]
            if joint.side == "output" and names[1:] and names[0] == "unknown" != names[1]:
                del charges[joint]
        return list(charges.values())

    def _settle(self, group: list[Joint]) -> None:
        """The same joint of several blocks is tried in one pass."""
        self._settled.update(group)
        if self._cured({joint: self._elsewhere(joint) for joint in group}):
            # The same code draws the same boundary in the blocks where a fault hides that.
            self._plan |= dict.fromkeys(joint for joint in group if joint.use)
            self.course = self._follower.run(self._plan)
            return
        sights = {joint: self.course.sights[joint] for joint in group}
        theories = {}
        for joint, sight in sights.items():
            if charge := self._evident(sight):
                self._charged[joint] = charge
            else:
                theories[joint] = iter(list(self._theories(sight)))
        while theories:
            tried = {j: t for j, more in theories.items() if (t := next(more, None)) is not None}
            for joint in [joint for joint in theories if joint not in tried]:
                self._charged[joint] = self._by_numbers(sights[joint])
            for joint in self._cured({joint: theory.plan for joint, theory in tried.items()}):
                self._charged[joint] = self._charge(sights[joint], *tried.pop(joint).culprit)
            theories = {joint: theories[joint] for joint in tried}

    def _elsewhere(self, joint: Joint) -> Plan:
        """Leave it out, with the failures right after it: a layer's boundary may lie elsewhere."""
        sights = list(self.course.sights.values())
        later = sights[list(self.course.sights).index(joint) :]
        return {sight.joint: None for sight in takewhile(lambda s: s.fails and s.joint.use, later)}

    def _cured(self, plans: dict[Joint, Plan]) -> list[Joint]:
        """Those whose failure goes, with no new one in its wake. Their plans are kept."""
        if not any(plans.values()):
            return []
        trial = self._follower.run(self._plan | _joined(plans.values()))
        failures, known = set(trial.failures), set(self.course.failures)
        cured: list[Joint] = []
        latest = None
        for joint in self.course.sights:
            if joint in plans:
                cured, latest = cured + [joint] * (joint not in failures), joint
            elif joint in failures - known and latest in cured:
                cured.pop()
        if cured:
            self._plan |= _joined(plans[joint] for joint in cured)
            self.course = trial if len(cured) == len(plans) else self._follower.run(self._plan)
        return cured

    def _theories(self, sight: Sight) -> Iterator[Theory]:
        sights = list(self.course.sights.values())
        at = list(self.course.sights).index(sight.joint)
        if self._pairing.staged:
            return
        earlier = [s for s in reversed(sights[:at]) if s.joint.is_sharded]
        outputs = [s for s in earlier if s.joint.side == "output"][:_NEAR]
        is_entry = sight.joint.side == "input" or not sight.joint.use
        for source in outputs if is_entry else ():
            yield from self._of_output(source, source is outputs[0])
        if not is_entry and earlier and earlier[0].joint.use is sight.joint.use:
            culprit = (_written(sight.holding.take.node), sight.rank, mistakes.MISSING_ALL_REDUCE)
            yield Theory({earlier[0].joint: mistakes.own_channels}, culprit)

    def _of_output(self, source: Sight, is_last: bool) -> Iterator[Theory]:
        """What may have become of a sharded layer's output on its way."""
        joint, node, rank = source.joint, source.holding.take.node, source.rank
        caller = _written(node.parent or node)
        if source.kind == "sum":
            reducer = caller if self._leaves_sum_open(source) else _written(node)
            yield Theory({joint: mistakes.own_term}, (reducer, rank, mistakes.MISSING_ALL_REDUCE))
        if source.kind == "part":
            for treatment in mistakes.as_fused() if is_last else ():
                yield Theory({joint: treatment}, (node, rank, mistakes.FUSED_SHARD))
        elif source.kind == "sum" or is_last:
            for mistake in mistakes.OF_SUMS:
                is_own = source.kind == "sum" and mistake.cause is mistakes.REPEATED_BIAS
                culprit = (_written(node) if is_own else caller, rank, mistake.cause)
                yield Theory({joint: partial(_made, mistake, self._ranks)}, culprit)

    def _leaves_sum_open(self, source: Sight) -> bool:
        """Whether another cell of its class gives terms too, which its caller adds up."""
        sights = list(self.course.sights.values())
        kind = source.holding.take.node.kind.__name__
        return any(
            one.kind == "sum"
            and one.holding.take.node.kind.__name__ == kind
            and after.joint.side == "input"
            and not after.fails
            and after.joint not in self._settled
            for one, after in pairwise(sights)
        )

    def _evident(self, sight: Sight) -> Charge | None:
        """The causes that take no further pass."""
        if charge := self._of_layers(sight):
            return charge
        region = self._region(sight.joint)
        cells = {h.take.node.path for joint in region for h in joint.holdings.values()}
        flaws = [flaw for flaw in self._flaws if flaw[0].path in cells]
        if flaw := next(filter(None, chain(flaws, map(holdings.other_bias, region))), None):
            return self._charge(sight, *flaw)
        if sight.found.non_finite:
            return self._charge(sight, *self._maker(sight), _NON_FINITE)
        return None

    def _reproduced(self, sight: Sight, reading: Reading) -> Cause | None:
        def is_made(whole: Array, found: Array | None = None) -> bool:
            return sight.limit.admits(reading.against(whole.astype(np.float32), found))

        right, ranks, form = reading.whole, self._ranks, reading.form
        for mistake in mistakes.OF_SUMS:
            if is_made(mistake.make(right, reading, ranks)):
                return mistake.cause
        if form.kind == "part" and sight.joint.side == "output" and is_made(right / ranks**0.5):
            return mistakes.SUMMED_STATISTIC
        if form.kind != "whole":
            return None
        if len(form.arrays) > 1 and is_made(right, np.sum(list(form.arrays.values()), 0)):
            return mistakes.MISSING_ALL_REDUCE
        for residual in self._residuals(sight, right.shape):
            if is_made(right + (ranks - 1) * residual):
                return mistakes.REPEATED_RESIDUAL
        found, due = (np.sort(array, None) for array in (reading.found, right))
        if np.abs(found - due).max() <= sight.limit.value * np.abs(due).max():
            return mistakes.GATHER_ORDER
        return None

    def _residuals(self, sight: Sight, shape: tuple[int, ...]) -> list[Array]:
        joints = list(self.course.sights)
        earlier = (j.arrays.get(sight.rank) for j in reversed(joints[: joints.index(sight.joint)]))
        alike = {id(a): a for a in earlier if a is not None and a.shape == shape}
        return list(alike.values())[: 2 * _NEAR]

    def _of_layers(self, sight: Sight) -> Charge | None:
        """Layers just before it that only one side ran."""
        if sight.joint.use and sight.joint.side == "output":
            return None
        strays, gap = sight.holding.strays, self._gap(sight.joint)
        for flaw in self._flaws:
            if any(take.node is flaw[0] for take in strays):
                return self._charge(sight, *flaw)
        lacking = f"No rank runs {some(use.node.path for use in gap)}." if gap else ""
        repeated = [take.node for take in strays if self._pairing.telling(take.node)]
        if repeated:
            sources = {p.source.name: None for n in repeated for p in self._pairing.telling(n)}
            detail = f"It holds {some(sources, 2)}. {lacking}".strip()
            cause = _OTHER_LAYERS if gap else _REPEATED
            return self._charge(sight, common_ancestor(repeated), sight.rank, cause, detail)
        if strays:
            node = strays[0].node
            return self._charge(sight, node, sight.rank, holdings.NOT_LOADED, lacking)
        if gap and not any(map(self._is_used_in_code, gap)):
            take = sight.holding.take
            entered = [t for t in _callers(take) if t.parent and not self._ran_before(t, take)]
            outer = (entered[-1].parent or take) if entered else take
            return self._charge(sight, _written(outer.node), sight.rank, _MISSING, lacking)
        return None

    def _ran_before(self, outer: Take, inner: Take) -> bool:
        """Whether the outer call ran a cell with weights before the inner one."""
        takes = list(outer.walk())
        return any(t.node.weights and not t.children for t in takes[1 : takes.index(inner)])

    def _gap(self, joint: Joint) -> list[Use]:
        uses = self._pairing.uses
        gap: list[Use] = []
        for use in reversed(uses[: uses.index(joint.use)] if joint.use else uses):
            if use.holdings:
                break
            marks = map(self._pairing.index.marks.__getitem__, use.weights)
            gap = [use] * any(mark.constant is None for mark in marks) + gap
        return gap

    def _is_used_in_code(self, use: Use) -> bool:
        """A cell that ran may have applied its weights without calling the cell that has them."""
        marks = self._pairing.index.marks
        digests = {marks[weight].digest for weight in use.weights}
        return any(
            marks[piece.source].digest in digests
            for tape in self._pairing.tapes[-1 if self._pairing.staged else 0 :]
            for take in tape.top.walk()
            for weight in take.node.weights
            for piece in self._pairing.pieces.get(weight, ())
        )

    def _region(self, joint: Joint) -> list[Joint]:
        """The layers that work on parts up to this joint, since the last norm or all-reduce."""
        sights = self.course.sights
        joints = list(sights)
        region = [joint] if joint.use else []
        for earlier in reversed(joints[: joints.index(joint)]):
            if not earlier.use:
                continue
            is_closed = earlier.side == "output" and sights[earlier].kind != "part"
            if is_closed and (earlier.is_sharded or not any(map(is_matrix, earlier.use.weights))):
                break
            region.insert(0, earlier)
        return region

    def _by_numbers(self, sight: Sight) -> Charge:
        assert sight.reading
        cause = None if self._pairing.staged else self._reproduced(sight, sight.reading)
        flaw = holdings.out_of_place(self._region(sight.joint), self._ranks)
        if flaw and cause in (None, mistakes.GATHER_ORDER):
            return self._charge(sight, *flaw)
        if cause:
            node, rank = self._maker(sight)
            return self._charge(sight, _written(node), rank, cause)
        joint, found = sight.joint, sight.found
        subject = f"Output {joint.name!r}"
        if joint.use:
            subject = f"The {joint.side} of {sight.holding.take.node.path or 'the top level'}"
            subject += ", added up over the ranks," * (sight.kind == "sum")
        evidence = (
            f"{subject} is off by up to {found.max_abs:.1e}, at {list(found.max_abs_at)}, where "
            f"the reference's values reach {found.scale:.3g}."
        )
        shards = f"That cell has {sight.holding.pieces[0]}. " if sight.holding.is_shard else ""
        advice = "If the fault is there on one process too, compare() may name its cause."
        return self._charge(sight, *self._maker(sight), Cause("unknown", evidence), shards + advice)

    def _maker(self, sight: Sight) -> tuple[Node, int]:
        """The cell whose code made the tensor, and its rank."""
        joint, rank, take = sight.joint, sight.rank, sight.holding.take
        if joint.use and joint.side == "output":
            return take.node, rank
        right = [s.joint.arrays.get(rank) for s in self.course.sights.values() if not s.fails]
        array = joint.arrays[rank]
        if any(array is other for other in right):  # a right tensor, given to the wrong cell
            return (take.parent or take).node, rank
        for rank in range(sight.rank, -1, -1) if self._pairing.staged else [sight.rank]:
            top = self._pairing.tapes[rank].top
            maker = _first_to_show(top, partial(np.array_equal, array, equal_nan=True)) or take
            if maker is not top:
                break
        inputs = [a for gate, a in maker.arrays.items() if gate[0] == "input"]
        is_fed_right = any(given is other for given in inputs[:1] for other in right)
        if not maker.children and not is_fed_right and not maker.node.weights:
            maker = maker.parent or maker
        return maker.node, rank

    def _charge(
        self, sight: Sight, node: Node, rank: int, cause: Cause, detail: str = ""
    ) -> Charge:
        path = self._counterpart(node)
        return Charge(node, rank, cause, sight.limit, sight.found, path, detail)

    def _counterpart(self, node: Node) -> str | None:
        modules = [
            use.node
            for use in self._pairing.uses
            if any(node in lineage(holding.take.node) for holding in use.holdings)
        ]
        return common_ancestor(modules).path if modules else None


def _joined(plans: Iterable[Plan]) -> Plan:
    return {joint: treatment for plan in plans for joint, treatment in plan.items()}


def _made(mistake: mistakes.Mistake, ranks: int, reading: Reading) -> Array:
    return mistake.make(reading.assembled(), reading, ranks)


def _written(node: Node) -> Node:
    """The nearest cell whose code is the user's. MindSpore's own layers call no collective."""
    return next((outer for outer in lineage(node) if not outer.builtin), node)


def _callers(take: Take) -> list[Take]:
    return [take, *_callers(take.parent)] if take.parent else [take]


def _first_to_show(take: Take, is_it: Callable[[Array], bool]) -> Take | None:
    """The call whose code first handed over such a tensor."""
    if any(is_it(array) for gate, array in take.arrays.items() if gate[0] == "input"):
        return take.parent
    for child in take.children:
        if maker := _first_to_show(child, is_it):
            return maker
    is_output = any(is_it(array) for gate, array in take.arrays.items() if gate[0] == "output")
    return take if is_output else None
