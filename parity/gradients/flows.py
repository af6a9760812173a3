"""The reference's backward pass, as plain records.

A tensor's gradient is a sum with one *share* for each operator that took the tensor. Operators
are numbered in the order in which they ran, so the shares tell what came back through any call.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce
from typing import Literal

import numpy as np

from parity.judging.source import Place
from parity.records import Array, Node, Shape, Weight
from parity.runs.trace import Side
from parity.trees import Slot

TapKey = tuple[int, Side, Slot]
"""The index of a call, and where a tensor passes into or out of it."""

Term = tuple[TapKey, bool]
"""A tap, and whether all of its tensor's gradient is meant or only what passes there."""


@dataclass(frozen=True)
class Alteration:
    """A line of the reference that changes a gradient and leaves the forward pass alone."""

    kind: Literal["detach", ".data", "hook"]
    place: Place


@dataclass
class Tap:
    tensor: int | None
    """The same for one tensor at every tap. None for one that takes no gradient."""
    start: float
    end: float = math.inf
    """The operators that got the tensor from here: those in the call, or those after it."""
    is_dark: bool = False
    """The call was made under ``no_grad``."""


@dataclass
class Flows:
    taps: dict[TapKey, Tap] = field(default_factory=dict)
    shares: dict[int, list[tuple[int, Array]]] = field(default_factory=lambda: defaultdict(list))
    """For each tensor, the operators that took it and what they sent back."""
    parameters: dict[Weight, Array] = field(default_factory=dict)
    """The gradients of those that got one, under each of their names."""
    customs: dict[int, str] = field(default_factory=dict)
    """By the index of a call, a ``torch.autograd.Function`` that its own code applied."""
    factors: set[Weight] = field(default_factory=set)
    """The parameters that multiply something."""
    padding_rows: dict[Node, int] = field(default_factory=dict)
    """For each embedding that has one, the row to which a lookup sends no gradient."""

    def shares_of(self, terms: Iterable[Term]) -> list[Array]:
        found: dict[tuple[int, int], Array] = {}
        for key, is_whole in terms:
            tap = self.taps.get(key)
            if tap and tap.tensor is not None:
                for position, (operator, share) in enumerate(self.shares.get(tap.tensor, ())):
                    if is_whole or tap.start <= operator < tap.end:
                        found[tap.tensor, position] = share
        return list(found.values())

    def gradient(self, terms: Iterable[Term], shape: Shape) -> Array:
        shares = [share.reshape(shape) for share in self.shares_of(terms)]
        return np.asarray(reduce(np.add, shares) if shares else np.zeros(shape, "f"), order="C")

    def of_parameter(self, weight: Weight) -> Array:
        found = self.parameters.get(weight)
        return np.zeros(weight.shape, "f") if found is None else found


def written_at(function: object) -> Place | None:
    """Where a hook or a ``bprop`` is defined."""
    function = getattr(function, "func", function)  # of a partial
    code = getattr(function, "__code__", None)
    return code and (code.co_filename, code.co_firstlineno)
