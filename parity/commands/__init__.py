"""The subcommands. Each has a module with ``add_parser(subparsers)`` and ``run(arguments)``.

They import the frameworks only in ``run``, so that ``--help`` is instant.
"""

import sys
import time
from collections.abc import Callable

AGREES, DIVERGES, COULD_NOT_RUN = 0, 1, 2
INTERRUPTED = 130


def complain(error: object) -> None:
    print(f"parity: {error}", file=sys.stderr)


def stopwatch() -> Callable[[str, str], None]:
    """A function that shows a name's next step on standard error, with the time since now."""
    started = time.monotonic()

    def progress(name: str, step: str) -> None:
        print(f"[{time.monotonic() - started:5.1f}s] {name}: {step}", file=sys.stderr, flush=True)

    return progress
