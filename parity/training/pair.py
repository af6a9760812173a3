"""Both models in training, and how the weights of one stand to the other's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from parity import trees
from parity.comparison import require_models
from parity.errors import UsageError
from parity.frameworks.trainer import Mode, Trainer
from parity.judging.culprits import code_around
from parity.judging.source import Place, locate
from parity.loading import Transfer
from parity.migration.mapping import Rules, WeightMapping
from parity.migration.sources import Source
from parity.records import Array, Entry
from parity.training.batches import Batch, hold
from parity.training.objective import Objective
from parity.training.outcome import TrainingCulprit

Progress = Callable[[str], None]


class ReferenceOverflowError(UsageError):
    """The reference does not work in that precision itself, so nothing can be held to it."""


class HalfWeightsError(UsageError):
    """A model's weights are not float32, so its updates are lost to rounding."""


@dataclass
class Pair:
    reference: Any
    port: Any
    rules: Rules | None = None
    loss: Any = None
    criterion: Any = None
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        from parity.frameworks.mindspore_side import MindSporeAdapter
        from parity.frameworks.torch_side import TorchAdapter
        from parity.frameworks.trainer_mindspore import MindSporeTrainer
        from parity.frameworks.trainer_torch import TorchTrainer

        require_models(self.reference, self.port)
        self.theirs = TorchTrainer(TorchAdapter(self.reference))
        self.ours = MindSporeTrainer(MindSporeAdapter(self.port))
        self.sides: tuple[Trainer, Trainer] = (self.theirs, self.ours)
        self.objective = Objective(self.theirs, self.loss, self.criterion)
        self.mode: Mode = "training"
        self.first: Batch | None = None
        for adapter in (side.adapter for side in self.sides):
            if adapter.dtype not in (None, "float32"):
                raise HalfWeightsError(
                    f"The {adapter.side}'s weights are {adapter.dtype}, and training is compared "
                    "on float32 ones. Build it in float32; compare_mixed_precision applies amp."
                )

    def hold(self, batches: Any, most: int | None = None) -> list[Batch]:
        adapters = [side.adapter for side in self.sides]
        held = hold(batches, adapters, self.objective.has_criterion, most)
        self.first = self.first or held[0]
        return held

    @contextmanager
    def session(self) -> Iterator[None]:
        """Afterwards both models and their optimizers are as before."""
        from parity.frameworks import torch_side

        threads = torch_side.one_thread() if self.ours.adapter.device == "cpu" else nullcontext()
        with threads, self.theirs.preserved(), self.ours.preserved():
            yield

    def reset(self) -> None:
        self.ours.reset()  # first, as it may share the memory from which the reference is copied
        self.theirs.reset()

    def set_mode(self, mode: Mode | None = None) -> None:
        for side in self.sides:
            side.set_mode(mode or self.mode)

    def forward(self, batch: Batch) -> list[Any]:
        return [side.forward(batch.feed.for_model(side.adapter)) for side in self.sides]

    def settle_mode(self, batch: Batch) -> list[str]:
        """Choose the mode in which nothing is random. Returns the sides that are random in any."""
        modes: tuple[Mode, ...] = ("training", "statistics")
        for self.mode in modes:
            self.set_mode()
            once, twice = self.forward(batch), self.forward(batch)
            self.reset()
            random = [
                side.adapter.side
                for side, *results in zip(self.sides, once, twice, strict=True)
                if not _alike(side, *results)
            ]
            if not random:
                break
        if self.mode != "training" and not random:
            self.notes.append(
                "Training mode is random in a way that could not be switched off, so only the "
                "layers with running statistics were in it."
            )
        self.objective.meet(once[0], once[1], self.ours.adapter)
        return random

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """The reference's, under each of their names."""
        entries = self.theirs.adapter.entries
        return {name: entry for entry in entries for name in (entry.name, *entry.aliases)}

    @cached_property
    def sources(self) -> dict[Entry, Source]:
        """Where each of the port's weights comes from. One that comes from nowhere is left out."""
        is_whole = isinstance(self.rules, WeightMapping)
        feed: Any = self.first.feed if self.first and not is_whole else None
        mapping = Transfer(self.reference, self.port, feed, self.rules, keep_names=True).mapping
        entries = self.ours.adapter.entries
        found = mapping.for_port(entry.name for entry in entries)
        return {e: found[e.name] for e in entries if e.name in found and found[e.name].parts}

    def due(self, entry: Entry) -> Array:
        """What this weight of the port would be, by the reference's present ones."""
        return self.sources[entry].make(lambda name: self.theirs.read(self.entries[name]))

    def located(
        self, culprit: TrainingCulprit, is_as_built: bool = False, place: Place | None = None
    ) -> TrainingCulprit:
        """One that is a cell, with the line of its code, or with the line that builds it."""
        nodes = (node for node in self.ours.adapter.parts if node.path == culprit.path)
        if place := place or next((locate(node, None, None, is_as_built) for node in nodes), None):
            return replace(culprit, file=place[0], line=place[1], code=code_around(place))
        return culprit

    def unequal(self) -> list[Entry]:
        """The port's weights that are not what the mapping makes of the reference's."""
        floating = (entry for entry in self.sources if entry.floating)
        return [e for e in floating if not np.array_equal(self.ours.read(e), self.due(e), True)]


def _alike(side: Trainer, first: Any, second: Any) -> bool:
    adapter = side.adapter
    arrays = [
        [adapter.to_numpy(tensor) for _, tensor in trees.leaves(result, adapter.tensor_type)]
        for result in (first, second)
    ]
    return all(
        a.shape == b.shape
        and np.allclose(
            a, b, 1e-5, 1e-5 * np.abs(a, dtype=float).max(where=abs(a * 1.0) < 1e4, initial=0), True
        )
        for a, b in zip(*arrays, strict=False)
    )
