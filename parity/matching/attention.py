"""Recognise attention among the reference's operators, however it is written."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from parity.matching.closeness import Activation
from parity.matching.uses import Attention, Survey, Use, union
from parity.records import Entry

PRODUCTS = {"matmul", "rmatmul", "mm", "bmm", "addmm", "baddbmm"}
SCALING = {"mul", "rmul", "imul"}
_SCORING = PRODUCTS | {"einsum", "products", "scores"}


@dataclass
class Flow:
    """Where a tensor came from."""

    upstream: int = 0
    nearest: int = 0
    """The last matrices upstream and the vectors since, but not those behind a softmax."""
    origin: tuple[Use, Any, int] | None = None
    """The one matrix whose result it holds, that result, and its channel axis."""
    head: int = 0
    """For attention's scores, the size of a head."""
    behind: int = 0
    is_static: bool = False
    """It is made of several weights and nothing else, as a weight-normed matrix is."""
    weight: Entry | None = None
    """Set if it is made of this weight alone."""
    activation: Activation | None = None


class AttentionWatcher:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._turned: dict[Use, set[int]] = defaultdict(set)

    def operator(self, name: str, tensors: list[Any], flows: list[Flow], flow: Flow) -> None:
        """``flow`` is the result's, and is corrected for what a softmax hides."""
        if name in SCALING and len(flows) == 2:
            self._watch_turning(tensors, flows)
        elif name in _SCORING and sum(bool(source.nearest) for source in flows[-2:]) == 2:
            flow.head = tensors[-2].shape[-1]
        elif name == "softmax" and flow.head:
            flow.upstream *= self._attend(flow.nearest, flow.head, tensors[0].shape[-1])
            flow.nearest = flow.head = 0
        elif name == "scaled_dot_product_attention":
            scored = flows[0].nearest | flows[1].nearest
            if not self._attend(scored, tensors[0].shape[-1], tensors[1].shape[-2]):
                flow.upstream = flows[2].upstream
            flow.nearest = flows[2].nearest

    def _watch_turning(self, tensors: list[Any], flows: list[Flow]) -> None:
        """Rotary positions multiply a projection, or half of it, by a table that is not learnt."""
        first, second = (source.nearest for source in flows)
        is_learnt = any(source.weight and source.weight.trainable for source in flows)
        is_table = tensors[0].ndim > 2 and min(tensor.numel() for tensor in tensors) > 1
        if bool(first) != bool(second) and (first | second).bit_count() <= 3:
            for use in self._survey.uses_in(first | second) if is_table and not is_learnt else ():
                self._turned[use] |= {tensors[0].shape[-1], 2 * tensors[0].shape[-1]}

    def _attend(self, scored: int, head: int, keys: int) -> bool:
        """Whether the scores have any effect. They have none if every key is the same."""
        uses = [use for use in self._survey.uses_in(scored) if use.role != "table" and use.shape]
        uses = [use for use in uses if use.shape[0] % head == 0]
        turned = {rows for use in uses for rows in self._turned[use] if 2 < rows <= head}
        even = {rows for rows in turned if rows % 2 == 0}
        attention = Attention(head, union(use.bit for use in uses), even)
        for use in uses:
            use.attention = use.attention or attention
        inputs = [use.inputs[0] for use in uses if use.role == "matrix" and use.inputs]
        is_idle = keys == 1 or bool(inputs and all(_repeats(given, keys) for given in inputs))
        if self._survey.is_idle is None:
            self._survey.is_idle = is_idle
        return not is_idle


def _repeats(activation: Activation, length: int) -> bool:
    """Whether it is the same at each position of a sequence of that length."""
    array = activation.array
    axes = [axis for axis, count in enumerate(array.shape[:-1]) if count == length]
    slack = 1e-4 * activation.moments.rms
    return bool(axes) and all(np.ptp(array, axis).max() <= slack for axis in axes[-1:])
