"""Short ways to name many weights."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import groupby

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


def numbered(paths: Iterable[str]) -> str:
    """Every path, with those that differ in their first number as one: ``blocks.{0-3,7}.act``."""
    groups: dict[tuple[str, str], list[int]] = defaultdict(list)
    for path in paths:
        found = re.search(r"(?<![^.])(0|[1-9]\d*)(?![^.])", path)
        ends = (path[: found.start()], path[found.end() :]) if found else (path, "")
        groups[ends] += [int(found[0])] if found else []
    return ", ".join(
        f"{head}{_ranges(numbers)}{tail}" or "(top level)"
        for (head, tail), numbers in groups.items()
    )


def _ranges(numbers: list[int]) -> str:
    runs = [
        [n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda p: p[1] - p[0])
    ]
    spelt = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"{{{spelt}}}" if numbers[1:] else spelt


def sentences(groups: Mapping[str, Collection[str]]) -> list[str]:
    """Each text that has names, with them in place of its ``{}``."""
    return [text.format(some(names)) for text, names in groups.items() if names]


def size(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count / 1e3:.1f} kB"
