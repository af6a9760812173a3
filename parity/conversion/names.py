"""Match the names in a checkpoint with those in a mapping, when no model is at hand to ask."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from parity.conversion.tensors import Tensor
from parity.migration.spellings import hooked, parametrized
from parity.migration.templates import Templates, template

_OLD_NORM = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_OPTIMIZER = re.compile(
    r"(^|\.)(moment[12s]?|adam_[mv]|lamb_[mv]|vhat|accum|stat|mean_(square|grad)|accu_grads"
    r"|(max_)?exp_avg(_sq)?)\."
)
_OLD_BUFFER = re.compile(
    r"(^|\.)(masked_bias|causal_mask|position_ids|inv_freq|num_batches_tracked)$"
)
_DEPTH = re.compile(r"(layers?|depth|blocks)$")


def find_keys(keys: Collection[str], patterns: Collection[str]) -> dict[str, str]:
    """The key of each name that the patterns match.

    The keys may all have one prefix more than the names, or one less, as a task model's do beside
    its base model's. A prefix that has a rival is not used.
    """
    exact = {pattern for pattern in patterns if "{" not in pattern}
    general = Templates(pattern for pattern in patterns if "{" in pattern)
    heads = {f"{pattern.partition('.')[0]}." for pattern in patterns if "." in pattern}
    options: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for key in keys:
        for prefixes, name in _spellings(key, heads):
            if name in exact or general.first(name):
                options[prefixes].setdefault(name, key)
    plain = options.pop(("", ""), {})
    others = [
        found
        for (removed, _), found in options.items()
        if not found.keys() & plain.keys() and not _OPTIMIZER.search(removed)
    ]
    most = max(map(len, others), default=0)
    best = [found for found in others if len(found) == most > len(plain)]
    return {**plain, **best[0]} if len(best) == 1 else plain


def holes(names: Collection[str], patterns: Iterable[str]) -> list[str]:
    """The names that the patterns call for: in every layer, what one of its kind has."""
    found = {
        pattern: list(filter(None, map(template(pattern).match, names))) for pattern in patterns
    }
    layers: dict[str, list[dict[str, int]]] = defaultdict(list)
    for pattern, values in found.items():
        layers[pattern.rpartition("}")[0]] += values
    wanted = []
    for pattern in found:
        filled = map(template(pattern).fill, layers[pattern.rpartition("}")[0]])
        wanted += list(filled) or [pattern]
    return [name for name in dict.fromkeys(wanted) if name not in names]


def has_every_layer(names: Collection[str], patterns: Iterable[str], config: Any) -> bool:
    """Whether each stack of layers is as deep as some field of the config says."""
    stacks: dict[str, set[str]] = defaultdict(set)
    for pattern in patterns:
        if (stem := pattern[: pattern.find("}") + 1]) and template(pattern).variables:
            found = filter(None, map(template(pattern).match, names))
            stacks[stem].update(map(template(stem).fill, found))
    depths = numbers_named(config, _DEPTH)
    return all(len(layers) in depths for layers in stacks.values())


def is_old_buffer(key: str, tensor: Tensor) -> bool:
    """Whether it is a mask, a counter or a table that models compute for themselves."""
    is_mask = key.endswith(".bias") and len(tensor.shape) == 4 and tensor.shape[:2] == (1, 1)
    return (is_mask and bool(re.search(r"att\w*\.bias$", key))) or bool(_OLD_BUFFER.search(key))


def numbers_named(config: Any, words: re.Pattern[str]) -> set[int]:
    """The whole numbers in those fields, of a config and the configs inside it, that match."""
    numbers = set()
    for name, value in config.items() if isinstance(config, Mapping) else ():
        numbers |= numbers_named(value, words)
        if words.search(str(name)):
            numbers |= {
                n for n in (value if isinstance(value, list) else [value]) if type(n) is int
            }
    return numbers


def _spellings(key: str, heads: Iterable[str]) -> Iterator[tuple[tuple[str, str], str]]:
    """The names that a key may stand for, each with the prefix removed and the one added."""
    modern = (key.removesuffix(old) + new for old, new in _OLD_NORM.items() if key.endswith(old))
    for name in dict.fromkeys((key, *modern, hooked(key), parametrized(key))):
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
            yield (name[:start], ""), name[start:]
        yield from ((("", head), head + name) for head in heads)
