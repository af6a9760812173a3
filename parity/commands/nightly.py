"""``parity nightly``: every slow check, held to its baseline, in one report."""

from __future__ import annotations

import argparse
import math
import signal
from pathlib import Path
from typing import Any

from parity import reproducing
from parity.commands import AGREES, DIVERGES, stopwatch
from parity.errors import UsageError
from parity.nightly.stages import BASELINES, STAGES, TIMED_CASES, Plan
from parity.options import PYTEST_OPTIONS

_PASSED_ON = ("limits", "emulate", "recordings", "fuzz-seed")


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "nightly",
        help="run the slow checks, and hold them to their baselines",
        description="Run the suites in every dtype and mode, on checkpoints, under long fuzzing "
        "and against the clock. Fail on a regression too, and write one report and one JUnit file.",
        epilog="Exit code: 0 if all passed, 1 if a stage failed or crashed or something "
        "regressed, 2 if the run could not start.",
    )
    add = parser.add_argument
    for name, metavar, text in (
        ("stage", "NAME", f"only this stage of {', '.join(stage.name for stage in STAGES)}"),
        ("skip", "NAME", "not this stage"),
        ("suite", "NAME", "only this suite, such as forward"),
        ("extra", "NAME=COMMAND", "one more stage, such as 'tests=pytest tests'"),
        ("host", "NAME", "also run workers there, through ssh, at the same paths"),
    ):
        add(f"--{name}", action="append", default=[], metavar=metavar, help=f"{text}; repeatable")
    add("-k", dest="keyword", default="", metavar="EXPRESSION", help="only these tests, as pytest")
    helps = {
        "device": "cpu (default), gpu or ascend; with a card for each worker, ascend:0,1,2,3",
        "attention-select": f"which cases to time (default: {TIMED_CASES})",
        "reports": "where to write the report and keep the history (default: reports)",
    }
    for name in ("port", "reference-device", *helps, "attention-kernel", *_PASSED_ON):
        settings = PYTEST_OPTIONS[name]
        add(f"--{name}", **{**settings, "help": helps.get(name, settings["help"])})
    add(
        "--baselines",
        type=Path,
        default=BASELINES,
        metavar="FOLDER",
        help=f"where the baselines are (default: {BASELINES})",
    )
    add(
        "-n",
        "--workers",
        type=int,
        metavar="N",
        help="on each host; 0 does without xdist (default: one for each card or core, as far as "
        "memory goes)",
    )
    add(
        "--passes",
        type=int,
        default=Plan.passes,
        metavar="N",
        help="how often the kernels are timed (default: %(default)s)",
    )
    add(
        "--timeout",
        type=float,
        default=Plan.minutes,
        metavar="MINUTES",
        help="after which a stage is stopped (default: %(default)s)",
    )
    return parser


def run(arguments: argparse.Namespace) -> int:
    progress = stopwatch()
    from parity.nightly.launching import LOG_FILE, tail
    from parity.nightly.running import run_night

    plan = plan_of(arguments)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # as a CI job is cancelled
    try:
        ending = run_night(plan, progress)
    finally:
        signal.signal(signal.SIGTERM, before)
    for outcome in ending.outcomes:
        if outcome.folder and not outcome.passed:
            print(f"The end of {outcome.folder / LOG_FILE}:", tail(outcome.folder), "", sep="\n")
    print("PASSED" if ending.run.passed else "FAILED", *ending.lines, sep="\n")
    return AGREES if ending.run.passed else DIVERGES


def plan_of(arguments: argparse.Namespace) -> Plan:
    if (arguments.workers or 0) < 0 or arguments.passes < 1 or not 0 < arguments.timeout < math.inf:
        raise UsageError(
            "Give --workers a number from 0 up, --passes one from 1 up and --timeout one over 0."
        )
    return Plan(
        reports=Path(arguments.reports or Plan.reports),
        baselines=arguments.baselines,
        device=arguments.device,
        reference_device=arguments.reference_device,
        stages=arguments.stage,
        skipped=arguments.skip,
        extras=arguments.extra,
        ports=arguments.port,
        suites=arguments.suite,
        keyword=arguments.keyword,
        attention_terms=arguments.attention_select,
        attention_kernels=arguments.attention_kernel,
        passed_on=reproducing.flags(vars(arguments), _PASSED_ON, "parity-"),
        workers=arguments.workers,
        hosts=arguments.host,
        passes=arguments.passes,
        minutes=arguments.timeout,
    )
