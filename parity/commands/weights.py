"""``parity weights``: how a port's weights differ from its reference's."""

from __future__ import annotations

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

from parity.commands import AGREES, COULD_NOT_RUN, DIVERGES, stopwatch
from parity.commands.convert import CHECKPOINT_OPTIONS, counterparts, use_cpu
from parity.emulation.emulating import on_request
from parity.errors import CheckpointError, ParityError, UsageError
from parity.options import OPTIONS


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "weights",
        help="list the weights that are missing, unused, or of another shape, dtype or value",
        usage="%(prog)s PORT [PORT ...] [options]\n       %(prog)s REFERENCE CHECKPOINT [options]",
        description="Compare a declared port's weights with its reference's, or a MindSpore "
        "checkpoint with the reference's checkpoint.",
        epilog="Exit code: 0 if they are equal, 1 if they differ, 2 if they could not be compared.",
    )
    parser.add_argument(
        "names",
        nargs="+",
        metavar="NAME",
        help="ports; or a hub name, folder or file, and then a .ckpt or .safetensors file",
    )
    for name, settings in CHECKPOINT_OPTIONS.items():
        parser.add_argument(name, **settings)
    parser.add_argument("--pretrained", **OPTIONS["pretrained"])
    parser.add_argument(
        "--dtype", help="the dtype that the port's floats should have (default: the reference's)"
    )
    parser.add_argument("--all", action="store_true", help="list every layer's differences")
    return parser


@on_request
def run(arguments: argparse.Namespace) -> int:
    from parity.conversion.reading import PORT_SUFFIXES
    from parity.harness.weights import compare_checkpoints

    names = arguments.names
    if not any(name.endswith(PORT_SUFFIXES) for name in names):
        return _run_ports(arguments)
    if len(names) != 2 or arguments.pretrained:
        raise UsageError(
            "To compare checkpoints, give the reference's and then the MindSpore one, without "
            "--pretrained."
        )
    known = counterparts(arguments, partial(stopwatch(), names[1]))
    found = compare_checkpoints(known, names[0], names[1], arguments.dtype)
    print(found.text(arguments.all))
    return AGREES if found.passed else DIVERGES


def _run_ports(arguments: argparse.Namespace) -> int:
    for option in CHECKPOINT_OPTIONS:
        if option != "--emulate" and getattr(arguments, option.removeprefix("--")):
            raise UsageError(
                f"{option} goes with two checkpoints. Name the reference's and then a .ckpt or "
                ".safetensors file, or leave it out."
            )
    progress = stopwatch()
    from parity.harness.selection import select_cases
    from parity.harness.weights import Weights

    use_cpu()
    code = AGREES
    for case in select_cases(arguments.names, (), Path.cwd(), arguments.pretrained):
        progress(case.name, "loading the weights")
        try:
            weights = Weights.of(case, arguments.dtype)
            if weights.guess:
                raise CheckpointError(
                    f"The weights of {case.name} cannot be judged. {weights.guess}"
                )
            found = weights.differences
            print(found.text(arguments.all), flush=True)
            code = max(code, AGREES if found.passed else DIVERGES)
        except ParityError as error:
            print(f"parity: {error}", file=sys.stderr)
            code = COULD_NOT_RUN
    return code
