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
from parity.matching.uses import Landmark, Survey, union
from parity.records import Array, Moments, Node

if TYPE_CHECKING:
    from parity.frameworks.mindspore_side import MindSporeAdapter

_EXACT = {"float16": 1e-2, "bfloat16": 5e-2}
"""Rounding stays below these, and in float32 below 1e-3. A wrong weight gives 0.05 or more."""
_UNKNOWN = 0.95
"""Tensors come this close through what all share, such as a bias. Beyond it, order alone ranks."""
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
        found: dict[Activation, Closeness | None] = {}
        for given in costs:
            found[given] = given.closeness(array, moments)
            if not self._distance(found[given]):
                break
        distances = {given: self._distance(closeness) for given, closeness in found.items()}
        best = min(found, key=lambda a: distances[a] and distances[a] + costs[a], default=None)
        closeness = best and found[best]
        # The user's cell may do more than its counterpart, and so rightly begin at another tensor.
        is_telling = best and closeness and (node.builtin or moments.near(best.moments))
        is_telling = is_telling or (best and not distances[best])
        if not is_telling and (known := self._survey.recognise(array.size, moments)):
            return Check(0, True, known.upstream)
        if not best or not closeness:
            return None
        distances[best] *= 0.8  # the weight must suit the tensor that replaces a wrong one
        fix = (key, best, closeness.view) if closeness.view else None
        return Check(closeness.distance, not distances[best], best.upstream, distances, fix)

    def landmark(self, result: Any) -> Landmark | None:
        """The reference's tensor that an operator of the port has just made, if it is one."""
        tensor = result[0] if isinstance(result, tuple | list) and result else result
        if not isinstance(tensor, self._port.tensor_type):
            return None
        size = math.prod(tensor.shape)
        if size not in self._survey.results or "float" not in self._port.dtype_of(tensor):
            return None
        return self._survey.recognise(size, Moments.of(self._port.to_numpy(tensor)))

    def outputs(self, result: Any, taken: Taken) -> Check | None:
        """Outputs pair by key, else in order."""
        free, found = list(self._survey.outputs), []
        for slot, tensor in trees.leaves(result, self._port.tensor_type):
            if (array := self._activation(tensor)) is not None:
                key = slot[-1] if slot and isinstance(slot[-1], str) else ""
                sized = [output for output in free if output[1].array.size == array.size]
                partner = next(
                    (o for o in sized if key and o[0] == key), sized[0] if sized else None
                )
                free = [output for output in free if output is not partner]
                partners = [output[1] for output in ([partner] if partner else free)]
                found.append(self._output(array, partners, taken))
        if not (checks := list(filter(None, found))):
            return None
        distance = math.hypot(*(check.distance for check in checks))
        is_exact = all(check.is_exact for check in checks)
        return Check(distance, is_exact, union(check.upstream for check in checks))

    def _output(self, array: Array, partners: list[Activation], taken: Taken) -> Check | None:
        """It may also be a tensor from within the reference, whose head the port lacks."""
        moments = Moments.of(array)
        known = self._survey.recognise(array.size, moments)
        if known and not any(
            moments.near(partner.moments) or partner.upstream & ~known.upstream & taken.uses
            for partner in partners
        ):
            return Check(0, True, known.upstream)
        uses = self._survey.uses
        waiting = union(use.bit for use in uses if not use.follows) & ~(taken.uses | taken.passed)
        following = [use for use in uses if use.bit & waiting and not use.upstream & waiting]
        checks = [
            Check(closeness.distance, not self._distance(closeness), partner.upstream)
            for partner in (*partners, *(given for use in following for given in use.inputs))
            if (closeness := partner.closeness(array, moments))
            and (partner.array.size == array.size or closeness.distance < _UNKNOWN)
        ]
        return min(checks, key=lambda check: check.distance, default=None)

    def _distance(self, closeness: Closeness | None) -> float:
        if not closeness:
            return _UNKNOWN
        return min(closeness.distance, _UNKNOWN) if closeness.distance >= self._exact else 0

    def _activation(self, tensor: Any) -> Array | None:
        port = self._port
        dtype = port.dtype_of(tensor) if isinstance(tensor, port.tensor_type) else ""
        if "float" not in dtype:
            return None
        self._exact = max(self._exact, _EXACT.get(dtype, 0))
        array = port.to_numpy(tensor)
        return array if array.size and not is_mask(array) else None
