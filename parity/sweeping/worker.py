"""The process that imports the library and compares, so that a crash costs one architecture."""

from __future__ import annotations

import os
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from parity.errors import CheckpointError, ModelError, ParityError, UsageError, summarise
from parity.harness.cases import Case, Settings
from parity.harness.port import Port
from parity.harness.registry import import_source
from parity.report.run import NotRun
from parity.result import Result
from parity.sweeping.architectures import Architecture, declare, find_architectures, without_cache
from parity.sweeping.summary import UNCACHED

_START_SECONDS = 600
_LAST_WORDS = 300


@dataclass(frozen=True)
class Job:
    library: str
    """A module's name or file."""
    folder: Path
    """Where to look for it."""
    settings: Settings
    attention: str = "eager"
    seconds: float = 300
    """The most that one architecture may take."""


def compare_one(library: ModuleType, architecture: Architecture, job: Job) -> Result | NotRun:
    try:
        return _compare(declare(library, architecture, job.attention), job.settings)
    except ParityError as error:
        return NotRun(architecture.name, str(error))
    except Exception as error:
        trace = "".join(traceback.format_tb(error.__traceback__)[-3:])
        return NotRun(architecture.name, f"Comparing it raised {summarise(error)}\n{trace}")


def _compare(declared: Port, settings: Settings) -> Result:
    """A port that raises is tried again without its cache, which one pass does not need."""
    try:
        return Case(declared).compare(settings)
    except (ModelError, CheckpointError) as error:
        raised = error if isinstance(error, ModelError) else error.__cause__  # while it was loaded
        if getattr(raised, "side", "") == "port" and (uncached := without_cache(declared)):
            with suppress(ParityError):
                result = Case(uncached).compare(settings)
                note = f"{UNCACHED} {str(error).splitlines()[0]}"
                return replace(result, notes=[*result.notes, note])
        raise


def _serve(job: Job, scratch: Path, pipe: Connection) -> None:
    """Libraries print and write files as they please, so both go to the scratch folder."""
    with (scratch / "log").open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    os.chdir(scratch)
    try:
        job.settings.require_devices()
        job.settings.use_devices()
        library = import_source(job.library, job.folder)
        while True:
            asked = pipe.recv()
            is_one = isinstance(asked, Architecture)
            pipe.send(
                compare_one(library, asked, job) if is_one else find_architectures(library, asked)
            )
    except ParityError as error:
        pipe.send(UsageError(str(error)))


class _Lost(Exception):
    """The process died or was stopped."""


class Worker:
    def __init__(self, job: Job, scratch: Path) -> None:
        self._job, self._scratch = job, scratch
        self._process: Any = None

    def find(self, names: Sequence[str]) -> list[Architecture]:
        try:
            found: list[Architecture] = self._ask(list(names), _START_SECONDS)
        except _Lost as lost:
            raise UsageError(f"Importing {self._job.library} {lost}") from None
        return found

    def compare(self, architecture: Architecture) -> Result | NotRun:
        if not self._process:  # importing is not the architecture's time
            self.find([architecture.name])
        try:
            outcome: Result | NotRun = self._ask(architecture, self._job.seconds)
        except _Lost as lost:
            return NotRun(architecture.name, f"Comparing it {lost}")
        return outcome

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None

    def _ask(self, question: Any, seconds: float) -> Any:
        if not self._process:
            context = get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(self._job, self._scratch, theirs))
            self._process.start()
            theirs.close()
        log = self._scratch / "log"
        log.write_bytes(b"")
        try:
            self._pipe.send(question)
            if not self._pipe.poll(seconds):
                self.stop()
                raise _Lost(f"took over {seconds:g} s, and was stopped.")
            answer = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            code = self._process.exitcode
            self.stop()
            words = " ".join(log.read_text(errors="replace").split())[-_LAST_WORDS:]
            how = f"signal {-code}" if code < 0 else f"exit code {code}"
            raise _Lost(f"ended the process, with {how}. {words}".strip()) from None
        if isinstance(answer, ParityError):
            raise answer
        return answer


@contextmanager
def worker_for(job: Job) -> Iterator[Worker]:
    with TemporaryDirectory(prefix="parity-") as scratch:
        worker = Worker(job, Path(scratch))
        try:
            yield worker
        finally:
            worker.stop()
