"""``parity check``: compare ports layer by layer."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity import reproducing
from parity.commands import AGREES, COULD_NOT_RUN, DIVERGES, stopwatch
from parity.commands.config import SOURCE_OPTIONS
from parity.emulation.emulating import emulating_if
from parity.errors import ParityError, UsageError
from parity.options import OPTIONS

if TYPE_CHECKING:
    from parity.result import Result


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
    from parity.harness.cases import Settings, cases_of
    from parity.harness.registry import find_ports, spec_of
    from parity.harness.selection import is_source, smoke_port, source_cases
    from parity.report.run import Check, NotRun, Run, asked_for
    from parity.report.saving import publish
    from parity.report.text import summary_table

    likely = bool(arguments.port or arguments.smoke)
    sources = [spec for spec in arguments.ports if is_source(spec, likely=likely)]
    named = [spec for spec in arguments.ports if spec not in sources]
    if (arguments.port or arguments.vouch) and not sources:
        raise UsageError(
            f"--port and --vouch go with a checkpoint or a config, and {named[0]!r} is a port. For "
            "a checkpoint of that name, give its owner too, or its folder as ./name."
        )
    if arguments.smoke and arguments.pretrained:
        raise UsageError("--smoke loads no checkpoint and --pretrained does. Give one of them.")
    settings = Settings.of(arguments)
    settings.require_devices()
    if sys.stderr.isatty():
        progress("parity", "importing the frameworks")
    settings.use_devices()
    found, on = Run(), asked_for(arguments.device, arguments.dtype, arguments.mode)

    def note_error(name: str, subject: str, suite: str, command: str, error: ParityError) -> None:
        found.not_run.append(NotRun(name, str(error)))
        check = Check(subject, suite, *on, "failed", str(error), command, name)
        found.checks.append(check)
        print(f"parity: {error}", file=sys.stderr)

    def note(result: Result, subject: str, suite: str, command: str) -> None:
        found.results.append(result)
        found.checks.append(Check.of(result, subject, suite, command))
        print(result, flush=True)

    ports = find_ports(named, (), Path.cwd()) if named else []
    specs = {port.name: spec_of(port, named, (), Path.cwd()) for port in ports}
    small = [smoke_port(port) for port in ports] if arguments.smoke else ports
    cases = [
        (case, _command(arguments, [specs[case.port.name]], case.pretrained))
        for case in (cases_of(small, arguments.pretrained) if ports else [])
    ]
    for source in dict.fromkeys(sources):
        progress(source, "checking the config")
        command = _command(arguments, [source, *named], None)
        try:
            with emulating_if(settings.emulate):
                given = arguments.port, arguments.smoke, arguments.vouch
                routed = source_cases(source, *given, ports)
            cases += [(case, command) for case in routed]
        except ParityError as error:
            note_error(source, source, "config", command, error)
    for case, command in cases:
        name, suite = case.name, "forward"
        try:
            with case.built(settings, partial(progress, name)) as built:
                note(built.compare(), case.name, suite, command)
                name, suite = case.generation_name, "generation"
                is_due = found.results[-1].passed and case.may_decode
                if is_due and (decoded := built.compare_generation()) is not None:
                    note(decoded, case.name, suite, command)
            del built  # or two cases' models are held at once
        except ParityError as error:
            note_error(name, case.name, suite, command, error)
        if not settings.recordings:  # the config is checked against the live reference
            from parity.harness.sections import config_sections

            ran_on = found.checks[-1].ran_on
            with emulating_if(settings.emulate):
                sections = list(config_sections(case))
            found.sections.extend(replace(each, ran_on=ran_on) for each in sections)
    print("", *summary_table(found.results, [case.name for case in found.not_run]), sep="\n")
    print(publish(arguments.reports, found))
    return COULD_NOT_RUN if found.not_run else AGREES if found.passed else DIVERGES


def _command(arguments: argparse.Namespace, specs: list[str], pretrained: bool | None) -> str:
    """What runs one case again. For a source, ``pretrained`` is None."""
    given = {**vars(arguments), "pretrained": bool(pretrained)}
    options = reproducing.flags(given, OPTIONS) + ["--smoke"] * arguments.smoke
    if pretrained is None:
        options += [f"--port={arguments.port}"] * bool(arguments.port)
        options += [f"--vouch={name}" for name in arguments.vouch]
    return reproducing.command("check", specs, options)
