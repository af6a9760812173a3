"""``parity train``: compare how ports train."""

from __future__ import annotations

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity import reproducing
from parity.commands import complain, stopwatch
from parity.errors import ParityError, UsageError
from parity.options import OPTIONS

if TYPE_CHECKING:
    from parity.commands.findings import Findings
    from parity.harness.cases import Case, Progress, Settings
    from parity.training.declaration import Level

_OPTIONS = [name for name in OPTIONS if name not in ("recordings", "memory")]


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "train",
        help="compare gradients, optimizers, loss curves, mixed precision and batches",
        description="Train ports beside their references, and name what makes them part.",
        epilog="Exit code: 0 if every port agrees, 1 if one diverges, 2 if one could not run.",
    )
    add = parser.add_argument
    add("ports", nargs="+", metavar="PORT", help="a name such as bert, file.py:name or module:name")
    add("--steps", type=int, metavar="N", help="how long to train (default: 40, or as declared)")
    add(
        "--amp",
        action="append",
        default=[],
        metavar="LEVEL",
        help="O1, O2, O3 or auto; may be repeated (default: as declared, or auto)",
    )
    for name in _OPTIONS:
        add(f"--{name}", **OPTIONS[name])
    return parser


def run(arguments: argparse.Namespace) -> int:
    progress = stopwatch()
    from parity.commands.findings import reported
    from parity.harness.cases import Settings, cases_of
    from parity.harness.registry import find_ports, require_known, spec_of
    from parity.training.declaration import check_count, levels_of

    check_count(arguments.steps, "--steps")
    levels = levels_of([level for given in arguments.amp for level in given.split(",")])
    require_known(arguments.ports)
    settings = Settings.of(arguments)
    settings.require_devices()
    settings.use_devices()
    cases = cases_of(find_ports(arguments.ports, (), Path.cwd()), arguments.pretrained)
    with reported(arguments) as found:
        for case in cases:
            given = {**vars(arguments), "pretrained": case.pretrained}
            options = reproducing.flags(given, _OPTIONS) + [f"--amp={level}" for level in levels]
            options += [f"--steps={arguments.steps}"] * bool(arguments.steps)
            spec = spec_of(case.port, arguments.ports, (), Path.cwd())
            command = reproducing.command("train", [spec], options)
            tell = partial(progress, case.name)
            _train(case, settings, arguments.steps, levels, command, found, tell)
    return found.exit_code


def _train(
    case: Case,
    settings: Settings,
    steps: int | None,
    levels: list[Level],
    command: str,
    found: Findings,
    progress: Progress,
) -> None:
    from parity.report.run import Check, NotRun, platform
    from parity.training.declared import checks_of, gradients_of

    failures = []
    found.begin(case.name, "gradients", command)
    try:
        if case.port.training is False:
            raise UsageError(f"Port {case.name!r} declares training=False, so it is not trained.")
        gradients = gradients_of(case, replace(settings, mode=None), progress)
        found.add(gradients, case.name, "gradients", command)
        found.begin(case.name, "training", command)
        for result in checks_of(case, settings, True, steps, levels, progress):
            found.run.sections.append(replace(result.section, ran_on=platform(*found.on)))
            failures += [str(result)] * (not result.passed)
            print(result.describe(every_table=True), flush=True)
    except ParityError as error:
        found.run.not_run.append(NotRun(case.name, str(error)))
        failures.append(str(error))
        complain(error)
    status: Any = "failed" if failures else "passed"
    told = "\n".join(failures)
    found.run.checks.append(Check(case.name, "training", *found.on, status, told, command))
