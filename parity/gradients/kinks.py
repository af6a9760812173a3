"""Put each input of a ReLU that rounding leaves near 0 on the side where the reference has it.

A gate does that for a ReLU whose input a cell's boundary shows. This is for the others.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from parity.capture.inputs import Feed
from parity.capture.probes import probe_indices
from parity.frameworks.kernels import Kernel
from parity.pairing.layouts import layouts
from parity.records import Array, Shape
from parity.runs.treatments import Treatment

if TYPE_CHECKING:
    from parity.frameworks.mindspore_side import MindSporeAdapter
    from parity.frameworks.torch_side import TorchAdapter

_NEAR, _SAME = 1e-5, 1e-4
"""Of the tensor's largest value."""
_TINY = np.float32(1e-30)


@dataclass(frozen=True)
class _Choice:
    """What one ReLU of the reference let through."""

    shape: Shape
    probes: Array
    passed: Array
    """A bit for each element."""


class SameKinks(Treatment):
    def __init__(self, port: MindSporeAdapter, reference: TorchAdapter, feed: Feed) -> None:
        super().__init__(port)
        self.moved = 0
        """How many elements have changed sides."""
        self.choices: dict[int, list[_Choice]] = defaultdict(list)

        def listen(name: str, arguments: list[Any], result: Any) -> None:
            if name == "relu" and (array := reference.to_numpy(result)).size:
                probes = array.take(probe_indices(array.size))
                self.choices[array.size].append(
                    _Choice(array.shape, probes, np.packbits(array > 0))
                )

        arguments = feed.for_model(reference)
        with reference.operators(listen):
            reference.run(arguments)

    def handle(self, kernel: Kernel) -> Any:
        if kernel.name != "ReLU" or not (found := self._float(kernel.arguments[0])):
            return kernel.launch(kernel.arguments)
        given = self.port.to_numpy(found[0])
        if given.size not in self.choices or not len(wrong := self._on_the_wrong_side(given)):
            return kernel.launch(kernel.arguments)
        self.moved += len(wrong)
        moved = np.array(given, order="C")
        moved.flat[wrong] = np.where(moved.flat[wrong] > 0, -_TINY, _TINY)
        return kernel.launch([self.port.from_numpy(moved, found[1])])

    def _on_the_wrong_side(self, given: Array) -> Array:
        """Flat indices."""
        peak, indices = np.abs(given).max(), probe_indices(given.size)
        gaps = {
            (number, layout): np.median(
                np.abs(np.maximum(given.take(layout.flat_indices(indices)), 0) - choice.probes)[
                    choice.probes > 0
                ]
            )
            for number, choice in enumerate(self.choices[given.size])
            for layout in layouts(given.shape, choice.shape)
            if choice.probes.any()
        }
        if not gaps or min(gaps.values()) > _SAME * peak:
            return np.empty(0, np.intp)
        number, layout = min(gaps, key=gaps.__getitem__)
        places = layout.flat_indices(np.arange(given.size))
        ours = given.take(places)
        passed = np.unpackbits(self.choices[given.size][number].passed, count=given.size)
        wrong: Array = places[((ours > 0) != passed) & (np.abs(ours) <= _NEAR * peak)]
        return wrong
