"""Find the port for a config."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from parity.errors import UsageError
from parity.harness.port import Port
from parity.harness.registry import find_ports


def route(config: Any, port: str | None = None) -> Port:
    """The named port, or else the one for the config's ``model_type``."""
    ports = find_ports([port] if port else [], (), Path.cwd())
    for candidate in ports:
        if port or getattr(candidate.config, "model_type", None) == config.model_type:
            return candidate
    raise UsageError(f"No port is declared for model_type {config.model_type!r}. Give --port.")


def with_config(port: Port, config: Any) -> Port:
    """The declaration with this reference config in place of its own."""
    return replace(port, config=config)
