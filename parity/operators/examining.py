"""Measure the chosen kernels and defaults on the device that is in use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from parity.errors import UsageError, suggest
from parity.frameworks.devices import Device
from parity.operators import catalogue, defaults
from parity.operators.known import known_on
from parity.operators.measuring import measure, platform_of
from parity.operators.report import Examination


def examine(device: Device, dtype: str | None = None, parts: Sequence[str] = ()) -> Examination:
    """``parts`` select what has one of them in its name, in any case. By default, everything."""
    names = [each.name for group in (catalogue.OPERATORS, catalogue.DEFAULTS) for each in group]
    chosen = set() if parts else set(names)
    for part in parts:
        if not (matches := [name for name in names if part.lower() in name.lower()]):
            short = dict.fromkeys(name.partition("(")[0].rpartition(".")[2] for name in names)
            raise UsageError(
                f"Nothing that is measured has {part!r} in its name.{suggest(part, short)}"
            )
        chosen.update(matches)
    platform = platform_of(device, dtype)
    known = known_on(platform)
    kernels = {
        operator.name: [
            replace(found, known=known.get((found.operator, found.probe, found.aspect)))
            for found in measure(operator, platform.dtype)
        ]
        for operator in catalogue.OPERATORS
        if operator.name in chosen
    }
    readings = [defaults.read(each) for each in catalogue.DEFAULTS if each.name in chosen]
    return Examination(platform, kernels, readings)
