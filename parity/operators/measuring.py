"""Run an operator on each kind of input in both frameworks, and try the ways round its faults."""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from parity.errors import lacking_kernel, summarise
from parity.frameworks import mindspore_side, torch_side
from parity.frameworks import operator_running as running
from parity.frameworks.devices import Device
from parity.frameworks.operator_running import MindSporeCall, TorchCall
from parity.operators.inputs import Draw
from parity.operators.judging import Expected, Judgement, judge
from parity.operators.records import (
    EXACT,
    MISSING,
    VALUE,
    VERDICTS,
    WRONG,
    Finding,
    Function,
    Operator,
    Platform,
    Remedy,
)
from parity.records import Array

_WARM_UP = "let the process's first backward pass have axes longer than 1"


def platform_of(device: Device, dtype: str | None) -> Platform:
    versions = mindspore_side.VERSION, torch_side.VERSION
    return Platform(*versions, str(device), platform.machine(), dtype or "float32")


def measure(operator: Operator, dtype: str = "float32") -> list[Finding]:
    """Every check of the operator. One that lacks a kernel stands for those after it."""
    findings, missing = [], dict[str, Finding]()
    for probe, aspect in operator.checks():
        finding = missing.get(aspect) or check(operator, probe, aspect, dtype)
        if finding.verdict == MISSING:
            missing[aspect] = finding
        findings.append(replace(finding, probe=probe))
    return findings


def check(
    operator: Operator, probe: str, aspect: str, dtype: str = "float32", *, mend: bool = True
) -> Finding:
    trial = _Trial(operator, probe, aspect, dtype)
    finding = Finding(operator.name, probe, aspect, **vars(trial.judge(operator.port)))
    if finding.verdict == EXACT or not mend:
        return finding
    if probe == "after-length-1" and trial.judge(operator.port, warm=True).verdict == EXACT:
        return replace(finding, way_round=_WARM_UP)
    cures = (remedy.text for remedy in _remedies(operator, dtype) if trial.is_cured_by(remedy))
    return replace(finding, way_round=next(cures, ""))


def _remedies(operator: Operator, dtype: str) -> Iterator[Remedy]:
    yield from operator.remedies
    wide = "float64" if dtype == "float32" else "float32"
    yield Remedy(f"cast to {wide} and back", running.widened(operator.port, wide))
    if wide == "float32":
        for remedy in operator.remedies:
            yield Remedy(f"{remedy.text}, in float32", running.widened(remedy.port, wide))


class _Sample:
    """An operator's arguments, in numbers that the dtype holds exactly."""

    def __init__(self, operator: Operator, probe: str, aspect: str, dtype: str) -> None:
        self._operator, self._dtype = operator, dtype
        # No two checks share numbers, or a kernel that leaves its output unwritten could pass on
        # what an earlier one left in that memory.
        self._draw = draw = Draw(probe, dtype, f"{operator.name} {aspect}")
        self.arrays = [running.rounded(array, dtype) for array in operator.arguments(draw)]
        floating = [index for index, a in enumerate(self.arrays) if a.dtype.kind == "f"]
        self.positions = floating[: operator.gradients]

    @cached_property
    def _weights(self) -> Array:
        shape = TorchCall(self._operator.reference, self.arrays, "float64").value().shape
        return running.rounded(self._draw.weight(*shape), self._dtype)

    def runner(
        self, side: type[TorchCall | MindSporeCall], function: Function, dtype: str, aspect: str
    ) -> Callable[[], list[Array]]:
        call = side(function, self.arrays, dtype)
        if aspect == VALUE:
            return lambda: [call.value()]
        return lambda: call.gradients(self.positions, self._weights)


class _Trial:
    def __init__(self, operator: Operator, probe: str, aspect: str, dtype: str) -> None:
        self._operator, self._probe, self._aspect, self._dtype = operator, probe, aspect, dtype
        self._sample = _Sample(operator, probe, aspect, dtype)
        self._before = []
        if probe == "after-length-1":
            self._before = [_Sample(operator, p, aspect, dtype) for p in ("ordinary", "length-1")]
        with torch_side.one_thread():
            self._expected = self._expect(operator.reference)

    def _expect(self, reference: Function) -> list[Expected]:
        sample, aspect = self._sample, self._aspect
        exact = sample.runner(TorchCall, reference, "float64", aspect)()
        owns: Sequence[Array | None]
        try:
            owns = sample.runner(TorchCall, reference, self._dtype, aspect)()
        except NotImplementedError:
            owns = [None] * len(exact)
        expected = []
        for index, (truth, own) in enumerate(zip(exact, owns, strict=True)):
            judged, unit = np.ones(truth.shape, bool), 1.0
            if aspect != VALUE:  # nothing says what the gradient of or at a NaN should be
                judged = np.isfinite(truth) & np.isfinite(sample.arrays[sample.positions[index]])
            if self._probe not in ("length-1", "huge"):  # whose results may cancel to nothing
                unit = min(1.0, float(np.abs(truth[np.isfinite(truth)]).max(initial=0))) or 1.0
            expected.append(Expected(truth, running.rounded(truth, self._dtype), own, judged, unit))
        return expected

    def is_cured_by(self, remedy: Remedy) -> bool:
        expected = self._expected
        if self._probe == "masked-row":  # it is enough to spare the other rows
            expected = [replace(e, judged=e.judged & np.isfinite(e.exact)) for e in expected]
        return self.judge(remedy.port, expected).verdict == EXACT

    def judge(
        self, port: Function, expected: Sequence[Expected] = (), *, warm: bool = False
    ) -> Judgement:
        how = MindSporeCall, port, self._dtype, self._aspect
        try:
            with running.isolated():
                for sample in self._before if warm else self._before[1:]:
                    with suppress(Exception):  # the check of that input reports it
                        sample.runner(*how)()
                run = self._sample.runner(*how)
                runs = [run() for _ in range(2 if self._probe == "twice" else 1)]
        except Exception as error:
            kernel = lacking_kernel(error)
            if kernel or self._refuses_the_dtype(port):
                return Judgement(MISSING, detail=f"no {self._dtype} kernel for {kernel or 'it'}")
            return Judgement(WRONG, detail=f"raises {summarise(error)}")
        judgements = [judge(found, expected or self._expected, self._dtype) for found in runs]
        worst = max(judgements, key=lambda each: (VERDICTS.index(each.verdict), each.error or 0))
        if worst.verdict != EXACT and np.array_equal(runs[0][0], self._sample.arrays[0], True):
            return replace(worst, detail="leaves the tensor as it was")
        return worst

    def _refuses_the_dtype(self, port: Function) -> bool:
        """MindSpore has a dozen wordings for this, so it is tried."""
        sample = _Sample(self._operator, "ordinary", self._aspect, self._dtype)

        def runs(dtype: str) -> bool:
            with suppress(Exception), running.isolated():
                sample.runner(MindSporeCall, port, dtype, self._aspect)()
                return True
            return False

        return self._dtype != "float32" and not runs(self._dtype) and runs("float32")
