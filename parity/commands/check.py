"""``parity check``: compare ports layer by layer."""

from __future__ import annotations

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

from parity.commands import AGREES, COULD_NOT_RUN, DIVERGES, stopwatch
from parity.errors import ParityError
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
        metavar="PORT",
        help="a name such as bert, file.py:name or module:name",
    )
    for name, settings in OPTIONS.items():
        parser.add_argument(f"--{name}", **settings)
    return parser


def run(arguments: argparse.Namespace) -> int:
    progress = stopwatch()
    from parity.harness.cases import Settings, cases_of
    from parity.harness.registry import find_ports
    from parity.report.storage import NotRun, save_results
    from parity.report.text import summary_table

    settings = Settings.parse(arguments.device, arguments.reference_device, arguments.limits)
    settings.require_devices()
    if sys.stderr.isatty():
        progress("parity", "importing the frameworks")
    settings.use_devices()
    results, not_run = [], []
    for case in cases_of(find_ports(arguments.ports, (), Path.cwd()), arguments.pretrained):
        try:
            results.append(case.compare(settings, partial(progress, case.name)))
            print(results[-1], flush=True)
        except ParityError as error:
            not_run.append(NotRun(case.name, str(error)))
            print(f"parity: {error}", file=sys.stderr)
    print("", *summary_table(results, [case.name for case in not_run]), sep="\n")
    path = Path(arguments.reports or "reports", RESULTS_FILE)
    save_results(path, results, not_run)
    print(f"Results: {path}")
    if not_run:
        return COULD_NOT_RUN
    return AGREES if all(result.passed for result in results) else DIVERGES
