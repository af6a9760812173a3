"""Lift weights off 0, on both sides, so that the branches behind them get gradients to compare.

LoRA's second matrix, a layer scale and a ReZero gate start at 0 or near it, as may the gates' rows
of a fused matrix. Training moves them at once, and a fault behind them shows only from then on.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from parity.gradients.flows import Flows
from parity.gradients.parameters import Parameters
from parity.gradients.passes import Backward
from parity.records import Array, Weight
from parity.wording import some

if TYPE_CHECKING:
    from parity.frameworks.mindspore_gradients import GradientAdapter
    from parity.frameworks.torch_gradients import TapedAdapter

_GAIN = 0.3
_FAINT = 2e-3
_FAINT_LINE = 1e-4
_FEW = 256
"""A matrix of so few numbers may be a table of gates."""


@dataclass
class Waking:
    """The values that some weights of each side are to hold for another look."""

    theirs: dict[Weight, Array] = field(default_factory=dict)
    ours: dict[Weight, Array] = field(default_factory=dict)

    @classmethod
    def of(cls, flows: Flows, parameters: Parameters, isolated: Backward) -> Waking:
        """Only a gradient that is not 0 has shown how such a weight is arranged in the port."""
        idle = {w: found for w in flows.factors if (found := _idle(w, flows)) is not None}
        holders = [each for each in parameters.trainable if idle.keys() & each.origins]
        for each in holders:
            reading, source = isolated.readings.get(each.weight), each.source
            if not reading or reading.is_void or (source and source.sure is not None):
                idle = {weight: idle[weight] for weight in idle if weight not in each.origins}
        faint = (weight for each in holders for weight in each.origins if weight in idle)
        steps = {weight: _step(weight) * idle[weight] for weight in faint}

        def step_of(weight: Weight) -> Array:
            return steps[weight] if weight in steps else np.zeros(weight.shape, "f")

        return cls(
            {weight: _moved(weight, step) for weight, step in steps.items()},
            {
                each.weight: _moved(each.weight, each.source.make(step_of))
                for each in holders
                if each.source and steps.keys() & each.origins
            },
        )

    @contextmanager
    def applied(self, reference: TapedAdapter, port: GradientAdapter) -> Iterator[None]:
        def write(theirs: dict[Weight, Array], ours: dict[Weight, Array]) -> None:
            for weight, array in theirs.items():
                reference.overwrite(weight, array)
            entries = {id(tensor): entry for entry, tensor in port.entries.items()}
            arrays = ((entries[id(port.tensors[weight])], array) for weight, array in ours.items())
            port.load(arrays, reference.memory())

        before = [{w: w.read().copy() for w in side} for side in (self.theirs, self.ours)]
        with ExitStack() as undo:
            undo.callback(write, *before)
            write(self.theirs, self.ours)
            yield


def note(lifted: list[Weight], outcome: str) -> str:
    return (
        f"Weights at or near 0 hide what lies behind them: {some((w.name for w in lifted), 3)}. "
        f"With those moved off 0 on both sides, as training will move them, {outcome}"
    )


def _idle(weight: Weight, flows: Flows) -> Array | None:
    """All of a weight that is near 0; or those rows, columns or gates that are, and will learn."""
    values = weight.read()
    lengths = [length for length in weight.shape if length > 1] or [1]
    matrix = values.reshape(lengths[0], -1)
    edges = np.abs(matrix[:, 0]), np.abs(matrix[0])
    if all(edge.max() <= _FAINT for edge in edges) and np.abs(matrix).max() <= _FAINT:
        return np.ones(weight.shape, bool)
    if not lengths[1:] or weight.size <= _FEW:
        sizes = np.abs(values)
        idle = (sizes == sizes.min()) & (sizes <= _FAINT)
        is_set = idle.sum() > 1 or not sizes.min()  # rather than drawn or learnt
        idle &= flows.of_parameter(weight) != 0
        return idle if is_set and idle.any() else None
    gradient, found = flows.of_parameter(weight).reshape(matrix.shape), None
    for axis, edge in enumerate(edges):
        lines = np.flatnonzero(edge <= _FAINT_LINE)
        lines = lines[np.abs(matrix.take(lines, axis)).max(1 - axis) <= _FAINT_LINE]
        lines = lines[gradient.take(lines, axis).any(1 - axis)]
        if len(lines) > (len(edge) > _FEW):  # one of so many is the padding row of a tied head
            found = np.zeros(matrix.shape, bool) if found is None else found
            found.swapaxes(0, axis)[lines] = True
    return None if found is None else found.reshape(weight.shape)


def _step(weight: Weight) -> Array:
    """Equal numbers would do nothing before a norm."""
    drawn = np.random.default_rng(zlib.crc32(weight.name.encode()))
    lengths = [length for length in weight.shape if length > 1]
    if lengths[1:]:
        return np.asarray(drawn.normal(0, _GAIN / math.sqrt(math.prod(lengths[1:])), weight.shape))
    return np.asarray(drawn.uniform(_GAIN / 2, _GAIN, weight.shape))


def _moved(weight: Weight, step: Array) -> Array:
    return np.asarray(weight.read() + np.asarray(step, "f").reshape(weight.shape))
