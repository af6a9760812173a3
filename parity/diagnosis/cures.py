"""Causes that show in the port's own operators. Each is proved by curing the port of it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from parity.diagnosis.mistakes.arithmetic import live_dropout
from parity.frameworks.mindspore_side import MindSporeAdapter
from parity.judging.culprits import Diagnosis
from parity.judging.measure import measure
from parity.precision.formats import LARGEST_FLOAT16
from parity.records import Array, Value
from parity.result import Bound
from parity.runs.trace import Launch
from parity.runs.treatments import (
    ExactKernels,
    FixedDraws,
    FullPrecision,
    NoDropout,
    Overhearing,
    Treatment,
    computing,
    gain_of,
)

_DELICATE = ("Softmax", "Exp", "LayerNorm", "Rsqrt", "Sqrt", "Cos", "Sin", "Mean", "ReduceMean")


@dataclass
class Patient:
    """A wrong tensor that the port can be made to compute again."""

    port: MindSporeAdapter
    attempt: Callable[[Treatment], Array | None]
    """In the reference's layout."""
    found: Array
    value: Value
    limit: Bound

    @cached_property
    def _overheard(self) -> tuple[Overhearing, Array | None]:
        heard = Overhearing(self.port)
        return heard, self.attempt(heard)

    @property
    def heard(self) -> Overhearing:
        return self._overheard[0]

    @property
    def is_repeatable(self) -> bool:
        again = self._overheard[1]
        if again is None or again.shape != self.found.shape or again.shape != self.value.shape:
            return True
        first = Value(lambda: self.found, again.shape, True, None, 0, -1, hidden=self.value.hidden)
        gap = measure(again, first).error
        return gap <= self.limit.value or gap < measure(self.found, self.value).error / 2

    def is_cured_by(self, treatment: Treatment) -> bool:
        array = self.attempt(treatment)
        if array is None or array.shape != self.value.shape:
            return False
        return self.limit.admits(measure(array, self.value))


def overheard(patient: Patient) -> Diagnosis | None:
    """Whatever the port's operators give reason to try."""
    heard = patient.heard
    has_empty_row = any(np.isneginf(taken).all(-1).any() for taken in heard.scores)
    found = kernel(patient) if has_empty_row or heard.ignores_writes else None
    found = found or (dropout(patient) if heard.drops else None)
    found = found or (written_dropout(patient) if heard.draws else None)
    return found or (precision(patient) if heard.halves and patient.is_repeatable else None)


def kernel(patient: Patient) -> Diagnosis | None:
    exact = ExactKernels(patient.port)
    if not patient.is_cured_by(exact) or not (worst := exact.worst):
        return None
    device = patient.port.device
    cured = "The port agrees when that is put right."
    if worst.name.endswith("_"):
        evidence = f"Tensor.{worst.name} leaves its tensor unchanged on {device}. {cured}"
        fix = "Use the result: write x = x + y, not x.add_(y)."
    elif exact.had_empty_row:
        evidence = (
            f"A row of scores is all -inf, and then Softmax on {device} spoils other rows. {cured}"
        )
        fix = "Mask once, with a finite number such as -1e9; two masks of finfo.min add up to -inf."
    else:
        how = (
            "mishandles NaN or infinity"
            if math.isinf(worst.figure)
            else f"is {worst.figure:.1e} off"
        )
        evidence = f"MindSpore's {worst.dtype} {worst.name} on {device} {how} here. {cured}"
        fix = "Write it with other operators; parity doctor lists the known ways round."
    return Diagnosis("kernel", evidence, fix, worst.place)


def dropout(patient: Patient) -> Diagnosis | None:
    treatment = NoDropout(patient.port)
    if patient.is_cured_by(treatment) and (dropped := treatment.dropped):
        return Diagnosis("dropout", *live_dropout(dropped.figure), dropped.place)
    return None


def written_dropout(patient: Patient) -> Diagnosis | None:
    for number in (0.999, 0.001):
        kept = patient.attempt(FixedDraws(patient.port, number))
        if kept is not None and kept.shape == patient.value.shape:
            gain = gain_of(patient.value.load(), kept)
            if gain > 1.001 and patient.limit.admits(
                measure(kept / np.float32(gain), patient.value)
            ):
                return Diagnosis("dropout", *live_dropout(1 - 1 / gain))
    return None


def precision(patient: Patient) -> Diagnosis | None:
    if not patient.is_cured_by(FullPrecision(patient.port)):
        return None
    heard = patient.heard
    launches = computing(heard.halves)
    first = next((each for each in launches if each.name.startswith(_DELICATE)), None)
    first = first or next(iter(launches or heard.halves))
    fix = "Raise that step to float32 with x.astype(ms.float32), and cast its result back."
    if (overflow := heard.non_finite) and overflow.dtype == "float16":
        evidence = (
            f"{overflow.name} overflows float16, whose largest number is {LARGEST_FLOAT16:g}."
        )
        cause = "precision" if np.isfinite(patient.found).all() else "non-finite"
        return Diagnosis(cause, f"{evidence} In float32 the port agrees.", fix, overflow.place)
    does = f"computes {first.name} in" if launches else "rounds a tensor to"
    evidence = f"It {does} {first.dtype}, less precisely than the reference. In float32 it agrees."
    return Diagnosis(
        "precision", evidence, fix if launches else "Leave out that cast.", first.place
    )


def non_finite(first: Launch | None) -> Diagnosis:
    if first is None:
        return Diagnosis("non-finite", "", "")
    evidence = f"NaN or infinity first comes from {first.name}, in {first.dtype}."
    fix = "Guard that operator: add an epsilon, subtract the maximum, or mask with a finite number."
    return Diagnosis("non-finite", evidence, fix, first.place)


UNREPEATABLE = Diagnosis(
    "unrepeatable",
    "It gives two answers for one input.",
    "Look for random numbers, and for state that one call leaves to the next.",
)
