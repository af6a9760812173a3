"""Ways to run the port's own code on other kernels. One that cures a fault has named its cause."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from parity.formulas import KERNELS
from parity.frameworks.kernels import Interception, Kernel, not_lowered, widened, writing_in_place
from parity.precision.formats import UNITS
from parity.records import Array
from parity.runs.trace import Launch

if TYPE_CHECKING:
    from parity.frameworks.mindspore_side import MindSporeAdapter

_MOVES = ("Cast", "Reshape", "Transpose", "ExpandDims", "Squeeze", "Split", "Slice", "Contiguous")
_UNIFORM = ("UniformReal", "RandExt", "RandLikeExt", "UniformExt")
_MOST_SOFTMAXES = 4


class Treatment:
    """This one changes nothing."""

    def __init__(self, port: MindSporeAdapter) -> None:
        self.port = port
        self.interception = Interception(self.handle)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with self.interception.on():
            yield

    def handle(self, kernel: Kernel) -> Any:
        return kernel.launch(kernel.arguments)

    def dtype_for(self, dtype: str) -> str:
        """What a tensor of this dtype is replaced with."""
        return dtype

    def _float(self, result: Any) -> tuple[Any, str] | None:
        tensor = result[0] if isinstance(result, tuple | list) and result else result
        dtype = self.port.dtype_of(tensor) if isinstance(tensor, self.port.tensor_type) else ""
        return (tensor, dtype) if "float" in dtype else None

    def _launch(self, name: str, dtype: str, figure: float = 0.0) -> Launch:
        return Launch(name, dtype, self.port.call_site(), figure)


class Overhearing(Treatment):
    """Notes which of the others could matter."""

    def __init__(self, port: MindSporeAdapter) -> None:
        super().__init__(port)
        self.halves: list[Launch] = []
        self.drops = self.draws = False
        self.non_finite: Launch | None = None
        """The first to make NaN or +inf of other numbers."""
        self.scores: list[Array] = []
        self.ignores_writes = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        def ignored(name: str) -> bool:
            self.ignores_writes = True
            return False

        with self.interception.on(), writing_in_place(ignored):
            yield

    def handle(self, kernel: Kernel) -> Any:
        result = kernel.launch(kernel.arguments)
        self.drops |= kernel.name.startswith("Dropout")
        self.draws |= kernel.name.startswith(_UNIFORM)
        if not (found := self._float(result)):
            return result
        tensor, dtype = found
        if dtype in UNITS:
            self.halves.append(self._launch(kernel.name, dtype))
        if kernel.name.startswith(_MOVES[1:]):
            return result
        array = self.port.to_numpy(tensor)
        if kernel.name == "Softmax" and len(self.scores) < _MOST_SOFTMAXES:
            self.scores.append(self.port.to_numpy(kernel.arguments[0]).copy())
        if not self.non_finite and array.size and not array.max() < np.inf:
            given = [self.port.to_numpy(a) for a in kernel.arguments if self._is_float(a)]
            if given and all(a.max(initial=0) < np.inf for a in given):
                self.non_finite = self._launch(kernel.name, dtype)
        return result

    def _is_float(self, argument: Any) -> bool:
        return isinstance(argument, self.port.tensor_type) and bool(self._float(argument))


class ExactKernels(Treatment):
    """Computes each known kernel in float64 and rounds the result once. In-place ones write."""

    def __init__(self, port: MindSporeAdapter) -> None:
        super().__init__(port)
        self.worst: Launch | None = None
        """The kernel furthest from that. Its figure is the error, relative to the largest value."""
        self.had_empty_row = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        def ignored(name: str) -> bool:
            self.worst = self._launch(name, "", math.inf)
            return True

        with self.interception.on(), writing_in_place(ignored):
            yield

    def handle(self, kernel: Kernel) -> Any:
        port, result = self.port, kernel.launch(kernel.arguments)
        found = self._float(result) if kernel.name in KERNELS else None
        if not found or found[1] == "float64" or not found[0].size:
            return result
        given = [
            port.to_numpy(a).astype(np.float64) if isinstance(a, port.tensor_type) else a
            for a in kernel.arguments
        ]
        actual = port.to_numpy(found[0])
        with np.errstate(all="ignore"):
            try:
                exact = np.asarray(KERNELS[kernel.name](*given), np.float32).reshape(actual.shape)
            except (TypeError, ValueError):  # this release passes the kernel other arguments
                return result
            replacement = port.from_numpy(exact, found[1])
            error = _distance(actual, port.to_numpy(replacement))
        if error > (self.worst.figure if self.worst else 0):
            self.worst = self._launch(kernel.name, found[1], error)
            self.had_empty_row = kernel.name == "Softmax" and np.isneginf(given[0]).all(-1).any()
        return (replacement, *result[1:]) if isinstance(result, tuple) else replacement


def _distance(actual: Array, exact: Array) -> float:
    finite = np.isfinite(exact)
    if not finite.all():
        if not np.array_equal(actual[~finite], exact[~finite], equal_nan=True):
            return math.inf
        actual, exact = actual[finite], exact[finite]
    gap = float(np.abs(actual - exact).max(initial=0))
    return gap / float(np.abs(exact).max(initial=0) or 1) if gap < math.inf else math.inf


class FullPrecision(Treatment):
    """Computes in float32 whatever the port computes in half precision."""

    @contextmanager
    def applied(self) -> Iterator[None]:
        with self.interception.on(), not_lowered(self.port.parts.values()):
            yield

    def dtype_for(self, dtype: str) -> str:
        return "float32" if dtype in UNITS else dtype

    def handle(self, kernel: Kernel) -> Any:
        result = kernel.launch_widened(list(map(self._wide, kernel.arguments)))
        if (found := self._float(result)) and found[1] in UNITS:
            return widened(kernel.arguments[0]) if kernel.name == "Cast" else self._wide(result)
        return result

    def _wide(self, argument: Any) -> Any:
        if isinstance(argument, tuple | list):
            return type(argument)(map(self._wide, argument))
        found = self._float(argument)
        return widened(argument) if found and found[1] in UNITS else argument


class NoDropout(Treatment):
    def __init__(self, port: MindSporeAdapter) -> None:
        super().__init__(port)
        self.dropped: Launch | None = None
        """Its figure is the rate."""

    def handle(self, kernel: Kernel) -> Any:
        result = kernel.launch(kernel.arguments)
        if not kernel.name.startswith("Dropout") or not (found := self._float(result)):
            return result
        given = kernel.arguments[0]
        gain = gain_of(self.port.to_numpy(given), self.port.to_numpy(found[0]))
        self.dropped = self._launch(kernel.name, found[1], 1 - 1 / gain if gain else 1.0)
        return (given, *result[1:]) if isinstance(result, tuple) else given


class FixedDraws(Treatment):
    """Every uniform random number is this one, so a written-out dropout keeps all or nothing."""

    def __init__(self, port: MindSporeAdapter, number: float) -> None:
        super().__init__(port)
        self._number = number

    def handle(self, kernel: Kernel) -> Any:
        result = kernel.launch(kernel.arguments)
        if not kernel.name.startswith(_UNIFORM) or not (found := self._float(result)):
            return result
        return self.port.from_numpy(np.full(found[0].shape, self._number, np.float32), found[1])


def gain_of(before: Array, after: Array) -> float:
    """By what dropout multiplied the elements that it kept; 0 if it kept none."""
    kept = (before != 0) & (after != 0)
    return float(np.median(after[kept] / before[kept])) if kept.any() else 0.0


def computing(launches: list[Launch]) -> list[Launch]:
    """Those that do more than move numbers."""
    return [launch for launch in launches if not launch.name.startswith(_MOVES)]
