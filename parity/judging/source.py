"""Find the line of the user's code to look at for a culprit."""

from __future__ import annotations

import ast
import inspect
import textwrap
from typing import Any

from parity.records import Node
from parity.runs.tape import Take
from parity.runs.trace import Frame, Site

Place = tuple[str, int]


def locate(
    node: Node, frame: Frame | Take | None, handed_over: Site | None, weights: bool
) -> Place | None:
    """Where the cell was built if it is the framework's or its weights are wrong; else its code."""
    if node.builtin or weights:
        place = built_at(node) or (frame and frame.called_at)
        return place or (None if node.builtin else _defined_at(node))
    if handed_over and handed_over.side == "input" and handed_over.supplier is frame:
        return handed_over.frame.called_at
    return _defined_at(node)


def _defined_at(node: Node) -> Place | None:
    method: Any = getattr(node.kind, "construct", None)
    code = getattr(inspect.unwrap(method), "__code__", None)
    return code and (code.co_filename, code.co_firstlineno)


def built_at(node: Node, attribute: str | None = None) -> Place | None:
    """The assignment to the attribute that holds it, in the nearest class that the user wrote.

    Or the assignment to that attribute of its own.
    """
    kind = node.kind.__name__
    while not attribute and node.parent and node.parent.builtin:
        node = node.parent
    holder, name = (node, attribute) if attribute else (node.parent, node.name)
    for owner in holder.kind.__mro__ if holder else ():
        initialiser = inspect.unwrap(vars(owner).get("__init__", object.__init__))
        try:
            lines, first = inspect.getsourcelines(initialiser)
            tree = ast.parse(textwrap.dedent("".join(lines)))
        except (OSError, TypeError, SyntaxError):  # typed at a prompt, or written in C
            continue
        assignments = [
            statement
            for statement in ast.walk(tree)
            if isinstance(statement, ast.Assign | ast.AnnAssign) and _assigns(statement, name)
        ]
        # In a container, or among several branches, go to the line that names the cell's class.
        naming = [
            part
            for statement in assignments
            for part in ast.walk(statement)
            if isinstance(part, ast.Call) and ast.unparse(part.func).split(".")[-1] == kind
        ]
        if assignments:
            found = naming[0] if len(naming) == 1 else assignments[0]
            return initialiser.__code__.co_filename, first + found.lineno - 1
    return None


def _assigns(statement: ast.AST, name: str) -> bool:
    return any(
        isinstance(part, ast.Attribute) and part.attr == name and isinstance(part.ctx, ast.Store)
        for part in ast.walk(statement)
    )
