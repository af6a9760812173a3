"""What names say about a weight. They rank the candidates; running the port decides."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Literal

from parity.migration.sources import Source
from parity.migration.spellings import hooked
from parity.records import pattern_of

Role = Literal["matrix", "table", "gain", "bias", "mean", "variance"]

_ROLES: dict[Role, set[str]] = {
    "mean": {"mean"},
    "variance": {"var", "variance"},
    "bias": {"bias", "beta", "b", "shift", "offset"},
    "gain": {"gamma", "gain", "scale", "g"},
}
_PROJECTIONS = {
    "query": ("q", "wq", "queries"),
    "key": ("k", "wk", "keys"),
    "value": ("v", "wv", "values"),
    "gate": (),
    "up": (),
    "down": (),
}
_SYNONYMS = {
    **_PROJECTIONS,
    "weight": ("gamma", "w", "kernel", "table"),
    "bias": ("beta",),
    "running": ("moving",),
    "var": ("variance",),
    "norm": ("ln", "layernorm"),
    "attention": ("attn", "att"),
    "embedding": ("embeddings", "embed", "emb"),
    "position": ("pos", "positions", "positional"),
    "class": ("cls",),
    "layer": ("layers",),
    "student": ("stu", "online"),
    "teacher": ("tea", "ema", "momentum"),
    "vision": ("visual", "image", "img"),
    "text": ("txt",),
}
_USUAL = {other: word for word, others in _SYNONYMS.items() for other in others}
_LEAF = re.compile(r"(?<![^.])(gamma|beta|embedding_table|embedding_weight|moving_\w+)$")
_TORCH_LEAVES = {"beta": "bias", "moving_mean": "running_mean", "moving_variance": "running_var"}


@lru_cache(maxsize=1 << 15)
def vector_role(name: str) -> Role | None:
    words = set(re.findall(r"[a-z]+", name.rpartition(".")[2].lower()))
    return next((role for role, signs in _ROLES.items() if words & signs), None)


@lru_cache(maxsize=1 << 15)
def in_torch(name: str) -> str:
    """With torch's word in place of ``gamma``, ``embedding_table`` and the like."""
    return _LEAF.sub(lambda leaf: _TORCH_LEAVES.get(leaf[0], "weight"), hooked(name))


def is_same_name(ours: str, theirs: str) -> bool:
    """Under a path of some depth, where that is no coincidence."""
    return in_torch(ours) == in_torch(theirs) and ours.count(".") > 1


def are_namesakes(ours: str, theirs: str) -> bool:
    """Whether they are one name, but for a prefix such as a task head adds."""
    short, long = in_torch(ours), in_torch(theirs)
    if len(short) > len(long):
        short, long = long, short
    return long == short or (long.endswith(f".{short}") and short[0].isalpha() and "." in short)


@lru_cache(maxsize=1 << 15)
def _words(name: str) -> tuple[frozenset[str], frozenset[str]]:
    """The words of the layer's own name, and of its whole path."""

    def split(text: str) -> frozenset[str]:
        words = re.findall(r"[a-z]+\d*|\d+", text.lower())
        return frozenset(_USUAL.get(word, word) for word in words) - {"weight", "bias"}

    name = in_torch(name)
    own = next(filter(None, map(split, reversed(name.split(".")))), frozenset())
    return own, split(name)


@lru_cache(maxsize=1 << 15)
def tokens(name: str) -> tuple[str, ...]:
    """Its words and numbers, in order."""
    return tuple(_USUAL.get(word, word) for word in re.findall(r"[a-z]+|\d+", name.lower()))


@lru_cache(maxsize=1 << 15)
def projection(name: str) -> str | None:
    """``query``, ``key``, ``value``, ``gate``, ``up`` or ``down``, if the name says just one."""
    found = _words(name)[0] & _PROJECTIONS.keys()
    return next(iter(found)) if len(found) == 1 else None


def usual_place(name: str) -> int:
    """Where a fused matrix usually has this projection."""
    return [*_PROJECTIONS, None].index(projection(name))


def unlikeness(ours: str, theirs: str) -> float:
    """0 for one name, 0.8 for names with nothing in common, and more if they contradict."""
    if are_namesakes(ours, theirs):
        return 0
    (our_own, our_path), (their_own, their_path) = _words(ours), _words(theirs)
    own = 0.5 * _apart(our_own, their_own)
    if projection(ours) and projection(theirs):
        own = 1.3 * (projection(ours) != projection(theirs))
    return own + 0.3 * _apart(our_path, their_path)


@lru_cache(maxsize=1 << 12)
def _apart(first: frozenset[str], second: frozenset[str]) -> float:
    shared = sum(0.2 if word.isdigit() else 1 for word in first & second)
    return 1 - shared / max(len(first | second), 1)


def across_layers(names: Iterable[str]) -> Mapping[str, str]:
    """Each name without its layer's number: the first in which it differs from its like."""
    return _across_layers(tuple(names))


@lru_cache(maxsize=8)
def _across_layers(names: tuple[str, ...]) -> Mapping[str, str]:
    alike = defaultdict(list)
    for name in names:
        alike[pattern_of(name)].append(re.split(r"(\d+)", name))
    general = {}
    for group in alike.values():
        columns = enumerate(zip(*group, strict=True))
        place = next((place for place, column in columns if len(set(column)) > 1), None)
        for pieces in group:
            general["".join(pieces)] = "".join(
                "#" if i == place else p for i, p in enumerate(pieces)
            )
    return general


def in_layer(source: Source, example: str, kind: str) -> Source:
    """The source with each ``#`` as it is in the example, a name of that kind."""
    before, mark, after = kind.partition("#")
    number = example[len(before) : len(example) - len(after)] if mark else ""
    return source.renamed(lambda name: name.replace("#", number))
