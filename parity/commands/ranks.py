"""``parity ranks``: compare ports that run on several processes."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from parity import reproducing
from parity.commands import stopwatch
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
    from parity.commands.findings import reported
    from parity.harness.cases import Settings, cases_of
    from parity.harness.registry import find_ports, require_known, spec_of
    from parity.ranks.cases import compare_case, ways_of
    from parity.ranks.cluster import Cluster
    from parity.ranks.comparison import title_of

    require_known(arguments.ports)
    settings = Settings.of(arguments)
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
        with reported(arguments) as found:
            for case, word in declared:
                if word not in (arguments.only or words):
                    continue
                name = title_of(case.name, word, cluster.ranks)
                given = {**vars(arguments), "pretrained": case.pretrained}
                options = [f"--only={word}", *reproducing.flags(given, (*RANK_OPTIONS, *_SHARED))]
                spec = spec_of(case.port, arguments.ports, (), Path.cwd())
                check = case.name, "ranks", reproducing.command("ranks", [spec], options)
                progress(name, "comparing")
                found.begin(*check)
                try:
                    found.add(compare_case(case, word, cluster, settings), *check)
                except ParityError as error:
                    found.add_error(error, name, *check)
            found.print_table()
    return found.exit_code
