"""Trace a fault that shows only with the cache to the cell whose code is wrong."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from parity.capture.masks import is_mask
from parity.errors import ModelError
from parity.frameworks.adapter import Arguments
from parity.frameworks.listening import Gate, Listening
from parity.generation.expectations import Expectations
from parity.generation.names import Parameters
from parity.generation.schedules import Schedule
from parity.generation.stepping import Runner, Stepper
from parity.judging.culprits import Finding, finding_of
from parity.judging.limits import LimitTable
from parity.records import Array, Node
from parity.runs.tape import Difference, Follower, Take, against, gates_of, play, record_tape

if TYPE_CHECKING:
    from parity.frameworks.mindspore_side import MindSporeAdapter

_MOST_TRIALS = 24
_SLIGHT = 1e-2

_Place = tuple[Take, Gate]
_Amendments = Mapping[Take, Arguments]


class Tracer:
    """The last step of the last schedule is the first that is wrong."""

    def __init__(
        self,
        port: MindSporeAdapter,
        stepper: Stepper,
        history: Sequence[Schedule],
        limits: LimitTable,
    ) -> None:
        self._port, self._stepper, self._history, self._limits = port, stepper, history, limits
        self._whole = history[-1].whole
        self._start = [0, *history[-1].ends][-2]
        self._expected = Expectations(self._whole, self._start)
        self._hidden = self._expected.hidden
        self._twins: dict[Take, Take] = {}
        self._harmless: set[_Place] = set()

    def cached(self, advice: str) -> list[tuple[Node, Finding]]:
        *earlier, step = tapes(self._port, partial(self._replay, last=2))
        self._prepare(step, earlier[0] if earlier else None)
        return [found for group in self._harmful() for found in self._blame(group, advice)]

    def slight(self, step: Take, advice: str) -> list[tuple[Node, Finding]]:
        """For the tape of a step whose logits agree: what is wrong inside it all the same.

        Only the new token's own tensors count, and one that differs grossly is in another form.
        """
        found = {take: take.arrays for take in step.walk()}
        self._prepare(step, None)
        for take, twin in self._twins.items():
            take.arrays = {
                gate: due
                for gate, due in take.arrays.items()
                if due.shape == found[take][gate].shape
                and due.size < twin.arrays[gate].size
                and against(found[take][gate], due, self._hidden).error < _SLIGHT
            }
        follower = Follower(step, self._hidden, self._limits.own)
        for call in step.children:
            play(call, found, follower)
        sudden = [difference for difference in follower.differences if difference.is_sudden]
        return [(d.supplier.node, finding_of(d, "cache", advice)) for d in sudden[:1]]

    def _prepare(self, step: Take, earlier: Take | None) -> None:
        with self._stepper.kept():
            (full,) = tapes(self._port, self._stepper.start(self._whole, cached=False).scores)
        self._script, self._twins = step, self._expected.impose(step, full, earlier)

    def compiled(self, advice: str) -> list[tuple[Node, Finding]]:
        """Here the uncompiled step is the one that is known to be right."""
        from parity.frameworks.compiling import uncompiled
        from parity.frameworks.taps import tapping

        with uncompiled():
            (tape,) = tapes(self._port, self._replay)
        follower = Follower(tape, self._hidden, self._limits.own)

        def tapped(work: Callable[[], Any]) -> Any:
            with tapping(self._port, gates_of(tape), True, "interpreter") as run:
                return run(work, follower)

        self._replay(tapped)
        return [
            (d.supplier.node, finding_of(d, "compilation", advice)) for d in follower.differences
        ]

    def _replay(self, run: Runner, last: int = 1) -> None:
        with self._stepper.kept():
            for schedule in self._history:
                runs = [run] * last if schedule is self._history[-1] else []
                list(schedule.cached(self._stepper, runs))

    def _follow(
        self, spared: Collection[_Place] = (), amendments: _Amendments | None = None
    ) -> list[Difference]:
        # The cache holds the rounding of earlier steps, so no error here is a cell's own alone.
        follower = _Sparing(self._script, self._hidden, self._limits.accumulated)
        follower.spared = {*spared, *self._harmless}
        gates = gates_of(self._script)
        observer = _Amending(self._port, follower, gates, amendments or {})
        self._replay(lambda work: self._port.perform(work, observer))
        return follower.differences

    def _harmful(self) -> list[list[Difference]]:
        """A step may hold a tensor in another form than a full pass does, and do no harm."""
        differences, tried = self._follow(), set[tuple[str, Gate]]()
        while len(tried) < _MOST_TRIALS:
            groups = _grouped(differences)
            if not (kind := next((kind for kind in groups if kind not in tried), None)):
                break
            tried.add(kind)
            own = [d.take.arrays[d.gate] for d in groups[kind]]
            handed_on = {
                (take, gate)
                for take in self._script.walk()
                for gate, due in take.arrays.items()
                if any(np.array_equal(due, array) for array in own)
            }
            with suppress(ModelError):
                others = self._follow(spared=handed_on)
                is_news = _places(others) - _places(differences)
                if not (is_news or any(map(self._is_scores, handed_on))):
                    differences, self._harmless = others, self._harmless | handed_on
        return list(_grouped(differences).values())

    def _is_scores(self, place: _Place) -> bool:
        """The scores are the first result of the step's last call."""
        take, gate = place
        results = (g for g, a in take.arrays.items() if g[0] == "output" and a.ndim > 1)
        return take is self._script.children[-1] and gate == next(results, None)

    def _blame(self, group: list[Difference], advice: str) -> list[tuple[Node, Finding]]:
        """A cell that is right once it is given an offset or a mask was let down by its caller."""
        for key in self._suspect_arguments(group[0].supplier):
            amendments = {d.supplier: {key: self._right_argument(d.supplier, key)} for d in group}
            try:
                left = _places(self._follow(amendments=amendments))
            except ModelError:
                continue
            if left.isdisjoint(_places(group)):
                return [self._let_down(difference, key, advice) for difference in group]
        return [_of_user(difference, advice) for difference in group]

    def _suspect_arguments(self, take: Take) -> list[Any]:
        if take.parent in (self._script, None):
            return []
        keys = [key for key, number in take.numbers.items() if number != self._start]
        if self._start not in take.numbers.values() and (name := self._parameters(take)["offset"]):
            keys += [name] * (name not in map(self._parameters(take).name_of, keys))
        return keys + self._lost_masks(take)

    def _lost_masks(self, take: Take) -> list[Any]:
        twin = self._twins.get(take)
        had = twin.arrays.items() if twin else ()
        lost = [g for g, a in had if g[0] == "input" and len(g) == 2 and is_mask(a)]
        return [gate[1] for gate in lost if gate[1] not in take.given]

    def _right_argument(self, take: Take, key: Any) -> Any:
        if key not in self._lost_masks(take):
            return self._start
        mask = self._twins[take].arrays["input", key]
        is_square = mask.shape[-2:] == (self._whole.length,) * 2
        return self._port.from_numpy(mask[..., self._start :, :] if is_square else mask)

    def _let_down(self, difference: Difference, key: Any, advice: str) -> tuple[Node, Finding]:
        take = difference.supplier
        is_mask_lost, number = key in self._lost_masks(take), take.numbers.get(key)
        wrong = "no mask" if is_mask_lost else f"{'no offset' if number is None else number} "
        wrong += "" if is_mask_lost else f"where {self._start} tokens are cached"
        while (parent := take.parent) and parent.parent and parent.parent is not self._script:
            if is_mask_lost:
                is_passed_on = bool(self._lost_masks(parent))
            else:
                passes = number in parent.numbers.values() or self._parameters(parent)["offset"]
                is_passed_on = bool(passes) and self._start not in parent.numbers.values()
                is_passed_on &= number in (0, None) or number in parent.numbers.values()
            if not is_passed_on:
                break
            take = parent
        found = finding_of(difference, "cache", advice)
        sentence = f"It gives {take.node.path} {wrong}.\n{advice}"
        return (take.parent or take).node, replace(found, sentence=sentence, place=take.called_at)

    def _parameters(self, take: Take) -> Parameters:
        return Parameters(self._port.parts[take.node].construct)


