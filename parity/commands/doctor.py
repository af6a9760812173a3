"""``parity doctor``: measure MindSpore's kernels and defaults against torch's."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from parity import reproducing
from parity.commands import AGREES, DIVERGES, stopwatch
from parity.options import DTYPES, OPTIONS, check_dtype


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "doctor",
        help="measure this device's kernels, and the defaults that differ from torch's",
        description="Measure MindSpore's kernels against float64 torch, in value and gradient, and "
        "find the defaults that differ from torch's.",
        epilog="Exit code: 0 if every fault is known, 1 if one is new, 2 if it could not run.",
    )
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="measure only what has this in its name, such as softmax or nn.Conv (default: all)",
    )
    device = "where the kernels run: cpu (default), gpu or ascend, or with an index, ascend:1"
    parser.add_argument("--device", **{**OPTIONS["device"], "help": device})
    parser.add_argument("--dtype", help=f"one of {', '.join(DTYPES)} (default: float32)")
    parser.add_argument("--json", metavar="FILE", help="also write every measurement to this file")
    parser.add_argument("--reports", **OPTIONS["reports"])
    return parser


def run(arguments: argparse.Namespace) -> int:
    progress = stopwatch() if sys.stderr.isatty() else lambda name, step: None
    from parity.frameworks.devices import Device

    device, dtype = Device.parse(arguments.device), check_dtype(arguments.dtype)
    progress("parity", "importing the frameworks")
    from parity.frameworks import mindspore_side

    mindspore_side.use_device(device)
    from parity.operators.examining import examine
    from parity.operators.sections import operators_section
    from parity.report.run import Run, asked_for
    from parity.report.saving import publish

    progress("parity", "measuring")
    examination = examine(device, dtype, arguments.names)
    print(examination, flush=True)
    if arguments.json is not None:
        examination.save_json(arguments.json)
    options = reproducing.flags(vars(arguments), ("device", "dtype"))
    command = reproducing.command("doctor", arguments.names, options)
    found = Run.showing(operators_section(examination), asked_for(str(device), dtype), command)
    print("", publish(arguments.reports, found), sep="\n")
    return AGREES if examination.passed else DIVERGES
