"""What a command finds: printed as it comes, and saved as a report at the end."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from parity.commands import AGREES, COULD_NOT_RUN, DIVERGES, complain
from parity.errors import ParityError
from parity.report.run import CUT_SHORT, Check, NotRun, Run, asked_for
from parity.report.saving import publish
from parity.report.text import summary_table
from parity.result import Result


class Findings:
    def __init__(self, arguments: argparse.Namespace) -> None:
        given = vars(arguments)
        self.on = asked_for(arguments.device, given.get("dtype"), given.get("mode"))
        self.run = Run()

    @property
    def exit_code(self) -> int:
        return COULD_NOT_RUN if self.run.not_run else AGREES if self.run.passed else DIVERGES

    def add(self, result: Result, subject: str, suite: str, command: str) -> None:
        self.run.results.append(result)
        self.run.checks.append(Check.of(result, subject, suite, command))
        print(result, flush=True)

    def add_error(
        self, error: ParityError, name: str, subject: str, suite: str, command: str
    ) -> None:
        """``name`` is what its result would have been called."""
        self.run.not_run.append(NotRun(name, str(error)))
        self.run.checks.append(Check(subject, suite, *self.on, "failed", str(error), command, name))
        complain(error)

    def print_table(self) -> None:
        run = self.run
        print("", *summary_table(run.results, [case.name for case in run.not_run]), sep="\n")


@contextmanager
def reported(arguments: argparse.Namespace) -> Iterator[Findings]:
    """Write the report when the block ends. An interrupted one keeps what had finished."""
    found = Findings(arguments)
    try:
        yield found
    except KeyboardInterrupt:
        found.run.not_run.append(NotRun("parity", CUT_SHORT))
        print(publish(arguments.reports, found.run))
        raise
    print(publish(arguments.reports, found.run))
