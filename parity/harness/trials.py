"""Judge a mapping that was given by running the port with it."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from parity.configs.reading import is_config
from parity.configs.shrinking import shrink
from parity.errors import CheckpointError, ParityError
from parity.frameworks import mindspore_side, mindspore_weights, torch_side
from parity.harness.cases import Case, Settings
from parity.harness.mappings import mapping_for
from parity.harness.port import Port
from parity.judging.limits import Excuses
from parity.migration.mapping import WeightMapping
from parity.migration.sources import Source
from parity.migration.templates import template
from parity.wording import some


def confirms(declared: Port, given: WeightMapping) -> bool:
    """Whether the rules are right for the declared config. False if running cannot tell.

    A rule that reads no weight, such as ``keep()``, is the user's choice and is not judged.

    Raises:
        CheckpointError: The port agrees with its reference, but not with these rules.
    """
    paths = _paths(declared)
    sources = _reading(given, paths)
    own: dict[str, Source] = {}
    with suppress(ParityError), mindspore_side.fresh_state(), torch_side.one_thread():
        found = mapping_for(declared, declared.config)
        own = found.for_port(paths)
    differing = [path for path, source in sources.items() if own.get(path) != source]
    if not differing and not callable(declared.weights):
        return True
    for sized in _sizes(declared, given, differing):
        try:
            if _agrees(sized, _reading(given, _paths(sized))):
                return True
        except ParityError:  # a rule such as reshape holds only at the real size
            continue
        with suppress(ParityError):
            if _agrees(sized, {} if declared.weights is None else declared.weights):
                break
        return False
    else:
        return False
    first = next((path for path in differing if path in own), None)
    cause = (
        f"The rules for {some(differing, 3)} differ: {first} is {sources[first]} and should be "
        f"{own[first]}. Correct them, or leave out --mapping to have the rules found."
        if first
        else "Its weights function does what these rules do not. Correct them, or move any "
        "arithmetic into the port's code."
    )
    raise CheckpointError(
        f"The mapping is wrong for this config: on seeded weights, port {declared.name!r} differs "
        f"from its reference with it, and agrees when it is loaded as declared. {cause}"
    )


def _paths(declared: Port) -> list[str]:
    return list(mindspore_weights.inventory(Case(declared).build_port()).tensors)


def _reading(mapping: WeightMapping, paths: Collection[str]) -> dict[str, Source]:
    return {path: source for path, source in mapping.for_port(paths).items() if source.names}


def _sizes(declared: Port, given: WeightMapping, differing: list[str]) -> Iterator[Port]:
    """A small model with the same heads, if it uses every rule in doubt, and then the real one."""
    small = None
    with suppress(ParityError):
        if is_config(declared.config):
            shrunk = replace(declared, config=shrink(declared.config, keep_heads=True))
            if _holding(given, differing) <= _holding(given, _paths(shrunk)):
                small = shrunk
    yield from filter(None, (small, declared))


def _holding(mapping: WeightMapping, paths: Collection[str]) -> set[str | None]:
    """The left sides of the rules that hold for these weights."""
    keys = sorted(mapping.rules, key=lambda key: len(template(key).variables))
    return {next((k for k in keys if template(k).match(p) is not None), None) for p in paths}


def _agrees(declared: Port, weights: Any) -> bool:
    """Weights that one side lacks are excused, since a conversion checks those by their names."""
    excuse = replace(declared.excuse or Excuses(), weights=("*",))
    case = Case(replace(declared, weights=weights, excuse=excuse))
    return case.compare(Settings.parse("cpu", "cpu", ())).passed
