"""Read the fields of any kind of config, and build it again with some of them changed."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from parity.configs import rotary
from parity.configs.names import meaning, spelling
from parity.configs.reading import Fields, fields_of, is_config, parts_of, quietly
from parity.configs.schema import parameters_of
from parity.configs.watching import attributes_of
from parity.configs.widths import is_width

WHOLE = "config"
"""The one field of a config that has none, such as a number."""

_ROTARY = (*rotary.APART, "rope_scaling")
_LABEL_TABLES = ("id2label", "label2id")


class Form:
    """One config, with a form for each that is nested in it."""

    def __init__(self, config: Any) -> None:
        self.config, self.is_transformers = config, is_config(config)
        self.parts: dict[str, Form] = {}
        self.fields: Fields
        if self.is_transformers:
            self.parts = {name: Form(part) for name, part in parts_of(config).items()}
            self._written = fields_of(config)
            self._derived: list[str] | None = None
            taken = {*parameters_of(type(config)), *_ROTARY, "tie_word_embeddings"}
            spread = rotary.spread(self._written)
            self.fields = {n: v for n, v in spread.items() if n not in self.parts}
            self.fields["num_labels"] = getattr(config, "num_labels", None)
            self.settable = {*taken, "num_labels"}
            if "head_dim" in self._derived_fields():
                self.fields["head_dim"] = None  # so that it goes on following the width
            return
        if isinstance(config, Mapping):
            fields = {name: value for name, value in config.items() if isinstance(name, str)}
        elif dataclasses.is_dataclass(config):
            fields = {f.name: getattr(config, f.name) for f in dataclasses.fields(config) if f.init}
        else:
            fields = {n: v for n, v in attributes_of(config).items() if not n.startswith("_")}
        self.parts = {n: Form(v) for n, v in fields.items() if dataclasses.is_dataclass(v)}
        self.fields = {n: v for n, v in fields.items() if n not in self.parts}
        self.settable = set(self.fields)
        if not fields and config is not None:
            self.fields = {WHOLE: config}

    def levels(self, prefix: str = "") -> dict[str, Form]:
        found = {prefix: self}
        for name, part in self.parts.items():
            found |= part.levels(f"{prefix}{name}.")
        return found

    def build(self, changes: Fields) -> Any:
        """``changes`` has dotted paths. The config's own class judges them, and may raise."""
        if not changes:
            return copy.deepcopy(self.config)
        own = copy.deepcopy({name: value for name, value in changes.items() if "." not in name})
        own = self._following(own) | own
        parts = {
            name: part.build(
                {p.partition(".")[2]: v for p, v in changes.items() if p.startswith(f"{name}.")}
            )
            for name, part in self.parts.items()
        }
        if self.is_transformers:
            return self._transformers(own, parts)
        config = copy.deepcopy(self.config)
        if not self.settable:
            return own[WHOLE]
        own = {n: tuple(v) if _was_tuple(self.fields.get(n), v) else v for n, v in own.items()}
        if dataclasses.is_dataclass(config) and not isinstance(config, type):
            return dataclasses.replace(config, **own, **parts)
        if hasattr(config, "_replace"):
            return config._replace(**own, **parts)
        for name, value in (own | parts).items():
            if isinstance(config, dict):
                config[name] = value
            else:
                setattr(config, name, value)
        return config

    def _following(self, own: Fields) -> Fields:
        """Widths that equal the hidden size keep doing so, and a list has one entry a layer."""
        found: Fields = {}
        width, depth, heads = (
            spelling(self.fields, sense) or ""
            for sense in ("hidden_size", "num_hidden_layers", "num_attention_heads")
        )
        for name, value in self.fields.items():
            is_own_size = meaning(name) == "intermediate_size"
            if width in own and is_width(name) and not is_own_size and value == self.fields[width]:
                found[name] = own[width]
            elif depth in own and isinstance(value, list) and len(value) == self.fields[depth]:
                if "layer" in name or name.endswith("_types"):
                    found[name] = [value[n % len(value)] for n in range(own[depth])]
            elif name == "rotary_dim" and value and width in own and heads in own:
                found[name] = min(value, own[width] // own[heads])
        return found

    def _transformers(self, own: Fields, parts: Fields) -> Any:
        derived = self._derived_fields()
        given = {n: v for n, v in copy.deepcopy(self._written).items() if n not in derived}
        if "num_labels" in own:
            given = {n: v for n, v in given.items() if n not in _LABEL_TABLES}
        given |= {n: v for n, v in own.items() if not (n in derived and isinstance(v, list))}
        if "rope_parameters" in self._written and given.keys() & _ROTARY:
            turning = {name: given.pop(name) for name in _ROTARY if name in given}
            given["rope_parameters"] = rotary.gathered(self.fields | turning)
        config = self._construct(given | {name: fields_of(part) for name, part in parts.items()})
        if attention := getattr(self.config, "_attn_implementation", None):
            config._attn_implementation = attention
        return config

    def _derived_fields(self) -> list[str]:
        """Those that the class works out when they are left out, as it must again from others."""
        if self._derived is None:
            self._derived, taken = [], parameters_of(type(self.config))
            for name, value in self._written.items():
                is_open = name not in taken or taken[name].default is None
                if is_open and value is not None and not isinstance(value, dict):
                    rest = {n: v for n, v in self._written.items() if n != name}
                    with suppress(Exception):
                        if getattr(self._construct(copy.deepcopy(rest)), name) == value:
                            self._derived.append(name)
        return self._derived

    def _construct(self, fields: Fields) -> Any:
        with quietly():
            return type(self.config)(**{n: v for n, v in fields.items() if n != "model_type"})


def _was_tuple(declared: Any, value: Any) -> bool:
    return isinstance(declared, tuple) and isinstance(value, list)
