"""Line up the two models' final outputs: structure first, and nothing is dropped in silence."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from parity import trees
from parity.records import Opaque, Value


@dataclass(frozen=True)
class OutputPair:
    name: str
    value: Value
    slot: trees.Slot
    tensor: Any


@dataclass
class Alignment:
    pairs: list[OutputPair] = field(default_factory=list)
    mismatches: dict[str, str] = field(default_factory=dict)
    """What is wrong with the structure, by the output's name."""
    notes: list[str] = field(default_factory=list)


def align(reference: Any, port: Any, tensor_type: type) -> Alignment:
    """Members pair by key where both sides have it, and otherwise in order. None is no output."""
    alignment = Alignment()

    def report(name: trees.Slot, message: str) -> None:
        spelt = trees.spell(name) or "0"
        alignment.mismatches[spelt] = f"Output {spelt!r} {message}."

    def visit(theirs: Any, ours: Any, name: trees.Slot, slot: trees.Slot) -> None:
        our_branches = trees.branches(ours)
        if isinstance(theirs, Opaque):
            alignment.notes.append(
                f"Output {trees.spell(name) or '0'!r} was not compared: the reference returns a "
                f"{theirs.kind} object there."
            )
        elif isinstance(theirs, dict) or our_branches is not None:
            their_members = list(theirs.items()) if isinstance(theirs, dict) else [(0, theirs)]
            if our_branches is None:
                our_members = [(0, slot, ours)]
            else:
                our_members = [(key, (*slot, key), member) for key, member in our_branches]
            pair_members(their_members, our_members, name)
        elif isinstance(theirs, Value) and isinstance(ours, tensor_type):
            tensor: Any = ours
            alignment.pairs.append(OutputPair(trees.spell(name) or "0", theirs, slot, tensor))
            if tuple(tensor.shape) != theirs.shape:
                report(name, f"has shape {tuple(tensor.shape)}; the reference's has {theirs.shape}")
        elif isinstance(theirs, Value) or isinstance(ours, tensor_type):
            has, lacks = (
                ("reference", "port") if isinstance(theirs, Value) else ("port", "reference")
            )
            report(name, f"is a tensor in the {has} and not in the {lacks}")
        elif not _equal(theirs, ours):
            report(name, f"is {ours!r:.60}; the reference's is {theirs!r:.60}")

    def pair_members(
        theirs: list[tuple[Any, Any]], ours: list[tuple[Any, trees.Slot, Any]], name: trees.Slot
    ) -> None:
        theirs = [member for member in theirs if not _is_void(member[1])]
        ours = [member for member in ours if not _is_void(member[2])]
        named = {key for key, _ in theirs if isinstance(key, str)} & {key for key, _, _ in ours}
        by_key = {key: (slot, member) for key, slot, member in ours if key in named}
        rest = [member for member in ours if member[0] not in named]
        spare = len(theirs) - len(named) - len(rest)
        for key, member in theirs:
            if key in named:
                visit(member, by_key[key][1], (*name, key), by_key[key][0])
            elif isinstance(member, Opaque) and spare > 0:  # a cache that the port does not return
                spare -= 1
                visit(member, None, (*name, key), ())
            elif rest:
                _, slot, other = rest.pop(0)
                visit(member, other, (*name, key), slot)
            else:
                report((*name, key), "of the reference is missing from the port's result")
        for key, _, _ in rest:
            report((*name, key), "of the port is not in the reference's result")

    visit(reference, port, (), ())
    return alignment


def _is_void(member: Any) -> bool:
    branches = trees.branches(member)
    return member is None or (branches is not None and all(_is_void(m) for _, m in branches))


def _equal(theirs: Any, ours: Any) -> bool:
    if isinstance(theirs, float) and isinstance(ours, float):
        return abs(theirs - ours) <= 1e-5 * abs(theirs) or repr(theirs) == repr(ours)
    return bool(isinstance(ours, type(theirs)) and theirs == ours)
