"""Which kernels run on which cases."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import product

from parity.attention.cases import PATTERNS, PHASES, AttentionCase
from parity.attention.kernels import BASELINE, AttentionKernel
from parity.errors import UsageError, suggest
from parity.options import DTYPES, check_dtype

_PASSES = ("forward", "backward")
_SWEEP: dict[str, Sequence[str]] = {
    "kernel": ["*"],
    "dtype": DTYPES,
    "phase": PHASES,
    "pattern": PATTERNS,
    "pass": _PASSES,
    "batch": ["1"],
    "heads": ["12"],
    "head-size": ["64"],
    "length": ["128", "256", "512", "1024", "2048", "4096"],
}
# Longer than two of the blocked kernel's tiles, and no multiple of one.
_CHECK = {**_SWEEP, "heads": ["8"], "head-size": ["16"], "length": ["272"]}

Trial = tuple[AttentionKernel, AttentionCase]


@dataclass(frozen=True)
class Selection:
    sweep: bool
    given: Mapping[str, Sequence[str]]

    @classmethod
    def parse(cls, terms: Iterable[str], sweep: bool, dtype: str | None = None) -> Selection:
        """From terms such as ``length=1024,2048``."""
        given: dict[str, list[str]] = {"dtype": [dtype]} if dtype else {}
        for term in (term for text in terms for term in text.split()):
            key, _, values = term.partition("=")
            if key not in _SWEEP or not all(values.split(",")):
                raise UsageError(
                    f"{term!r} selects no attention cases.{suggest(key, set(_SWEEP) - {key})} "
                    f"Write KEY=VALUE,VALUE with a key among {', '.join(_SWEEP)}."
                )
            given.setdefault(key, []).extend(values.split(","))
        if "dtype" in given:
            given["dtype"] = [str(check_dtype(name)) for name in given["dtype"]]
        selection = cls(sweep, given)
        if not selection.cases():
            raise UsageError(
                "The selection leaves no attention case: decoding has no backward pass. Add "
                "phase=prefill or pass=forward."
            )
        return selection

    def _values(self, key: str) -> Sequence[str]:
        return self.given.get(key) or (_SWEEP if self.sweep else _CHECK)[key]

    def _sizes(self, key: str) -> list[int]:
        for text in self._values(key):
            if not (text.isascii() and text.isdigit() and int(text)):
                raise UsageError(f"{key} must be a whole number from 1 up, not {text!r}.")
        return [int(text) for text in self._values(key)]

    def cases(self) -> list[AttentionCase]:
        if unknown := [name for name in self._values("pass") if name not in _PASSES]:
            raise UsageError(f"{unknown[0]!r} is not a pass. Use forward or backward.")
        cases = []
        for (dtype, phase, pattern, passes), (batch, heads, size, length) in product(
            product(*map(self._values, ("dtype", "phase", "pattern", "pass"))),
            product(*map(self._sizes, ("batch", "heads", "head-size", "length"))),
        ):
            backward = passes == "backward"
            case = AttentionCase(length, pattern, phase, backward, dtype, batch, heads, size)
            repeats_causal = pattern == "full" and "pattern" not in self.given
            if phase == "prefill" or not (backward or repeats_causal):
                cases.append(replace(case, batch=max(batch, 2)) if case.padding else case)
        return list(dict.fromkeys(cases))

    def kernels(self, known: Sequence[AttentionKernel]) -> list[AttentionKernel]:
        """A sweep keeps the kernel that the others are compared with."""
        names = [kernel.name for kernel in known]
        chosen = {BASELINE} if self.sweep else set()
        for wanted in self._values("kernel"):
            if not (found := [name for name in names if fnmatchcase(name, wanted)]):
                raise UsageError(
                    f"No attention kernel is named {wanted!r}.{suggest(wanted, names)} "
                    f"Known kernels: {', '.join(names)}."
                )
            chosen.update(found)
        return [kernel for kernel in known if kernel.name in chosen]

    def trials(self, known: Sequence[AttentionKernel], devices: Mapping[str, str]) -> list[Trial]:
        """Case by case, so that the kernels share a reference and are timed close together.

        ``devices`` has each framework's kind of device. A kernel that the device lacks comes once
        for each dtype, to be listed.
        """
        cases, trials = self.cases(), []
        listed: set[tuple[str, str]] = set()
        for case, kernel in product(cases, self.kernels(known)):
            device = devices[kernel.framework]
            if not self.sweep and self._is_spared(kernel, case, device):
                continue
            if (kernel.name, case.dtype) not in listed:
                trials.append((kernel, case))
            if kernel.lacks(device, case.dtype):
                listed.add((kernel.name, case.dtype))
        return trials

    def _is_spared(self, kernel: AttentionKernel, case: AttentionCase, device: str) -> bool:
        """Unless asked for more, a check takes one dtype and one pass: backward checks both."""
        dtype = next(iter(kernel.supports.get(device, DTYPES)))
        backward = kernel.backward and case.phase == "prefill"
        return (
            ("dtype" not in self.given and case.dtype != dtype)
            or ("pass" not in self.given and case.backward != backward)
            or ("phase" not in self.given and case.phase not in kernel.phases)
        )
