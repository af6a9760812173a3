"""`WeightMapping`: rules from the port's weight names to their sources, and their file."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import tomlkit

from parity.errors import UsageError, suggest
from parity.files import read_toml, write_text
from parity.migration.sources import KEEP, Source, Term
from parity.migration.templates import Templates, generalise, template

FORMAT = "parity-mapping"
VERSION = 1
DIFFERS = "The port differs from the reference"
"""How the note begins that says where."""

_KEYS = ("format", "version", "unused", "weights", "saved_as")
_SETTING = re.compile(r"joins?|groups|shares", re.IGNORECASE)
_WIDTH = 160


@dataclass(frozen=True)
class WeightMapping:
    """Where each of the port's weights comes from. In names, ``{n}`` is any layer's number."""

    rules: Mapping[str, Source] = field(default_factory=dict)
    unused: tuple[str, ...] = ()
    """The reference's weights that the port has no place for."""
    saved_as: Mapping[str, Source] = field(default_factory=dict)
    """The names in a MindSpore checkpoint of the parameters whose name is not their path."""
    notes: tuple[str, ...] = field(default=(), compare=False)
    """What running the port did not confirm."""
    is_guess: bool = field(default=False, compare=False)
    """It was found on a port that differs from its reference. Its file does not keep this."""
    dropped: tuple[str, ...] = field(default=(), compare=False)
    """Those unused that the reference was seen to need, and that are no task head."""

    @property
    def missing(self) -> tuple[str, ...]:
        """The port's weights that get no value."""
        return tuple(name for name, source in self.rules.items() if source == KEEP)

    @classmethod
    def summarising(
        cls,
        sources: Mapping[str, Source],
        reference: Collection[str],
        unused: Iterable[str] = (),
        saved_as: Mapping[str, str] | None = None,
        notes: Iterable[str] = (),
    ) -> WeightMapping:
        """The shortest mapping that gives each port weight its source."""
        renames = {path: Source((Term(name),)) for path, name in (saved_as or {}).items()}
        return cls(
            generalise(sources, reference),
            tuple(generalise({name: Source((Term(name),)) for name in unused}, reference)),
            generalise(renames, ()),
            tuple(notes),
        )

    def for_port(self, names: Iterable[str]) -> dict[str, Source]:
        """The source of each of these port weights that has a rule."""
        return _expand(self.rules, names)

    def for_reference(self, names: Collection[str]) -> dict[str, Source]:
        """The source of every port weight that these reference weights give rise to.

        A rule without a layer number is always there, whether or not its weights are.
        """
        targets = {key: None for key in self.rules if not template(key).variables}
        for key, source in self.rules.items():
            for origin in source.names if template(key).variables else ():
                found = filter(None, map(template(origin).match, names))
                targets.update(dict.fromkeys(map(template(key).fill, found)))
        for key in [key for key, source in self.rules.items() if not source.names]:
            targets.update(dict.fromkeys(_beside(key, list(targets))))
        return self.for_port(targets)

    def expects_unused(self, name: str) -> bool:
        return any(template(pattern).match(name) is not None for pattern in self.unused)

    def checkpoint_names(self, paths: Collection[str]) -> dict[str, str]:
        """What MindSpore's checkpoint functions call each of these parameters."""
        renamed = _expand(self.saved_as, paths)
        return {path: renamed[path].names[0] if path in renamed else path for path in paths}

    def path_of(self, saved: str) -> str:
        """The reverse of `checkpoint_names`."""
        for key, source in self.saved_as.items():
            if (values := template(source.names[0]).match(saved)) is not None:
                path = template(key).fill(values)
                if self.checkpoint_names([path])[path] == saved:
                    return path
        return saved

    def __str__(self) -> str:
        document = tomlkit.document()
        document.add(tomlkit.comment("Each rule: a weight of the port = where it comes from."))
        for note in self.notes:
            document.add(tomlkit.comment(" ".join(note.split())))
        document.update(format=FORMAT, version=VERSION)
        if self.unused:
            document["unused"] = tomlkit.item(list(self.unused)).multiline(True)
        for name, rules in (("weights", self.rules), ("saved_as", self.saved_as)):
            if rules:
                document[name] = {key: _item(key, rule.to_plain()) for key, rule in rules.items()}
        return tomlkit.dumps(document)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_text(path, str(self), "the mapping")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> WeightMapping:
        document = read_toml(path, "weight rules", megabytes=16)
        if document.get("format", FORMAT) != FORMAT:
            raise UsageError(f"{path} is not a parity mapping. Check the path.")
        if not isinstance(version := document.get("version", VERSION), int | float):
            raise UsageError(f"{path} has version = {version!r}. Write {VERSION}, without quotes.")
        if version != VERSION:
            raise UsageError(
                f"{path} has format version {version}, and this parity reads version {VERSION}. "
                "Upgrade parity."
            )
        for key in document.keys() - _KEYS:
            raise UsageError(
                f"{path} holds {key!r}.{suggest(key.lower(), _KEYS)} Rules go below a line "
                "[weights]."
            )
        try:
            unused = document.get("unused", [])
            if not isinstance(unused, list) or not all(isinstance(name, str) for name in unused):
                raise UsageError("unused must be a list of the reference's weight names.")
            for name in unused:
                template(name)
            rules, saved_as = (_parse(document.get(key, {})) for key in ("weights", "saved_as"))
            if any(len(source.names) != 1 for source in saved_as.values()):
                raise UsageError("Each entry of saved_as must be one name.")
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None
        return cls(rules, tuple(unused), saved_as)

    @classmethod
    def of(cls, rules: Rules | None) -> WeightMapping:
        """From a mapping, its file, or a dict of rules as the file's ``[weights]`` holds them."""
        if isinstance(rules, WeightMapping):
            return rules
        if isinstance(rules, str | os.PathLike):
            return cls.load(rules)
        return cls(_parse({} if rules is None else rules))


