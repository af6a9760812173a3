"""Watch which fields of a config some code reads."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

from parity.configs.reading import is_config
from parity.configs.rotary import APART, TYPE_KEYS

WHOLE = "*"
"""Among the reads, it says that the config was copied whole, as by ``to_dict()``."""

_BYSTANDERS = (
    "copy",
    "huggingface_hub",
    "json",
    "parity.configs",
    "transformers.configuration_utils",
    "transformers.generation",
    "transformers.integrations.heterogeneity",
)
"""Code that copies, prints or validates a whole config."""


@contextmanager
def watching(config: Any) -> Iterator[set[str]]:
    """Collect the dotted paths that are read, also from copies, nested configs and dicts.

    The config must be a spare one: its dicts are replaced. Rotary settings are given as
    transformers 4 spells them once the context has ended.
    """
    reads: set[str] = set()
    levels = dict(_levels(config, ""))
    for prefix, level in levels.items():
        for name, value in attributes_of(level).items():
            if type(value) is dict:
                object.__setattr__(level, name, _Table(value, f"{prefix}{name}.", reads))
    with ExitStack() as undo:
        for kind in {type(level) for level in levels.values()}:
            _tap(kind, levels, reads, undo)
        try:
            yield reads
        finally:
            reads |= {spread for path in reads for spread in _spread(path)}


def attributes_of(config: Any) -> dict[str, Any]:
    if hasattr(config, "__dict__"):
        return dict(vars(config))
    names = getattr(config, "_fields", None) or getattr(config, "__slots__", ())
    return {name: getattr(config, name) for name in names if hasattr(config, name)}


def _levels(config: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    yield prefix, config
    for name, value in attributes_of(config).items():
        is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
        if is_config(value) or is_record or type(value).__name__.endswith(("Config", "Args")):
            yield from _levels(value, f"{prefix}{name}.")


def _tap(kind: type, levels: dict[str, Any], reads: set[str], undo: ExitStack) -> None:
    """Patch the class: ``AutoModel`` goes by a config's exact class, and models copy configs."""
    original: Any = kind.__getattribute__
    aliases = getattr(kind, "attribute_map", {})

    def tapped(self: Any, name: str) -> Any:
        value = original(self, name)
        if name in ("__dict__", "to_dict", "to_diff_dict"):
            reads.update([WHOLE] * _is_reader())
        elif name.startswith("__"):
            pass
        elif sys._getframe(1).f_globals.get("__name__") == "dataclasses":  # asdict
            reads.add(WHOLE)
        elif _is_reader():
            prefixes = [prefix for prefix, level in levels.items() if level is self]
            prefixes = prefixes or [p for p, level in levels.items() if type(level) is type(self)]
            reads.update(prefix + aliases.get(name, name) for prefix in prefixes)
        return value

    if "__getattribute__" in vars(kind):
        undo.callback(setattr, kind, "__getattribute__", original)
    else:
        undo.callback(delattr, kind, "__getattribute__")
    kind.__getattribute__ = tapped  # type: ignore[method-assign, assignment]


def _is_reader() -> bool:
    module = sys._getframe(2).f_globals.get("__name__", "")
    return not any(module == name or module.startswith(f"{name}.") for name in _BYSTANDERS)


def _spread(path: str) -> Iterator[str]:
    for table in ("rope_parameters.", "rope_scaling."):
        prefix, found, key = path.partition(table)
        if found and key in APART:
            yield prefix + key
        elif found:
            yield f"{prefix}rope_scaling"
            yield f"{prefix}rope_scaling.{'rope_type' if key in TYPE_KEYS else key}"
            yield f"{prefix}rope_parameters.{key}"


class _Table(dict[Any, Any]):
    """A dict that notes the keys that are read."""

    def __init__(self, values: Any = (), prefix: str = "", reads: set[str] | None = None) -> None:
        super().__init__(values)
        self._prefix, self._reads = prefix, set() if reads is None else reads
        for key, value in list(super().items()):
            if type(value) is dict:
                self[key] = _Table(value, f"{prefix}{key}.", self._reads)

    def _note(self, *keys: Any) -> None:
        self._reads.update(f"{self._prefix}{key}" for key in keys if key in self)

    def __getitem__(self, key: Any) -> Any:
        self._note(*[key] * _is_reader())
        return super().__getitem__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        self._note(*[key] * _is_reader())
        return super().get(key, default)

    def pop(self, key: Any, *default: Any) -> Any:
        self._note(*[key] * _is_reader())
        return super().pop(key, *default)

    def __iter__(self) -> Iterator[Any]:
        # Overriding this makes ``**table`` and ``dict(table)`` go through ``__getitem__``.
        return super().__iter__()

    def items(self) -> Any:
        self._note(*list(self) * _is_reader())
        return super().items()

    def copy(self) -> _Table:
        return _Table(super().items(), self._prefix, self._reads)

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> _Table:
        return _Table(deepcopy(list(super().items()), memo), self._prefix, self._reads)
