"""Check one kernel on one case and, if it is right, time it."""

from __future__ import annotations

import platform
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from parity.attention import memory
from parity.attention.cases import AttentionCase
from parity.attention.judging import Judgement, judge
from parity.attention.kernels import AttentionKernel, has_mindspore
from parity.attention.records import ABSENT, RIGHT, TOO_LARGE, UNSUPPORTED, WRONG, Platform, Row
from parity.attention.samples import draw, laid_out
from parity.attention.timing import Timer, settle
from parity.errors import DeviceError, origin, summarise
from parity.frameworks import attention_running as running
from parity.frameworks import attention_torch, hardware
from parity.frameworks.attention_running_torch import TorchSide
from parity.frameworks.devices import Device
from parity.records import Array
from parity.wording import size

_SHARE_OF_FREE_MEMORY = 0.8


class Bench:
    """torch's kernels run on ``reference_device``. MindSpore, if it is installed, must already be
    set to ``device``."""

    def __init__(self, device: Device, reference_device: Device) -> None:
        theirs = TorchSide(reference_device)
        self._sides: dict[str, running.Side] = {"torch": theirs}
        if has_mindspore():
            from parity.frameworks.attention_running_mindspore import MindSporeSide

            self._sides["mindspore"] = MindSporeSide(device)
        ours = self._sides.get("mindspore")
        self.devices = {name: side.kind for name, side in self._sides.items()}
        self.platform = Platform(
            str(device if ours else reference_device),
            str(reference_device),
            ours.version if ours else "",
            theirs.version,
            platform.machine(),
            hardware.cores(),
            theirs.threads,
        )
        self._reference = partial(attention_torch.reference, device=theirs.exact_on)
        self._latest: dict[AttentionCase, tuple[list[Array], list[Array]]] = {}
        self._spoiler = ""

    def measure(
        self, kernel: AttentionKernel, case: AttentionCase, timer: Timer | None = None
    ) -> Row:
        """Without a timer it only checks."""
        if self._spoiler:
            raise DeviceError(
                f"The card has refused all work since {self._spoiler} failed on it, so no other "
                "kernel can be judged. Run again without that one."
            )
        row = Row(kernel.name, case, self.platform, RIGHT)
        side = self._sides[kernel.framework]
        if reason := kernel.lacks(side.kind, case.dtype):
            return replace(row, status=ABSENT, reason=reason)
        try:
            if reason := kernel.declines(case):
                return replace(row, status=UNSUPPORTED, reason=str(reason))
            if reason := _too_large(kernel, case, side.kind == "cpu"):
                return replace(row, status=TOO_LARGE, reason=reason)
            arrays, exact = self._sample(case)
            with side.isolated(timed=timer is not None):
                inputs = [laid_out(array, kernel.layout) for array in arrays]
                call = side.prepare(kernel, case, inputs)
                own = cache(partial(self._reference, case, arrays, case.dtype))
                judging = partial(judge, exact=exact, case=case, layout=kernel.layout, torch_s=own)
                return _run(row, side, call, judging, timer)
        except Exception as error:
            if not side.answers():
                self._spoiler = kernel.name
            if running.is_out_of_memory(error):
                return replace(row, status=TOO_LARGE, reason="the device ran out of memory")
            if reason := running.lacking(error):
                return replace(row, status=UNSUPPORTED, reason=reason)
            place = origin(error).removeprefix("It came from ").rstrip(". ")
            reason = f"it raises {summarise(error)}" + f" (from {place})" * bool(place)
            return replace(row, status=WRONG, reason=reason)

    def _sample(self, case: AttentionCase) -> tuple[list[Array], list[Array]]:
        if case not in self._latest:
            self._latest.clear()
            arrays = draw(case)
            self._latest[case] = arrays, self._reference(case, arrays)
        return self._latest[case]


def _too_large(kernel: AttentionKernel, case: AttentionCase, on_host: bool) -> str | None:
    needed, free = memory.needed(kernel, case, on_host), memory.available()
    if free is None or needed <= free * _SHARE_OF_FREE_MEMORY:
        return None
    return f"it may need {size(needed)} of memory, and {size(free)} is free"


def _run(
    row: Row,
    side: running.Side,
    call: Callable[[], running.Tensors],
    judging: Callable[[list[Array]], Judgement],
    timer: Timer | None,
) -> Row:
    def judged(tensors: running.Tensors, when: str = "") -> Row:
        if fault := side.misfit(tensors[0], row.case.dtype):
            return replace(row, status=WRONG, reason=when + fault)
        found = judging([side.to_numpy(tensor) for tensor in tensors])
        verdict = replace(row, status=WRONG, reason=when + found.fault) if found.fault else row
        return replace(
            verdict, error=found.error, gradient_error=found.gradient_error, limit=found.limit
        )

    started = time.perf_counter()
    tensors = call()
    first_call = time.perf_counter() - started
    if (checked := judged(tensors)).status != RIGHT or timer is None:
        return checked
    del tensors
    # What is timed is a later call, which a cache or a write to the inputs could spoil.
    tensors, peak = memory.peak_of(call) if side.kind == "cpu" else side.peak_of(call)
    if (again := judged(tensors, "on the second call, ")).status != RIGHT:
        return again
    del tensors
    settle()
    if not (times := timer(call)):
        return replace(checked, peak_bytes=peak)
    low, median, high = np.percentile(times, [25, 50, 75]).tolist()
    return replace(
        checked,
        first_call=first_call,
        median=median,
        spread=high - low,
        rounds=len(times),
        peak_bytes=peak,
    )
