"""The ``parity`` command."""

from __future__ import annotations

import argparse
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from pkgutil import iter_modules

from parity import __version__, commands
from parity.commands import COULD_NOT_RUN
from parity.errors import ParityError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        code: int = arguments.run(arguments)
        return code
    except ParityError as error:
        print(f"parity: {error}", file=sys.stderr)
    except Exception:  # Python's own exit code, 1, would say that the port diverges
        traceback.print_exc()
    return COULD_NOT_RUN


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="parity", description="Migrate a PyTorch model to MindSpore, and check the port."
    )
    parser.add_argument("--version", action="version", version=f"parity {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for module in iter_modules(commands.__path__):
        command = import_module(f"{commands.__name__}.{module.name}")
        command.add_parser(subparsers).set_defaults(run=command.run)
    return parser
