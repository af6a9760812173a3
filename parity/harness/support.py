"""Decide whether a field that the port never sees matters. In doubt, it does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from parity.configs import effects
from parity.configs.effects import UNKNOWN
from parity.configs.findings import spell
from parity.configs.names import group, meaning, spelling, value_of
from parity.configs.reading import Fields, config_of, fields_of, is_config
from parity.configs.schema import parameters_of
from parity.configs.translation import Level, levels_of
from parity.harness.probing import Probe
from parity.harness.references import Reference

Verdict = tuple[bool, str]
"""Whether it is an error, and why."""


class Judge:
    def __init__(self, declared: Any, reference: Reference, probe: Probe, seen: set[str]) -> None:
        """``declared`` is the port's own config, and ``seen`` the paths that reach the port."""
        self._declared = levels_of(declared) if is_config(declared) else {}
        self._levels = levels_of(reference.config)
        self._reference, self._probe, self._seen = reference, probe, seen

    def judge(self, prefix: str, name: str, assumed: Any = UNKNOWN) -> Verdict:
        """``assumed`` is what the port takes the field to be, if the declaration says so."""
        level = self._levels[prefix]
        value, path = level.fields[name], prefix + name
        if why := effects.harmless(name):
            return False, why
        if group(name) == "generation" and name not in parameters_of(type(level.config)):
            return False, "it acts only in generation"  # transformers 4 gives every config these
        if assumed is UNKNOWN:
            if verdict := self._by_neutral_value(prefix, name):
                return verdict
            assumed = self._assumed(prefix, name)
        if self._reference.stands_in and name not in parameters_of(type(level.config)):
            if not value:
                return False, "it is switched off"
            if not self._follows_from_others(prefix, name):
                return True, (
                    f"{type(level.config).__name__} has no such field, and the model's own code is "
                    "not at hand to show what it does"
                )
        reads = self._probe.reference_reads
        if reads is not None and path not in reads:
            return False, "the reference does not read it either"
        if assumed is not UNKNOWN and assumed == value:
            return False, "the port's declared config has the same value, and its suites cover that"
        if self._follows_from_others(prefix, name):
            return False, "it follows from fields that the port reads"
        if assumed is UNKNOWN and value is None:
            return False, "it is not set"
        return self._measured(path, value, assumed)

    def _by_neutral_value(self, prefix: str, name: str) -> Verdict | None:
        fields = self._levels[prefix].fields
        value, sense = fields[name], meaning(name)
        neutral = effects.neutral(name, fields)
        built_in = self._built_in(prefix, name)
        if built_in is not UNKNOWN:
            if sense in effects.FEATURES and value != built_in:
                return True, f"the port never reads it, and is declared for {spell(built_in)}"
        elif effects.is_idle(name, fields) or value == neutral or (not value and not neutral):
            if neutral is not UNKNOWN or effects.is_idle(name, fields):
                return False, "this value asks for nothing more"
        elif sense in effects.FEATURES:
            return True, "it changes the numbers, and the port never reads it"
        return None

    def _built_in(self, prefix: str, name: str) -> Any:
        """A feature that the declared config has on. The port passes with it, so it has it."""
        fields = self._declared_fields(prefix)
        own = spelling(fields, meaning(name))
        if own is None or meaning(name) in effects.LATENT:
            return UNKNOWN
        neutral = effects.neutral(own, fields)
        is_on = neutral is not UNKNOWN and fields[own] is not None and fields[own] != neutral
        return fields[own] if is_on else UNKNOWN

    def _assumed(self, prefix: str, name: str) -> Any:
        """The value that a port which never reads the field stands for."""
        if (built_in := self._built_in(prefix, name)) is not UNKNOWN:
            return built_in
        fields, declared = self._levels[prefix].fields, self._declared_fields(prefix)
        if (neutral := effects.neutral(name, fields)) is not UNKNOWN:
            return neutral
        own = name if name in declared else spelling(declared, meaning(name))
        if own is None:
            return UNKNOWN
        hidden = [value_of(each, "hidden_size") for each in (fields, declared)]
        sizes = [*hidden, fields[name], declared[own]]
        scales = meaning(name) == "intermediate_size" and all(type(size) is int for size in sizes)
        if scales and sizes[0] * sizes[3] == sizes[1] * sizes[2]:  # the port may build in the ratio
            return fields[name]
        return declared[own]

    def _declared_fields(self, prefix: str) -> Fields:
        return self._declared[prefix].fields if prefix in self._declared else {}

    def _follows_from_others(self, prefix: str, name: str) -> bool:
        """Whether the config class works it out from fields that reach the port."""
        level, declared = self._levels[prefix], self._declared.get(prefix)
        if not declared or type(declared.config) is not type(level.config):
            return False  # the port was not written for this class's rule
        sources = set(_sources(level, name)) - {"use_sliding_window"}
        return bool(sources) and all(prefix + source in self._seen for source in sources)

    def _measured(self, path: str, value: Any, assumed: Any) -> Verdict:
        is_size = type(value) is int and value > 2  # the declared config's is a shrunk one
        instead = "" if assumed is UNKNOWN or is_size else f" and stands for {spell(assumed)}"
        match self._probe.matters(path, value, assumed):
            case True:
                return True, f"it changes the reference's numbers; the port never reads it{instead}"
            case False:
                return False, "other values leave the reference's numbers as they are"
        return True, f"its effect could not be measured; the port never reads it{instead}"


def _sources(level: Level, name: str) -> Iterator[str]:
    """The fields that decide this one when it is left out. None if it then comes out otherwise."""
    others = {key: value for key, value in fields_of(level.config).items() if key != name}

    def derived(fields: Mapping[str, Any]) -> Any:
        return fields_of(config_of(dict(fields), "", type(level.config))).get(name, UNKNOWN)

    with suppress(Exception):
        if derived(others) != level.fields[name]:
            return
        for key, value in others.items():
            without = {other: held for other, held in others.items() if other != key}
            for trial in (without, *({**others, key: new} for new in effects.nudges(value))):
                with suppress(Exception):
                    if derived(trial) != level.fields[name]:
                        yield key
