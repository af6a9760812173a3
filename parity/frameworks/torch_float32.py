"""Make torch compute float32 in float32, and give the user's settings back."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import product
from typing import Any

import torch

_LEVELS = [("generic", "all"), *product(("cuda", "mkldnn"), ("all", "matmul", "conv", "rnn"))]
"""Those of ``fp32_precision``, each after the one that it follows unless it is set itself."""


@contextmanager
def exact_float32(backend: str) -> Iterator[None]:
    """Without TF32, HF32, bfloat16 or the caller's autocast, and with repeatable convolutions."""
    cudnn: Any = torch.backends.cudnn
    switches = [(cudnn, "deterministic", True), (cudnn, "benchmark", False)]
    if backend == "npu":
        npu = getattr(torch, backend)
        switches += [(npu.matmul, "allow_hf32", False), (npu.conv, "allow_hf32", False)]
    # Reading an older switch, as cudnn.flags does, raises while it contradicts the newer ones.
    older: list[tuple[Any, Any, Any]] = []
    with suppress(RuntimeError):
        older.append((partial(setattr, cudnn, "allow_tf32"), cudnn.allow_tf32, False))
    with suppress(RuntimeError):
        now = torch.get_float32_matmul_precision()
        older.append((torch.set_float32_matmul_precision, now, "highest"))
    with ExitStack() as undo:
        _clear_levels(undo)
        for put, before, exact in older:
            undo.callback(put, before)
            put(exact)
        for owner, name, exact in switches:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, exact)
        for level in _LEVELS:
            torch._C._set_fp32_precision_setter(*level, "ieee")
        for kind in {"cpu", "cuda", backend} - {"meta"}:
            undo.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            torch.set_autocast_enabled(kind, False)
        yield


def _clear_levels(undo: ExitStack) -> None:
    """A level shows whether it was set itself only once those above it are cleared."""
    read, put = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    for level, effective in [(level, read(*level)) for level in _LEVELS]:
        undo.callback(partial(put, *level), effective if read(*level) == effective else "none")
        put(*level, "none")
