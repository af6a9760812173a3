"""Compare a model that is divided among the ranks, by tensors or by stages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from parity.judging.limits import ACCUMULATED
from parity.ranks import holdings
from parity.ranks.blame import Blame
from parity.ranks.cluster import Cluster
from parity.ranks.declaration import Divided, Pipeline
from parity.ranks.following import Course, Follower, Sight
from parity.ranks.joints import Pairing, Uses
from parity.ranks.reports import Taped
from parity.ranks.shards import Index
from parity.ranks.subject import Subject
from parity.ranks.verdict import Charge, culprits_of, environment_of
from parity.result import Layer, Output, Problem, Result, Unpaired
from parity.wording import some


def tape(subject: Subject, way: Divided, cluster: Cluster) -> list[Taped]:
    from parity.frameworks.ranks_mindspore import tape_pass

    signature = subject.reference.signature()
    names = list(signature.parameters) if signature else []
    blueprint = subject.blueprint(way.build, loads=way.weights is not None)
    return cluster.run(partial(tape_pass, blueprint, way, subject.feed.arrays(), names))


def judge(name: str, subject: Subject, way: Divided, tapes: Sequence[Taped]) -> Result:
    reference, staged = subject.reference, isinstance(way, Pipeline)
    uses = Uses(reference.tensor_type)
    reference.run(subject.feed.for_model(reference), uses)
    pairing = Pairing(uses.found, Index(reference.tensors), tapes, staged)
    uncovered, absent = holdings.coverage(pairing, subject)
    foreign = list(holdings.foreign(pairing, subject))
    flaws = foreign + [
        flaw for flaw in uncovered if all(flaw[0].path != f[0].path for f in foreign)
    ]
    followers = [Follower(subject, pairing, rank) for rank in range(1 if staged else len(tapes))]
    frees = [follower.run({}, replacing=False) for follower in followers]
    finals = [sight for free in frees for sight in free.sights.values() if not sight.joint.use]
    # If the results are right, a joint that differs only shows a layer's boundary drawn elsewhere.
    ends_right = bool(finals) and not any(sight.fails for sight in finals)
    blames = [
        Blame(follower, free.failures if ends_right else [], flaws)
        for follower, free in zip(followers, frees, strict=True)
    ]
    charges = [charge for blame in blames for charge in blame.charges]
    charges += [Charge(node, rank, why, ACCUMULATED, detail=it) for node, rank, why, it in flaws]
    orders = [{path: i for i, path in enumerate(_in_order(taped))} for taped in tapes]
    charges.sort(key=lambda it: (it.rank * staged, orders[it.rank][it.node.path]))
    culprits = culprits_of(charges, tapes, apart=staged)
    mismatches = {name: text for free in frees for name, text in free.mismatches.items()}
    problems = subject.problems_of(mismatches)
    told = {"missing-layer", "wrong-shard", "weight-not-loaded"} & {c.cause for c in culprits}
    if absent and not told:
        problems.append(Problem("weight", f"No rank holds {some(w.name for w in absent)}."))
    if not culprits:
        problems += [
            Problem(
                "accumulated",
                f"Output {sight.joint.name!r} on rank {sight.rank} has an error of "
                f"{sight.found.error:.1e}, over the limit of {sight.limit.value:g}, though no "
                "single layer is wrong.",
            )
            for sight in finals
            if sight.fails
        ]
    if not finals and not problems and not subject.excuse.empty_capture:
        problems.append(Problem("empty", "The ranks returned no tensor to compare."))
    blamed = {(culprit.path, culprit.rank if staged else None) for culprit in culprits}
    layers = _layers([blame.course for blame in blames], frees, blamed, staged)
    compared = {path for layer in layers for path in layer.reference_paths}
    missed = {use.node: None for use in uses.found if use.node.path not in compared}
    return Result(
        name,
        environment_of(reference, tapes),
        culprits,
        layers,
        [Output(f"{s.joint.name} on rank {s.rank}", s.found, s.limit) for s in finals],
        [
            Unpaired("reference", n.path, n.kind.__name__, "no rank shows its output")
            for n in missed
        ],
        problems,
        list(dict.fromkeys(note for free in frees for note in free.notes)),
    )


def _in_order(taped: Taped) -> list[str]:
    """The cells in the order of their first calls, and then those that were never called."""
    nodes = [*(take.node for take in taped.top.walk()), *taped.root.walk()]
    return list(dict.fromkeys(node.path for node in nodes))


def _layers(
    courses: list[Course], frees: list[Course], blamed: set[tuple[str, int | None]], staged: bool
) -> list[Layer]:
    """One for each call of a cell with weights, with the figures of its worst rank."""
    groups: dict[tuple[str, int, int | None], list[tuple[Sight, Sight | None]]] = {}
    for course, free in zip(courses, frees, strict=True):
        for joint, sight in course.sights.items():
            if joint.use and joint.side == "output":
                key = sight.holding.take.node.path, joint.use.number, sight.rank if staged else None
                groups.setdefault(key, []).append((sight, free.sights.get(joint)))
    layers = []
    for (path, number, rank), pairs in groups.items():
        own = max((sight for sight, _ in pairs), key=lambda sight: sight.found.error)
        grown = max((sight or own for _, sight in pairs), key=lambda sight: sight.found.error)
        layer = Layer(
            path=path,
            call=number,
            type=own.holding.take.node.kind.__name__,
            reference_paths=tuple({s.joint.use.node.path: None for s, _ in pairs if s.joint.use}),
            status="affected" if grown.fails else "agrees",
            different_behaviour=own.found.different_behaviour,
            own=own.found,
            own_limit=own.limit,
            accumulated=grown.found,
            accumulated_limit=grown.limit,
        )
        layers.append(replace(layer, status="culprit") if (path, rank) in blamed else layer)
    return layers
