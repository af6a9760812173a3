"""Run msrun, and end all that it started once standard input closes.

That happens however the launching process ends, a SIGKILL included. msrun itself leaves its
scheduler running after a rank dies, and each rank has a session of its own.
"""

import os
import select
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil


def main(folder: Path, command: list[str]) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    msrun = psutil.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    started: set[psutil.Process] = {msrun}
    try:
        while not select.select([sys.stdin], [], [], 0.25)[0]:
            if msrun.poll() is not None:
                (folder / "ended").touch()
            started.update(_below(msrun))
            for process in [process for process in started if not process.is_running()]:
                _kill(process)  # now, before its number can be given to a stranger
                started.remove(process)
    finally:
        with suppress(psutil.NoSuchProcess):
            msrun.suspend()  # or it may start another rank meanwhile
        started.update([child for process in started for child in _below(process)])
        for process in started:
            _kill(process)
        for _ in range(200):
            if not any(map(_is_alive, psutil.wait_procs(started, timeout=0.05)[1])):
                break
        shutil.rmtree(folder, ignore_errors=True)


def _below(process: psutil.Process) -> list[psutil.Process]:
    try:
        return list(process.children(recursive=True)) if process.is_running() else []
    except psutil.NoSuchProcess:
        return []


def _kill(process: psutil.Process) -> None:
    """With the group that it leads or led, which holds the children that it left behind."""
    if process.is_running() or not psutil.pid_exists(process.pid):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    with suppress(psutil.NoSuchProcess):
        process.kill()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
