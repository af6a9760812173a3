"""``parity config``: translate a config for a port."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from parity.commands import AGREES, DIVERGES
from parity.emulation.emulating import on_request
from parity.errors import ConfigError, UsageError
from parity.options import OPTIONS

SOURCE_OPTIONS: dict[str, dict[str, Any]] = {
    "--port": {
        "metavar": "PORT",
        "help": "the port for the config, as a name, file.py:name or module:name (default: the one "
        "that owns its model_type)",
    },
    "--vouch": {
        "metavar": "FIELD",
        "action": "append",
        "default": [],
        "help": "a field without which the port is right; may be repeated",
    },
}


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "config",
        help="translate a config.json for a port",
        description="Show what a port makes of each field of a config, and write the translation.",
        epilog="Exit code: 0 if the port supports the config, 1 if it does not support a field "
        "that changes the numbers, 2 if that could not be told.",
    )
    parser.add_argument("source", metavar="SOURCE", help="a config.json, a folder or a hub name")
    for name, settings in SOURCE_OPTIONS.items():
        parser.add_argument(name, **settings)
    parser.add_argument("-o", "--output", metavar="FILE", help="write the port's config here")
    parser.add_argument("--emulate", **OPTIONS["emulate"])
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")
    parser.add_argument(
        "--smoke", action="store_true", help="shrink it; this needs no port for its model_type"
    )
    return parser


@on_request
def run(arguments: argparse.Namespace) -> int:
    from parity.configs.findings import save_fields
    from parity.configs.reading import config_of, locate, read_fields, saved_fields
    from parity.configs.shrinking import shrink
    from parity.configs.slips import misspelt
    from parity.frameworks.devices import Device
    from parity.harness.routing import UnroutedError, route, vouching

    source = locate(arguments.source)
    output = arguments.output and Path(arguments.output)
    if output and output.exists() and output.samefile(source):
        raise UsageError(f"{output} is the config that is being read. Give -o another file.")
    if output and output.exists() and not arguments.overwrite:
        raise UsageError(f"{output} already exists. Give --overwrite, or choose another name.")
    written = read_fields(source)
    config = config_of(written, arguments.source)

    from parity.frameworks import mindspore_side
    from parity.harness.references import reference_for
    from parity.harness.review import adopted, port_values, review

    mindspore_side.use_device(Device.parse("cpu"))
    try:
        port = vouching(route(config, arguments.port), arguments.vouch, config)
    except UnroutedError:
        if arguments.port or not arguments.smoke:
            raise
        print(f"No port owns model_type {config.model_type!r}, so the config is only shrunk.")
        for name, why in misspelt(written, config).items():
            print(f"It has {name!r}: {why}.")
        full, values = saved_fields(config), saved_fields(shrink(config))
    else:
        reference = reference_for(port, config, written)
        translated = review(port, reference, written)
        print(translated, flush=True)
        try:
            translated.require_supported()
        except ConfigError as error:
            print(f"parity: {error}", *["Nothing was written."] * bool(output), file=sys.stderr)
            return DIVERGES
        full = values = translated.values
        if arguments.smoke:
            small = replace(reference, config=shrink(reference.config))
            values = port_values(adopted(port, small))
    if arguments.smoke:
        print("", "shrunk", *_changes(full, values, "  "), sep="\n")
    if output:
        save_fields(values, output)
    print(f"Config: {output}" if output else "Give -o FILE to write the config.")
    return AGREES


def _changes(full: dict[str, Any], small: dict[str, Any], prefix: str) -> list[str]:
    from parity.configs.findings import spell

    lines = []
    for name, value in full.items():
        if isinstance(value, dict) and isinstance(small.get(name), dict):
            lines += _changes(value, small[name], f"{prefix}{name}.")
        elif small.get(name) != value:
            lines.append(f"{prefix}{name}: {spell(value, 40)} -> {spell(small.get(name), 60)}")
    return lines
