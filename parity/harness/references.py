"""Which reference class, and which of its configs, a config that came from elsewhere calls for."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity.configs.reading import (
    CONFIG_FILE,
    Fields,
    config_of,
    is_config,
    is_config_class,
    owner_of,
    read_config,
)
from parity.configs.shrinking import shrink
from parity.configs.translation import levels_of, translate
from parity.errors import ConfigError, UsageError

if TYPE_CHECKING:
    from parity.harness.port import Port


@dataclass(frozen=True)
class Reference:
    build: Callable[..., Any]
    config: Any
    part: str = ""
    """The prefix of the nested config that was taken, for a port of one part of a model."""
    stands_in: bool = False
    """The model's own code is not at hand, so what this class ignores may still matter."""


def config_class_of(port: Port) -> Any:
    """The transformers config class of the port's reference, or None."""
    kinds = (type(port.config), getattr(port.reference, "config_class", None))
    return next((kind for kind in kinds if is_config_class(kind)), None)


def reference_for(port: Port, config: Any, written: Fields | None = None) -> Reference:
    """A Mistral config is judged by MistralModel, even where the port's reference is LlamaModel."""
    kind = config_class_of(port)
    if kind is None:
        raise ConfigError(
            f"Port {port.name!r} cannot take a transformers config: its reference is no "
            "transformers model class, and its config= is no transformers config. Declare one."
        )
    for prefix, level in levels_of(config).items():
        if isinstance(level.config, kind):
            return Reference(port.reference, level.config, prefix)
    if config.model_type != kind.model_type and owner_of(config.model_type):
        if not isinstance(port.reference, type):
            return Reference(port.reference, config)
        if port.reference.__module__.startswith("transformers."):
            return Reference(_sibling(port, kind.model_type, config.model_type), config)
    foreign = config.model_type != kind.model_type
    if written and not foreign:
        return Reference(port.reference, config_of(written, "The config", kind))
    return Reference(port.reference, as_class(config, kind), stands_in=foreign)


def as_class(config: Any, kind: Any) -> Any:
    """The config, or the part of it, that a class of that kind takes."""
    for level in levels_of(config).values():
        if isinstance(level.config, kind):
            return level.config
    fields = translate(config, kind).plain()
    if not fields.get("is_encoder_decoder"):  # every config has it, and the class knows better
        fields.pop("is_encoder_decoder", None)
    return config_of(fields, f"The {config.model_type!r} config", kind)


def check_config(port: Port) -> None:
    """transformers' own classes take nothing but a config object."""
    kind: Any = getattr(port.reference, "config_class", None)
    home = str(getattr(inspect.getattr_static(port.reference, "__init__"), "__module__", ""))
    if not (is_config_class(kind) and home.startswith("transformers.")):
        return
    if port.config is not None and not is_config(port.config):
        found = "class" if isinstance(port.config, type) else type(port.config).__name__
        raise UsageError(
            f"Port {port.name!r}: config must be a {kind.__name__} object, not a {found}. Write "
            f"config=transformers.{kind.__name__}(...), or leave it out for a shrunk one."
        )


def concrete_reference(port: Port) -> Any:
    """For one of transformers' Auto classes, the class that it would choose."""
    auto: Any = port.reference
    if not (isinstance(auto, type) and auto.__module__.startswith("transformers.models.auto")):
        return auto
    config, classes = port.config, getattr(auto, "_model_mapping", ())
    if config is None and (local := _local_config(port)):
        config = read_config(local)
    if type(config) not in classes:
        raise UsageError(
            f"Port {port.name!r}: {auto.__name__} finds no model for the declaration's config or "
            "checkpoint on this machine. Give the model's own class as the reference, such as "
            "transformers.BertModel."
        )
    found: Any = classes[type(config)]  # type: ignore[call-overload]
    return found[0] if isinstance(found, tuple) else found


def default_config(port: Port) -> Any:
    """A smoke config for a transformers reference that declares none. It needs no network."""
    kind: Any = getattr(port.reference, "config_class", None)
    if not is_config_class(kind) or _takes_no_config(port.reference):
        return None
    if local := _local_config(port):
        return shrink(as_class(read_config(local), kind))
    return shrink(config_of({}, f"Port {port.name!r} has no config=, and the default", kind))


def port_config_of(port: Port, config: Any, dtype: str | None = "float32") -> Any:
    """What the port is built from, given the reference's config."""
    if not needs_translation(port, config):
        return config
    built = translation_of(port, config, dtype).build()
    if is_config(built) and owner_of(built.model_type) is type(built):
        built.model_type = config.model_type  # a port of several families may ask
    return built


def needs_translation(port: Port, config: Any) -> bool:
    if port.port_config is None:
        return False
    return bool(port.renames or port.fixed) or not isinstance(config, port.port_config)


def translation_of(port: Port, config: Any, dtype: str | None) -> Any:
    assert port.port_config
    return translate(config, port.port_config, port.renames, port.fixed, dtype)


def _sibling(port: Port, declared: str, wanted: str) -> Any:
    """The class that does the same task as the port's reference, for another model type."""
    import transformers
    from transformers.models.auto import modeling_auto

    name = port.reference.__name__
    for title, classes in vars(modeling_auto).items():
        if title.endswith("_MAPPING_NAMES") and title.startswith("MODEL") and wanted in classes:
            ours, theirs = (classes.get(model_type, ()) for model_type in (declared, wanted))
            if name in ([ours] if isinstance(ours, str) else ours):
                return getattr(transformers, theirs if isinstance(theirs, str) else theirs[0])
    raise ConfigError(
        f"The reference of port {port.name!r} is {name}, and transformers has no class for the "
        f"same task with model_type {wanted!r}. Declare a parity.Port with that model's class."
    )


def _takes_no_config(reference: Callable[..., Any]) -> bool:
    parameters = inspect.signature(reference).parameters.values()
    return "config" not in [p.name for p in parameters] and all(
        p.default is not p.empty for p in parameters
    )


def _local_config(port: Port) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    if not port.pretrained:
        return None
    if (in_folder := Path(port.pretrained, CONFIG_FILE)).is_file():
        return in_folder
    try:
        cached = try_to_load_from_cache(str(port.pretrained), CONFIG_FILE)
    except ValueError:  # not a hub name; loading the checkpoint will say so
        return None
    return Path(cached) if isinstance(cached, str) else None
