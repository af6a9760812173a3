"""Names with ``{n}`` for a layer's number, and finding the few rules that cover many layers."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import count

from parity.errors import UsageError
from parity.migration.sources import Source

_NUMBER = re.compile(r"(?<!\d)(?:0|[1-9]\d{0,5})(?!\d)")
_BRACES = re.compile(r"\{([^{}]*)\}")
_SUM = re.compile(r"(?:(-?[1-9]\d*)\*?)?([a-z]\w*)([+-]\d+)?", re.IGNORECASE)
_LETTERS = "nmkjihgf"


class Template:
    """A name in which ``{n}``, ``{n+1}`` or ``{2*n+1}`` stands for a number."""

    def __init__(self, text: str) -> None:
        pieces = _BRACES.split(text)
        self._texts = pieces[::2]
        sums = [_SUM.fullmatch(piece.replace(" ", "")) for piece in pieces[1::2]]
        self._sums = [(int(s[1] or 1), s[2], int(s[3] or 0)) for s in sums if s]
        if len(self._sums) < len(sums) or re.search(r"[{}*]", "".join(self._texts)):
            raise UsageError(
                f"{text!r} is no name. Write a layer's number as {{n}}, {{n+1}} or {{2*n}}."
            )
        self.letters = list(dict.fromkeys(variable for _, variable, _ in self._sums))
        self.variables = set(self.letters)
        self._expression = re.compile(r"(0|[1-9]\d{0,5})".join(map(re.escape, self._texts)))

    def match(self, name: str) -> dict[str, int] | None:
        if not (found := self._expression.fullmatch(name)):
            return None
        values: dict[str, int] = {}
        for (factor, variable, offset), number in zip(self._sums, found.groups(), strict=True):
            value, rest = divmod(int(number) - offset, factor)
            if rest or value < 0 or values.setdefault(variable, value) != value:
                return None
        return values

    def fill(self, values: Mapping[str, int]) -> str:
        numbers = [str(factor * values[name] + offset) for factor, name, offset in self._sums]
        return "".join(
            text + number for text, number in zip(self._texts, [*numbers, ""], strict=True)
        )


template = lru_cache(maxsize=1 << 14)(Template)


class Templates:
    """Many, of which a name is tried against few. A stack takes a rule for each expert."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._by_ending: dict[str, list[tuple[int, str]]] = defaultdict(list)
        for rank, text in enumerate(texts):
            self._by_ending[text.rpartition("}")[2]].append((rank, text))
        self._lengths = set(map(len, self._by_ending))

    def first(self, name: str) -> tuple[str, dict[str, int]] | None:
        """The first that matches, and its variables' values."""
        endings = {name[len(name) - length :] for length in self._lengths}
        for _, text in sorted(fit for end in endings for fit in self._by_ending.get(end, ())):
            if values := template(text).match(name):
                return text, values
        return None


def numbers_in(name: str) -> list[int]:
    return [int(number) for number in _NUMBER.findall(name)]


def generalise(sources: Mapping[str, Source], reference: Collection[str]) -> dict[str, Source]:
    """Rules that give exactly these sources, read from the port's names or the reference's."""
    groups: dict[tuple[str, Source], list[str]] = defaultdict(list)
    for target, source in sources.items():
        groups[_blanked(target), source.renamed(lambda name: _NUMBER.sub("#", name))].append(target)
    fitted = [rule for members in groups.values() for rule in _fit(members, sources)]
    alike: dict[str, list[str]] = defaultdict(list)
    for name in reference:
        alike[_NUMBER.sub("#", name)].append(name)
    rules = {target: (target, source) for target, source in sources.items()}
    accepted: dict[str, list[tuple[Template, list[str]]]] = defaultdict(list)
    for key, rule, members in sorted(fitted, key=lambda fit: -len(fit[2])):
        ours, rivals = template(key), accepted[_NUMBER.sub("#", members[0])]
        if any(
            any(map(ours.match, others)) or any(map(theirs.match, members))
            for theirs, others in rivals
        ):
            continue
        if rule.names:
            names = alike[_NUMBER.sub("#", sources[members[0]].names[0])]
            found = filter(None, map(template(rule.names[0]).match, names))
            if not all(ours.fill(values) in sources for values in found):
                continue
        rivals.append((ours, members))
        rules.update(dict.fromkeys(members, (key, rule)))
    return dict(rules.values())


def _blanked(name: str) -> str:
    """Without the layer numbers. A later number near the end, as in ``fc1``, names a layer."""
    tail = len(name.rsplit(".", 2)[0]) if name.count(".") > 1 else 0
    seen = count()
    return _NUMBER.sub(lambda n: n[0] if next(seen) and n.start() > tail else "#", name)


def _fit(
    members: list[str], sources: Mapping[str, Source]
) -> Iterator[tuple[str, Source, list[str]]]:
    """Rules for weights whose names, and whose sources, differ only in their numbers."""
    names = [members[0], *sources[members[0]].names]
    rows = [[n for name in (t, *sources[t].names) for n in numbers_in(name)] for t in members]
    columns = list(zip(*rows, strict=True))
    spelt = _relate(columns) if len(members) > 1 else _first_numbers(names)
    pieces = iter(spelt)
    key, *origins = (_NUMBER.sub(lambda _: next(pieces), name) for name in names)
    if all(template(origin).variables == template(key).variables for origin in origins):
        if template(key).variables:
            renames = iter(origins)
            yield key, sources[members[0]].renamed(lambda _: next(renames)), members
    elif varying := [column for column in columns if len(set(column)) > 1]:
        apart = defaultdict(list)
        for member, number in zip(members, varying[-1], strict=True):
            apart[number].append(member)
        for fewer in apart.values():
            yield from _fit(fewer, sources) if len(fewer) > 1 else ()


def _relate(columns: list[tuple[int, ...]]) -> list[str]:
    """Each column as a number, or as a sum of one variable."""
    variables: list[tuple[int, ...]] = []
    for column in sorted(columns, key=lambda column: (max(column) - min(column), min(column))):
        if len(set(column)) > 1 and not any(_line(known, column) for known in variables):
            variables.append(column)
    variables.sort(key=lambda known: next(i for i, c in enumerate(columns) if _line(known, c)))

    def spell(column: tuple[int, ...]) -> str:
        for letter, known in zip(_LETTERS, variables, strict=False):
            if line := _line(known, column):
                factor, offset = line
                return f"{{{f'{factor}*' * (factor != 1)}{letter}{f'{offset:+}' * (offset != 0)}}}"
        return str(column[0])

    return list(map(spell, columns))


def _line(xs: tuple[int, ...], ys: tuple[int, ...]) -> tuple[int, int] | None:
    other = next(i for i, x in enumerate(xs) if x != xs[0])
    factor = (ys[other] - ys[0]) // (xs[other] - xs[0])
    offset = ys[0] - factor * xs[0]
    fits = factor > 0 and all(factor * x + offset == y for x, y in zip(xs, ys, strict=True))
    return (factor, offset) if fits else None


def _first_numbers(names: list[str]) -> list[str]:
    """In a model of one layer, only being ``.0.`` on both sides marks a layer's number."""
    is_layer = len(names) > 1 and all(re.match(r"\D*\.0\..*\.", name) for name in names)
    return [
        "{n}" if is_layer and not place else str(number)
        for name in names
        for place, number in enumerate(numbers_in(name))
    ]
