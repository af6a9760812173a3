"""``parity ranks``: compare ports that run on several processes."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from parity import reproducing
from parity.commands import AGREES, COULD_NOT_RUN, DIVERGES, stopwatch
from parity.errors import ParityError, UsageError, suggest
from parity.options import OPTIONS, RANK_OPTIONS

_SHARED = ("device", "reference-device", "pretrained", "limits", "emulate", "reports")


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "ranks",
        help="run ports on several ranks and name the culprit layer and rank",
        description="Launch ports with msrun, data parallel and in each way that they declare, and "
        "compare them with their references on one process.",
        epilog="Exit code: 0 if every port agrees, 1 if one diverges, 2 if one could not run.",
    )
    parser.add_argument(
        "ports", nargs="+", metavar="PORT", help="a name such as bert, file.py:name or module:name"
    )
    parser.add_argument(
        "--only",
        metavar="WAY",
        action="append",
        default=[],
        help="run only this way: data, tensor, pipeline or a declared name; may be repeated",
    )
    for name, settings in {**RANK_OPTIONS, **{name: OPTIONS[name] for name in _SHARED}}.items():
        parser.add_argument(f"--{name}", **settings)
    parser.set_defaults(ranks=2)
    return parser


def run(arguments: argparse.Namespace) -> int:
    progress = stopwatch()
    from parity.harness.cases import Settings, cases_of
    from parity.harness.registry import find_ports, spec_of
    from parity.ranks.cases import compare_case, ways_of
    from parity.ranks.cluster import Cluster
    from parity.ranks.comparison import title_of
    from parity.report.run import Check, NotRun, Run, asked_for
    from parity.report.saving import publish
    from parity.report.text import summary_table

    settings = Settings.of(arguments)
    found, on = Run(), asked_for(arguments.device, None)
    with Cluster(arguments.ranks, arguments.device, arguments.rank_timeout) as cluster:
        settings.require_devices()
        settings.use_devices()
        cases = cases_of(find_ports(arguments.ports, (), Path.cwd()), arguments.pretrained)
        declared = [(case, word) for case in cases for word in ways_of(case.port)]
        words = list(dict.fromkeys(word for _, word in declared))
        if not words:
            raise UsageError("These ports declare no way to run on several ranks. See parallel=.")
        for word in set(arguments.only) - set(words):
            raise UsageError(
                f"No way is called {word!r}.{suggest(word, words)} There are: {', '.join(words)}."
            )
        for case, word in declared:
            if word not in (arguments.only or words):
                continue
            name = title_of(case.name, word, cluster.ranks)
            given = {**vars(arguments), "pretrained": case.pretrained}
            options = [f"--only={word}", *reproducing.flags(given, (*RANK_OPTIONS, *_SHARED))]
            spec = spec_of(case.port, arguments.ports, (), Path.cwd())
            command = reproducing.command("ranks", [spec], options)
            progress(name, "comparing")
            try:
                result = compare_case(case, word, cluster, settings)
            except ParityError as error:
                failed = Check(case.name, "ranks", *on, "failed", str(error), command, name)
                found.not_run.append(NotRun(name, str(error)))
                found.checks.append(failed)
                print(f"parity: {error}", file=sys.stderr)
            else:
                found.results.append(result)
                found.checks.append(Check.of(result, case.name, "ranks", command))
                print(result, flush=True)
    print("", *summary_table(found.results, [case.name for case in found.not_run]), sep="\n")
    print(publish(arguments.reports, found))
    return COULD_NOT_RUN if found.not_run else AGREES if found.passed else DIVERGES
