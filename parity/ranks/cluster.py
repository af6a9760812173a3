"""Launch ranks on this machine with msrun, and give them jobs."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from parity.errors import DeviceError, ModelError, ParityError, UsageError, summarise
from parity.frameworks.devices import Device
from parity.options import RANK_TIMEOUT, check_ranks
from parity.ranks.mail import POLL, Job, Raised, get, put
from parity.ranks.verdict import spell

LOOPBACK = "127.0.0.1"
_JOINING = 600
_GRACE = 3.0
"""How long the other ranks get to raise too, once one has."""
_LOG_LINES, _LOG_BYTES = 24, 1 << 16
_CHATTER = re.compile(r"\[(DEBUG|INFO|WARNING)\] |\s*$")
_PLUMBING = re.compile(r'\s*File ".*(/parity/(ranks|frameworks)/|/mindspore/nn/cell|/rank\.py)')
_CARDS = {"ascend": "ASCEND_RT_VISIBLE_DEVICES", "gpu": "CUDA_VISIBLE_DEVICES"}
_ANOTHER_LAUNCH = (
    "MS_ROLE",
    "MS_NODE_ID",
    "MS_SERVER_NUM",
    "MS_SIMULATION_LEVEL",
    "MS_ENABLE_TFT",
    "MS_ENABLE_RECOVERY",
    "RANK_TABLE_FILE",
    "MINDSPORE_HCCL_CONFIG_PATH",
    "DEVICE_ID",
)


def cards_of(device: Device | str, ranks: int) -> list[Device]:
    """One for each rank: the first of those that are listed, or those from a lone index on."""
    first, *others = listed = Device.listed(str(device))
    if first.kind == "cpu":
        return [Device("cpu")] * ranks
    if not others:
        return [Device(first.kind, (first.index or 0) + rank) for rank in range(ranks)]
    cards = list(dict.fromkeys(listed))[:ranks]
    if len(cards) < ranks:
        raise DeviceError(
            f"Each of {ranks} ranks needs a card, and {device} names {len(cards)}. Name more, or "
            "only the first."
        )
    return sorted(cards, key=lambda card: card.index or 0)  # Ascend numbers them in this order


def environment(device: Device | str, ranks: int) -> dict[str, str]:
    """That of the ranks: each back end on loopback, and their cards."""
    variables = {name: value for name, value in os.environ.items() if name not in _ANOTHER_LAUNCH}
    variables.update(
        MS_WORKER_IP=LOOPBACK,
        HCCL_IF_IP=LOOPBACK,
        NCCL_SOCKET_IFNAME="lo",
        MS_RETRY_INTERVAL_LOWER="1",
        MS_RETRY_INTERVAL_UPPER="1",
        PYTHONUNBUFFERED="1",
    )
    variables.setdefault("OMP_NUM_THREADS", "1")
    cards = cards_of(device, ranks)
    if name := _CARDS.get(cards[0].kind):
        numbers = [card.index or 0 for card in cards]
        visible = variables[name].split(",") if variables.get(name) else range(numbers[-1] + 1)
        variables[name] = ",".join(str(visible[number]) for number in numbers)
    return variables


class Cluster:
    """The ranks start at the first job, and again after one that left them out of step."""

    def __init__(self, ranks: int, device: Device | str, timeout: float = RANK_TIMEOUT) -> None:
        self.ranks = check_ranks(ranks)
        if isinstance(timeout, bool) or not (isinstance(timeout, int | float) and timeout > 0):
            raise UsageError(f"The ranks' timeout must be seconds above 0, not {timeout!r}.")
        if os.name != "posix":
            raise DeviceError("msrun does not run on Windows. Launch the ranks on Linux.")
        cards = cards_of(device, self.ranks)
        if cards[0].kind != "cpu":
            from parity.frameworks import mindspore_side

            try:
                mindspore_side.require_device(cards[-1])
            except DeviceError as error:
                raise DeviceError(f"Each of {ranks} ranks needs a card. {error}") from None
        self.device, self._cards, self._timeout = device, list(map(str, cards)), timeout
        self._keeper: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def start(self) -> None:
        """Returns at once, so that the caller can prepare a job while the ranks find each other."""
        if self._keeper:
            return
        folder = self.folder = Path(tempfile.mkdtemp(prefix="parity-ranks-"))
        self._jobs = 0
        shim = folder / "python3"  # msrun starts whatever PATH has under that name
        shim.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n', "utf-8")
        shim.chmod(0o700)
        (folder / "rank.py").write_text(
            f"import sys\nsys.path[:] = {_import_path()!r}\n"
            f"from parity.ranks.worker import main\nmain({str(folder)!r}, {self._cards!r})\n",
            "utf-8",
        )
        variables = environment(self.device, self.ranks)
        path = (folder, Path(sys.executable).parent, variables.get("PATH", os.defpath))
        variables["PATH"] = os.pathsep.join(map(str, path))
        with socket.socket() as probe:
            probe.bind((LOOPBACK, 0))
            port = probe.getsockname()[1]
        msrun = [
            *(sys.executable, "-c", "from mindspore.parallel.cluster.run import main; main()"),
            *(f"--worker_num={self.ranks}", f"--local_worker_num={self.ranks}"),
            *(f"--master_addr={LOOPBACK}", f"--master_port={port}"),
            *("--join=True", f"--cluster_time_out={_JOINING}", "--log_dir=."),
            f"--tail_worker_log={self.ranks}",  # no such rank, so it starts no `tail`
            *("python3", "rank.py"),
        ]
        keeper = str(Path(__file__).with_name("keeper.py"))
        with (folder / "msrun.log").open("wb") as log:
            self._keeper = subprocess.Popen(
                [sys.executable, keeper, str(folder), *msrun],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=folder,
                env=variables,
                start_new_session=True,
            )

    def stop(self) -> None:
        keeper, self._keeper = self._keeper, None
        if keeper:
            keeper.communicate(b"stop")

    def run[T](self, job: Job[T]) -> list[T]:
        """Each rank's result."""
        self.start()
        post = self.folder / f"job-{self._jobs}"
        post.mkdir(exist_ok=True)
        try:
            put(post / "job", job)
        except Exception as error:  # pickling may raise anything
            raise UsageError(
                f"The port's functions cannot be sent to the ranks: {summarise(error)}\nHave them "
                "build the cells, operators and open files that they use, not hold them."
            ) from error
        self._jobs += 1
        put(post / "surroundings", (Path.cwd(), _import_path(), _module_files()))
        try:
            raised = self._await(post)
        except BaseException:
            self.stop()
            raise
        if raised:
            error_of_ranks = self._error(raised)
            # Only ranks that raised alike are sure to have made the same collective calls.
            if len(raised) < self.ranks or len(set(raised.values())) > 1:
                self.stop()
            raise error_of_ranks
        results = [get(post / f"result-{rank}") for rank in range(self.ranks)]
        shutil.rmtree(post)
        return results

    def _await(self, post: Path) -> dict[int, Raised]:
        everyone = range(self.ranks)
        started, first_raised = time.monotonic(), None
        deadline = started + _JOINING
        has_begun = False
        while True:
            now = time.monotonic()
            raised = [rank for rank in everyone if (post / f"raised-{rank}").exists()]
            done = [rank for rank in everyone if (post / f"result-{rank}").exists()]
            first_raised = first_raised or (now if raised else None)
            if len(raised + done) == self.ranks or (first_raised and now > first_raised + _GRACE):
                return {rank: get(post / f"raised-{rank}") for rank in raised}
            self._require_alive()
            if not has_begun and any((post / f"begun-{rank}").exists() for rank in everyone):
                has_begun, deadline = True, now + self._timeout
            if now > deadline and not raised:
                seconds = self._timeout if has_begun else _JOINING
                raise self._hang([rank for rank in everyone if rank not in done], seconds)
            time.sleep(POLL)

    def _processes(self) -> dict[int, int]:
        files = {rank: self.folder / f"process-{rank}" for rank in range(self.ranks)}
        return {rank: get(file) for rank, file in files.items() if file.exists()}

    def _require_alive(self) -> None:
        """msrun ends the other ranks when one fails, and its log tells which one that was."""
        processes, said = self._processes(), self._read("msrun.log")
        if died := re.search(r"process (\d+) exit with exception\. Error code: (-?\d+)", said):
            code = int(died[2])
            how = f"exit code {code}"
            if code < 0:
                how = f"signal {-code} ({signal.strsignal(-code)})"
            ranks = [rank for rank, process in processes.items() if process == int(died[1])]
            who = spell(ranks).capitalize() if ranks else "A rank"
            raise self._failure(f"{who} died of {how}.", ranks or list(range(self.ranks)))
        gone = [rank for rank, process in processes.items() if not psutil.pid_exists(process)]
        if gone or (self.folder / "ended").exists():
            time.sleep(10 * POLL)
            if self._read("msrun.log") == said:
                who = spell(gone).capitalize() if gone else "msrun"
                raise self._failure(f"{who} ended before the work was done.", gone)

    def _hang(self, ranks: list[int], seconds: float) -> ModelError:
        for rank, process in self._processes().items():
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGUSR1 if rank in ranks else 0)  # it logs its stack
        time.sleep(_GRACE / 3)
        return self._failure(
            f"{spell(ranks).capitalize()} did not finish within {seconds:g} s. Every rank must "
            "make the same collective calls in the same order. If the port is only slow, raise "
            "the timeout.",
            ranks,
        )

    def _error(self, raised: dict[int, Raised]) -> ParityError:
        first = next(iter(raised.values()))
        ranks = [rank for rank, error in raised.items() if error == first]
        message = f"On {spell(ranks)}: {first.message}"
        return UsageError(message) if first.is_usage else self._failure(message, ranks[:1])

    def _failure(self, message: str, ranks: list[int]) -> ModelError:
        logs = {f"rank {rank}": f"worker_{rank}.log" for rank in ranks}
        logs = logs or {"msrun": "msrun.log", "the scheduler": "scheduler.log"}
        lines = [message]
        for whose, file in logs.items():
            text = self._read(file).rpartition(f"job-{self._jobs - 1} begins")[2]
            kept = [line for line in text.splitlines() if not _CHATTER.match(line)]
            kept = [line for line in kept if not _is_plumbing(line)]
            lines += [f"The log of {whose} ends:" if kept else f"The log of {whose} is empty."]
            lines += [f"  {line[:300]}" for line in kept[-_LOG_LINES:]]
        return ModelError("\n".join(lines), "port")

    def _read(self, name: str) -> str:
        with suppress(FileNotFoundError), (self.folder / name).open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
            return file.read().decode(errors="replace")
        return ""


def _is_plumbing(line: str) -> bool:
    """A frame of a dumped stack that is not the user's. A traceback's have one more comma."""
    return bool(_PLUMBING.match(line)) and ", in " not in line


def _import_path() -> list[str]:
    return [str(Path(entry).absolute()) for entry in sys.path]


def _module_files() -> dict[str, str]:
    modules: dict[str, Any] = dict(sys.modules)
    files = {name: getattr(m, "__dict__", {}).get("__file__") for name, m in modules.items()}
    return {name: file for name, file in files.items() if isinstance(file, str)}
