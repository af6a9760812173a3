"""What a command finds: printed as it comes, and saved as a report at the end."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from parity.commands import AGREES, COULD_NOT_RUN, DIVERGES, complain
from parity.errors import ParityError
from parity.report.keeper import Keeper
from parity.report.run import CUT_SHORT, Check, NotRun, Run, asked_for
from parity.report.saving import publish
from parity.report.storage import to_plain
from parity.report.tally import Tally, Test
from parity.report.text import summary_table
from parity.result import Result

_DIED = "The command crashed or was killed in this check, and later ones never ran."


class Findings:
    def __init__(self, arguments: argparse.Namespace) -> None:
        given = vars(arguments)
        self.on = asked_for(arguments.device, given.get("dtype"), given.get("mode"))
        self.run = Run()
        folder = Path(arguments.reports or "reports").absolute()
        self.keeper = Keeper(folder, Tally(self.on), "The command")
        self._kept = self._shown = 0

    def begin(self, subject: str, suite: str, command: str) -> None:
        """Should the process die in this check, the report says so, and has the earlier ones."""
        run = self.run
        for number, check in list(enumerate(run.checks))[self._kept :]:
            errors: list[dict[str, Any]] = [
                {"error": case.message} for case in run.not_run if case.name == check.result
            ]
            found = [{"result": to_plain(r)} for r in run.results if r.name == check.result]
            outcome = next(({"name": check.result, **each} for each in (*found, *errors)), None)
            sections, self._shown = (
                list(map(to_plain, run.sections[self._shown :])),
                len(run.sections),
            )
            told = check.command, check.command, check.status, check.message, outcome, sections
            self.keeper.tell(("", str(number)), Test(check.suite, check.subject, *told))
        self._kept = len(run.checks)
        running = Test(suite, subject, command, command, "crashed", _DIED)
        self.keeper.tell(("", str(self._kept)), running)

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
    finally:
        found.keeper.dismiss()
    print(publish(arguments.reports, found.run))
