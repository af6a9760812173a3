"""Find and replace the tensors in nested arguments and results."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

Slot = tuple[Any, ...]
"""The keys that lead from a call's arguments, or from its result, to one tensor."""


class Field(str):
    """The key of a member of a named tuple or dataclass, which a graph cannot take apart."""


def branches(tree: Any) -> list[tuple[Any, Any]] | None:
    """The keys and members of a container, or None for anything else."""
    if isinstance(tree, tuple | list):
        keys = map(Field, tree._fields) if hasattr(tree, "_fields") else range(len(tree))
        return list(zip(keys, tree, strict=True))
    if isinstance(tree, Mapping):
        return list(tree.items())
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return [(Field(f.name), getattr(tree, f.name, None)) for f in dataclasses.fields(tree)]
    return None


def leaves(tree: Any, kind: type | tuple[type, ...], slot: Slot = ()) -> list[tuple[Slot, Any]]:
    """Every instance of ``kind`` in the tree, in order."""
    if isinstance(tree, kind):
        return [(slot, tree)]
    if tree is None:
        return []
    return [
        leaf for key, member in branches(tree) or () for leaf in leaves(member, kind, (*slot, key))
    ]


def rebuild(tree: Any, change: Callable[[Slot, Any], Any], slot: Slot = ()) -> Any:
    """Pass each leaf through ``change``. Containers with no changed leaf keep their identity."""
    members = branches(tree)
    if members is None:
        return change(slot, tree)
    rebuilt = {key: rebuild(member, change, (*slot, key)) for key, member in members}
    changed = {key: rebuilt[key] for key, member in members if rebuilt[key] is not member}
    if not changed:
        return tree
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))(rebuilt.values())
    result = copy.copy(tree)
    for key, member in changed.items():
        if isinstance(tree, Mapping):
            result[key] = member
        else:
            object.__setattr__(result, key, member)
    return result


def spell(slot: Slot) -> str:
    return ".".join(map(str, slot))
