"""``parity record``: save the references' runs, for a machine without torch."""

from __future__ import annotations

import argparse
import shlex
import sys
from functools import partial
from pathlib import Path
from typing import Any

from parity.commands import AGREES, COULD_NOT_RUN, stopwatch
from parity.errors import ParityError
from parity.options import OPTIONS, check_dtype


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "record",
        help="save the references' runs, to compare with on another machine",
        description="Save each port's reference run, weights and weight mapping. With "
        "--recordings, pytest and `parity check` then need no torch.",
        epilog="Exit code: 0 if every recording was made, 2 if not.",
    )
    add = parser.add_argument
    add(
        "ports",
        nargs="*",
        metavar="PORT|SOURCE",
        help="as for `parity check` (default: all installed ports)",
    )
    add("-o", "--output", default="recordings", metavar="FOLDER", help="default: recordings")
    add("--pretrained", **{**OPTIONS["pretrained"], "help": "also record each port's checkpoint"})
    add(
        "--with-weights",
        action="store_true",
        help="copy a checkpoint's weights in too, so that the other machine need not have it",
    )
    add(
        "--dtype",
        action="append",
        default=[],
        help="a half precision in which the port is to be judged; may be repeated",
    )
    for name in ("reference-device", "emulate"):
        add(f"--{name}", **OPTIONS[name])
    return parser


def run(arguments: argparse.Namespace) -> int:
    progress = stopwatch()
    dtypes = list(map(check_dtype, arguments.dtype))
    from parity.harness.cases import Settings
    from parity.harness.project import configured_ports
    from parity.harness.recorded import record_case
    from parity.harness.selection import select_cases

    settings = Settings.parse("cpu", arguments.reference_device, (), emulate=arguments.emulate)
    settings.require_devices()
    settings.use_devices()
    code, folder = AGREES, Path(arguments.output)
    for case in select_cases(arguments.ports, *configured_ports(), arguments.pretrained):
        try:
            steps = partial(progress, case.name)
            path = record_case(case, folder, settings, dtypes, arguments.with_weights, steps)
        except ParityError as error:
            print(f"parity: {error}", file=sys.stderr)
            code = COULD_NOT_RUN
        else:
            print(f"{path}: {sum(file.stat().st_size for file in path.iterdir()) / 1e6:,.1f} MB")
    if code == AGREES:
        option = shlex.quote(f"--recordings={folder}")
        print(f"To compare with them, add {option} to pytest or to `parity check`.")
    return code
