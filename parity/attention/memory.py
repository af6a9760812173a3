"""The host's memory: how much is free, how much a case may need, and how much a call used."""

from __future__ import annotations

import ctypes
import gc
import mmap
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from parity.attention.cases import AttentionCase
from parity.attention.kernels import AttentionKernel

_SELF = Path("/proc/self")
_GROUPS = Path("/sys/fs/cgroup")
_FORGET_TOUCHED, _FORGET_PEAK = "2", "5"
_BLOCK = 1024
"""The rows of scores that a kernel of linear memory is taken to hold."""


def needed(kernel: AttentionKernel, case: AttentionCase, on_host: bool) -> int:
    """A generous estimate of the host's bytes. CPUs compute half precision in float32."""
    passes = 2 if case.backward else 1
    rows = case.batch * (case.heads * case.queries + case.key_heads * case.length)
    copies_and_reference = 80 * passes * rows * case.head_size
    pairs = case.batch * case.queries * case.length
    masks = 12 * pairs * bool(kernel.score_copies or case.padding or case.window)
    held = pairs * kernel.score_copies or 2 * min(pairs, case.batch * _BLOCK * case.length)
    scores = 4 * held * case.heads * passes * on_host
    return int(copies_and_reference + masks + scores)


def available() -> int | None:
    """What the system has free, or a container's limit leaves. None where neither is told."""
    amounts = []
    with suppress(OSError):
        amounts.append(_bytes(Path("/proc/meminfo"), "MemAvailable"))
    folders = [_GROUPS, _GROUPS / "memory"]
    with suppress(OSError):
        for line in (_SELF / "cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            own = _GROUPS / controller / path.lstrip("/")
            folders += [own, *own.parents] if controller in ("", "memory") else []
    for folder in folders:
        for names in (("max", "current"), ("limit_in_bytes", "usage_in_bytes")):
            with suppress(OSError, ValueError):
                limit, used = (int((folder / f"memory.{name}").read_text()) for name in names)
                cache = re.findall(r"inactive_file (\d+)", (folder / "memory.stat").read_text())
                amounts.append(limit - used + int(cache[-1] if cache else 0))
    return min(amounts, default=None)


def peak_of[T](call: Callable[[], T]) -> tuple[T, int | None]:
    """The call's result, and the bytes that it had in use. None unless this is Linux.

    MindSpore's pool never gives memory back, so the resident size misses whatever is reused. The
    pages that the call touched do not. torch does give memory back, and those pages are gone by
    the end, so the fall from the resident peak is added.
    """
    gc.collect()
    try:
        (_SELF / "clear_refs").write_text(_FORGET_TOUCHED)
        with suppress(AttributeError):  # only glibc has it
            ctypes.CDLL(None).malloc_trim(0)
        _flush_tlb()
        (_SELF / "clear_refs").write_text(_FORGET_PEAK)
        before = _bytes(_SELF / "smaps_rollup", "Referenced")
    except OSError:
        return call(), None
    result = call()
    touched = _bytes(_SELF / "smaps_rollup", "Referenced") - before
    returned = _bytes(_SELF / "status", "VmHWM") - _bytes(_SELF / "status", "VmRSS")
    return result, max(touched + max(returned, 0), 0)


def _flush_tlb() -> None:
    """A page whose address is still cached is not marked when touched. Unmapping drops them all."""
    with mmap.mmap(-1, 1 << 20) as pages:
        pages.write(bytes(len(pages)))


def _bytes(file: Path, field: str) -> int:
    found = re.search(rf"^{field}:\s+(\d+) kB", file.read_text(), re.MULTILINE)
    if not found:
        raise OSError(f"{file} has no {field}")
    return int(found[1]) << 10
