"""Short ways to name many weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from parity.records import pattern_of


def some(names: Iterable[str], most: int = 6) -> str:
    """The names, with the same weight of several layers as one entry."""
    alike = defaultdict(list)
    for name in names:
        alike[pattern_of(name)].append(name)
    groups = list(alike.values())
    entries = [
        ", ".join(group) if len(group) < 3 else f"{group[0]} and {len(group) - 1} like it"
        for group in groups[:most]
    ]
    if rest := sum(map(len, groups[most:])):
        entries.append(f"and {rest} more")
    return ", ".join(entries)


def sentences(groups: Mapping[str, Collection[str]]) -> list[str]:
    """Each text that has names, with them in place of its ``{}``."""
    return [text.format(some(names)) for text, names in groups.items() if names]


def size(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count / 1e3:.1f} kB"
