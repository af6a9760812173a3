"""Translate a transformers config into another config class."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from parity.configs import rotary
from parity.configs.effects import FEATURES, UNKNOWN, implied, is_idle
from parity.configs.names import meaning, meanings
from parity.configs.reading import Fields, fields_of, is_config_class, parts_of, quietly
from parity.configs.schema import REQUIRED, Parameter, parameters_of
from parity.configs.watching import watching
from parity.errors import ConfigError, ParityError, suggest, summarise

_OFF = (None, 0, -1)
"""How config classes say that there is no window or cap."""


@dataclass
class Level:
    """One config of a nest: its own fields, with the rotary ones spread."""

    config: Any
    fields: Fields


@dataclass
class Target:
    """A field of the port's config. Paths are dotted."""

    path: str
    value: Any
    default: Any = REQUIRED
    origins: tuple[str, ...] = ()
    """The reference's fields that give the value."""
    overrides: str | None = None
    """The reference's field that would have given it, were the value not fixed."""
    how: str = "copied"
    """Or ``implied`` by the reference's other fields, ``fixed``, or left at the ``default``."""


@dataclass
class Translation:
    kind: type
    values: dict[str, Any] = field(default_factory=dict)
    """The keyword arguments. A nested config's is a `Translation`."""
    targets: list[Target] = field(default_factory=list)

    def build(self) -> Any:
        values = {
            name: value.build() if isinstance(value, Translation) else _copied(value)
            for name, value in self.values.items()
        }
        with quietly():
            return self.kind(**values)

    def plain(self) -> Fields:
        return {
            name: value.plain() if isinstance(value, Translation) else value
            for name, value in self.values.items()
        }


def levels_of(config: Any, prefix: str = "") -> dict[str, Level]:
    """The config and those nested in it, by the prefix of their fields' paths."""
    parts = parts_of(config)
    fields = {name: value for name, value in fields_of(config).items() if name not in parts}
    levels = {prefix: Level(config, rotary.spread(fields))}
    for name, part in parts.items():
        levels |= levels_of(part, f"{prefix}{name}.")
    return levels


def values_by_path(levels: Mapping[str, Level]) -> Fields:
    return {p + name: value for p, level in levels.items() for name, value in level.fields.items()}


def translate(
    config: Any,
    kind: type,
    renames: Mapping[str, str] | None = None,
    fixed: Mapping[str, Any] | None = None,
    dtype: str | None = None,
) -> Translation:
    """Give each field of ``kind`` its value, by the user's rules, by name or by meaning.

    Args:
        renames: The reference's paths to the port's.
        fixed: The port's paths to values, or to functions of the reference's config.
        dtype: What the port's dtype fields get in place of the config's.
    """
    translator = _Translator(config, renames or {}, fixed or {}, dtype)
    translation = translator.level(kind, "", "")
    known = [target.path for target in translation.targets]
    for rule, paths in (("renames", translator.renames), ("fixed", translator.fixed)):
        for path in paths:
            if path not in known:
                raise ConfigError(
                    f"{rule}= names {path!r}, which {kind.__name__} does not take."
                    f"{suggest(path, known)} Its fields are: {', '.join(known)}."
                )
    return translation


