"""The loss of either side: the user's, the model's own, or a seeded one."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from parity import trees
from parity.capture.masks import Padding
from parity.errors import UsageError
from parity.frameworks.adapter import Adapter
from parity.frameworks.trainer import Trainer
from parity.pairing.outputs import align
from parity.precision.formats import FLOAT16_MASK
from parity.records import Array, Opaque, Shape, Value
from parity.result import ACCUMULATED_LIMIT
from parity.training.batches import Batch
from parity.training.declaration import for_both

_MOST_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Output:
    """A floating-point tensor that both models return."""

    name: str
    slots: dict[str, trees.Slot]
    is_loss: bool

    def of(self, adapter: Adapter, result: Any) -> Any:
        return dict(trees.leaves(result, adapter.tensor_type))[self.slots[adapter.side]]


class Objective:
    def __init__(self, theirs: Trainer, loss: Any, criterion: Any) -> None:
        if loss is not None and criterion is not None:
            raise UsageError("Give loss= or criterion=, not both.")
        self._theirs = theirs
        self.has_criterion = criterion is not None
        self.given = for_both(criterion, "criterion") or for_both(loss, "loss")
        self.outputs: list[Output] = []
        self._is_summed = False
        self._sizes: dict[str, float] = {}
        self._targets: tuple[Batch | None, list[tuple[Output, Array, Array]]] = (None, [])

    def meet(self, theirs: Any, ours: Any, port: Adapter) -> None:
        """Learn from a result of each side what they return."""
        pairs = align(_outline(theirs, self._theirs.adapter), ours, port.tensor_type).pairs
        self.outputs = [
            Output(
                pair.name,
                {"reference": pair.value.label, "port": pair.slot},
                pair.value.size == 1 and (pair.name == "loss" or not (place or pair.value.shape)),
            )
            for place, pair in enumerate(pairs)
            if pair.value.floating and 0 < pair.value.size == pair.tensor.size
        ]
        if not self.outputs and not self.given:
            raise UsageError(
                "The two models return no floating-point tensor of one size, so there is nothing "
                "to train on. Compare their forward passes first, or give loss=."
            )

    @property
    def own(self) -> Output | None:
        return next((output for output in self.outputs if output.is_loss), None)

    @property
    def description(self) -> str:
        if self._is_summed:
            return "the given loss, of which the port's is not reduced and so, as in grad, summed"
        if self.given:
            return "the given loss"
        return "the model's own loss" if self.own else "the squared distance to seeded targets"

    def of(self, trainer: Trainer, batch: Batch) -> Callable[[Any], Any]:
        """From a result on this batch to the loss. The reference must come first."""
        if self.given:
            return partial(self._given, self.given[trainer is not self._theirs], trainer, batch)
        if own := self.own:
            return partial(own.of, trainer.adapter)
        return partial(self._seeded, trainer, batch)

    def padding(self, batch: Batch) -> Padding:
        adapter = self._theirs.adapter
        channels = {length for weight in adapter.tensors for length in weight.shape}
        return Padding(batch.feed.named_arrays(adapter), channels)

    def read(self, trainer: Trainer, result: Any) -> list[Array]:
        """Copies of the `outputs`."""
        adapter = trainer.adapter
        return [adapter.to_numpy(each.of(adapter, result)).copy() for each in self.outputs]

    def agree(self, due: list[Array], found: list[Array], batch: Batch) -> bool:
        padding = self.padding(batch)
        pairs = zip(due, found, strict=True)
        return all(error_of(*arrays, padding) <= ACCUMULATED_LIMIT for arrays in pairs)

    def _given(self, function: Any, trainer: Trainer, batch: Batch, result: Any) -> Any:
        labels = () if batch.labels is None else (trainer.labels(batch.labels),)
        loss = function(result, *labels)
        is_tensor = isinstance(loss, trainer.adapter.tensor_type)
        if is_tensor and trainer is not self._theirs and math.prod(_shape(loss)) > 1:
            self._is_summed, loss = True, loss.sum()
        if not is_tensor or math.prod(_shape(loss)) != 1:
            raise TypeError(f"the loss must be a tensor of one number, not {loss!r:.60}")
        return loss

    def _seeded(self, trainer: Trainer, batch: Batch, result: Any) -> Any:
        if self._targets[0] is not batch:
            self._targets = batch, [self._aim(output, batch, result) for output in self.outputs]
        terms = []
        for output, places, target in self._targets[1]:
            picked = trainer.pick(output.of(trainer.adapter, result), places)
            miss = picked / self._sizes[output.name] - trainer.adapter.from_numpy(target)
            terms.append((miss * miss).sum() / max(len(places), 1))
        return sum(terms[1:], terms[0]) / len(terms)

    def _aim(self, output: Output, batch: Batch, result: Any) -> tuple[Output, Array, Array]:
        adapter, rng = self._theirs.adapter, np.random.default_rng(0)
        values = adapter.to_numpy(output.of(adapter, result))
        places = np.flatnonzero(visible(values, self.padding(batch)))
        if len(places) > _MOST_ELEMENTS:
            places = np.sort(rng.choice(places, _MOST_ELEMENTS, replace=False))
        size = np.linalg.norm(values.reshape(-1)[places]) / max(len(places), 1) ** 0.5
        self._sizes.setdefault(output.name, float(size) or 1.0)
        return output, places, rng.standard_normal(len(places), np.float32)


def visible(values: Array, padding: Padding) -> Array:
    """The elements that are neither at a hidden position nor masked scores. NaN is one of them."""
    hidden = padding.hidden(values.shape)
    shown: Array = ~(values <= FLOAT16_MASK)
    return shown if hidden is None else shown & ~hidden


def error_of(due: Array, found: Array, padding: Padding) -> float:
    """Relative, in the L2 norm, over the visible elements."""
    shown = visible(due, padding) & np.isfinite(due)
    due, found = due[shown].astype(np.float64), found.reshape(shown.shape)[shown]
    with np.errstate(all="ignore"):
        error = float(np.linalg.norm(found - due) / (np.linalg.norm(due) or 1))
    return np.inf if np.isnan(error) else error


def _shape(tensor: Any) -> Shape:
    return tuple(tensor.shape)


def _outline(result: Any, adapter: Adapter, slot: trees.Slot = ()) -> Any:
    if isinstance(result, adapter.tensor_type):
        floating, load = "float" in adapter.dtype_of(result), partial(adapter.to_numpy, result)
        return Value(load, _shape(result), floating, None, 0, 0, slot)
    if (members := trees.branches(result)) is not None:
        return {key: _outline(member, adapter, (*slot, key)) for key, member in members}
    is_plain = isinstance(result, int | float | str | None)
    return result if is_plain else Opaque(type(result).__name__)