Rules = WeightMapping | Mapping[str, Any] | str | os.PathLike[str]


def _expand(rules: Mapping[str, Source], names: Iterable[str]) -> dict[str, Source]:
    """Where several rules match a name, the one with the fewest variables holds."""
    general = [key for key in rules if template(key).variables]
    keys = Templates(sorted(general, key=lambda key: len(template(key).variables)))
    sources = {}
    for name in names:
        if name in rules:
            sources[name] = rules[name]
        elif found := keys.first(name):
            key, values = found
            sources[name] = rules[key].renamed(lambda n, v=values: template(n).fill(v))  # type: ignore[misc]
    return sources


def _beside(key: str, targets: list[str]) -> list[str]:
    """A rule that reads nothing holds wherever its nearest cell with other weights is."""
    segments = key.split(".")
    for depth in range(len(segments) - 1, 0, -1):
        names = (".".join([*target.split(".")[:depth], *segments[depth:]]) for target in targets)
        if found := list(filter(template(key).match, names)):
            return found
    return []


def _parse(table: Any) -> dict[str, Source]:
    rules: dict[str, Source] = {}
    meanings: dict[str, tuple[str, Source]] = {}
    for key, plain in _flattened(table, ""):
        try:
            rules[key] = plain if isinstance(plain, Source) else Source.parse(plain)
            variables = template(key).variables
            origins = [template(origin).variables for origin in rules[key].names]
            if origins and set().union(*origins) != variables:
                raise UsageError("Each variable on one side must also be on the other.")
        except UsageError as error:
            raise UsageError(f"The rule for {key} is wrong. {error}") from None
        name, source = _example(key, rules[key])
        if meanings.setdefault(name, (key, source))[1] != source:
            raise UsageError(
                f"There are two rules for {meanings[name][0]}, and they differ. Remove one."
            )
    return rules


def _flattened(table: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """TOML reads ``a.b`` without quotes as two tables."""
    if not isinstance(table, Mapping) or not all(isinstance(key, str) for key in table):
        raise UsageError(
            "Weight rules are a parity.WeightMapping, the path of its file, or a table from the "
            f"port's weight names to the reference's; this is {table!r:.60}."
        )
    for name, plain in table.items():
        settings = plain.items() if isinstance(plain, Mapping) else ()
        is_join = any(
            _SETTING.fullmatch(str(k)) and not isinstance(v, Mapping) for k, v in settings
        )
        if settings and not is_join:
            yield from _flattened(plain, f"{prefix}{name.strip()}.")
        else:
            yield prefix + name.strip(), plain


def _example(key: str, rule: Source) -> tuple[str, Source]:
    """The rule for numbers that no layer has, which is the same whatever letters it uses."""
    values = {letter: 10 ** (7 + place) for place, letter in enumerate(template(key).letters)}
    return template(key).fill(values), rule.renamed(lambda name: template(name).fill(values))


def _item(key: str, plain: str | dict[str, Any]) -> Any:
    if isinstance(plain, str):
        return plain
    parts = tomlkit.item(plain["join"]).multiline(len(key) + len(str(plain)) > _WIDTH)
    table = tomlkit.inline_table()
    table.update({**plain, "join": parts})
    return table if len(plain) > 1 else parts
