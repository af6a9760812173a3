"""The ``parity`` command."""

from __future__ import annotations

import argparse
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from parity import __version__, process
from parity.commands import COULD_NOT_RUN, INTERRUPTED, complain
from parity.errors import NO_MINDSPORE, ParityError, lacks_mindspore, suggest

_COMMANDS = (
    *("check", "fuzz", "train", "ranks", "sweep", "record", "losses"),
    *("config", "convert", "weights"),
    *("doctor", "attention"),
    *("nightly", "accept", "report"),
)
"""As the help lists them: checking a port, migrating, the device, and runs."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    try:
        with process.dedicated():
            code: int = arguments.run(arguments)
        sys.stdout.flush()
        return code
    except ParityError as error:
        complain(error)
    except KeyboardInterrupt:
        complain("interrupted.")
        return INTERRUPTED
    except BrokenPipeError:  # whoever read the output, such as head, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:  # Python's own exit code, 1, would say that the port diverges
        if lacks_mindspore(error):
            complain(NO_MINDSPORE)
        else:
            traceback.print_exc()
    return COULD_NOT_RUN


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="parity",
        description="Migrate a PyTorch model to MindSpore, and check the port.",
        epilog="Start with `parity check bert`. `parity COMMAND --help` lists a command's options. "
        "Exit code: 0 if all is well, 1 if a check fails, 2 if something could not run.",
    )
    parser.add_argument("--version", action="version", version=f"parity {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        command = import_module(f"parity.commands.{name}")
        command.add_parser(subparsers).set_defaults(run=command.run)
    if not words:
        parser.exit(COULD_NOT_RUN, parser.format_help())
    if words[0].startswith("-"):
        return parser.parse_args(words)
    if words[0] not in _COMMANDS:
        near = suggest(words[0].lower(), _COMMANDS)
        parser.error(f"There is no command {words[0]!r}.{near} `parity --help` lists them.")
    own = subparsers.choices[words[0]]
    # Only the intermixed parser takes operands on both sides of an option, and it mistakes "--".
    parse = own.parse_known_args if "--" in words else own.parse_known_intermixed_args
    arguments, unknown = parse(words[1:])
    if unknown:
        word = next((word for word in unknown if word.startswith("-")), unknown[0])
        near = suggest(
            word.partition("=")[0].replace("--parity-", "--"), own._option_string_actions
        )
        own.error(f"It does not take {word}.{near}")
    return arguments
