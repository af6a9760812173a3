"""Steps that the reference raises to float32 and the port does not, whatever the input shows."""

from __future__ import annotations

import sys
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np

from parity.capture.inputs import Feed
from parity.errors import ModelError
from parity.frameworks.kernels import Kernel
from parity.judging.culprits import Diagnosis, Finding
from parity.precision.formats import UNITS, format_of
from parity.records import Node
from parity.runs.oracle import Oracle
from parity.runs.trace import Launch
from parity.runs.treatments import Treatment
from parity.wording import some

if TYPE_CHECKING:
    from parity.frameworks.mindspore_side import MindSporeAdapter
    from parity.frameworks.torch_side import TorchAdapter

_KINDS = {"Cos": "angles", "Sin": "angles", "Softmax": "softmax"}
_THEIRS = {"cos": "angles", "sin": "angles", "softmax": "softmax"}


class Narrowing(Treatment):
    """Listens to a pass of a port in half precision, and changes nothing."""

    def __init__(self, port: MindSporeAdapter) -> None:
        super().__init__(port)
        self._nodes = {id(part): node for node, part in port.parts.items()}
        self._heard: dict[str, dict[Node, Launch]] = {kind: {} for kind in _KINDS.values()}

    def handle(self, kernel: Kernel) -> Any:
        if kind := _KINDS.get(kernel.name):
            tensor = kernel.arguments[0]
            dtype = self.port.dtype_of(tensor)
            if kind == "angles":  # they may have been raised too late
                angles = self.port.to_numpy(tensor)
                dtype = format_of(angles) or "" if np.abs(angles).max(initial=0) > 1 else ""
            if dtype in UNITS:
                self._heard[kind].setdefault(self._running(), self._launch(kernel.name, dtype))
        return kernel.launch(kernel.arguments)

    def judged(self, reference: Oracle, dtype: str) -> tuple[list[tuple[Node, Finding]], list[str]]:
        """Findings, and notes: an angle's error grows with position, and a softmax's does not."""
        if not any(self._heard.values()):
            return [], []
        narrow = reference.narrow_in(dtype)
        angles, softmaxes = (
            self._heard[k] if k not in narrow else {} for k in ("angles", "softmax")
        )
        paths = some(node.path or "the model" for node in softmaxes)
        note = (
            f"precision: The softmax is in {dtype} in {paths}, and in float32 in the reference. "
            "That alone is no failure."
        )
        findings = [(node, _finding(launch)) for node, launch in angles.items()]
        return findings, [note] if softmaxes else []

    def _running(self) -> Node:
        frame: FrameType | None = sys._getframe()
        while frame:
            code = frame.f_code
            if code.co_argcount and id(frame.f_locals.get(code.co_varnames[0])) in self._nodes:
                return self._nodes[id(frame.f_locals[code.co_varnames[0]])]
            frame = frame.f_back
        return self.port.root


def _finding(launch: Launch) -> Finding:
    evidence = (
        f"It takes sines and cosines of angles in {launch.dtype}, and the reference in float32. At "
        f"position 1000 that is off by up to {512 * UNITS[launch.dtype]:.2g} radians."
    )
    fix = "Keep positions, frequencies and angles in float32, and cast only the cosines and sines."
    return Finding("precision", "", None, launch.place, Diagnosis("precision", evidence, fix))


def narrow_in(reference: TorchAdapter, feed: Feed, dtype: str) -> set[str]:
    """The kinds of step that the reference does not raise either."""
    from parity.frameworks import half_torch

    narrow = set(_THEIRS.values())
    heard = set()

    def listen(name: str, arguments: list[Any], result: Any) -> None:
        if name in _THEIRS and reference.dtype_of(result) in UNITS:
            heard.add(_THEIRS[name])

    with suppress(ModelError), half_torch.lowered(reference, dtype, {}):
        arguments = feed.for_model(reference)
        with reference.operators(listen):
            reference.run(arguments)
        narrow = heard
    return narrow
