"""Find the config, the port and the mapping for a checkpoint.

A mapping that is given, or kept in the checkpoint, needs no port, and so no framework.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity.configs.reading import CONFIG_FILE, Fields, config_of, is_config, read_fields
from parity.conversion.models import Models
from parity.conversion.origin import Origin
from parity.conversion.reading import Place, is_on_hub
from parity.errors import CheckpointError, UsageError
from parity.migration.mapping import Rules, WeightMapping
from parity.wording import some

if TYPE_CHECKING:
    from parity.harness.port import Port

type PortName = Port | str


@dataclass(frozen=True)
class Counterparts:
    """What the user said about a checkpoint."""

    port: PortName | None = None
    mapping: Rules | None = None
    config: Any = None
    vouch: tuple[str, ...] = ()
    progress: Callable[[str], None] = lambda step: None
    set_up: Callable[[], None] = lambda: None
    """Called before a port is imported."""

    def models(self, source: Place, origin: Origin | None = None, back: bool = False) -> Models:
        """``origin`` is what the port's checkpoint keeps. ``back``: the source is the port's."""
        mapping = origin.mapping if origin else None
        if self.mapping is not None:
            given = WeightMapping.of(self.mapping)
            if not given.rules:
                raise UsageError("The mapping has no rules. Leave it out to have one found.")
            mapping = replace(given, saved_as=given.saved_as or (mapping or given).saved_as)
        fields = self._fields(source, origin, back)
        if back and fields and not (origin and origin.config == fields):
            self._require_model_type(fields)
        if self.port is None and mapping and (fields or origin or not back):
            return Models(mapping, fields)
        if self.port is None and fields is None:
            raise UsageError(
                f"{source} comes with no config. Give the model's config.json, folder or hub name "
                "with --config, or give a declared port with --port."
            )
        self.progress("building the port")
        self.set_up()
        return self._with_port(source, fields, mapping)

    def _require_model_type(self, fields: Fields) -> None:
        if _is_place(self.config) and not fields.get("model_type"):
            raise UsageError(
                f"{self.config} has no model_type, so from_pretrained would reject a folder with "
                "it. It may be the port's own config. Give --config the reference's config.json, "
                "folder or hub name."
            )

    def _fields(self, source: Place, origin: Origin | None, back: bool) -> Fields | None:
        if is_config(self.config):
            return plain_fields(self.config)
        if self.config is not None:
            if not _is_place(self.config):
                raise UsageError(
                    "config takes a transformers config, a config.json, a folder or a hub name, "
                    f"not {self.config!r:.60}."
                )
            return read_fields(self.config)
        if back:
            return origin.config if origin else None
        path = Path(source).expanduser()
        beside = (path if path.is_dir() else path.parent) / CONFIG_FILE
        if is_on_hub(source):
            return read_fields(source)
        return read_fields(beside) if beside.is_file() else None

    def _with_port(
        self, source: Place, fields: Fields | None, mapping: WeightMapping | None
    ) -> Models:
        from parity.frameworks import (
            mindspore_side,
            mindspore_weights,
            torch_side,
            transformers_weights,
        )
        from parity.harness import routing
        from parity.harness.cases import Case
        from parity.harness.mappings import mapping_for, untying
        from parity.harness.trials import confirms

        declared = sized = self._declared(source, fields)
        notes = []
        if fields and is_config(declared.config):
            config = config_of(fields, self.config if _is_place(self.config) else source)
            vouched = routing.vouching(declared, self.vouch, config)
            sized = routing.with_config(vouched, config, fields)
        elif is_config(declared.config):
            fields = plain_fields(declared.config)
            notes.append(f"{source} has no config, so that of port {declared.name!r} was used.")
        is_found = mapping is None
        if mapping is None:
            self.progress("finding the mapping")
            with mindspore_side.fresh_state(), torch_side.one_thread():
                _require_moves_only(declared)
                mapping = mapping_for(sized, sized.config)
        reference = transformers_weights.reference_of(Case(sized).build_reference())
        rules = mapping

        def trial() -> bool:
            self.progress("trying the mapping")
            return confirms(sized, rules)

        def find_untied(names: list[str]) -> WeightMapping:
            with mindspore_side.fresh_state(), torch_side.one_thread():
                return mapping_for(untying(sized, names), sized.config)

        again = find_untied if is_found and hasattr(sized.reference, "from_pretrained") else None
        models = Models(rules, fields, reference, None, tuple(notes), trial, is_found, again)
        return models.with_port(mindspore_weights.inventory(Case(sized).build_port()))

    def _declared(self, source: Place, fields: Fields | None) -> Port:
        from parity.harness.port import Port
        from parity.harness.registry import find_ports
        from parity.harness.routing import route

        if isinstance(self.port, Port):
            return self.port
        if self.port is not None and not isinstance(self.port, str):
            raise UsageError(f"port takes a parity.Port or its name, not {self.port!r:.60}.")
        ports = find_ports([self.port], (), Path.cwd()) if self.port else []
        if len(ports) == 1:
            return ports[0]
        if fields is None:
            raise UsageError(
                f"{self.port} declares {', '.join(port.name for port in ports)}. Name one of them "
                "after a colon."
            )
        return route(config_of(fields, source), self.port)


def plain_fields(config: Any) -> Fields:
    """As its config.json would hold them."""
    fields: Fields = json.loads(config.to_json_string(use_diff=False))
    return fields


def _is_place(candidate: Any) -> bool:
    return isinstance(candidate, str | PathLike)


def _require_moves_only(declared: Port) -> None:
    """A mapping would leave out any arithmetic that the declaration's weights function does."""
    from parity.harness.cases import Case
    from parity.harness.weights import Weights

    if not callable(declared.weights):
        return
    if unequal := Weights.of(Case(declared)).differences.names("values"):
        raise CheckpointError(
            f"The weights function of port {declared.name!r} gives {some(unequal)} other values "
            "than the mapping that was found, which only moves numbers. Move any arithmetic into "
            "the port's code, or write the rules and give them with --mapping."
        )
