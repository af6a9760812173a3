"""What the type, name and shape of a port weight say about its job."""

from __future__ import annotations

from parity.matching.names import Role, vector_role
from parity.matching.shapes import squeezed
from parity.records import Entry


def role_of(entry: Entry) -> Role | None:
    owner, leaf = entry.owners[0], entry.name.rpartition(".")[2]
    if owner.builtin and len(entry.shape) > 1 and not vector_role(leaf):
        return "table" if "Embedding" in owner.kind.__name__ else "matrix"
    if is_wide(entry):
        return vector_role(leaf) if owner.builtin else None
    return vector_role(leaf) or ("gain" if leaf == "weight" and len(entry.shape) < 2 else None)


def is_wide(entry: Entry) -> bool:
    return len(squeezed(entry.shape)) > 1


def is_matrix(entry: Entry) -> bool:
    """Tables count."""
    return is_wide(entry) or role_of(entry) == "matrix"
