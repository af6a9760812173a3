"""``parity convert``: a checkpoint from one framework to the other."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from parity.commands import AGREES, stopwatch
from parity.commands.config import SOURCE_OPTIONS
from parity.emulation.emulating import on_request
from parity.options import OPTIONS

if TYPE_CHECKING:
    from parity.harness.counterparts import Counterparts

CHECKPOINT_OPTIONS: dict[str, dict[str, Any]] = {
    **SOURCE_OPTIONS,
    "--emulate": OPTIONS["emulate"],
    "--mapping": {"metavar": "FILE", "help": "a saved mapping; with it, no port is needed"},
    "--config": {
        "metavar": "SOURCE",
        "help": "a config.json, a folder or a hub name, in place of the checkpoint's own config",
    },
}


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "convert",
        help="convert a checkpoint for MindSpore, or back",
        description="Convert a Hugging Face or torch checkpoint for MindSpore, or one of "
        "MindSpore's to a folder that from_pretrained loads.",
        epilog="Exit code: 0 if the target was written, 2 if it was not.",
    )
    parser.add_argument("source", metavar="SOURCE", help="a hub name, a folder or a file")
    parser.add_argument(
        "target",
        metavar="TARGET",
        help="a .ckpt or .safetensors file for MindSpore, or a folder for the way back",
    )
    for name, settings in CHECKPOINT_OPTIONS.items():
        parser.add_argument(name, **settings)
    parser.add_argument("--save-mapping", metavar="FILE", help="write the mapping here")
    parser.add_argument(
        "--dtype", help="float32, float16, bfloat16 or float64 (default: as in the source)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace what exists")
    return parser


def counterparts(arguments: argparse.Namespace, progress: Callable[[str], None]) -> Counterparts:
    from parity.harness.counterparts import Counterparts

    given = (arguments.port, arguments.mapping, arguments.config, tuple(arguments.vouch or ()))
    return Counterparts(*given, progress, use_cpu)


def use_cpu() -> None:
    from parity.comparison import use_device

    use_device("cpu")


@on_request
def run(arguments: argparse.Namespace) -> int:
    progress = partial(stopwatch(), arguments.target)
    from parity.harness.converting import convert_with

    conversion = convert_with(
        counterparts(arguments, progress),
        arguments.source,
        arguments.target,
        arguments.dtype,
        arguments.overwrite,
        arguments.save_mapping,
    )
    print(conversion)
    return AGREES
