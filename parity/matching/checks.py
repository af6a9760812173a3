"""Whether a tensor of the port's pass is the one that the reference has at that point."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from parity import trees
from parity.capture.masks import is_mask
from parity.frameworks.adapter import Arguments
from parity.matching.bundles import Bundle
from parity.matching.closeness import Activation, Closeness, View
from parity.matching.ranking import Taken
from parity.matching.uses import Survey, union
from parity.records import Array, Moments, Node

if TYPE_CHECKING:
    from parity.frameworks.mindspore_side import MindSporeAdapter

_EXACT = {"float16": 1e-2, "bfloat16": 5e-2}
"""Rounding stays below these, and in float32 below 1e-3. A wrong weight gives 0.05 or more."""
_UNKNOWN = 1.0
"""A candidate that cannot be measured ranks as if it were this far."""
_WEIGHT_OF_ORDER = 0.12


@dataclass(frozen=True)
class Check:
    distance: float
    is_exact: bool
    upstream: int
    distances: dict[Activation, float] = field(default_factory=dict)
    fix: tuple[Any, Activation, View] | None = None
    """The argument to replace, and with what."""

    def corrected(self, arguments: Arguments, port: MindSporeAdapter) -> Arguments:
        if not self.fix:
            return arguments
        key, activation, view = self.fix
        tensor = arguments[key]
        array = view.back(activation.array, tuple(tensor.shape))
        return {**arguments, key: port.from_numpy(array, port.dtype_of(tensor))}


class Checker:
    def __init__(self, survey: Survey, port: MindSporeAdapter) -> None:
        self._survey = survey
        self._port = port
        self._exact = 1e-3

    def inputs(
        self, node: Node, arguments: Arguments, candidates: list[tuple[float, Bundle]]
    ) -> Check | None:
        """The cell's first activation, against the inputs of what its weights may be."""
        arrays = ((key, self._activation(argument)) for key, argument in arguments.items())
        key, array = next(((key, a) for key, a in arrays if a is not None), (None, None))
        if array is None:
            return None
        moments = Moments.of(array)
        costs: dict[Activation, float] = {}
        for cost, bundle in sorted(candidates, key=lambda candidate: candidate[0]):
            for given in bundle.pieces[0].use.inputs:
                costs.setdefault(given, _WEIGHT_OF_ORDER * cost)
        known = self._survey.recognise(array.size, moments)
        found: dict[Activation, Closeness | None] = {}
        for given in costs:
            found[given] = self._closeness(given, array, moments)
            if self._distance(found[given]) == 0:
                break
        distances = {given: self._distance(closeness) for given, closeness in found.items()}
        best = min(found, key=lambda a: distances[a] and distances[a] + costs[a], default=None)
        if not best or not (closeness := found[best]):
            return None if known is None else Check(0, True, known)
        is_sure = (
            node.builtin or not distances[best] or (known is None and distances[best] < _UNKNOWN)
        )
        fix = (key, best, closeness.view) if closeness.view and is_sure else None
        if distances[best] and known is not None:
            return Check(0, True, known, distances if node.builtin else {}, fix)
        return Check(closeness.distance, not distances[best], best.upstream, distances, fix)

    def outputs(self, result: Any, taken: Taken) -> Check | None:
        """Outputs pair by key, else in order. One with no partner may be the input of a head."""
        leaves = trees.leaves(result, self._port.tensor_type)
        ours = [
            (slot[-1:], a) for slot, leaf in leaves if (a := self._activation(leaf)) is not None
        ]
        free = list(self._survey.outputs)
        unused = [use for use in self._survey.uses if not use.bit & (taken.uses | taken.passed)]
        distances, shown = [], []
        for key, array in ours:
            moments = Moments.of(array)
            sized = [output for output in free if output[1].array.size == array.size]
            named = [output for output in sized if output[0] == key and str(key[:1]).count("'")]
            partners = [output[1] for output in (named or sized)[:1]]
            free = [output for output in free if output[1] not in partners]
            known = self._survey.recognise(array.size, moments)
            if known is not None and not any(p.upstream & ~known & taken.uses for p in partners):
                distances.append(0.0)
                shown.append(known)
                continue
            partners = partners or [output[1] for output in free]
            partners += [
                given
                for use in unused
                for given in use.inputs
                if not use.upstream & ~(taken.uses | taken.passed | self._followers)
            ]
            measured = [(c.distance, p) for p in partners if (c := p.closeness(array, moments))]
            distance, partner = min(measured, key=lambda pair: pair[0], default=(0, None))
            if partner and (partner.array.size == array.size or distance < _UNKNOWN):
                distances.append(distance)
                shown.append(partner.upstream)
        if not distances:
            return None
        return Check(math.hypot(*distances), max(distances) < self._exact, union(shown))

    @property
    def _followers(self) -> int:
        return union(use.bit for use in self._survey.uses if use.follows)

    def _closeness(self, given: Activation, array: Array, moments: Moments) -> Closeness | None:
        return given.closeness(array, moments)

    def _distance(self, closeness: Closeness | None) -> float:
        if not closeness:
            return _UNKNOWN
        return closeness.distance if closeness.distance >= self._exact else 0

    def _activation(self, tensor: Any) -> Array | None:
        port = self._port
        if not isinstance(tensor, port.tensor_type) or "float" not in port.dtype_of(tensor):
            return None
        self._exact = max(self._exact, _EXACT.get(port.dtype_of(tensor), 0))
        array = port.to_numpy(tensor)
        return array if array.size and not is_mask(array) else None
