"""Find by experiment what a case must have to fail, such as a length over the window."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, permutations
from typing import Any

from parity.fuzzing import space as names
from parity.fuzzing.drawing import drawn
from parity.fuzzing.shrinking import Experiments
from parity.fuzzing.space import Axis, Space, Values, distinct, key_of
from parity.fuzzing.trials import Outcome

_SPOKEN = {
    names.BATCH: "the batch size",
    names.LENGTH: "the length",
    names.TARGET_LENGTH: "the target length",
    names.PADDING: "the padding",
    names.HEIGHT: "the image's height",
    names.WIDTH: "the image's width",
}
_RELATIONS: dict[str, Callable[[int, int], Any]] = {
    "exceeds": operator.gt,
    "equals": operator.eq,
    "differs from": operator.ne,
    "is no multiple of": lambda a, b: b and a % b,
}
_KINDS = (
    {"num_attention_heads", "num_key_value_heads"},
    {"image_size", "patch_size"},
    {"hidden_size", "intermediate_size"},
    {"num_hidden_layers", "max_window_layers"},
    {names.HEIGHT, names.WIDTH, "patch_size"},
    {names.BATCH, names.LENGTH},
    {names.BATCH, "num_attention_heads"},
    {names.LENGTH, names.TARGET_LENGTH, "sliding_window", "max_position_embeddings"},
    {names.LENGTH, names.TARGET_LENGTH, "relative_attention_max_distance"},
)
"""Sizes that models compare. A relation between others is taken only if it explains more."""
_MIXTURES, _TESTS, _ROUNDS = 14, 4, 3


@dataclass(frozen=True)
class Condition:
    words: str
    fields: tuple[str, ...]
    holds: Callable[[Values], Any]
    weight: float = 1.0
    """Among conditions that explain as much, the likelier has more."""


@dataclass(frozen=True)
class Explanation:
    conditions: list[Condition]
    """Every failing case that was run meets them all."""
    is_enough: bool
    """No passing case that was run does."""
    ignored: list[str]


def explain(experiments: Experiments, smallest: Values, seed: int) -> Explanation:
    space = experiments.space
    needed = [axis for axis in space.varying if _is_needed(experiments, smallest, axis)]
    ignored = [axis.name for axis in needed if _is_ignored(experiments, smallest, axis)]
    if not needed:
        return Explanation([], True, [])
    others = {n: v for n, v in smallest.items() if n not in {axis.name for axis in needed}}
    if len(needed) > 1:
        for case in islice(drawn(space, seed, others), _MIXTURES):
            experiments.fails(case)
    fresh = filter(None, islice(drawn(space, seed + 1), 100))
    for _ in range(_ROUNDS):
        conditions, is_enough = _fit(experiments, needed)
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
    conditions, is_enough = _fit(experiments, needed)
    return Explanation(conditions, is_enough, ignored)


def _passes(experiments: Experiments, case: Values) -> bool:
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
        options = distinct([*below[-1:], *above[:1], *above[:20][-1:]])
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
    cases = _neighbours(experiments.space, smallest, axis)
    alone = [c for c in cases if all(c[n] == smallest[n] for n in c if n != axis.name)]
    return ignores([experiments.outcome(case) for case in (smallest, *alone)])


def ignores(outcomes: list[Outcome]) -> bool:
    """Whether the reference is not the same in all of these, and the port is."""
    if any(outcome.status in ("refused", "raises") for outcome in outcomes):
        return False
    prints = [outcome.prints for outcome in outcomes if "port" in outcome.prints]
    theirs, ours = ({each[side] for each in prints} for side in ("reference", "port"))
    if len({shapes for shapes, _ in theirs}) > 1:
        return len({shapes for shapes, _ in ours}) == 1
    return len(theirs) > 1 and len(ours) == 1


def _fit(experiments: Experiments, needed: list[Axis]) -> tuple[list[Condition], bool]:
    """The fewest conditions that hold in every failing case and rule out the passing ones."""
    seen = list(experiments.seen.values())
    failing = [values for values, outcome in seen if outcome.failed]
    passing = [values for values, outcome in seen if outcome.status == "agrees"]
    offered = [
        c for c in _candidates(experiments.space, needed, failing) if all(map(c.holds, failing))
    ]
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
    return chosen, not left


def _candidates(space: Space, needed: list[Axis], failing: list[Values]) -> Iterator[Condition]:
    for axis in needed:
        yield from _of_one(axis, distinct(case[axis.name] for case in failing))
    for first, second in permutations([axis for axis in needed if axis.is_size], 2):
        kinds = {axis.sense or axis.name for axis in (first, second)}
        weight = 1.2 if any(kinds <= known for known in _KINDS) else 0.6
        for place, (words, test) in enumerate(_RELATIONS.items()):
            yield _relation(first.name, words, second.name, test, weight - place / 100)
    sizes = ("head_dim", "hidden_size", "num_attention_heads")
    for head, width, heads in zip(*map(space.meaning, sizes), strict=False):
        if any(axis.name == head for axis in needed):
            yield _own_head_size(head, width, heads)


def _own_head_size(head: str, width: str, heads: str) -> Condition:
    return Condition(
        f"{head} differs from {width} / {heads}",
        (head, width, heads),
        lambda case: case[head] and case[head] * case[heads] != case[width],
        1.3,
    )


def _relation(
    first: str, words: str, second: str, test: Callable[[int, int], Any], weight: float
) -> Condition:
    def holds(case: Values) -> bool:
        left, right = (case[name] if type(case[name]) is list else [case[name]] for name in names_)
        return None not in (*left, *right) and any(test(a, b) for a in left for b in right)

    names_ = (first, second)
    return Condition(f"{_spoken(first)} {words} {_spoken(second)}", names_, holds, weight)


def _of_one(axis: Axis, shown: list[Any]) -> Iterator[Condition]:
    """``shown`` are the values that it has in the failing cases."""

    def condition(words: str, test: Callable[[Any], Any], weight: float = 1.0) -> Condition:
        sentence = f"{_spoken(axis.name)} {words}"
        return Condition(sentence, (axis.name,), lambda case: test(case[axis.name]), weight)

    if not axis.is_size:
        rest = [option for option in axis.options if option not in shown]
        is_negative = len(rest) == 1 and len(shown) > 1
        words = (
            f"is not {_spelt(rest[0])}" if is_negative else f"is {' or '.join(map(_spelt, shown))}"
        )
        yield condition(words, lambda value: value in shown, 1.05 if len(shown) == 1 else 1.0)
        return
    yield condition("is set", lambda value: value is not None, 1.1)
    yield condition("is not square", lambda value: isinstance(value, list), 1.1)
    if all(type(value) is int for value in shown):
        least, most = min(shown), max(shown)
        yield condition(f"is at least {least}", lambda n: type(n) is int and n >= least)
        yield condition(f"is at most {most}", lambda n: type(n) is int and n <= most, 0.9)
        yield condition(f"is {least}", lambda n: n == least, 0.95)
        yield condition(f"is not {axis.declared}", lambda n: n != axis.declared, 0.92)
        yield condition("is odd", lambda n: type(n) is int and n % 2, 0.93)
        yield condition("is even", lambda n: type(n) is int and not n % 2, 0.85)


def _spoken(name: str) -> str:
    return _SPOKEN.get(name, name)


def _spelt(value: Any) -> str:
    is_scaling = isinstance(value, dict) and "rope_type" in value
    return key_of(value["rope_type"] if is_scaling else value)
