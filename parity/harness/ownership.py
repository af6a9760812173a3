"""Who owns a ``model_type``: transformers, or one port."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from parity.configs.reading import owner_of
from parity.errors import ConfigError
from parity.harness.references import config_class_of

if TYPE_CHECKING:
    from parity.harness.port import Port

WAYS_OUT = (
    "Give the config class a prefixed model_type, such as 'mindspore_llama'. Or register nothing "
    "and build the class directly: parity.Port(reference=TheClass, config=..., model_types=())."
)


def model_types_of(port: Port) -> tuple[str, ...]:
    if port.model_types is not None:
        return tuple(port.model_types)
    kind = config_class_of(port)
    return (kind.model_type,) if kind and kind.model_type and not _rival(kind) else ()


def check_declaration(port: Port) -> None:
    """Catch a config class that takes a name of transformers' for another model."""
    theirs = config_class_of(port)
    kinds: tuple[Any, ...] = (theirs, port.port_config)
    for kind in filter(_rival, kinds):
        message = (
            f"Port {port.name!r}: {kind.__name__} has model_type {kind.model_type!r}, which "
            f"transformers already owns, so its config.json would be read as a {_rival(kind)}. "
            + WAYS_OUT.replace("llama", kind.model_type)
        )
        if port.model_types is not None and kind.model_type not in port.model_types:
            continue
        if port.model_types is not None and kind is theirs:
            raise ConfigError(message)
        warnings.warn(message, stacklevel=5)  # it still runs, since the class is built directly


def check_claims(ports: Iterable[Port]) -> None:
    """Two ports may share a reference, but not both ask for the same type."""
    owners: dict[str, Port] = {}
    for port in ports:
        for model_type in port.model_types or ():
            if owners.setdefault(model_type, port) is not port:
                raise contested(model_type, [owners[model_type], port])


def contested(model_type: str, ports: list[Port]) -> ConfigError:
    return ConfigError(
        f"model_type {model_type!r} is owned by more than one port: "
        f"{', '.join(repr(port.name) for port in ports)}. Choose one with --port. To settle it, "
        f"give the other a prefixed name, model_types=['my_{model_type}'], or model_types=(), so "
        "that its class is only built directly, when the port is named."
    )


def _rival(kind: Any) -> str | None:
    """transformers' class for the type, if this config class is not it or its heir."""
    if not getattr(kind, "model_type", None) or kind.__module__.startswith("transformers."):
        return None
    owner = owner_of(kind.model_type)
    return owner.__name__ if owner and not issubclass(kind, owner) else None
