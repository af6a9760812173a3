"""The conditions that may explain a fault, such as a length over the window."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import permutations
from typing import Any

from parity.fuzzing import space as names
from parity.fuzzing.space import Axis, Space, Values, distinct, key_of

_SPOKEN = {
    names.BATCH: "the batch size",
    names.LENGTH: "the length",
    names.TARGET_LENGTH: "the target length",
    names.SAMPLES: "the sound's length",
    names.PADDING: "the padding",
    names.HEIGHT: "the image's height",
    names.WIDTH: "the image's width",
}
_RELATIONS: dict[str, Callable[[int, int], Any]] = {
    "exceeds": operator.gt,
    "is at least": operator.ge,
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
_HEAD_SIZES = ("head_dim", "hidden_size", "num_attention_heads")


@dataclass(frozen=True)
class Condition:
    words: str
    fields: tuple[str, ...]
    holds: Callable[[Values], Any]
    weight: float = 1.0
    """Among conditions that explain as much, the likelier has more."""


def with_partners(space: Space, needed: list[Axis]) -> list[Axis]:
    """With the sizes that must divide one of these, or be divided by it."""
    senses = {axis.sense for axis in needed}
    tied = [kind for kind in _KINDS[:2] if kind & senses]
    tied += [{*_HEAD_SIZES}] * ("head_dim" in senses)
    return [a for a in space.varying if a in needed or any(a.sense in kind for kind in tied)]


def natural_values(space: Space, case: Values, axis: Axis) -> list[Any]:
    """The values that a careless port may assume: a related size, or the hidden size's share."""
    sense = axis.sense or axis.name
    related = {other for kind in _KINDS if sense in kind for other in kind} - {sense}
    found = [case[a.name] for a in space.axes.values() if (a.sense or a.name) in related]
    for head, width, heads in zip(*map(space.meaning, _HEAD_SIZES), strict=False):
        found += [case[width] // case[heads]] * (axis.name == head)
    return found if sense in {*_KINDS[0], "head_dim"} else found[:1]


def candidates(space: Space, needed: list[Axis], failing: list[Values]) -> Iterator[Condition]:
    for axis in needed:
        yield from _of_one(axis, distinct(case[axis.name] for case in failing))
    for first, second in permutations([a for a in with_partners(space, needed) if a.is_size], 2):
        kinds = {axis.sense or axis.name for axis in (first, second)}
        weight = 1.2 if any(kinds <= known for known in _KINDS) else 0.3
        for place, (words, test) in enumerate(_RELATIONS.items()):
            yield _relation(first.name, words, second.name, test, weight - place / 100)
    sides = {names.HEIGHT, names.WIDTH}
    for words, rest in (("even", 0), ("odd", 1)) if sides <= {a.name for a in needed} else ():
        yield _a_side_is(words, rest)
    for head, width, heads in zip(*map(space.meaning, _HEAD_SIZES), strict=False):
        if any(axis.name in (head, width, heads) for axis in needed):
            yield _own_head_size(head, width, heads)


def alternatives(needed: list[Axis], failing: list[Values]) -> Iterator[Condition]:
    """One condition or another, where each failing case meets one and neither covers them all."""
    for first, second in permutations(needed, 2):
        for value in distinct(case[first.name] for case in failing):
            for one in _of_one(first, [value]):
                rest = [case for case in failing if not one.holds(case)]
                if not 0 < len(rest) < len(failing):
                    continue
                for other in _of_one(second, distinct(case[second.name] for case in rest)):
                    if all(map(other.holds, rest)) and not all(map(other.holds, failing)):
                        yield _either(one, other)


def _either(one: Condition, other: Condition) -> Condition:
    one, other = sorted((one, other), key=lambda condition: condition.words)
    return Condition(
        f"either {one.words} or {other.words}",
        one.fields + other.fields,
        lambda case: one.holds(case) or other.holds(case),
        0.7 * one.weight * other.weight,
    )


def _a_side_is(words: str, rest: int) -> Condition:
    sides = (names.HEIGHT, names.WIDTH)
    return Condition(
        f"a side of the image is {words}", sides, lambda case: rest in (case[s] % 2 for s in sides)
    )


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
        left, right = (case[name] if type(case[name]) is list else [case[name]] for name in pair)
        return None not in (*left, *right) and any(test(a, b) for a in left for b in right)

    pair = (first, second)
    return Condition(f"{_spoken(first)} {words} {_spoken(second)}", pair, holds, weight)


def _of_one(axis: Axis, shown: list[Any]) -> Iterator[Condition]:
    """``shown`` are the values that it has in the failing cases."""

    def condition(words: str, test: Callable[[Any], Any], weight: float = 1.0) -> Condition:
        sentence = f"{_spoken(axis.name)} {words}"
        return Condition(sentence, (axis.name,), lambda case: test(case[axis.name]), weight)

    if not axis.is_size:
        rest = [option for option in axis.options if option not in shown]
        is_negative = len(rest) == 1 and len(shown) > 1
        listed = " or ".join(dict.fromkeys(map(_spelt, shown)))
        words = f"is not {_spelt(rest[0])}" if is_negative else f"is {listed}"
        is_short = is_negative or len(shown) == 1
        yield condition(words, lambda value: value in shown, 1.05 if is_short else 0.8)
        return
    yield condition("is set", lambda value: value is not None, 1.1)
    yield condition("is not square", lambda value: isinstance(value, list), 1.1)
    if all(type(value) is int for value in shown):
        least, most = min(shown), max(shown)
        yield condition(f"is at least {least}", lambda n: type(n) is int and n >= least)
        yield condition(f"is at most {most}", lambda n: type(n) is int and n <= most, 0.9)
        yield condition(f"is {least}", lambda n: n == least, 0.7 + 0.25 * (least == 1))
        yield condition(f"is not {axis.declared}", lambda n: n != axis.declared, 0.6)
        yield condition("is odd", lambda n: type(n) is int and n % 2, 0.93)
        yield condition("is even", lambda n: type(n) is int and not n % 2, 0.85)


def _spoken(name: str) -> str:
    return _SPOKEN.get(name, name)


def _spelt(value: Any) -> str:
    is_scaling = isinstance(value, dict) and "rope_type" in value
    return key_of(value["rope_type"] if is_scaling else value)
