"""What msrun starts: join the other ranks, then run each job that arrives."""

from __future__ import annotations

import faulthandler
import gc
import os
import signal
import sys
import traceback
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from itertools import count
from pathlib import Path
from typing import Any

from parity.errors import ModelError, ParityError, origin, summarise
from parity.ranks.mail import Raised, Seat, get, put


class _Files:
    """Finds the modules that the launching process imported by their files, as pytest may."""

    def __init__(self) -> None:
        self.files: dict[str, str] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return spec_from_file_location(name, self.files[name]) if name in self.files else None


def main(place: str, devices: list[str]) -> None:
    """``devices``: each rank's."""
    from parity.frameworks.ranks_mindspore import join

    folder = Path(place)
    if os.environ["MS_ROLE"] == "MS_SCHED":
        join(devices[0])
        return
    rank, ranks = int(os.environ["MS_NODE_ID"]), int(os.environ["MS_WORKER_NUM"])
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    put(folder / f"process-{rank}", os.getpid())
    join(devices[rank])
    gc.freeze()  # or each collection goes through all of MindSpore
    finder = _Files()
    sys.meta_path.append(finder)
    for number in count():
        post = folder / f"job-{number}"
        home, sys.path[:], finder.files = get(post / "surroundings")
        print(f"{post.name} begins")
        _work(Seat(rank, ranks, devices[rank], post, home))
        gc.collect()  # a model's records refer to one another, and would linger


def _work(seat: Seat) -> None:
    from parity.frameworks.ranks_mindspore import afresh

    try:
        with seat.at_home():
            job = get(seat.folder / "job")
        (seat.folder / f"begun-{seat.rank}").touch()
        with afresh():
            put(seat.folder / f"result-{seat.rank}", job(seat))
    except Exception as error:
        traceback.print_exception(error.__cause__ or error)
        is_ours = isinstance(error, ParityError)
        message = str(error) if is_ours else f"{summarise(error)}\n{origin(error)}".strip()
        is_usage = is_ours and not isinstance(error, ModelError)
        put(seat.folder / f"raised-{seat.rank}", Raised(message, is_usage))
