"""The model's inputs and result as JSON. Each container says what it was."""

from __future__ import annotations

import dataclasses
from collections import namedtuple
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from parity import trees
from parity.errors import UsageError
from parity.records import Opaque

_CONTAINERS: dict[str, Callable[[dict[Any, Any]], Any]] = {
    "dict": dict,
    "list": lambda members: list(members.values()),
    "tuple": lambda members: tuple(members.values()),
    "namedtuple": lambda members: namedtuple("Given", list(members))(**members),
    "dataclass": lambda members: dataclasses.make_dataclass("Given", list(members))(**members),
}


def key_of(key: Any) -> int | str:
    return key if type(key) is int else str(key)


def encode(tree: Any, kind: type, tensor: Callable[[Any], Any], slot: trees.Slot = ()) -> Any:
    """``tensor`` gives the JSON of each leaf of that ``kind``."""
    if isinstance(tree, kind):
        return {"tensor": tensor(tree)}
    if isinstance(tree, Opaque):
        return {"opaque": tree.kind}
    if isinstance(tree, bytes):
        return {"bytes": tree.hex()}
    if isinstance(tree, np.generic):
        return tree.item()
    if isinstance(tree, bool | int | float | str | None):
        return tree
    if (members := trees.branches(tree)) is None:
        raise UsageError(
            f"Input {trees.spell(slot)!r} is a {type(tree).__name__}, which a recording cannot "
            "hold. Give arrays, tensors and plain values, in lists, tuples or dicts."
        )
    pairs = [[key_of(key), encode(member, kind, tensor, (*slot, key))] for key, member in members]
    return {_container_of(tree): pairs}


def _container_of(tree: Any) -> str:
    if isinstance(tree, tuple):
        return "namedtuple" if hasattr(tree, "_fields") else "tuple"
    if isinstance(tree, Mapping):
        return "dict"
    return "list" if isinstance(tree, list) else "dataclass"


def decode(plain: Any, tensor: Callable[[Any], Any]) -> Any:
    if not isinstance(plain, dict):
        return plain
    ((kind, held),) = plain.items()
    if kind in _CONTAINERS:
        return _CONTAINERS[kind]({key: decode(member, tensor) for key, member in held})
    leaves: dict[str, Callable[[Any], Any]]
    leaves = {"tensor": tensor, "opaque": Opaque, "bytes": bytes.fromhex}
    return leaves[kind](held)
