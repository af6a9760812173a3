"""``parity attention``: check attention kernels against float64, and time those that are right."""

from __future__ import annotations

import argparse
import math
import sys
from pathlib import Path
from typing import Any

from parity import reproducing
from parity.commands import AGREES, DIVERGES, stopwatch
from parity.errors import UsageError
from parity.options import ATTENTION_OPTIONS, OPTIONS


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "attention",
        help="check this device's attention kernels against float64, and time them",
        description="Check each attention kernel against float64 on small cases or, with --sweep, "
        "check and time it on lengths from 128 to 4096.",
        epilog="Exit code: 0 if every kernel that ran is right, 1 if one is wrong, 2 if none ran.",
    )
    parser.add_argument("select", nargs="*", **_described("attention-select"))
    parser.add_argument("--sweep", action="store_true", help="time the kernels too")
    parser.add_argument("--kernel", action="append", default=[], **_described("attention-kernel"))
    for name, text in {
        "device": "where MindSpore's kernels run: cpu (default), gpu or ascend, or ascend:1",
        "reference-device": "where torch's kernels run (default: cpu)",
        "dtype": "only this one of float32, float16 and bfloat16",
        "reports": "where to write the results and the report (default: reports)",
    }.items():
        parser.add_argument(f"--{name}", **{**OPTIONS[name], "help": text})
    parser.add_argument("--rounds", type=int, default=5, help="the fewest timed calls (default: 5)")
    parser.add_argument(
        "--seconds", type=float, default=0.5, help="the least time on each timing (default: 0.5)"
    )
    return parser


def _described(option: str) -> dict[str, Any]:
    return {key: ATTENTION_OPTIONS[option][key] for key in ("metavar", "help")}


def run(arguments: argparse.Namespace) -> int:
    progress = stopwatch() if arguments.sweep or sys.stderr.isatty() else lambda name, step: None
    from parity.attention.kernels import has_mindspore
    from parity.attention.records import RIGHT, WRONG
    from parity.attention.report import Report
    from parity.attention.sections import attention_section
    from parity.attention.selection import Selection
    from parity.attention.timing import repeating
    from parity.frameworks.devices import Device
    from parity.report.run import NotRun, Run, asked_for
    from parity.report.saving import publish

    if arguments.rounds < 1 or not 0 <= arguments.seconds < math.inf:
        raise UsageError("Give --rounds a number from 1 up, and --seconds one from 0 up.")
    selection = Selection.parse(arguments.select, arguments.sweep, arguments.dtype)
    device, reference_device = map(Device.parse, (arguments.device, arguments.reference_device))
    progress("parity", "importing the frameworks")
    if has_mindspore():
        from parity.frameworks import mindspore_side

        mindspore_side.use_device(device, deterministic=not arguments.sweep)  # as torch is timed
    elif device.kind != "cpu":
        raise UsageError(
            "--device is for MindSpore's kernels, and MindSpore is not installed. For torch's "
            f"alone, give --reference-device={device} instead."
        )
    from parity.attention.measuring import Bench
    from parity.attention.registry import find_kernels

    bench = Bench(device, reference_device)
    trials = selection.trials(find_kernels(arguments.kernel), bench.devices)
    timer = repeating(arguments.seconds, arguments.rounds) if arguments.sweep else None
    rows = []
    try:
        for number, (kernel, case) in enumerate(trials, 1):
            progress(f"{number}/{len(trials)} {kernel.name}", f"{case.name} in {case.dtype}")
            rows.append(bench.measure(kernel, case, timer))
    finally:  # an interrupted sweep keeps what it has
        if rows:
            report = Report(rows)
            print("\n".join(report.lines()), flush=True)
            print(f"Kernels: {report.save(Path(arguments.reports or 'reports'))}")
            on = asked_for(bench.platform.device, arguments.dtype)
            found = Run.showing(attention_section(report), on, _command(arguments))
            if len(rows) < len(trials) or not any(row.status in (RIGHT, WRONG) for row in rows):
                found.not_run.append(NotRun("attention", "It was cut short, or no kernel ran."))
            print(publish(arguments.reports, found))
    if not any(row.status in (RIGHT, WRONG) for row in rows):
        raise UsageError("No kernel could run on these cases. Select other kernels or cases.")
    return AGREES if report.passed else DIVERGES


def _command(arguments: argparse.Namespace) -> str:
    options = reproducing.flags(vars(arguments), ("device", "reference-device", "dtype"))
    options += ["--sweep"] * arguments.sweep + [f"--kernel={each}" for each in arguments.kernel]
    return reproducing.command("attention", arguments.select, options)
