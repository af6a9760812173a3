"""Keep a faulty port's matrices in order, and its norms and tables in their matrices' block.

Where the port is wrong whatever it is given, another block's weight may come closer by chance, or
because it partly makes up for the fault. The user would then be blamed for that choice.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from itertools import takewhile

from parity.matching.arranging import followed_by
from parity.matching.roles import is_matrix, is_wide, role_of
from parity.matching.shapes import fits, squeezed
from parity.matching.uses import Survey, Use
from parity.migration.sources import Source, Term
from parity.records import Entry, Node, pattern_of

_CONFIRMS = 0.05
"""A wrong weight puts the next tensor farther from the reference's than this."""


def shared_module(names: Iterable[str]) -> str:
    """The path, with its last dot, of the innermost module that holds all these weights."""
    paths = [name.split(".")[:-1] for name in names]
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return "".join(f"{parts[0]}." for parts in shared)


def out_of_order(sources: Mapping[Entry, Source], survey: Survey) -> int:
    """How many of the reference's matrices come later than one that needs them, or never.

    ``sources`` are in the order in which the port read them. One that never comes counts only if a
    matrix of the port has no source.
    """
    uses = {use.entry.name: use for use in reversed(survey.uses) if use.role == "matrix"}
    late = taken = needed = 0
    for source in sources.values():
        for use in [uses[name] for name in source.names if name in uses]:
            late |= use.bit & needed & ~taken
            taken, needed = taken | use.bit, needed | use.upstream
    skipped = sum(bool(use.bit & needed & ~taken) for use in uses.values())
    empty = sum(role_of(entry) == "matrix" and not s.names for entry, s in sources.items())
    return late.bit_count() + min(skipped, empty)


def is_tidier(new: Mapping[Entry, Source], old: Mapping[Entry, Source], survey: Survey) -> bool:
    """Whether its cells take their matrices from closer together, or else in a better order."""

    def rank(sources: Mapping[Entry, Source]) -> tuple[int, int]:
        depth = sum(module.count(".") for module in _modules(sources, survey).values())
        return -depth, out_of_order(sources, survey)

    return rank(new) < rank(old)


def back_in_blocks(
    sources: Mapping[Entry, Source],
    survey: Survey,
    distances: Mapping[Entry, float],
    fixed: Collection[Entry],
) -> dict[Entry, Source]:
    """New sources for the weights that left their block without evidence.

    ``sources`` are in the order in which the port read them. ``distances`` tell how wrong the first
    tensor after each weight was.
    """
    uses = {use.entry.name: use for use in reversed(survey.uses)}
    ours: dict[Hashable, list[Entry]] = defaultdict(list)
    taken = set[str]()
    for entry, source in sources.items():
        use = uses.get(source.names[0]) if source.names else None
        if entry not in fixed and _stands_alone(entry, source, use):
            role = role_of(entry) or (use.role if use else "table" if is_wide(entry) else None)
            ours[role, _lengths(entry)].append(entry)
        else:
            taken.update(source.names)
    theirs: dict[Hashable, list[Entry]] = defaultdict(list)
    for use in sorted(uses.values(), key=lambda use: use.bit):
        if not use.follows and use.entry.name not in taken:
            theirs[use.role, _lengths(use.entry)].append(use.entry)
    modules = _modules(sources, survey)
    moved: dict[Entry, Source] = {}
    for kind, entries in ours.items():
        held = {entry: "".join(sources[entry].names) for entry in entries}
        if list(held.values()) == [other.name for other in theirs[kind]]:
            continue  # a port may draw its blocks elsewhere, as with a norm that it defers
        placed = _by_block(held, theirs[kind], modules)
        strays = {entry: other for entry, other in placed.items() if other.name != held[entry]}
        if not all(held[entry] and distances.get(entry, 1) < _CONFIRMS for entry in strays):
            moved |= {e: _moved(e, sources[e], other, uses) for e, other in strays.items()}
    return moved


def _modules(sources: Mapping[Entry, Source], survey: Survey) -> dict[Node, str]:
    """For each cell with matrices in or below it, the module from which they came."""
    matrices = {use.entry.name for use in survey.uses if use.role == "matrix"}
    below: dict[Node, list[str]] = defaultdict(list)
    for entry, source in sources.items():
        for cell in _enclosing(entry) if matrices.intersection(source.names) else ():
            below[cell] += source.names
    return {cell: shared_module(names) * bool(cell.parent) for cell, names in below.items()}


def _lengths(entry: Entry) -> tuple[int, ...]:
    return tuple(sorted(squeezed(entry.shape)))


def _enclosing(entry: Entry) -> list[Node]:
    cells = entry.owners[:1]
    while parent := cells[-1].parent:
        cells.append(parent)
    return cells


def _stands_alone(entry: Entry, source: Source, use: Use | None) -> bool:
    """It is neither a matrix, nor the bias of one, nor a table that the port works out."""
    if source.names and not use:  # the reference never read it, so it has no place in the order
        return False
    if len(source.names) > 1 or role_of(entry) == "matrix" or (use and use.role == "matrix"):
        return False
    if use and not use.follows:
        return True
    mates = [w for w in entry.owners[0].weights if len(squeezed(w.shape)) > 1]
    is_learnt = entry.trainable or role_of(entry) in ("mean", "variance")
    return is_learnt and (is_matrix(entry) or not mates)


def _by_block(
    held: Mapping[Entry, str], theirs: list[Entry], modules: Mapping[Node, str]
) -> dict[Entry, Entry]:
    """From the inside out, a cell with as many as its counterpart gets those, in call order."""
    below: dict[Node, list[Entry]] = defaultdict(list)
    for entry in held:
        for cell in filter(modules.__contains__, _enclosing(entry)):
            below[cell].append(entry)
    free, placed = {other.name: other for other in theirs}, dict[Entry, Entry]()
    for cell in sorted(below, key=lambda cell: -len(cell.path)):
        entries = [entry for entry in below[cell] if entry not in placed]
        names = [name for name in free if name.startswith(modules[cell])]
        if len(entries) != len(names) or not all(
            fits(free[name].shape, entry.shape) for entry, name in zip(entries, names, strict=True)
        ):
            continue
        own = [held[entry] for entry in entries]
        if sorted(own) == sorted(names) and len(set(map(pattern_of, names))) > 1:
            names = own  # their inputs or their names told them apart
        placed |= {entry: free.pop(name) for entry, name in zip(entries, names, strict=True)}
    given = {other.name for entry, other in placed.items() if other.name != held[entry]}
    return {} if any(held[entry] in given for entry in held.keys() - placed) else placed


def _moved(entry: Entry, source: Source, other: Entry, uses: Mapping[str, Use]) -> Source:
    """It keeps the layout that it had."""
    use = uses[source.names[0]] if source.names else None
    if use and not use.follows and use.entry.shape == other.shape:
        return source.renamed(lambda _: other.name)
    return followed_by(Source((Term(other.name),)), fits(other.shape, entry.shape)[0].steps)