class _Translator:
    def __init__(
        self, config: Any, renames: Mapping[str, str], fixed: Mapping[str, Any], dtype: str | None
    ) -> None:
        self.config, self.fixed, self.dtype = config, fixed, dtype
        self.levels = levels_of(config)
        self.values = values_by_path(self.levels)
        self.renames = {theirs: ours for ours, theirs in renames.items()}

    def level(self, kind: type, prefix: str, source: str) -> Translation:
        """Fill one class, whose fields are under ``prefix``, from the fields under ``source``."""
        result = Translation(kind)
        parameters = parameters_of(kind)
        senses = meanings(parameters)
        fields = self.levels[source].fields
        for name, parameter in parameters.items():
            path = prefix + name
            inner = parameter.part and path not in self.fixed and self._part(name, path, source)
            if parameter.part and inner:
                result.values[name] = self.level(parameter.part, f"{path}.", inner)
                result.targets += [*result.values[name].targets, Target(path, None, how="part")]
            elif name == "rope_parameters" and "rope_theta" in fields and not self._has_rule(path):
                result.values[name] = rotary.gathered(fields)
                result.targets += [
                    Target(prefix + key, fields[key], origins=(source + key,))
                    for key in (*rotary.APART, "rope_scaling")
                    if key in fields
                ]
            else:
                target = self._target(kind, path, senses[name], parameter, source)
                result.targets.append(target)
                if target.how != "default":
                    result.values[name] = target.value
        if is_config_class(kind):
            self._carry_the_rest(result, prefix, source)
        return result

    def _has_rule(self, path: str) -> bool:
        return path in self.fixed or path in self.renames

    def _part(self, name: str, path: str, source: str) -> str | None:
        """The nested config that fills this one, or the same level if the port only groups it."""
        if path in self.renames:
            inner = f"{self.renames[path]}."
            if inner not in self.levels:
                raise ConfigError(
                    f"renames= fills the nested config {path!r} from {self.renames[path]!r}, which "
                    f"is not nested in the reference's config.{suggest(inner, self.levels)}"
                )
            return inner
        stem = name.removesuffix("_config").removesuffix("_cfg")
        names = (f"{source}{stem}_config.", f"{source}{stem}.")
        return next((inner for inner in names if inner in self.levels), None)

    def _target(
        self, kind: type, path: str, sense: str, parameter: Parameter, source: str
    ) -> Target:
        default, name = parameter.default, path.rpartition(".")[2]
        origin = self._renamed(path) or self._match(name, sense, source)
        if path in self.fixed:
            return self._fixed(path, default, origin)
        if origin:
            source = origin[: origin.rfind(".") + 1]
        fields = self.levels[source].fields
        value = self.values[origin] if origin else None
        own = origin and origin.removeprefix(source)
        if own and meaning(own) == "sliding_window" and is_idle(own, fields):
            value = value if is_config_class(kind) else None
        if sense == "dtype":
            value = _like(default, self.dtype or value or "float32")
        elif value is None and sense in FEATURES and default in _OFF:
            value = default
        elif value is None and sense.endswith("_token_id") and _needs_number(kind, default):
            return Target(path, default, default, how="default")
        elif value is None and (usual := implied(own or sense, fields)) is not UNKNOWN:
            value = usual
        elif not origin and default is REQUIRED:
            raise ConfigError(
                f"{kind.__name__} needs {path!r}, and the reference's config has no field of that "
                f"meaning.{suggest(name, self.values)} Give parity.Port "
                f"renames={{'the reference's name': {path!r}}}, or fixed={{{path!r}: ...}}."
            )
        elif not origin:
            return Target(path, default, default, how="default")
        if origin and meaning(origin) == "rope_scaling" and value:
            value = {**value, "type": rotary.type_of(value)}  # ports read either spelling
        if origin:
            return Target(path, value, default, (origin,))
        return Target(path, value, default, how="default" if value == default else "implied")

    def _renamed(self, path: str) -> str | None:
        if path not in self.renames:
            return None
        prefix, dot, name = self.renames[path].replace("rope_parameters.", "").rpartition(".")
        level = self.levels.get(prefix + dot)
        aliases = level.config.attribute_map if level else {}
        origin: str = prefix + dot + aliases.get(name, name)
        if origin in self.values:
            return origin
        if meaning(origin) in FEATURES:  # another family's config may well lack it
            return None
        raise ConfigError(
            f"renames= takes {path!r} from {self.renames[path]!r}, which the reference's config "
            f"does not have.{suggest(origin, self.values)} It goes from the reference's name to "
            "the port's."
        )

    def _match(self, name: str, sense: str, source: str) -> str | None:
        level = self.levels[source]
        aliases = level.config.attribute_map
        declared = parameters_of(type(level.config))
        alike = [field for field, its in meanings(level.fields).items() if its == sense]
        alike += [f for f in (aliases.get(name), aliases.get(sense), name) if f in level.fields]
        if alike:
            # A field that the class declares goes before a leftover in the file.
            return source + min(alike, key=lambda f: (f not in declared, f != name))
        for inner in self.levels:  # a flat config for a nested one: vision_hidden_size
            stem = inner.removeprefix(source).removesuffix(".").removesuffix("_config") + "_"
            if inner != source and inner.startswith(source) and name.startswith(stem):
                rest = name.removeprefix(stem)
                return self._match(rest, meaning(rest), inner)
        return None

    def _fixed(self, path: str, default: Any, origin: str | None) -> Target:
        value = self.fixed[path]
        if isinstance(value, type) or not callable(value) or _is_dtype(value):
            same = origin and self.values[origin] == value
            origins = (origin,) if origin and same else ()
            return Target(path, value, default, origins, None if same else origin, "fixed")
        spare = copy.deepcopy(self.config)
        try:
            with watching(spare) as reads:
                value(spare)
            value = value(copy.deepcopy(self.config))
        except ParityError:
            raise
        except Exception as error:
            raise ConfigError(
                f"The function that fixed= gives for {path!r} raised {summarise(error)}"
            ) from error
        return Target(path, value, default, tuple(sorted(reads & set(self.values))), how="fixed")

    def _carry_the_rest(self, result: Translation, prefix: str, source: str) -> None:
        """A transformers config holds any field, and the port may look for it there."""
        used = {origin for target in result.targets for origin in target.origins}
        taken = {*result.values, *getattr(result.kind, "attribute_map", {}), "model_type"}
        for name, value in self.levels[source].fields.items():
            is_property = isinstance(getattr(result.kind, name, None), property)
            settable = not is_property or name == "rope_scaling"
            if source + name not in used and name not in taken and settable:
                result.values[name] = value
                result.targets.append(Target(prefix + name, value, origins=(source + name,)))
        for name, part in parts_of(self.levels[source].config).items():
            result.values[name] = fields_of(part)
            result.targets += [
                Target(prefix + path.removeprefix(source), value, origins=(path,))
                for path, value in self.values.items()
                if path.startswith(f"{source}{name}.")
            ]


def _needs_number(kind: type, default: Any) -> bool:
    """Outside transformers, a class whose default is a number seldom copes with None."""
    return type(default) is int and not is_config_class(kind)


def _is_dtype(value: Any) -> bool:
    return type(value).__module__.startswith("mindspore")


def _like(default: Any, dtype: str) -> Any:
    """The dtype in the form of the port's default: a name, or MindSpore's object."""
    if not _is_dtype(default):
        return dtype
    from parity.frameworks.mindspore_side import dtype_named

    return dtype_named(dtype)


def _copied(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, dict | list) else value
