"""``parity train``: compare how ports train."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity import reproducing
from parity.commands import AGREES, COULD_NOT_RUN, DIVERGES, stopwatch
from parity.errors import ParityError, UsageError
from parity.options import OPTIONS

if TYPE_CHECKING:
    from parity.harness.cases import Case, Settings
    from parity.result import Result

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
    from parity.harness.cases import Settings, cases_of
    from parity.harness.registry import find_ports, spec_of
    from parity.report.run import Check, NotRun, Run, asked_for, platform
    from parity.report.saving import publish
    from parity.training.declaration import check_count, levels_of
    from parity.training.declared import checks_of

    check_count(arguments.steps, "--steps")
    levels = levels_of([level for given in arguments.amp for level in given.split(",")])
    devices = arguments.device, arguments.reference_device
    settings = Settings.parse(
        *devices, arguments.limits, arguments.mode, arguments.dtype, arguments.emulate
    )
    settings.require_devices()
    settings.use_devices()
    found, on = Run(), asked_for(arguments.device, arguments.dtype, arguments.mode)
    for case in cases_of(find_ports(arguments.ports, (), Path.cwd()), arguments.pretrained):
        options = reproducing.flags({**vars(arguments), "pretrained": case.pretrained}, _OPTIONS)
        options += [f"--amp={level}" for level in levels]
        options += [f"--steps={arguments.steps}"] * bool(arguments.steps)
        spec = spec_of(case.port, arguments.ports, (), Path.cwd())
        command, tell = reproducing.command("train", [spec], options), partial(progress, case.name)
        failures = []
        try:
            if case.port.training is False:
                raise UsageError(
                    f"Port {case.name!r} declares training=False, so it is not trained."
                )
            found.results.append(gradients := _gradients(case, settings, tell))
            found.checks.append(Check.of(gradients, case.name, "gradients", command))
            print(gradients, flush=True)
            for result in checks_of(case, settings, True, arguments.steps, levels, tell):
                found.sections.append(replace(result.section, ran_on=platform(*on)))
                failures += [str(result)] * (not result.passed)
                print(result.describe(every_table=True), flush=True)
        except ParityError as error:
            found.not_run.append(NotRun(case.name, str(error)))
            failures.append(str(error))
            print(f"parity: {error}", file=sys.stderr)
        status: Any = "failed" if failures else "passed"
        found.checks.append(Check(case.name, "training", *on, status, "\n".join(failures), command))
    print(publish(arguments.reports, found))
    return COULD_NOT_RUN if found.not_run else AGREES if found.passed else DIVERGES


def _gradients(case: Case, settings: Settings, progress: Any) -> Result:
    from parity.gradient_comparison import compare_gradients

    training = case.port.training
    with case.built(replace(settings, mode=None), progress) as built:
        options = {key: built.options[key] for key in ("limits", "mapping", "excuse", "progress")}
        loss, name = training.loss if training else None, f"{case.name}-gradients"
        return compare_gradients(*built.arguments, loss=loss, name=name, **options)
