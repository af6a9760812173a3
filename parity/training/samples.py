"""A few elements of each weight, found on both sides, with made-up values and gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from parity.frameworks.trainer import Trainer, Updater
from parity.records import Array, Entry
from parity.training.pair import Pair

ELEMENTS = 42
"""Each size of gradient twice with each size of weight."""
_WEIGHT_SIZES = (0, 1e-2, 1)
_GRADIENT_SIZES = (1, 1e-4, 0, 1e-6, 1e-2, 1e-5, 1e-7)
_NORMS = (0.05, 0.02, 0.4, 0.08, 3, 0.2, 40, 1.5, 600, 10)
"""Of the gradients at each step: small ones first, as a large one drowns what follows it."""
PROBE_STEPS = len(_NORMS)


@dataclass(frozen=True)
class Link:
    """Elements of one port weight that stand for elements of one reference weight."""

    entries: dict[str, Entry]
    places: dict[str, Array]
    """By side, as the entries are."""

    @property
    def name(self) -> str:
        return self.entries["port"].name


def links_of(pair: Pair) -> Iterator[Link]:
    rng = np.random.default_rng(0)
    taken: dict[Entry, list[int]] = defaultdict(list)
    for entry, source in pair.sources.items():
        for name in dict.fromkeys(source.names) if entry.floating else ():
            origin = pair.entries[name]
            if source.steps or source.parts[1:] or getattr(source.parts[0], "steps", ()):

                def numbered(read: str, name: str = name) -> Array:  # 0 and 1 may be fills
                    marks = np.arange(2, pair.entries[read].size + 2, dtype=np.int32)
                    return (marks * (read == name)).reshape(pair.entries[read].shape)

                marks = source.make(numbered).reshape(-1)
                held = np.flatnonzero(marks > 1)
                ours = rng.choice(held, min(ELEMENTS, len(held)), replace=False)
                theirs = marks[ours] - 2
            else:
                ours = theirs = rng.choice(entry.size, min(ELEMENTS, entry.size), replace=False)
            is_new = ~np.isin(theirs, taken[origin])
            taken[origin] += list(theirs)
            if is_new.any():
                places = {"reference": theirs[is_new], "port": ours[is_new]}
                yield Link({"reference": origin, "port": entry}, places)


def made_up(counts: Sequence[int], steps: int) -> tuple[Array, Array]:
    """Weights, and gradients for each step, of sizes that show decay, epsilon and clipping."""
    rng = np.random.default_rng(0)
    turns = np.concatenate([np.arange(count) for count in counts])
    start = np.take(_WEIGHT_SIZES, turns, mode="wrap") * rng.uniform(0.5, 2, len(turns))
    sizes = np.take(_GRADIENT_SIZES, turns, mode="wrap")
    gradients = sizes * rng.standard_normal((steps, len(turns)))
    gradients *= np.array(_NORMS[:steps])[:, None] / np.linalg.norm(gradients, axis=1)[:, None]
    return start.astype(np.float32), gradients.astype(np.float32)


@dataclass(frozen=True)
class Trial:
    """What one side did with the made-up gradients, in a row a step and a column an element."""

    received: Array
    """The gradients after clipping, and after the optimizer has undone its loss scale."""
    rates: Array
    weights: Array


class Samples:
    def __init__(self, links: list[Link], steps: int) -> None:
        self.links = links
        self.counts = [len(link.places["port"]) for link in links]
        self.owners = np.repeat(np.arange(len(links)), self.counts)
        """The link of each element."""
        self.start, self.gradients = made_up(self.counts, steps)

    def groups(self, trainer: Trainer, updater: Updater) -> list[int]:
        """The optimizer's group for each link."""
        group = {id(t): index for index, (held, _) in enumerate(updater.groups) for t in held}
        return [group[id(tensor)] for tensor in self._tensors(trainer)]

    def run(self, trainer: Trainer, updater: Updater) -> Trial:
        adapter, tensors = trainer.adapter, self._tensors(trainer)
        places = [link.places[adapter.side] for link in self.links]
        groups = np.array(self.groups(trainer, updater))[self.owners]
        unscale = updater.groups[0][1].get("loss_scale", 1)

        def spread(values: Array, arrays: dict[int, Array]) -> dict[int, Array]:
            pieces = np.split(values, np.cumsum(self.counts)[:-1])
            for tensor, chosen, piece in zip(tensors, places, pieces, strict=True):
                arrays[id(tensor)].flat[chosen] = piece
            return arrays

        def gather(held: Sequence[Any]) -> Array:
            by_weight = dict(zip(map(id, updater.parameters), held, strict=True))
            arrays = (adapter.to_numpy(by_weight[id(tensor)]) for tensor in tensors)
            return np.concatenate(
                [a.flat[chosen] for a, chosen in zip(arrays, places, strict=True)]
            )

        def step(gradient: Array) -> tuple[Array, Array, Array]:
            zeros = {id(t): np.zeros(tuple(t.shape), np.float32) for t in updater.parameters}
            arrays = spread(gradient * updater.recipe.loss_scale, zeros)
            clipped = updater.clip([adapter.from_numpy(arrays.pop(key)) for key in list(arrays)])
            received, rates = gather(clipped) / unscale, np.array(updater.rates())[groups]
            updater.update(clipped)
            return received, rates, gather(updater.parameters)

        weights = spread(self.start, {id(t): adapter.to_numpy(t).copy() for t in tensors})
        for key, tensor in {id(tensor): tensor for tensor in tensors}.items():
            trainer.write(tensor, weights.pop(key))
        rows = adapter.perform(lambda: list(map(step, self.gradients)), what=updater.name)
        return Trial(*(np.array(column, np.float64) for column in zip(*rows, strict=True)))

    def apart(self, expected: Array, found: Array) -> list[Link]:
        """The links whose weights took other paths. One element in 20 may be ill-conditioned."""
        wrong = np.bincount(self.owners, strays(self.start, expected, found))
        return [self.links[i] for i in np.flatnonzero(wrong > 0.05 * np.array(self.counts))]

    def _tensors(self, trainer: Trainer) -> list[Any]:
        return [trainer.adapter.entries[link.entries[trainer.adapter.side]] for link in self.links]


def strays(start: Array, expected: Array, found: Array) -> Array:
    """The elements that leave their path by over 0.1% of its length, beyond rounding."""
    with np.errstate(invalid="ignore"):
        path = np.vstack([start, expected])
        travelled = np.abs(np.diff(path, axis=0)).cumsum(0)
        rounding = 2.0**-23 * (np.abs(path[1:]) + np.abs(path[:-1])).cumsum(0)
        is_near = np.abs(found - expected) <= 1e-3 * travelled + rounding + 1e-30
    astray: Array = ~(is_near | (np.isnan(found) & np.isnan(expected))).all(0)
    return astray
