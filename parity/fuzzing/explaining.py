"""Find by experiment what a case must have to fail, such as a length over the window."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice, product
from typing import Any

from parity.fuzzing import space as names
from parity.fuzzing.conditions import (
    Condition,
    alternatives,
    candidates,
    natural_values,
    with_partners,
)
from parity.fuzzing.drawing import drawn
from parity.fuzzing.shrinking import Experiments
from parity.fuzzing.space import Axis, Space, Values, distinct, key_of
from parity.fuzzing.trials import Outcome

_POOL, _CHALLENGES, _EACH, _TESTS, _ROUNDS = 60, 4, 3, 4, 2
_NEAREST = 80


@dataclass(frozen=True)
class Explanation:
    conditions: list[Condition]
    """Every failing case that was run meets them all."""
    is_enough: bool
    """Three in four of the cases that met them failed."""
    ignored: list[str]


def explain(experiments: Experiments, smallest: Values, seed: int) -> Explanation:
    space = experiments.space
    experiments.is_unpadded = smallest.get(names.PADDING) == "none"
    needed = [axis for axis in space.varying if _is_needed(experiments, smallest, axis)]
    ignored = [axis.name for axis in needed if _is_ignored(experiments, smallest, axis)]
    if _passes(experiments, space.declared) and not needed:  # any one of several may do
        changes = ({axis.name: smallest[axis.name]} for axis in space.varying)
        alone = (space.changed(space.declared, change) for change in changes)
        needed = [
            a for a, case in zip(space.varying, alone, strict=True) if experiments.fails(case)
        ]
    fresh = filter(None, islice(drawn(space, seed + 1), 100))
    for _ in range(_ROUNDS):
        conditions = _challenged(experiments, smallest, needed, seed)
        # Cases that have only the conditions in common with the smallest show what those miss.
        taken = {name: smallest[name] for condition in conditions for name in condition.fields}
        tests = (
            case if all(c.holds(case) for c in conditions) else space.changed(case, taken)
            for case in islice(fresh, _TESTS)
        )
        passing = [case for case in tests if case and _passes(experiments, case)]
        if not passing:
            break
        needed += _deciding(experiments, passing[0], smallest, needed)
    conditions = _established(experiments, needed)
    failing, passing = _seen(experiments)
    left = [case for case in passing if all(c.holds(case) for c in conditions)]
    return Explanation(conditions, 3 * len(left) <= len(failing), ignored)


def _established(experiments: Experiments, needed: list[Axis]) -> list[Condition]:
    """Those of the conditions without which failing cases were seen to pass, and none to fail."""
    held: dict[str, bool] = {}
    conditions = _fit(experiments, needed)
    for _ in range(_CHALLENGES):
        if not (new := [condition for condition in conditions if condition.words not in held]):
            break
        held |= {condition.words: _is_decisive(experiments, condition) for condition in new}
        conditions = _fit(experiments, needed)
    return [condition for condition in conditions if held.get(condition.words)]


def _is_decisive(experiments: Experiments, condition: Condition) -> bool:
    """Take it from the simplest failing case, and from those least like that."""
    space, fields = experiments.space, condition.fields
    failing = sorted(_seen(experiments)[0], key=space.rank)
    chosen = failing[:1]
    for _ in range(_EACH - 1):
        chosen.append(max(failing, key=lambda case: min(_distance(case, c) for c in chosen)))
    lacking: list[Values] = []
    for case in distinct(chosen):
        ways = product(*(_around(space.axes[name], case[name]) for name in fields))
        changes = [dict(zip(fields, way, strict=True)) for way in ways]
        changes.sort(key=lambda change: _distance(change, case))
        others = (space.changed(case, c) for c in changes if not condition.holds(case | c))
        lacking += islice((other for other in others if other and not condition.holds(other)), 1)
    outcomes = [experiments.outcome(case) for case in lacking]
    if any(outcome.failed for outcome in outcomes):
        return False
    return any(not condition.holds(case) for case in _seen(experiments)[1])


def _around(axis: Axis, value: Any) -> list[Any]:
    """Its options, the nearest first."""
    rank = axis.rank(value)
    return sorted(axis.options, key=lambda option: abs(axis.rank(option) - rank))[:_NEAREST]


def _distance(one: Values, other: Values) -> int:
    return sum(value != other[name] for name, value in one.items() if name != names.SEED)


def _challenged(
    experiments: Experiments, smallest: Values, needed: list[Axis], seed: int
) -> list[Condition]:
    """The conditions, once cases that lack only one of them have stopped changing them."""
    space = experiments.space
    free = {axis.name for axis in with_partners(space, needed)}
    others = {name: value for name, value in smallest.items() if name not in free}
    pool = distinct(filter(None, islice(drawn(space, seed, others), _POOL)))
    conditions = _fit(experiments, needed)
    for _ in range(_CHALLENGES):
        for lacking in (*conditions, None):
            apt = (c for c in pool if all(bool(k.holds(c)) != (k is lacking) for k in conditions))
            for case in islice((c for c in apt if key_of(c) not in experiments.seen), _EACH):
                experiments.fails(case)
        before, conditions = conditions, _fit(experiments, needed)
        if {c.words for c in before} == {c.words for c in conditions}:
            break
    return conditions


def _passes(experiments: Experiments, case: Values) -> bool:
    """A lone sample that passes with padding may do so for being shorter, which tells nothing."""
    if experiments.is_unpadded and case[names.PADDING] != "none" and case[names.BATCH] == 1:
        return False
    return experiments.outcome(case).status == "agrees"


def _neighbours(space: Space, values: Values, axis: Axis) -> list[Values]:
    """The case with other values of one axis, and if that can be done with no other change."""
    rest = {name: value for name, value in values.items() if name != axis.name}
    free = [option for option in space.fitting(axis.name, rest) if option != values[axis.name]]
    options = free or [option for option in axis.options if option != values[axis.name]]
    if axis.is_size:
        rank = axis.rank(values[axis.name])
        below = [option for option in options if axis.rank(option) < rank]
        above = [option for option in options if axis.rank(option) > rank]
        alike = [option for option in options if option in natural_values(space, values, axis)]
        options = distinct([*below[-1:], *above[:1], *above[:20][-1:], *alike])
    return list(filter(None, (space.changed(values, {axis.name: option}) for option in options)))


def _is_needed(experiments: Experiments, smallest: Values, axis: Axis) -> bool:
    cases = _neighbours(experiments.space, smallest, axis)
    if not axis.is_size and not axis.rank(smallest[axis.name]):
        cases = cases[:1]  # the tests on fresh cases cover the rest
    return any([_passes(experiments, case) for case in cases])  # noqa: C419


def _deciding(
    experiments: Experiments, passing: Values, failing: Values, known: list[Axis]
) -> list[Axis]:
    """An axis not yet known to matter, found by halving the way from one case to the other."""
    space = experiments.space
    axes = [a for a in space.varying if a not in known and passing[a.name] != failing[a.name]]
    while len(axes) > 1:
        half = axes[: len(axes) // 2]
        case = space.changed(passing, {axis.name: failing[axis.name] for axis in half})
        if experiments.fails(case):
            axes = half
        else:
            axes, passing = axes[len(half) :], case or passing
    return axes


def _is_ignored(experiments: Experiments, smallest: Values, axis: Axis) -> bool:
    """Whether its other values change the reference and leave the port bit for bit as it was."""
    if axis.name.startswith(names.INPUT):
        return False
    space = experiments.space

    def around(case: Values) -> list[Outcome]:
        others = _neighbours(space, case, axis)
        alone = [c for c in others if all(c[n] == case[n] for n in c if n != axis.name)]
        return [experiments.outcome(each) for each in (case, *alone)]

    if not ignores(around(smallest)):
        return False
    # On two tokens, a window that is one too wide looks like none.
    roomy = space.changed(space.declared, {axis.name: smallest[axis.name]})
    ports = [each.prints.get("port", (0, None)) for each in around(roomy or smallest)]
    return ignores(around(roomy or smallest)) or len(set(ports)) == 1


def ignores(outcomes: list[Outcome]) -> bool:
    """Whether the reference is not the same in all of these, and the port is."""
    if any(outcome.status in ("refused", "raises") for outcome in outcomes):
        return False
    prints = [outcome.prints for outcome in outcomes if "port" in outcome.prints]
    theirs, ours = ({each[side] for each in prints} for side in ("reference", "port"))
    if len({shapes for shapes, _ in theirs}) > 1:
        return len({shapes for shapes, _ in ours}) == 1
    return len(theirs) > 1 and len(ours) == 1


def _seen(experiments: Experiments) -> tuple[list[Values], list[Values]]:
    """The cases that have failed, and those that have passed."""
    seen = list(experiments.seen.values())
    failing = [values for values, outcome in seen if outcome.failed]
    return failing, [values for values, _ in seen if _passes(experiments, values)]


def _fit(experiments: Experiments, needed: list[Axis]) -> list[Condition]:
    """Alternatives fit almost anything, so they are taken only if they leave nothing open."""
    failing, passing = _seen(experiments)
    offered = [
        c for c in candidates(experiments.space, needed, failing) if all(map(c.holds, failing))
    ]
    plain, left = _fewest(offered, passing)
    if left:
        either, left = _fewest([*offered, *alternatives(needed, failing)], passing)
        return plain if left else either
    return plain


def _fewest(offered: list[Condition], passing: list[Values]) -> tuple[list[Condition], int]:
    """The fewest conditions that rule out the passing cases, and how many of those they leave."""
    chosen: list[Condition] = []
    left = passing
    while left and offered:
        best = max(offered, key=lambda c: c.weight * sum(not c.holds(case) for case in left))
        if all(map(best.holds, left)):
            break
        chosen.append(best)
        left = list(filter(best.holds, left))
    for condition in chosen[::-1]:
        rest = [other for other in chosen if other is not condition]
        if sum(all(c.holds(case) for c in rest) for case in passing) == len(left):
            chosen = rest
    return chosen, len(left)
