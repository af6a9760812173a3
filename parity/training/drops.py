"""List what one side drops in training mode, from a pass in which nothing is dropped."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from parity.capture.masks import Padding
from parity.frameworks.adapter import Arguments
from parity.judging.rates import Rates
from parity.records import Array, Moments, Node

if TYPE_CHECKING:
    from parity.frameworks.trainer import Trainer

Manner = Literal["elements", "channels", "alpha", "attention", "recurrent", "drawn", "noise"]
"""``attention`` and ``recurrent`` lie inside one operator. The last two are written by hand."""
Hear = Callable[[Manner, float | None, Array | None], float]
"""Takes a dropout's manner, rate and tensor, as far as known. Gives a factor for that tensor."""
Resting = Mapping[Node, tuple[Manner, float | None]]
"""The parts that draw by hand, which stay in evaluation mode. A plain dropout has its rate."""


@dataclass(eq=False)
class Drop:
    number: int
    manner: Manner
    rate: float | None
    calls: list[Node]
    """Those that are open, the innermost first."""
    place: tuple[str, int] | None = None
    moments: list[Moments] = field(default_factory=list)
    """Of its tensor if that shows: of all of it, and of the visible positions."""
    is_signed: bool = False
    is_weights: bool = False
    """It drops attention weights."""
    between: list[Node] = field(default_factory=list)
    """The parts with weights that were called just before and just after."""

    @property
    def node(self) -> Node:
        return self.calls[0]

    @property
    def owner(self) -> Node:
        """The innermost call that has weights."""
        return next((n for n in self.calls if n.weights or n.weighted_below), self.calls[-1])

    @property
    def takes_factor(self) -> bool:
        return self.manner in ("elements", "channels", "attention")


class Census:
    """One pass, in which the tensors of the drops with these numbers are multiplied by factors."""

    def __init__(
        self,
        side: Trainer,
        arguments: Arguments,
        padding: Padding,
        resting: Resting,
        factors: Mapping[int, float],
    ) -> None:
        self.drops: list[Drop] = []
        self.called: set[Node] = set()
        self._side, self._resting, self._factors = side, resting, factors
        self._padding = padding
        self._open: list[Node] = []
        self._weighted: list[Node] = []
        self._waiting: list[Drop] = []
        side.train_all_but(resting)
        with side.dropping_nothing(self._hear):
            self.result = side.adapter.run(arguments, self)

    def enter(self, node: Node, arguments: Arguments) -> Arguments:
        self._open.append(node)
        self.called.add(node)
        if node.weights:
            self._weighted = [node]
            while self._waiting:
                self._waiting.pop().between.append(node)
        if node in self._resting:
            manner, rate = self._resting[node]
            self._hear(manner, rate, self._read(arguments.get(0)) if rate else None)
        return arguments

    def leave(self, node: Node, result: Any) -> Any:
        is_idle = not self.drops or self.drops[-1].node is not node
        if is_idle and not node.children and "drop" in node.kind.__name__.lower():
            self._hear("elements", 0.0, self._read(result))
        self._open.pop()
        return result

    def abandon(self) -> None:
        self._open.pop()

    def _read(self, tensor: Any) -> Array | None:
        adapter = self._side.adapter
        return adapter.to_numpy(tensor) if isinstance(tensor, adapter.tensor_type) else None

    def _hear(self, manner: Manner, rate: float | None, tensor: Array | None) -> float:
        if not self._open or (tensor is not None and not tensor.size):
            return 1.0
        drop = Drop(len(self.drops), manner, rate, self._open[::-1], between=[*self._weighted])
        drop.place = self._side.call_site()
        drop.is_weights = manner == "attention"
        if tensor is not None:
            drop.moments = Moments.with_and_without(tensor, self._padding.hidden(tensor.shape))
            drop.is_signed = bool(tensor.min() < 0)
            is_matrix = tensor.ndim > 1 and tensor.shape[-1] > 1 and not drop.is_signed
            drop.is_weights = is_matrix and bool(np.isclose(np.median(tensor.sum(-1)), 1, 1e-2))
        self.drops.append(drop)
        self._waiting.append(drop)
        return self._factors.get(drop.number, 1.0)


def by_hand(side: Trainer, drops: Collection[Drop]) -> Resting:
    rates = Rates(side.adapter)
    drawing = {drop.node: drop.manner for drop in drops if drop.manner in ("drawn", "noise")}
    return {node: (manner, rates.of(node) or None) for node, manner in drawing.items()}
