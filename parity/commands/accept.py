"""``parity accept``: make the last nightly run the baseline."""

from __future__ import annotations

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

from parity.commands import AGREES
from parity.errors import UsageError
from parity.nightly.stages import BASELINES, Plan


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "accept",
        help="make the last nightly run the baseline",
        description="Make what passed in the last `parity nightly` the baseline. What failed or "
        "was not selected keeps the one it has. Nothing is run.",
        epilog="Exit code: 0 if the baselines are now those of that run, 2 if not.",
    )
    for name, default, text in (
        ("reports", Plan.reports, "the run's reports, which may come from another machine"),
        ("baselines", BASELINES, "where to write"),
    ):
        described = f"{text} (default: {default})"
        parser.add_argument(
            f"--{name}", type=Path, default=default, metavar="FOLDER", help=described
        )
    return parser


def run(arguments: argparse.Namespace) -> int:
    from parity.nightly import storage
    from parity.nightly.baselines import accept
    from parity.nightly.records import Night

    path = Plan(arguments.reports).folder / storage.NIGHT_FILE
    remedy = "Run `parity nightly` first, or name its folder with --reports."
    night = storage.load(path, Night, "a nightly run", remedy)
    counts: Counter[str] = Counter()
    for what, file in accept(night, arguments.baselines):
        counts[what] += 1
        if what != "unchanged":
            print(f"{what} {file}")
    for each in (each for stage in night.stages for each in stage.observations):
        if each.failed:
            print(f"{each.snapshot.title} had a failure. Only what passed was accepted.")
    if not counts:
        raise UsageError(
            f"Nothing that has a baseline passed in the run of {night.created}. Mend it, or run "
            "other stages."
        )
    tally = ", ".join(f"{count} {what}" for what, count in counts.items())
    print(f"Baselines from the run of {night.created}: {tally}.")
    return AGREES
