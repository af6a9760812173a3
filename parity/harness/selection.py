"""Turn what the user names, ports or checkpoints or configs, into cases."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from parity.configs.effects import active_latent
from parity.configs.reading import config_of, is_config, read_fields
from parity.configs.shrinking import shrink
from parity.configs.translation import levels_of
from parity.errors import ConfigError
from parity.harness.cases import Case, cases_of
from parity.harness.ownership import model_types_of
from parity.harness.port import Port
from parity.harness.registry import find_ports, installed, project_ports, spec_of
from parity.harness.routing import route, vouching, with_config

_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.index.json")


def is_source(spec: str, likely: bool = False) -> bool:
    """Whether it names a config or a checkpoint, not a port.

    A bare word is a port's name, so that a slip of the pen asks nothing of the network, unless it
    is a folder or a source is ``likely``.
    """
    if spec in installed() or spec.endswith(".py"):
        return False
    if Path(spec).exists() or spec.endswith(".json"):
        return True
    return ":" not in spec and (likely or "/" in spec or "\\" in spec)


def sources_among(specs: Sequence[str], own: Sequence[Port], likely: bool = False) -> list[str]:
    """The name of one of the project's ports is none, though a folder may have it too."""
    sources = [spec for spec in specs if is_source(spec, likely)]
    names = [port.name for port in own or project_ports()] if sources else []
    return [spec for spec in sources if spec not in names]


def select_cases(
    selected: Sequence[str], configured: Sequence[str], folder: Path, pretrained: bool
) -> list[Case]:
    """The cases of a pytest run. The configured ports have the first claim on a source."""
    own = find_ports((), configured, folder) if configured else []
    sources = sources_among(selected, own)
    named = [spec for spec in selected if spec not in sources]
    cases = []
    if named or not sources:
        cases = [
            replace(case, spec=spec_of(case.port, named, configured, folder))
            for case in cases_of(find_ports(named, configured, folder), pretrained)
        ]
    return cases + [case for source in sources for case in source_cases(source, own=own)]


def source_cases(
    source: str,
    port: str | None = None,
    smoke: bool = False,
    vouch: Sequence[str] = (),
    own: Sequence[Port] = (),
) -> list[Case]:
    """The checkpoint on its port, or the shrunk config if it has no weights or ``smoke`` is set."""
    written = read_fields(source)
    config = config_of(written, source)
    declared = vouching(route(config, port, own), vouch, config)
    try:
        routed = with_config(declared, config, written, compared=True)
    except ConfigError as error:
        if config.model_type in (types := model_types_of(declared)) or not types:
            raise
        raise ConfigError(
            f"{source} is a {config.model_type!r} model, and port {declared.name!r} is for "
            f"{types[0]!r}. Check that they are the ones you mean.\n{error}"
        ) from error
    title, path = f"{declared.name}[{source}]", Path(source).expanduser()
    if smoke or path.is_file():
        return [Case(smoke_port(routed), title=f"{title}-smoke", spec=source)]
    if path.is_dir() and not any(any(path.glob(name)) for name in _WEIGHT_FILES):
        raise ConfigError(
            f"The folder {path} has a config and no weights. Add --smoke to check the "
            "architecture without them."
        )
    if not hasattr(routed.reference, "from_pretrained"):
        raise ConfigError(
            f"The reference of port {declared.name!r} has no from_pretrained(), so it cannot load "
            f"{source}. Declare a transformers model class, or add --smoke."
        )
    # Real text ends long before a real window does, so only the shrunk config shows such features.
    small = []
    if any(active_latent(level.fields) for level in levels_of(routed.config).values()):
        small = [Case(smoke_port(routed), title=f"{title}-smoke", spec=source)]
    real = replace(routed, pretrained=path if path.is_dir() else source)
    return [*small, Case(real, pretrained=True, title=title, spec=source)]


def smoke_port(port: Port) -> Port:
    return replace(port, config=shrink(port.config)) if is_config(port.config) else port
