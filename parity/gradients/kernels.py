"""Run a port's nonlinear kernels exactly, forward and backward. If that cures it, they are why."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from parity.emulation import ledger
from parity.formulas import KERNELS
from parity.frameworks.kernels import Kernel
from parity.judging.measure import measure
from parity.records import Array, Value
from parity.runs.trace import Frame, Launch
from parity.runs.treatments import ExactKernels

if TYPE_CHECKING:
    from parity.frameworks.mindspore_gradients import GradientAdapter

_SMOOTH = {"Tanh", "Exp", "Log1p", "Sin", "Cos", "Erf", "Sigmoid", "SiLU", "GeLU", "GeluExt"}
_SMOOTH |= {"Softplus", "Mish", "Elu"}
_STEEP_AT_0 = {"Log", "Rsqrt"}
_ALONG_AN_AXIS = {"Softmax", "LogSoftmax"}
_STEP = 1e-6


def is_merely_inexact(kernel: Launch) -> bool:
    """Rather than wrong. The derivative of mish, the roughest, is 2.5e-3 off."""
    return kernel.figure <= (1e-4 if kernel.name.split()[0] in _ALONG_AN_AXIS else 1e-2)


class ExactGradients(ExactKernels):
    def __init__(self, port: GradientAdapter, running: Callable[[], Frame | None]) -> None:
        """``running`` tells whose code is."""
        super().__init__(port)
        self._port, self._running = port, running
        self._launched: dict[object, list[tuple[Any, Any]]] = defaultdict(list)
        """By kernel and operand: the correction, and the operand's operator, to keep it alive."""
        self.worst_in: dict[Frame | None, Launch] = {}
        """The kernel that was furthest off in each call's own code. None stands for ``bprop``s."""

    def handle(self, kernel: Kernel) -> Any:
        if kernel.name not in _SMOOTH | _STEEP_AT_0 | _ALONG_AN_AXIS:
            return kernel.launch(kernel.arguments)
        self.worst = None
        with ledger.noted() as emulated:
            usual, frame = kernel.launch(kernel.arguments), self._running()
        if emulated:  # it is torch's, and only this very tensor has a backward pass
            return usual
        result = super().handle(replace(kernel, launch=lambda _: usual))
        if self.worst:
            self._note(frame, self.worst)
        tensor, *rest = kernel.arguments
        if frame and self._port.is_recording() and self._port.takes_gradient(tensor):
            launch = self._launch(f"{kernel.name} gradient", self.port.dtype_of(tensor))
            given = [self.port.to_numpy(tensor).astype(float), *rest]
            source = self._port.operator_of(tensor)
            key = (kernel.name, *self._port.edge_of(tensor))
            self._launched[key].append((partial(self._correct, frame, launch, given), source))
        # The older kind of operator has joined the graph by now, which a new tensor would leave.
        is_joined = isinstance(usual, self.port.tensor_type) and self._port.takes_gradient(usual)
        return usual if is_joined else result

    def attach(self, loss: Any) -> None:
        """Call it between the forward and the backward pass, when the graph is complete."""
        for operator, key in self._port.operators_before(loss) if self._launched else ():
            if waiting := self._launched.get(key):
                operator.register_hook(waiting.pop(0)[0])
        self._launched.clear()

    def _correct(self, frame: Frame, launch: Launch, given: list[Any], sent: Any, got: Any) -> Any:
        port, gradient = self.port, self.port.to_numpy(got[0])
        with np.errstate(all="ignore"):
            exact = _sent_back(launch.name.split()[0], given, gradient)
            found = measure(port.to_numpy(sent[0]), Value.of(exact))
        error = found.max_abs / (max(found.scale, float(np.abs(gradient).max())) or 1)
        self._note(frame, Launch(launch.name, launch.dtype, launch.place, error))
        return (port.from_numpy(exact, launch.dtype), *sent[1:])

    def _note(self, frame: Frame | None, launch: Launch) -> None:
        if frame not in self.worst_in or launch.figure > self.worst_in[frame].figure:
            self.worst_in[frame] = launch


def _sent_back(name: str, given: list[Any], gradient: Array) -> Array:
    x, *rest = given
    formula = KERNELS[name]
    if name in _ALONG_AN_AXIS:
        y, axis = formula(x, *rest), int(np.ravel(rest[0])[0])
        if name == "Softmax":
            return np.asarray(y * (gradient - (y * gradient).sum(axis, keepdims=True)))
        return np.asarray(gradient - np.exp(y) * gradient.sum(axis, keepdims=True))
    step = _STEP * np.maximum(np.abs(x), name not in _STEEP_AT_0)
    slope = (formula(x + step, *rest) - formula(x - step, *rest)) / (2 * step)
    return np.asarray(gradient * np.where(np.isinf(x), 0, slope))
