"""Try the padding rows of embeddings, which the given inputs may keep from the loss.

With the padding id among the inputs, the port is differentiated only as far as the layer after the
lookup. If the row gets a gradient there, those inputs are compared in full.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from parity import trees
from parity.capture.inputs import Feed
from parity.errors import ModelError
from parity.frameworks.adapter import Arguments
from parity.gradients.objective import drawn
from parity.gradients.parameters import Parameter, Parameters
from parity.records import Array, Node
from parity.runs.bench import Bench

if TYPE_CHECKING:
    from parity.frameworks.mindspore_gradients import GradientAdapter

_EVERY = 3
NOTE = (
    "The inputs keep the padding id from the loss. With it at other places too, the port differs."
)


@dataclass(frozen=True)
class PaddingRow:
    module: Node
    number: int
    parameter: Parameter

    def in_port(self) -> Array:
        """Which elements of the port's parameter it is."""
        source = self.parameter.source
        assert source
        marked = np.zeros(source.parts[0].weight.shape, bool)
        marked[self.number] = True
        return source.make(lambda _: marked).astype(bool, copy=False)


def padding_rows(parameters: Parameters) -> list[PaddingRow]:
    tensors = parameters.reference.tensors
    return [
        PaddingRow(module, number, each)
        for module, number in parameters.flows.padding_rows.items()
        for each in parameters.trainable
        if each.due and len(each.origins) == 1
        if any(tensors[weight] is tensors[each.origins[0]] for weight in module.weights)
    ]


def telling_feed(bench: Bench, port: GradientAdapter, parameters: Parameters) -> Feed | None:
    """Inputs with the padding id at many places, unless no padding row of the port then learns."""
    signature = parameters.reference.signature()
    if any("mask" in name for name in (signature.parameters if signature else ())):
        return None  # its callers hide the padding, so such inputs would be misuse
    rows = padding_rows(parameters)
    looked_up = [
        (value.load().ravel(), row.number)
        for row in rows
        for call in bench.anchors.calls_of.get(row.module, ())
        for value in list(call.inputs.values())[:1]
    ]
    changed = []

    def padded(slot: trees.Slot, array: Array) -> Array:
        for ids, number in looked_up if array.dtype.kind in "iu" else ():
            if np.array_equal(ids, array.ravel()):
                changed.append(slot)
                places = np.arange(array.size).reshape(array.shape)
                return np.where(places % _EVERY == 1, array.dtype.type(number), array)
        return array

    feed = bench.feed.changed(padded)
    if not changed:
        return None
    with suppress(ModelError):
        lookups = _Lookups(port, parameters, rows)
        weights = [row.parameter.weight for row in rows]
        found = port.differentiate_until(feed.for_model(port), lookups, lookups.objective, weights)
        gradients = [(found[row.parameter.weight], row) for row in rows]
        if all(not gradient[row.in_port()].any() and gradient.any() for gradient, row in gradients):
            return None
    return feed


class _Lookups:
    """Keeps what the first layer after each lookup is given, and ends the pass after the last."""

    def __init__(
        self, port: GradientAdapter, parameters: Parameters, rows: list[PaddingRow]
    ) -> None:
        self._port = port
        self._tables = {cell for row in rows for cell in row.parameter.owners}
        frames = (frame for cell in self._tables for frame in parameters.frames[cell])
        self._left = sum(any(not site.item.floating for site in f.inputs) for f in frames)
        self._is_waiting = False
        self._kept: list[Any] = []

    def enter(self, node: Node, arguments: Arguments) -> Arguments:
        port = self._port
        tensors = [tensor for _, tensor in trees.leaves(arguments, port.tensor_type)]
        given = [t for t in tensors if port.takes_gradient(t) and not port.is_parameter(t)]
        if self._is_waiting and node.weights and given:
            self._is_waiting = False
            self._kept += given
            if self._left <= 0:
                port.stop()
        if node in self._tables and any("int" in port.dtype_of(tensor) for tensor in tensors):
            self._is_waiting = True
            self._left -= 1
        return arguments

    def leave(self, node: Node, result: Any) -> Any:
        if not node.parent:
            tensors = (tensor for _, tensor in trees.leaves(result, self._port.tensor_type))
            self._kept += filter(self._port.takes_gradient, tensors)
        return result

    def abandon(self) -> None:
        """The pass is given up."""

    def objective(self) -> Any:
        terms = ((t * self._port.from_numpy(drawn(tuple(t.shape)))).sum() for t in self._kept)
        return sum(terms, self._port.from_numpy(np.zeros((), "f")))
