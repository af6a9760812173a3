"""Run one stage in a process of its own, and read what it left."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from parity.errors import UsageError
from parity.nightly.commands import LEDGER_FILE
from parity.nightly.ledger import Ledger
from parity.nightly.stages import Stage
from parity.options import RESULTS_FILE
from parity.report.run import Run
from parity.report.storage import load_run

LOG_FILE = "log.txt"
INTERRUPTED = "It was interrupted."

_GRACE = 60
"""The seconds that an interrupted pytest has to write what it found."""
_TAIL_BYTES, _TAIL_LINES = 20_000, 40
_NO_TESTS = 5


@dataclass(frozen=True)
class Outcome:
    stage: Stage
    status: Literal["passed", "failed", "crashed", "skipped"]
    remark: str = ""
    folder: Path | None = None
    command: Sequence[str] = ()
    seconds: float = 0.0
    ledger: Ledger = field(default_factory=Ledger)
    run: Run = field(default_factory=Run)

    @property
    def passed(self) -> bool:
        return self.status in ("passed", "skipped")

    @property
    def name(self) -> str:
        return self.folder.name if self.folder else self.stage.name


def run_stage(stage: Stage, command: Sequence[str], folder: Path, minutes: float) -> Outcome:
    started = time.monotonic()
    code, remark = launch(command, folder, minutes)
    ledger, run = Ledger.read(folder / LEDGER_FILE), Run()
    if (folder / RESULTS_FILE).exists():
        try:
            run = load_run(folder / RESULTS_FILE)
        except UsageError as error:
            remark = remark or str(error)
    is_whole = stage.kind == "extra" or (ledger.finished and code in (0, 1, _NO_TESTS))
    status: Literal["passed", "failed", "crashed", "skipped"]
    if remark or not is_whole:
        status, remark = "crashed", remark or f"It stopped early, with exit code {code}."
        for test in ledger.tests:
            remark += f" {test.name} was running." * (test.status == "unfinished")
    elif stage.kind != "extra" and not ledger.tests:
        status, remark = "skipped", "No test applies."
    else:
        status = "failed" if code else "passed"
    return Outcome(stage, status, remark, folder, command, time.monotonic() - started, ledger, run)


def launch(command: Sequence[str], folder: Path, minutes: float) -> tuple[int, str]:
    """The exit code, and why it did not end by itself. No process that it started outlives it."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOG_FILE).open("wb") as log:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        except OSError as error:
            return 1, f"Cannot run {command[0]}: {error.strerror}."
    remark = ""
    try:
        try:
            process.wait(minutes * 60)
        except subprocess.TimeoutExpired:
            remark = f"It was stopped after {minutes:g} minutes."
        except KeyboardInterrupt:
            remark = INTERRUPTED
        if remark:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    if (code := process.wait()) < 0 and not remark:
        remark = f"It was ended by signal {-code} ({signal.strsignal(-code)})."
    return code, remark


def tail(folder: Path) -> str:
    """The end of a stage's log."""
    with (folder / LOG_FILE).open("rb") as log:
        log.seek(max(log.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        return "\n".join(log.read().decode(errors="replace").strip().splitlines()[-_TAIL_LINES:])
