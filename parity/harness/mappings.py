"""Find a declared port's weight mapping for a config of any size, without its weights."""

from __future__ import annotations

import copy
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from parity.configs.reading import is_config
from parity.configs.shrinking import shrink
from parity.errors import ParityError
from parity.harness.cases import Case, Settings
from parity.harness.loading import transfer_for
from parity.harness.port import Port
from parity.loading import Transfer
from parity.migration.mapping import WeightMapping


def mapping_for(declared: Port, config: Any) -> WeightMapping:
    """It is sought on a small model with the same heads, and checked on the real shapes."""
    real = Case(replace(declared, config=config))
    if is_config(config):
        with suppress(ParityError):  # the real size then gives the error, or a mapping after all
            small = _find(Case(replace(declared, config=shrink(config, keep_heads=True))))
            checked = Transfer(real.build_reference(), real.build_port(), None, small).mapping
            if all(name in small.unused or small.expects_unused(name) for name in checked.unused):
                return replace(
                    checked, notes=small.notes, is_guess=small.is_guess, dropped=small.dropped
                )
    return _find(real)


def stays_a_guess(case: Case, mapping: WeightMapping) -> bool:
    """The search knows no limits or excuses. A port that passes with its own is right."""
    if not mapping.is_guess:
        return False
    loaded = replace(case, port=replace(case.port, weights=mapping))
    with suppress(ParityError):
        return not loaded.compare(Settings.parse("cpu", "cpu", ())).passed
    return True


def untying(declared: Port, names: list[str]) -> Port:
    """The declaration with a reference class that gives these tied weights their own values."""
    kind: Any = declared.reference

    def build(model: Any, *arguments: Any) -> None:
        kind.__init__(model, *arguments)
        for name in names:
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, copy.deepcopy(model.get_parameter(name)))

    members = {"__init__": build, "__module__": kind.__module__}
    return replace(declared, reference=type(kind.__name__, (kind,), members))


def _find(case: Case) -> WeightMapping:
    mapping = transfer_for(case.port, *case.build_unloaded()).mapping
    excused = case.port.excuse.weights if case.port.excuse else ()
    dropped = [name for name in mapping.dropped if not any(fnmatchcase(name, p) for p in excused)]
    return replace(mapping, is_guess=stays_a_guess(case, mapping), dropped=tuple(dropped))
