"""Find the port for a config, and give it that config."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from os import PathLike
from pathlib import Path
from typing import Any

from parity.configs.effects import harmless
from parity.configs.findings import TranslatedConfig
from parity.configs.names import meaning
from parity.configs.reading import Fields, config_of, is_config, read_fields
from parity.configs.translation import levels_of, values_by_path
from parity.errors import ConfigError, ParityError, suggest
from parity.harness.ownership import contested, model_types_of
from parity.harness.port import Port
from parity.harness.references import config_class_of, reference_for
from parity.harness.registry import installed, is_bundled, load_ports, project_ports

_NEAREST = 3


class UnroutedError(ConfigError):
    """No port owns the config's ``model_type``."""


def route(config: Any, port: str | None = None, own: Sequence[Port] = ()) -> Port:
    """The named port, or else the one that owns the config's ``model_type``.

    Args:
        port: A name, ``file.py:name`` or ``module:name``. In a whole file, the type decides.
        own: The user's ports, which go before the installed ones.
    """
    if port:
        named = [each for each in own if each.name == port] or load_ports(port, Path.cwd())
        if owner := named[0] if len(named) == 1 else _owner(config, named):
            return owner
        raise _unrouted(config, named, [], f"{port}:")
    if owner := _owner(config, own := own or project_ports()):
        return owner
    others: list[Port] = []
    bundled: list[Port] = []
    broken = []
    for name, place in installed().items():
        try:
            (bundled if is_bundled(place) else others).extend(load_ports(name, Path.cwd()))
        except ParityError as error:
            broken.append(f"The installed port {name!r} was left out. {error}")
    if owner := _owner(config, others) or _owner(config, bundled):
        return owner
    raise _unrouted(config, [*own, *others, *bundled], broken)


def with_config(
    port: Port, config: Any, written: Fields | None = None, compared: bool = False
) -> Port:
    """The declaration with this reference config in place of its own.

    Args:
        written: The config's file, so that errors name fields as it does.
        compared: A comparison follows, and will say where another family's code differs.

    Raises:
        ConfigError: The port does not support a field that changes the numbers.
    """
    from parity.harness.review import adopted, review

    reference = reference_for(port, config, written)
    review(
        vouching(port, ["model_type"] * compared, config), reference, written
    ).require_supported()
    return adopted(port, reference)


def translate_config(source: Any, port: Port | str | None = None) -> TranslatedConfig:
    """What a port makes of each field of a config. Unsupported fields raise nothing here.

    Args:
        source: A transformers config, a config.json, a folder or a hub name.
        port: A declaration or its name. By default, the config's ``model_type`` decides.
    """
    from parity.harness.review import review

    written = read_fields(source) if isinstance(source, str | PathLike) else None
    config = config_of(written, source) if written else source
    if not is_config(config):
        raise ConfigError(
            "translate_config takes a transformers config, a config.json, a folder or a hub name, "
            f"not {source!r:.60}."
        )
    port = port if isinstance(port, Port) else route(config, port)
    return review(port, reference_for(port, config, written), written)


def vouching(port: Port, names: Sequence[str], config: Any) -> Port:
    """The declaration with more fields vouched for, as ``--vouch`` gives them."""
    if not names:
        return port
    values = values_by_path(levels_of(config))
    known = {"model_type", "rope_parameters", *values, *(p.rpartition(".")[2] for p in values)}
    for name in set(names) - known - set(config.attribute_map):
        raise ConfigError(f"The config has no field {name!r} to vouch for.{suggest(name, known)}")
    if not isinstance(port.vouch, Mapping):
        return replace(port, vouch=(*port.vouch, *names))
    held = {path: v for path, v in values.items() if {path, path.rpartition(".")[2]} & {*names}}
    return replace(port, vouch={**port.vouch, **held})


def _owner(config: Any, ports: Sequence[Port]) -> Port | None:
    owners = [port for port in ports if config.model_type in model_types_of(port)]
    if len({id(port) for port in owners}) > 1:
        raise contested(config.model_type, owners)
    return owners[0] if owners else None


def _unrouted(config: Any, ports: list[Port], remarks: list[str], place: str = "") -> ConfigError:
    ranked = sorted(
        ((*_nearness(config, port), port) for port in ports if config_class_of(port)),
        key=lambda entry: -entry[0],
    )[:_NEAREST]
    lines = [
        f"No port is declared for model_type {config.model_type!r}."
        if config.model_type
        else "The config has no model_type, so it leads to no port."
    ]
    if ranked:
        lines[0] += " The nearest ports:"
        lines += [f"  {port.name}: {why}" for _, why, port in ranked]
        lines += [f"Route it to one with --port {place}{ranked[0][2].name}."]
    lines[-1] += " For a port of your own, give --port file.py:name."
    return UnroutedError("\n".join([*lines, *remarks]))


def _nearness(config: Any, port: Port) -> tuple[float, str]:
    """By the fields that the two configs have, and by the spelling of their types."""
    kind = config_class_of(port)
    theirs = structure_of(config)
    ours = structure_of(port.config) if is_config(port.config) else set()
    senses = [{meaning(name) for name in names} for names in (theirs, ours)]
    overlap = sum(len(a & b) / max(len(a | b), 1) for a, b in ((theirs, ours), senses))
    given = config.model_type.lower()
    spelt = max(
        1.0 if name in given else SequenceMatcher(None, given, name).ratio() ** 2
        for name in (kind.model_type or port.name, *model_types_of(port))
    )
    lacking = sorted(name for name in theirs if meaning(name) not in senses[1])
    why = f"for {kind.model_type!r}, has {len(theirs) - len(lacking)} of the {len(theirs)} fields"
    if lacking:
        why += f"; lacks {', '.join(lacking[:5])}{', ...' * (len(lacking) > 5)}"
    return overlap + 0.6 * spelt, why


def structure_of(config: Any) -> set[str]:
    """The names of the fields that describe the model."""
    from transformers import PretrainedConfig

    common = PretrainedConfig().to_dict()
    names = {name for level in levels_of(config).values() for name in level.fields}
    return {n for n in names if n not in common and (not harmless(n) or "drop" in n)}
