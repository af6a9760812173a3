"""Lift weights off 0, on both sides, so that the branches behind them get gradients to compare.

LoRA's second matrix, a layer scale and a ReZero gate start at 0 or near it. Training moves them at
once, and a fault behind them shows only from then on.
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


@dataclass
class Waking:
    """The values that some weights of each side are to hold for another look."""

    theirs: dict[Weight, Array] = field(default_factory=dict)
    ours: dict[Weight, Array] = field(default_factory=dict)

    @classmethod
    def of(cls, flows: Flows, parameters: Parameters, isolated: Backward) -> Waking:
        """Only a gradient that is not 0 has shown how such a weight is arranged in the port."""
        holders = [each for each in parameters.trainable if flows.faint.intersection(each.origins)]
        unsure = {
            origin
            for each in holders
            if each.weight not in isolated.readings or isolated.readings[each.weight].is_void
            for origin in each.origins
        }
        faint = (w for each in holders for w in each.origins if w in flows.faint - unsure)
        steps = {weight: _step(weight) for weight in faint}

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


def _step(weight: Weight) -> Array:
    """Equal numbers would do nothing before a norm."""
    drawn = np.random.default_rng(zlib.crc32(weight.name.encode()))
    lengths = [length for length in weight.shape if length > 1]
    if lengths[1:]:
        return np.asarray(drawn.normal(0, _GAIN / math.sqrt(math.prod(lengths[1:])), weight.shape))
    return np.asarray(drawn.uniform(_GAIN / 2, _GAIN, weight.shape))


def _moved(weight: Weight, step: Array) -> Array:
    return np.asarray(weight.read() + np.asarray(step, "f").reshape(weight.shape))
