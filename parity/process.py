"""Make the frameworks quiet, tidy and quick to load, in a process that is there to run parity."""

from __future__ import annotations

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_QUIET = {"GLOG_v": "3", "TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error"}
"""Errors alone, from MindSpore, transformers and the hub. Each reads its own when imported."""
_TORCH_CACHE = "TORCHINDUCTOR_CACHE_DIR"
_MANY_MODULES = 100


@contextmanager
def dedicated() -> Iterator[None]:
    """Enter it before the frameworks are imported. A variable that the user has set stands."""
    unset = [name for name in (*_QUIET, _TORCH_CACHE) if name not in os.environ]
    os.environ.update({name: level for name, level in _QUIET.items() if name in unset})
    atexit.unregister(_leave)
    atexit.register(_leave)
    try:
        with _imports_frozen():
            yield
    finally:
        if _TORCH_CACHE in unset:
            with suppress(KeyError, OSError):  # importing torch's compiler makes it, empty
                Path(os.environ[_TORCH_CACHE]).rmdir()
        for name in unset:
            os.environ.pop(name, None)


@contextmanager
def _imports_frozen() -> Iterator[None]:
    """The frameworks make a million lasting objects, which each full collection would visit."""
    known = len(sys.modules)

    def freeze(phase: str, info: object) -> None:
        nonlocal known
        if phase == "stop" and len(sys.modules) > known + _MANY_MODULES:
            known = len(sys.modules)
            gc.freeze()

    gc.callbacks.append(freeze)
    try:
        yield
    finally:
        gc.callbacks.remove(freeze)


def _leave() -> None:
    """Python is about to take its modules apart. A cell that outlives MindSpore's complains."""
    gc.freeze()
    sys.unraisablehook = lambda unraisable: None
    if "triton" in sys.modules:  # its native code would list each frozen object as a leak
        sys.stderr.flush()
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
