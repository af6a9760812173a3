"""``parity sweep``: compare a library's architectures with transformers'."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from parity.commands import AGREES, COULD_NOT_RUN, DIVERGES, stopwatch
from parity.errors import UsageError
from parity.options import OPTIONS

_SHARED = ("device", "reference-device", "mode", "dtype", "limits", "emulate", "reports")


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "sweep",
        help="compare each architecture of a library that mirrors transformers",
        description="Compare a library's models with the transformers classes of the same names, "
        "on shrunk configs and seeded weights.",
        epilog="Exit code: 0 if all agree, 1 if one diverges, or else 2 if one is unable to run.",
    )
    add = parser.add_argument
    add("library", metavar="MODULE", help="where the classes are, such as mindone.transformers")
    add(
        "names",
        nargs="*",
        metavar="NAME",
        help="a model_type such as bert, or a class such as BertForMaskedLM (default: every "
        "model_type that the library has)",
    )
    add("--attention", default="eager", help="the port's attn_implementation (default: eager)")
    add(
        "--timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="give up on an architecture after this long (default: 300)",
    )
    add("--list", action="store_true", help="show the architectures, and compare nothing")
    for name in _SHARED:
        add(f"--{name}", **OPTIONS[name])
    return parser


def run(arguments: argparse.Namespace) -> int:
    progress = stopwatch()
    from parity.harness.cases import Settings
    from parity.report.saving import publish
    from parity.sweeping import summary
    from parity.sweeping.worker import Job, worker_for

    if not 0 < arguments.timeout < 10**6:
        raise UsageError(f"--timeout takes a positive number of seconds, not {arguments.timeout}.")
    settings = Settings.of(arguments)
    job = Job(arguments.library, Path.cwd(), settings, arguments.attention, arguments.timeout)
    outcomes = []
    with worker_for(job) as worker:
        progress(job.library, "importing")
        architectures = worker.find(arguments.names)
        width = max(len(architecture.name) for architecture in architectures)
        try:
            for architecture in architectures:
                if arguments.list:
                    print(f"{architecture.name:{width}}  {architecture.class_name}")
                    continue
                outcomes.append(outcome := worker.compare(architecture))
                verdict, detail = summary.verdict_of(outcome), summary.detail_of(outcome)
                print(f"{outcome.name:{width}}  {verdict:13}  {detail}", flush=True)
        except KeyboardInterrupt:
            print("parity: interrupted. The report holds what had finished.", file=sys.stderr)
    if arguments.list:
        return AGREES
    print("", summary.headline(outcomes), sep="\n")
    print(publish(arguments.reports, summary.run_of(job.library, outcomes)))
    verdicts = set(map(summary.verdict_of, outcomes))
    if summary.DIVERGES in verdicts:
        return DIVERGES
    return (
        AGREES
        if verdicts == {summary.AGREES} and len(outcomes) == len(architectures)
        else COULD_NOT_RUN
    )
