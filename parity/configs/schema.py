"""The fields that a port's config class takes."""

from __future__ import annotations

import dataclasses
import inspect
from contextlib import suppress
from typing import Any, NamedTuple, get_args, get_type_hints

from parity.configs.reading import is_config_class

REQUIRED: Any = inspect.Parameter.empty


class Parameter(NamedTuple):
    default: Any
    part: type | None
    """The class of a nested config."""


def parameters_of(kind: type) -> dict[str, Parameter]:
    """The keywords of the class, and those of its bases as far as it passes ``**kwargs`` on."""
    found: dict[str, Parameter] = {}
    for base in kind.__mro__[:-1]:
        try:
            listed = inspect.signature(base).parameters.values()
        except ValueError:  # a built-in base, such as dict
            break
        hints = _hints(base)
        for given in listed:
            if given.kind in (given.KEYWORD_ONLY, given.POSITIONAL_OR_KEYWORD):
                default = _default(base, given)
                part = None if is_config_class(kind) else _part(hints.get(given.name), default)
                found.setdefault(given.name, Parameter(default, part))
        if not any(given.kind is given.VAR_KEYWORD for given in listed):
            break
    return found


def _hints(kind: Any) -> dict[str, Any]:
    hints: dict[str, Any] = {}
    for owner in (kind, kind.__init__):
        with suppress(NameError, TypeError):  # names that only a type checker sees
            hints |= get_type_hints(owner)
    return hints


def _default(kind: type, given: inspect.Parameter) -> Any:
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if field.name == given.name and field.default_factory is not dataclasses.MISSING:
            return field.default_factory()
    return given.default


def _part(hint: Any, default: Any) -> type | None:
    for option in (type(default), hint, *get_args(hint)):
        if isinstance(option, type) and (
            dataclasses.is_dataclass(option) or option.__name__.endswith(("Config", "Args"))
        ):
            return option
    return None
