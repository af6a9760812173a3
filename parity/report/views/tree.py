"""A result's layers as a tree: compared and unpaired ones, and the containers between them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from parity.result import Culprit, Layer, Result


@dataclass(eq=False)
class Branch:
    path: str
    status: str
    """A layer's, or ``unpaired``, ``reference`` (unpaired there) or ``container``."""
    order: float
    """When it ended, in compared layers."""
    type: str = ""
    reason: str = ""
    layer: Layer | None = None
    culprit: Culprit | None = None
    parent: Branch | None = None
    children: list[Branch] = field(default_factory=list)

    def walk(self) -> Iterator[Branch]:
        waiting = [self]
        while waiting:
            branch = waiting.pop()
            yield branch
            waiting += reversed(branch.children)


def branches_of(result: Result) -> list[Branch]:
    """Each before its parts, and those in the order in which they ran."""
    last = len(result.layers)
    culprits = {culprit.path: culprit for culprit in reversed(result.culprits)}
    found = [
        Branch(layer.path, layer.status, number, layer.type, layer=layer)
        for number, layer in enumerate(result.layers)
    ]
    found += [
        Branch(u.path, "unpaired", (last if u.after is None else u.after) - 0.5, u.type, u.reason)
        for u in result.unpaired
        if u.side == "port"
    ]
    judged = {branch.path for branch in found if branch.status == "culprit"}
    present = {branch.path: branch for branch in found}
    for path in (path for path in culprits if path not in judged):
        if path not in present:
            found.append(Branch(path, "culprit", last))
        present.get(path, found[-1]).status = "culprit"
    for branch in found:
        branch.culprit = culprits.get(branch.path) if branch.status == "culprit" else None
    if not found and not result.unpaired:
        return []
    tops = _grown(found)
    _add_the_reference_s(result, tops)
    return [branch for top in tops for branch in top.walk()]


def _grown(branches: list[Branch]) -> list[Branch]:
    """A call belongs to the next call of the cell around it to end, or else to the last."""
    branches = sorted(branches, key=lambda branch: (branch.order, -len(branch.path)))
    enclosing = {branch.path: branch for branch in branches}
    tops = [branch for branch in branches if not branch.path] or [Branch("", "container", 0)]
    enclosing.setdefault("", tops[0])
    containers: dict[tuple[Branch, str], Branch] = {}
    for branch in reversed(branches):
        enclosing[branch.path] = branch
        missing, path = [], branch.path.rpartition(".")[0]
        while path not in enclosing:
            missing.append(path)
            path = path.rpartition(".")[0]
        parent = enclosing[path]
        for path in reversed(missing):
            if (parent, path) not in containers:
                containers[parent, path] = _adopted(Branch(path, "container", 0), parent)
            parent = containers[parent, path]
            parent.order = branch.order
        if branch.path:
            _adopted(branch, parent)
    for branch in (*tops, *branches, *containers.values()):
        branch.children.sort(key=lambda child: child.order)
    return tops


def _add_the_reference_s(result: Result, tops: list[Branch]) -> None:
    """Its unpaired layers go under the counterpart of the nearest module around them."""
    homes: dict[str, Branch] = {}
    paired = [(b, b.layer.reference_paths) for top in tops for b in top.walk() if b.layer]
    for branch, paths in paired:
        homes.update((path, branch) for path in paths if path not in homes)
    for branch, paths in paired:
        for path in paths:
            homes.setdefault(path.rpartition(".")[0], branch.parent or branch)
    for each in (each for each in result.unpaired if each.side == "reference"):
        path = each.path.rpartition(".")[0]
        while path and path not in homes:
            path = path.rpartition(".")[0]
        branch = Branch(each.path, "reference", len(result.layers), each.type, each.reason)
        _adopted(branch, homes.get(path, tops[-1]))


def _adopted(branch: Branch, parent: Branch) -> Branch:
    branch.parent = parent
    parent.children.append(branch)
    return branch
