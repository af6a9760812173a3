"""Make each kink of the port choose the side that the reference's does, where rounding decides.

A gate does that where a cell's boundary shows the operand. For the others, each result of a kernel
that the reference gives to a ReLU, a clamp, a maximum or the like gets the reference's last bits.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from parity import trees
from parity.capture.masks import Padding
from parity.capture.probes import probe_indices
from parity.frameworks.kernels import Kernel
from parity.pairing.layouts import View, layouts
from parity.records import Array, Value
from parity.runs.bench import Bench
from parity.runs.treatments import Treatment

if TYPE_CHECKING:
    from parity.frameworks.torch_gradients import TapedAdapter

_OF_TYPICAL, _OF_ITSELF = 1e-4, 1e-5
"""How far rounding may move a number."""
_MOSTLY = 0.95
_BY_CHANCE = 1e-4
"""The share of a tensor that may lie exactly on a bound without being meant to."""


@dataclass(frozen=True)
class _Operand:
    value: Value
    probed: Array
    """The flat indices of a few elements that are visible and not 0."""
    typical: float

    @classmethod
    def of(cls, array: Array, padding: Padding) -> _Operand | None:
        probed, hidden = probe_indices(array.size), padding.hidden(array.shape)
        if hidden is not None:
            probed = probed[~np.broadcast_to(hidden, array.shape).flat[probed]]
        sizes = np.abs(array.take(probed))
        is_telling = (sizes > 0) & (sizes < 1e4)
        if not is_telling.any():
            return None
        return cls(Value.of(array), probed[is_telling], float(np.median(sizes[is_telling])))

    def near(self, ours: Array, theirs: Array) -> Array:
        return np.isclose(ours, theirs, _OF_ITSELF, _OF_TYPICAL * self.typical)


class SameKinks(Treatment):
    def __init__(self, bench: Bench, reference: TapedAdapter) -> None:
        super().__init__(bench.port)
        self.operands: dict[int, list[_Operand]] = defaultdict(list)
        """By size."""
        for array, bounds in reference.at_kinks(bench.feed.for_model(reference)):
            if operand := _Operand.of(_off_bounds(array, *bounds), bench.padding):
                self.operands[array.size].append(operand)

    def handle(self, kernel: Kernel) -> Any:
        port, result = self.port, kernel.launch(kernel.arguments)
        for _, tensor in trees.leaves(result, port.tensor_type):
            is_due = tensor.size in self.operands and port.dtype_of(tensor) == "float32"
            if is_due and (pinned := self._pinned(port.to_numpy(tensor))) is not None:
                port.rebind(tensor, port.from_numpy(pinned))
        return result

    def _pinned(self, array: Array) -> Array | None:
        found = []
        for operand in self.operands[array.size]:
            theirs = operand.value.load().take(operand.probed)
            for layout in layouts(array.shape, operand.value.shape):
                ours = array.take(layout.flat_indices(operand.probed))
                if operand.near(ours, theirs).mean() >= _MOSTLY:
                    found.append((np.median(np.abs(ours - theirs)), operand, layout))
        if not found:
            return None
        _, operand, layout = min(found, key=lambda each: each[0])
        wanted = View(operand.value, layout).restore(operand.value.load())
        pinned = np.where(operand.near(array, wanted), wanted, array)
        return None if np.array_equal(pinned, array) else pinned


def _off_bounds(array: Array, low: float | None = None, high: float | None = None) -> Array:
    """On a bound, torch's clamp passes all of the gradient or none, and a maximum half of it."""
    from parity.frameworks.torch_gradients import clamp_passes_on_bound

    up = np.inf if clamp_passes_on_bound() else -np.inf
    for bound, side in ((low, up), (high, -up)):
        if bound is not None and (on := array == bound).sum() <= 1 + _BY_CHANCE * array.size:
            array[on] = np.nextafter(np.float32(bound), np.float32(side))
    return array