def _of_user(difference: Difference, advice: str) -> tuple[Node, Finding]:
    """The framework's cells are right in a step as in a full pass, given the right state."""
    take, found = difference.supplier, finding_of(difference, "cache", advice)
    while take.node.builtin and take.parent and take.parent.parent:
        sentence = f"It gives {take.node.path} another state than that last returned.\n{advice}"
        take, found = take.parent, replace(found, sentence=sentence, place=take.called_at)
    return take.node, found


def _places(differences: list[Difference]) -> set[_Place]:
    return {(difference.take, difference.gate) for difference in differences}


def _grouped(differences: list[Difference]) -> dict[tuple[str, Gate], list[Difference]]:
    """The same tensor of every block is tried together."""
    groups = defaultdict(list)
    for difference in differences:
        groups[difference.take.node.pattern, difference.gate].append(difference)
    return groups


def tapes(port: MindSporeAdapter, make: Callable[[Runner], Any]) -> list[Take]:
    """The tape of each piece of work that ``make`` gives its runner."""
    taped = []

    def taping(work: Callable[[], Any]) -> Any:
        results = []
        taped.append(record_tape(port, lambda: results.append(work())))
        return results[0]

    make(taping)
    return taped


class _Sparing(Follower):
    spared: Collection[_Place] = ()

    def tensor(self, gate: Gate, array: Array) -> Array | None:
        if not self.call or (self.call, gate) in self.spared:
            return None
        super().tensor(gate, array)
        return self.call.arrays.get(gate)  # outside a graph, it may have another shape


class _Amending(Listening):
    def __init__(
        self,
        port: MindSporeAdapter,
        follower: Follower,
        gates: Mapping[Node, set[Gate]],
        amendments: _Amendments,
    ) -> None:
        super().__init__(port, follower, gates)
        self._port, self._follower, self._amendments = port, follower, amendments

    def enter(self, node: Node, arguments: Arguments) -> Arguments:
        arguments = super().enter(node, arguments)
        take = self._follower.call
        for key, value in self._amendments.get(take, {}).items() if take else ():
            name = Parameters(self._port.parts[node].construct).name_of(key)
            arguments[key if key in arguments else name] = value
        return arguments
