"""``parity check``: compare ports layer by layer."""

from __future__ import annotations

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

from parity.commands import AGREES, COULD_NOT_RUN, DIVERGES, stopwatch
from parity.commands.config import SOURCE_OPTIONS
from parity.errors import ParityError, UsageError
from parity.options import OPTIONS, RESULTS_FILE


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
    from parity.harness.registry import find_ports
    from parity.harness.selection import is_source, smoke_port, source_cases
    from parity.report.run import NotRun
    from parity.report.storage import save_results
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
    settings = Settings.parse(
        arguments.device,
        arguments.reference_device,
        arguments.limits,
        arguments.mode,
        arguments.dtype,
        arguments.emulate,
        arguments.recordings,
    )
    settings.require_devices()
    if sys.stderr.isatty():
        progress("parity", "importing the frameworks")
    settings.use_devices()
    results, not_run = [], []
    ports = find_ports(named, (), Path.cwd()) if named else []
    small = [smoke_port(port) for port in ports] if arguments.smoke else ports
    cases = cases_of(small, arguments.pretrained) if ports else []
    for source in dict.fromkeys(sources):
        progress(source, "checking the config")
        try:
            cases += source_cases(source, arguments.port, arguments.smoke, arguments.vouch, ports)
        except ParityError as error:
            not_run.append(NotRun(source, str(error)))
            print(f"parity: {error}", file=sys.stderr)
    for case in cases:
        name = case.name
        try:
            with case.built(settings, partial(progress, name)) as built:
                results.append(built.compare())
                print(results[-1], flush=True)
                name = case.generation_name
                is_due = results[-1].passed and case.may_decode
                if is_due and (decoded := built.compare_generation()) is not None:
                    results.append(decoded)
                    print(decoded, flush=True)
            del built  # or two cases' models are held at once
        except ParityError as error:
            not_run.append(NotRun(name, str(error)))
            print(f"parity: {error}", file=sys.stderr)
    print("", *summary_table(results, [case.name for case in not_run]), sep="\n")
    path = Path(arguments.reports or "reports", RESULTS_FILE)
    save_results(path, results, not_run)
    print(f"Results: {path}")
    if not_run:
        return COULD_NOT_RUN
    return AGREES if all(result.passed for result in results) else DIVERGES
