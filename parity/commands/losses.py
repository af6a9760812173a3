"""``parity losses``: judge the loss logs of two runs."""

from __future__ import annotations

import argparse
from dataclasses import replace
from typing import Any

from parity import reproducing
from parity.commands import AGREES, DIVERGES
from parity.options import OPTIONS


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "losses",
        help="judge the loss logs of two runs that were made elsewhere",
        description="Judge the logs of two runs from the same weights on the same batches.",
        epilog="Exit code: 0 if the curves agree, 1 if they part, 2 if a log could not be read.",
    )
    add = parser.add_argument
    add("reference", metavar="REFERENCE", help="CSV, JSON Lines or a trainer_state.json")
    add("port", metavar="PORT", help="the same, or what MindSpore's LossMonitor printed")
    add("--column", metavar="NAME", help="the name of the loss, if it is not a usual one")
    add(
        "--steps",
        type=int,
        metavar="N",
        help="judge only so many (default: both logs must end alike)",
    )
    add("--steps-per-epoch", type=int, metavar="N", help="default: what the logs say, or all steps")
    add("--limit", type=float, metavar="GAP", help="in the first epoch (default: 0.05)")
    add("--early-steps", type=int, metavar="N", help="how many get a tight limit (default: 5)")
    add("--early-limit", type=float, metavar="SHARE", help="of the loss, in those (default: 2e-4)")
    add("--reports", **OPTIONS["reports"])
    return parser


def run(arguments: argparse.Namespace) -> int:
    from parity.report.run import Run
    from parity.report.saving import publish
    from parity.training.logs import compare_loss_logs

    names = ("column", "steps", "steps_per_epoch", "limit", "early_steps", "early_limit")
    options = {name: given for name in names if (given := getattr(arguments, name)) is not None}
    result = compare_loss_logs(arguments.reference, arguments.port, **options)
    print(result.describe(every_table=True))
    flags = [f"--{name.replace('_', '-')}={given}" for name, given in options.items()]
    command = reproducing.command("losses", [arguments.reference, arguments.port], flags)
    print(publish(arguments.reports, Run(sections=[replace(result.section, command=command)])))
    return AGREES if result.passed else DIVERGES
