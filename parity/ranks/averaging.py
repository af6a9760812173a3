"""Compare one data-parallel step with the reference's.

A parameter's own error is that of the gradient which a rank applied, against the mean of the
ranks' own. Its accumulated error is against the reference's mean over the same parts of the batch.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

import parity
from parity.capture.inputs import Feed
from parity.gradients.objective import Objective
from parity.gradients.tolerance import Tolerance
from parity.judging.measure import measure
from parity.judging.source import Place
from parity.pairing.outputs import align
from parity.ranks import reductions
from parity.ranks.batches import WRONG_PART, misled_rank, parts_of
from parity.ranks.cluster import Cluster
from parity.ranks.declaration import DataParallel
from parity.ranks.outlines import outline, value_of
from parity.ranks.reports import Portion, Stepped
from parity.ranks.subject import Subject
from parity.ranks.verdict import Cause, Charge, culprits_of, environment_of, lineage
from parity.records import Array, Node
from parity.result import Bound, Layer, Measurement, Output, ParameterGradient, Problem, Result
from parity.wording import some

RATE = 1024.0
"""So large that an updated weight gives back its gradient to the last digits."""
_ROUNDING = 4 * float(np.finfo(np.float32).eps)
_VANISHING, _NEGLIGIBLE = 1e-5, 1e-7
"""A gradient this much smaller than its cell's largest, or the model's, is zero in theory."""
_OF_RANK = Cause(
    "unknown",
    "On this rank its gradient is not what the same part of the batch gives on one process.",
    "Look for code that depends on the rank, or that calls a collective.",
)


@dataclass(frozen=True)
class _Verdict:
    """On one parameter, on one rank."""

    name: str
    rank: int
    own: Measurement
    cause: Cause | None
    accumulated: Measurement | None
    drifts: bool
    is_zero: bool


def compare_step(name: str, subject: Subject, way: DataParallel, cluster: Cluster) -> Result:
    from parity.frameworks.mindspore_side import MindSporeAdapter
    from parity.frameworks.ranks_mindspore import train_step
    from parity.frameworks.ranks_torch import gradients

    theirs, ours = subject.reference, MindSporeAdapter(subject.cell)
    parts, is_shared = parts_of(subject, way, cluster.ranks)
    portions, mismatches = [], {}
    due: dict[str, Any] = {}
    for rank, part in enumerate(parts):
        expected = outline(theirs.run(part.for_model(theirs)), theirs, subject.padding_of(part))
        portions.append(Portion(part.arrays(), expected, 1.0 + rank * is_shared))
        objective, result = Objective(way.loss, theirs, ours), ours.run(part.for_model(ours))
        objective.of_port(expected, result)  # it settles which outputs count
        mismatches.update(align(expected, result, ours.tensor_type).mismatches)
        share = np.float32(portions[-1].weight / len(parts))
        for key, found in gradients(theirs, part.for_model(theirs), objective.of_reference).items():
            due[key] = due.get(key, 0) + share * found
    assert subject.build
    steps = cluster.run(partial(train_step, subject.blueprint(subject.build), way, portions, RATE))
    return _Judge(subject, way, parts, portions, steps, due).result(name, mismatches)


class _Judge:
    def __init__(
        self,
        subject: Subject,
        way: DataParallel,
        parts: list[Feed],
        portions: list[Portion],
        steps: Sequence[Stepped],
        due: dict[str, Array],
    ) -> None:
        self._subject, self._way, self._parts = subject, way, parts
        self._portions, self._steps = portions, steps
        first = steps[0]
        self._limits = subject.limits_on(first)
        self._drift = Tolerance(self._limits, accumulated=True).limit
        owners = {weight.name: node for node in first.root.walk() for weight in node.weights}
        self._owners = {name: owners.get(name, first.root) for name in first.local}
        self._sources = {
            name: source
            for name, source in subject.find_mapping().for_port(first.local).items()
            if source.names
        }
        self._means = {name: _mean([step.local[name] for step in steps]) for name in first.local}
        self._due = {name: source.make(due.__getitem__) for name, source in self._sources.items()}
        peaks = {name: _peak(self._due.get(name, mean)) for name, mean in self._means.items()}
        self._noise = {name: _NEGLIGIBLE * max(peaks.values()) for name in peaks}
        for name, node in self._owners.items():
            beside = max((peaks.get(weight.name, 0.0) for weight in node.weights), default=0.0)
            self._noise[name] = max(self._noise[name], _VANISHING * beside)
        self._zeros = {name for name, peak in peaks.items() if peak <= self._noise[name]}

    def _verdicts(self) -> Iterator[_Verdict]:
        for name, node in self._owners.items():
            own = [step.local[name] for step in self._steps]
            for rank, step in enumerate(self._steps):
                before = step.before[name]
                applied = ((before.astype(float) - step.after[name]) / RATE).astype(np.float32)
                slack = _ROUNDING * (_peak(before) / RATE + max(map(_peak, own)))
                slack += self._noise[name] * (name in self._zeros)
                agrees = partial(_agrees, limit=self._limits.own(node), slack=slack)
                found, cause = _against(applied, self._means[name]), None
                if not agrees(found):
                    known = reductions.mistakes(applied, own, rank, self._means, name)
                    made = (cause for cause, array in known if agrees(_against(applied, array)))
                    cause = next(made, reductions.UNKNOWN)
                grown = _against(applied, self._due[name]) if name in self._due else None
                drifts = bool(grown and not _agrees(grown, self._drift(node, grown), slack))
                yield _Verdict(name, rank, found, cause, grown, drifts, name in self._zeros)

    def result(self, name: str, mismatches: dict[str, str]) -> Result:
        subject, steps = self._subject, self._steps
        with np.errstate(all="ignore"):
            verdicts = list(self._verdicts())
        charges = list(self._charges(verdicts))
        if self._way.split and (rank := misled_rank(subject.feed, self._parts)) is not None:
            limit, place = self._limits.own(), _written_at(self._way.split)
            charges.insert(0, Charge(steps[0].root, rank, WRONG_PART, limit, place=place))
        problems = subject.problems_of(mismatches)
        if len(self._zeros) == len(self._owners) or not self._due:
            problems.append(Problem("empty", "No gradient could be compared. Check the loss."))
        notes, inherited = [], []
        if drifting := [v for v in verdicts if v.drifts and not v.cause]:
            charges += (odd := list(self._unlike_one_process()))
            alone = None if odd else self._on_one_process()
            inherited = alone.culprits if alone is not None else []
            problems += alone.problems if alone is not None else []
            if alone is not None:
                verdict = (
                    "On one process compare_gradients finds no fault behind that."
                    if alone.passed
                    else "The fault is there on one process too."
                )
                worst = max(v.accumulated.error for v in drifting if v.accumulated)
                notes.append(
                    f"The ranks average {some({v.name: None for v in drifting}, 2)} rightly, but "
                    f"are up to {worst:.1e} from the reference. {verdict}"
                )
        culprits = culprits_of(charges, steps)
        return Result(
            name,
            environment_of(subject.reference, steps),
            culprits + [c for c in inherited if all(c.path != own.path for own in culprits)],
            list(self._layers(verdicts)),
            list(self._updates()),
            [],
            problems,
            notes,
            gradients=list(self._gradients(verdicts)),
        )

    def _charges(self, verdicts: list[_Verdict]) -> Iterator[Charge]:
        """Against the outermost cell all of whose parameters have that fault on that rank."""
        telling = [v for v in verdicts if v.cause or not v.is_zero]
        causes: dict[tuple[Node, int], set[Cause | None]] = {}
        for verdict in telling:
            for node in lineage(self._owners[verdict.name]):
                causes.setdefault((node, verdict.rank), set()).add(verdict.cause)
        for verdict in sorted(telling, key=lambda verdict: -verdict.own.error):
            if cause := verdict.cause:
                owner = self._owners[verdict.name]
                whole = [node for node in lineage(owner) if causes[node, verdict.rank] == {cause}]
                node = whole[-1] if whole else owner
                path = None if node is not owner else self._counterparts(verdict.name)[0] or None
                detail = f"See {verdict.name}." if node is owner else "All its weights have this."
                limit = self._limits.own(owner)
                place = _written_at(self._way.step or self._way.reducer)
                yield Charge(node, verdict.rank, cause, limit, verdict.own, path, detail, place)

    def _unlike_one_process(self) -> Iterator[Charge]:
        from parity.frameworks.ranks_mindspore import gradients_alone

        for rank, step in enumerate(self._steps):
            alone = gradients_alone(self._subject.cell, self._way, self._portions[rank])
            for name in reversed(alone):  # the backward pass begins at the end
                found, node = _against(step.local[name], alone[name]), self._owners[name]
                if not _agrees(found, limit := self._limits.own(node), self._noise[name]):
                    yield Charge(node, rank, _OF_RANK, limit, found, detail=f"See {name}.")
                    break

    def _on_one_process(self) -> Result:
        subject = self._subject
        return parity.compare_gradients(
            subject.reference.model,
            subject.cell,
            cast(Any, self._parts[0] if self._way.split else subject.feed),
            loss=self._way.loss,
            limits=list(subject.limits),
            excuse=subject.excuse,
        )

    def _counterparts(self, name: str) -> tuple[str, ...]:
        names = self._sources[name].names if name in self._sources else ("",)
        return tuple(dict.fromkeys(name.rpartition(".")[0] for name in names))

    def _layers(self, verdicts: list[_Verdict]) -> Iterator[Layer]:
        cells: dict[Node, list[_Verdict]] = {}
        for verdict in verdicts:
            if verdict.cause or not verdict.is_zero:
                cells.setdefault(self._owners[verdict.name], []).append(verdict)
        for node, found in cells.items():
            own = max((verdict.own for verdict in found), key=_error)
            yield Layer(
                path=node.path,
                call=0,
                type=node.kind.__name__,
                reference_paths=self._counterparts(found[0].name),
                status=_status(found),
                different_behaviour=own.different_behaviour,
                own=own,
                own_limit=self._limits.own(node),
                accumulated=max((verdict.accumulated for verdict in found), key=_error),
                accumulated_limit=self._drift(node),
            )

    def _gradients(self, verdicts: list[_Verdict]) -> Iterator[ParameterGradient]:
        for start in range(0, len(verdicts), len(self._steps)):
            found = verdicts[start : start + len(self._steps)]
            name, status = found[0].name, _status(found)
            gradient = ParameterGradient(
                name,
                self._sources[name].names if name in self._sources else (),
                status,
                max((verdict.accumulated for verdict in found), key=_error),
                self._drift(self._owners[name]),
            )
            is_zero = found[0].is_zero and status == "agrees"
            yield replace(gradient, status="zero", measurement=None) if is_zero else gradient

    def _updates(self) -> Iterator[Output]:
        """The updated weight that is furthest from the reference's, on each rank."""
        for rank, step in enumerate(self._steps):
            found = {
                name: _against(step.after[name], step.before[name] - np.float32(RATE) * due)
                for name, due in self._due.items()
                if name not in self._zeros
            }
            for name in sorted(found, key=lambda name: found[name].error)[-1:]:
                limit = self._drift(self._owners[name])
                yield Output(f"updated {name} on rank {rank}", found[name], limit)


def _written_at(function: Any) -> Place | None:
    """Where the user wrote a function, or the ``construct`` of a cell."""
    function = getattr(function, "func", function)
    code = getattr(inspect.unwrap(getattr(function, "construct", function)), "__code__", None)
    is_theirs = str(getattr(function, "__module__", "")).startswith("mindspore.")
    return None if is_theirs or not code else (code.co_filename, code.co_firstlineno)


def _status(verdicts: list[_Verdict]) -> Any:
    if any(verdict.cause for verdict in verdicts):
        return "culprit"
    return "affected" if any(verdict.drifts for verdict in verdicts) else "agrees"


def _against(found: Array, due: Array) -> Measurement:
    return measure(found, value_of(np.asarray(due, np.float32)))


def _agrees(found: Measurement, limit: Bound, slack: float) -> bool:
    return limit.admits(found) or found.max_abs <= slack


def _mean(arrays: list[Array]) -> Array:
    return np.asarray(sum(array.astype(float) for array in arrays) / len(arrays), np.float32)


def _peak(array: Array) -> float:
    return float(np.abs(array).max(where=np.isfinite(array), initial=0))


def _error(found: Measurement | None) -> float:
    return found.error if found else -1.0
