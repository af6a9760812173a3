"""Keep the mapping from covering up a fault in one layer.

A block that uses its keys as values runs right once the two weights change places. If the other
blocks show that they belong the other way, the block is wrong and the mapping must not hide it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from parity.matching.names import across_layers, in_layer, unlikeness, usual_place
from parity.matching.roles import is_matrix
from parity.migration.sources import Source, Term
from parity.records import Entry

Layout = tuple[tuple[str, Source], ...]
"""The sources of one cell's layers, with ``#`` for the layer's number."""


def undo_exchanges(
    sources: Mapping[Entry, Source], theirs: Collection[Entry], forced: Collection[Entry]
) -> dict[Entry, Source]:
    """New sources for each cell that differs from its like only by two projections exchanged."""
    our_kinds = across_layers(entry.name for entry in sources)
    their_kinds = across_layers(entry.name for entry in theirs)
    cells: dict[str, dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for entry in sources:
        kind, path = (name.rsplit(".", 2)[0] for name in (our_kinds[entry.name], entry.name))
        if "#" in kind and sources[entry].names:
            cells[kind][path].append(entry)
    mended = {}
    for alike in cells.values():
        layouts = {
            path: tuple(
                (our_kinds[e.name], sources[e].renamed(their_kinds.__getitem__)) for e in held
            )
            for path, held in alike.items()
        }
        counts = Counter(layouts.values())
        ranks = {layout: (-count, _oddness(layout)) for layout, count in counts.items()}
        usual = min(ranks, key=ranks.__getitem__)
        for path, held in alike.items():
            layout, example = layouts[path], sources[held[0]].names[0]
            is_odd = ranks[usual] < ranks[layout] and not any(entry in forced for entry in held)
            if is_odd and _differ_by_exchange(held, layout, usual):
                for entry, (_, source) in zip(held, usual, strict=True):
                    mended[entry] = in_layer(source, example, their_kinds[example])
    read = {name for entry in mended for name in sources[entry].names}
    is_sound = {name for source in mended.values() for name in source.names} == read
    return {
        entry: source for entry, source in mended.items() if is_sound and source != sources[entry]
    }


def _oddness(layout: Layout) -> float:
    """How far it goes against the names, and against the usual order in a fused matrix."""
    total = 0.0
    for name, source in layout:
        places = [(usual_place(p.name), str(p.steps)) for p in source.parts if isinstance(p, Term)]
        total += min(unlikeness(name, other) for other in source.names) + (places != sorted(places))
    return round(total, 1)


def _differ_by_exchange(held: list[Entry], first: Layout, second: Layout) -> bool:
    def frame(layout: Layout) -> list[tuple[str, Source]]:
        return [(name, replace(source, parts=())) for name, source in layout]

    if frame(first) != frame(second):
        return False
    ours, theirs = (
        [
            part
            for entry, (_, s) in zip(held, layout, strict=True)
            if is_matrix(entry)
            for part in s.parts
        ]
        for layout in (first, second)
    )
    moved = [(a, b) for a, b in zip(ours, theirs, strict=False) if a != b]
    return len(ours) == len(theirs) and len(moved) == 2 and moved[0] == moved[1][::-1]
