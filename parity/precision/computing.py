"""Find out what a port with float32 weights really computes in, from the numbers that it makes."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np

from parity import trees
from parity.capture.inputs import Feed
from parity.capture.masks import is_mask
from parity.capture.probes import signature
from parity.errors import ModelError
from parity.frameworks.adapter import Adapter, Arguments
from parity.frameworks.attributes import Snapshot
from parity.precision.formats import UNITS, format_of
from parity.records import Array, Node

_ENOUGH = 6
"""A port whose first layers, this many, show no half precision is not run to its end."""


def computing_dtype(port: Adapter, feed: Feed) -> str:
    """The dtype of most layers' results or, where the casts lie between them, of all inputs."""
    poll, reset = _Poll(port), Snapshot(port)
    try:
        with suppress(ModelError, _Settled):
            port.run(feed.for_model(port), poll)
    finally:
        reset()
    for dtype in UNITS:
        if 2 * poll.results[dtype] > poll.results.total():
            return dtype
        if not poll.results[dtype] and poll.inputs[dtype] > 0.75 * poll.inputs.total():
            return dtype
    return "float32"


class _Settled(BaseException):
    """Ends the pass, whatever the port catches."""


class _Poll:
    def __init__(self, port: Adapter) -> None:
        self.inputs, self.results = Counter[str](), Counter[str]()
        self._port = port
        matrices = {
            node
            for node in port.parts
            if any(w.required and sum(n > 1 for n in w.shape) > 1 for w in node.weights)
        }
        weighted = matrices or {node for node in port.parts if node.weights} or {port.root}
        self._layers = {node for node in weighted if node.builtin or not node.weighted_below}
        self._layers = self._layers or weighted
        self._open: list[bool] = []
        self._given: set[bytes] = set()
        """What may be exact in half precision without any cast: inputs, and rows of a table."""

    def enter(self, node: Node, arguments: Arguments) -> Arguments:
        is_layer = node in self._layers
        found = self._first(arguments) if is_layer or not node.parent else None
        if found and not self.results:
            self._given.add(signature(found[0]))
        elif found and is_layer and signature(found[0]) not in self._given:
            self.inputs[found[1]] += 1
        # A table that is only looked up in computes nothing.
        self._open.append(is_layer and (found is not None or not node.builtin))
        return arguments

    def leave(self, node: Node, result: Any) -> Any:
        if self._open.pop() and (found := self._first(result)):
            self.results[found[1]] += 1
        if self.results["float32"] >= _ENOUGH and {*self.results, *self.inputs} == {"float32"}:
            raise _Settled
        return result

    def abandon(self) -> None:
        self._open.pop()

    def _first(self, tree: Any) -> tuple[Array, str] | None:
        for _, tensor in trees.leaves(tree, self._port.tensor_type):
            if "float" in (dtype := self._port.dtype_of(tensor)):
                array = np.asarray(self._port.to_numpy(tensor), order="C")
                shown = format_of(array) if array.size and not is_mask(array) else None
                if shown:
                    return array, dtype if dtype in UNITS else shown
        return None
