"""Causes that the weights show without any input."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from parity.diagnosis.mistakes.weights import short, swapped
from parity.diagnosis.scene import Mistake
from parity.judging.culprits import Charge, Diagnosis
from parity.pairing.fingerprints import Fingerprint, Links
from parity.records import Node, Weight
from parity.runs.oracle import Oracle
from parity.runs.trace import Frame

_LOAD = (
    "Load it: load_param_into_net skips names that do not match without raising, and "
    "parity.load_weights(reference, port, inputs) needs no names."
)


def holdings(node: Node, links: Links, ran: set[Node]) -> list[tuple[Weight, Weight | None]]:
    """The cell's weights and those of parts that it never calls, each with the reference's twin."""
    parts = (part for part in node.walk() if part is node or part not in ran)
    return [
        (weight, next((p.weight for p in links.partners.get(links[weight].digest, ())), None))
        for part in parts
        for weight in part.weights
    ]


def holds(node: Node, mistake: Mistake) -> bool:
    """Whether one of its own weights has just the numbers that the mistake gives to one."""
    wrong = [array.ravel() for step, array in mistake.changes.items() if step.weight]
    return any(np.array_equal(w.read().ravel(), array) for w in node.weights for array in wrong)


def misplaced(frame: Frame, links: Links) -> Diagnosis | None:
    due = [weight for call in frame.anchor.calls for weight in call.weights] if frame.anchor else []
    names = {weight.name for weight in due}
    for ours, twin in sorted(holdings(frame.node, links, set()), key=lambda pair: -pair[0].size):
        fitting = [weight for weight in due if weight.size == ours.size]
        if twin and twin.name not in names and fitting:
            leaf = twin.name.rpartition(".")[2]
            wanted = next((w for w in fitting if w.name.endswith(f".{leaf}")), fitting[0])
            return Diagnosis("weight-swapped", *swapped(twin.name, wanted.name))
    return None


def lone(charge: Charge, links: Links, reference: Oracle) -> Diagnosis:
    ours = [each.weight for each in charge.weights if each.side == "port"]
    theirs = [each.weight for each in charge.weights if each.side == "reference"]
    for weight in ours:
        if count := int((~np.isfinite(weight.read())).sum()):
            evidence = (
                f"Its {weight.name.rpartition('.')[2]} holds NaN or infinity, in {count} elements."
            )
            return Diagnosis(
                "non-finite", evidence, "Load it again, and check any cast on the way."
            )
    for found in _related([links[weight] for weight in ours], theirs, reference):
        return found
    if not ours:
        leaf = theirs[0].name.rpartition(".")[2]
        fix = "Build it with has_bias=True, and load the bias." if leaf == "bias" else _LOAD
        return Diagnosis("weight-not-loaded", f"It lacks the reference's {leaf}.", fix)
    leaf, constant = ours[0].name.rpartition(".")[2], links[ours[0]].constant
    holds = "none of the reference's numbers" if constant is None else f"{constant:g} throughout"
    part = next(each for each in charge.weights if each.weight is ours[0])
    if part.missing < part.lines:
        holds = "only a part of the reference's numbers"
    if not theirs and part.missing == part.lines and not _any_is_left(links):
        evidence = f"Its {leaf} holds {holds}, and the reference has no weight left for it."
        fix = "Remove it. If the reference ties that weight to another, tie it too."
        fix = "Build it with has_bias=False." if leaf == "bias" else fix
        return Diagnosis("weight-not-loaded", evidence, fix)
    fix = _LOAD if theirs else f"{_LOAD} Remove it if the reference has no such weight."
    return Diagnosis("weight-not-loaded", f"Its {leaf} holds {holds}.", fix)


def _any_is_left(links: Links) -> bool:
    """Whether the reference may have a weight that the port lacks."""
    constants = {mark.constant for mark in links.port}
    return any(
        links.missing_lines(mark)[0] if mark.constant is None else mark.constant not in constants
        for mark in links.reference
        if mark.weight.required
    )


def _related(
    ours: list[Fingerprint], theirs: list[Weight], reference: Oracle
) -> Iterator[Diagnosis]:
    for own in ours:
        for other in (other for other in theirs if other.size == own.weight.size):
            (name,) = short(other.name)
            for dtype in ("float16", "bfloat16"):
                if (mark := reference.fingerprint(other, dtype)) and mark.digest == own.digest:
                    evidence = f"It holds the reference's {name} rounded to {dtype}."
                    yield Diagnosis(
                        "precision", evidence, "Convert and load the weights in float32."
                    )
