"""``parity check``: compare ports layer by layer."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity import reproducing
from parity.commands import stopwatch
from parity.commands.config import SOURCE_OPTIONS
from parity.emulation.emulating import emulating_if
from parity.errors import ParityError, UsageError
from parity.options import OPTIONS

if TYPE_CHECKING:
    from parity.commands.findings import Findings
    from parity.harness.cases import Case, Progress, Settings


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "check",
        help="compare ports layer by layer and name the culprits",
        description="Compare ports with their references, layer by layer, and name the culprits.",
        epilog="Exit code: 0 if every port agrees, 1 if one diverges, 2 if one could not run.",
    )
    parser.add_argument(
        "ports",
        nargs="+",
        metavar="PORT|SOURCE",
        help="a port (a name such as bert, file.py:name or module:name), or a source (a hub name, "
        "a checkpoint's folder or a config.json) whose model_type leads to one",
    )
    for name, settings in SOURCE_OPTIONS.items():
        parser.add_argument(name, **settings)
    parser.add_argument(
        "--smoke",
        action="store_true",
        help="check the architecture on the shrunk config, with no weights downloaded",
    )
    for name, settings in OPTIONS.items():
        parser.add_argument(f"--{name}", **settings)
    return parser


def run(arguments: argparse.Namespace) -> int:
    progress = stopwatch()
    from parity.commands.findings import reported
    from parity.harness.cases import Settings, cases_of
    from parity.harness.registry import find_ports, require_known, spec_of
    from parity.harness.selection import is_source, smoke_port, source_cases, sources_among

    likely = bool(arguments.port or arguments.smoke)
    if arguments.smoke and arguments.pretrained:
        raise UsageError("--smoke loads no checkpoint and --pretrained does. Give one of them.")
    require_known(spec for spec in arguments.ports if not is_source(spec, likely))
    settings = Settings.of(arguments)
    settings.require_devices()
    if sys.stderr.isatty():
        progress("parity", "importing the frameworks")
    settings.use_devices()
    sources = sources_among(arguments.ports, (), likely)
    named = [spec for spec in arguments.ports if spec not in sources]
    if (arguments.port or arguments.vouch) and not sources:
        raise UsageError(
            f"--port and --vouch go with a checkpoint or a config, and {named[0]!r} is a port. For "
            "a checkpoint of that name, give its owner too, or its folder as ./name."
        )
    ports = find_ports(named, (), Path.cwd()) if named else []
    specs = {port.name: spec_of(port, named, (), Path.cwd()) for port in ports}
    small = [smoke_port(port) for port in ports] if arguments.smoke else ports
    cases = []
    for case in cases_of(small, arguments.pretrained) if ports else []:
        spec = specs[case.port.name]
        cases.append((replace(case, spec=spec), _command(arguments, [spec], case.pretrained)))
    with reported(arguments) as found:
        for source in dict.fromkeys(sources):
            progress(source, "checking the config")
            command = _command(arguments, [source, *named], None)
            try:
                with emulating_if(settings.emulate):
                    given = arguments.port, arguments.smoke, arguments.vouch
                    cases += [(case, command) for case in source_cases(source, *given, ports)]
            except ParityError as error:
                found.add_error(error, source, source, "config", command)
        for case, command in cases:
            _check(case, settings, command, found, partial(progress, case.name))
        found.print_table()
    return found.exit_code


def _check(
    case: Case, settings: Settings, command: str, found: Findings, progress: Progress
) -> None:
    name, suite = case.name, "forward"
    found.begin(case.name, suite, command)
    try:
        with case.built(settings, progress) as built:
            found.add(result := built.compare(), case.name, suite, command)
            name, suite = case.generation_name, "generation"
            if result.passed and case.may_decode:
                found.begin(case.name, suite, command)
                if (decoded := built.compare_generation()) is not None:
                    found.add(decoded, case.name, suite, command)
    except ParityError as error:
        found.add_error(error, name, case.name, suite, command)
    if not settings.recordings:  # the config is checked against the live reference
        from parity.harness.sections import config_sections

        ran_on = found.run.checks[-1].ran_on
        with emulating_if(settings.emulate):
            found.run.sections.extend(replace(s, ran_on=ran_on) for s in config_sections(case))


def _command(arguments: argparse.Namespace, specs: list[str], pretrained: bool | None) -> str:
    """What runs one case again. For a source, ``pretrained`` is None."""
    given = {**vars(arguments), "pretrained": bool(pretrained)}
    options = reproducing.flags(given, OPTIONS) + ["--smoke"] * arguments.smoke
    if pretrained is None:
        options += [f"--port={arguments.port}"] * bool(arguments.port)
        options += [f"--vouch={name}" for name in arguments.vouch]
    return reproducing.command("check", specs, options)
