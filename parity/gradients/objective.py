"""The scalar that both sides differentiate: the user's loss, or a projection of the outputs."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from parity import trees
from parity.capture.inputs import Feed
from parity.capture.masks import is_mask
from parity.errors import UsageError, origin, summarise
from parity.frameworks.adapter import Adapter
from parity.judging.measure import MASKED, holds_masked_scores
from parity.pairing.outputs import align
from parity.records import Array, Shape, Value
from parity.training.declaration import Loss, for_both

_POOL = 262139
"""How many numbers are drawn. It is prime, so that no two rows of a larger output repeat."""
_NOT_DATA = re.compile(r"(^|[._])(labels?|targets?|masks?|weights?|y)($|[._])")


def variables_of(feed: Feed, reference: Adapter) -> set[trees.Slot]:
    """The inputs whose gradients are compared: floating-point ones, but for masks and labels."""
    slots = [slot for slot, _ in trees.leaves(feed.arrays(), np.ndarray)]
    return {
        slot
        for slot, (name, array) in zip(slots, feed.named_arrays(reference).items(), strict=True)
        if array.dtype.kind == "f" and array.size
        if not is_mask(array) and not _NOT_DATA.search(name)
    }


class Objective:
    def __init__(self, loss: object, reference: Adapter, port: Adapter) -> None:
        self._reference, self._port = reference, port
        self._losses = for_both(loss, "loss")
        self.is_given = loss is not None
        self._directions: dict[str, Array] = {}

    def of_port(self, expected: Any, result: Any) -> Any:
        """``expected`` is the recorded result. Only outputs that both sides have are projected."""
        if self._losses:
            return _scalar(self._losses[1], self._port, result)
        alignment = align(expected, result, self._port.tensor_type)
        tensors = {}
        for pair in alignment.pairs:
            is_real = "float" in self._port.dtype_of(pair.tensor) and pair.value.floating
            if is_real and pair.value.size and pair.name not in alignment.mismatches:
                tensors[pair.name] = pair.tensor
                if pair.name not in self._directions:
                    self._directions[pair.name] = _direction(pair.value, len(tensors))
        return self._projected(self._port, tensors.__getitem__)

    def of_reference(self, result: Any) -> Any:
        """The port's comes first."""
        if self._losses:
            return _scalar(self._losses[0], self._reference, result)
        tensors = trees.leaves(result, self._reference.tensor_type)

        def named(name: str) -> Any:
            """A lone tensor stands for the port's tuple of one, and is named as its member."""
            return next(
                t for s, t in tensors if not s or f"{name}.".startswith(f"{trees.spell(s)}.")
            )

        return self._projected(self._reference, named)

    def _projected(self, model: Adapter, named: Callable[[str], Any]) -> Any:
        parts = [
            (named(name) * model.from_numpy(direction)).sum()
            for name, direction in self._directions.items()
        ]
        return sum(parts[1:], parts[0]) if parts else model.from_numpy(np.zeros((), "f"))


def _direction(value: Value, seed: int) -> Array:
    """Of length 1 or so, or a loss among the outputs would count for nothing beside the logits."""
    direction: Array = drawn(value.shape, seed) / np.float32(math.sqrt(value.size))
    if value.size == 1:
        direction = np.ones(value.shape, "f")
    if value.hidden is not None:
        direction *= ~value.hidden
    if holds_masked_scores(value):
        direction *= value.load() > MASKED
    return direction


def drawn(shape: Shape, seed: int = 0) -> Array:
    start, size = 1009 * seed % _POOL, math.prod(shape)
    pool = _numbers()
    return np.resize(
        pool[start : start + size] if start + size < _POOL else np.roll(pool, -start), shape
    )


@cache
def _numbers() -> Array:
    return np.random.default_rng(0).standard_normal(_POOL, np.float32)


def _scalar(loss: Loss, model: Adapter, result: Any) -> Any:
    advice = "If one function does not suit both results, pass loss=(reference's, port's)."
    try:
        found = loss(result)
    except Exception as error:
        # Both frameworks call their class Tensor.
        told = re.sub(r"\b(not|got) Tensor\b", rf"\1 a {model.package} tensor", summarise(error))
        if re.search(r"\bTensor\b", str(error)) and isinstance(error, TypeError):
            advice = f"Only {model.package}'s functions take its tensors. {advice}"
        raise UsageError(
            f"The loss raised on the {model.side}'s result, a {type(result).__name__}: {told}\n"
            f"{origin(error)}{advice}"
        ) from error
    if not isinstance(found, model.tensor_type):
        raise UsageError(
            f"For the {model.side}, the loss gave a {type(found).__name__}, not a {model.package} "
            f"tensor. Return the tensor itself, not its number. {advice}"
        )
    tensor: Any = found
    if math.prod(tensor.shape) != 1 or "float" not in model.dtype_of(tensor):
        raise UsageError(
            f"For the {model.side}, the loss gave a {model.dtype_of(tensor)} tensor of shape "
            f"{tuple(tensor.shape)}. Reduce it to one floating-point number, as with .mean()."
        )
    return tensor.reshape(())
