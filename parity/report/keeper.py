"""A small process that writes the report if a run dies, as a crash of MindSpore makes it.

It hears of each test as that starts and ends, and imports nothing heavy unless it has to write.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from parity.errors import ParityError
from parity.report.tally import Tally, Test

_HOME = Path(__file__).parents[2]
"""It starts here, where no module of the project can pass for one of Python's."""


class Keeper:
    def __init__(self, folder: Path, tally: Tally, program: str = "pytest") -> None:
        given = str(Path.cwd()), str(folder), json.dumps(tally.asked), program
        self._command = [sys.executable, "-m", __name__, *given]
        self._process: subprocess.Popen[bytes] | None = None

    def tell(self, name: tuple[str, str], test: Test) -> None:
        """How the test stands if the run dies now."""
        with suppress(OSError):  # the run can do without its keeper
            self._process = self._process or subprocess.Popen(
                self._command, stdin=subprocess.PIPE, cwd=_HOME, start_new_session=True
            )
            assert self._process.stdin
            self._process.stdin.write(json.dumps([name, vars(test)]).encode() + b"\n")
            self._process.stdin.flush()

    def dismiss(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()


def _keep(project: str, folder: str, asked: str, program: str) -> str:
    tally = Tally(json.loads(asked))
    for line in sys.stdin.buffer:
        with suppress(ValueError):  # the last may be cut off
            name, test = json.loads(line)
            tally.by_name[tuple(name)] = Test(**test)
    from parity.report.run import CUT_SHORT, NotRun
    from parity.report.saving import publish

    os.chdir(project)  # the report gives paths from there
    run = tally.run()
    if run.passed:
        run.not_run.append(NotRun(program, CUT_SHORT))
    try:
        return f"{program} has died. These hold what had finished.\n{publish(folder, run)}"
    except ParityError as error:
        return str(error)


if __name__ == "__main__":
    print(f"\nparity: {_keep(*sys.argv[1:])}", file=sys.stderr)
