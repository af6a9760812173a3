"""Find a cell that keeps something of one batch, such as its mask, and uses it for the next."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity import trees
from parity.errors import ModelError
from parity.frameworks.attributes import Snapshot
from parity.judging.culprits import Diagnosis, Finding
from parity.judging.measure import measure
from parity.judging.source import locate
from parity.records import Array, Node, Value
from parity.runs.bench import Bench

Kept = dict[tuple[Node, str], Any]


def kept_samples(bench: Bench, fresh: Snapshot) -> Kept:
    """The attributes that have come to hold something for each sample."""
    given = trees.leaves(bench.feed.arrays(), np.ndarray)
    batches = {len(array) for _, array in given if array.ndim} - {1}
    kinds = (bench.port.tensor_type, np.ndarray)
    return {
        place: held
        for place, held in fresh.changes().items()
        if any(batches.intersection(tensor.shape[:2]) for _, tensor in trees.leaves(held, kinds))
    }


def stale_findings(bench: Bench, fresh: Snapshot, early: Kept) -> list[tuple[Node, Finding]]:
    """The port runs again only if what it kept in an earlier pass has not been renewed since."""
    port = bench.port
    kept = [at for at, held in early.items() if vars(port.parts[at[0]]).get(at[1]) is held]
    if not kept:
        return []
    feed = bench.feed.changed(lambda _, array: np.roll(array, 1, 0) if array.ndim else array)

    def results() -> list[Array]:
        tensors = trees.leaves(port.run(feed.for_model(port)), port.tensor_type)
        return [port.to_numpy(tensor).copy() for _, tensor in tensors]

    try:
        second = results()
        fresh()
        first = results()
    except ModelError:  # the samples cannot change places
        return []
    finally:
        fresh()
    limit = bench.limits.accumulated(port.root)
    pairs = [(a, b) for a, b in zip(second, first, strict=False) if a.size and a.shape == b.shape]
    if all(limit.admits(measure(ours, Value.of(due))) for ours, due in pairs):
        return []
    node, name = kept[0]
    evidence = f"Its attribute {name!r} is left from the first batch, and spoils the next one."
    fix = "Compute it in every call, or keep only what depends on the shape alone."
    diagnosis = Diagnosis("unrepeatable", evidence, fix)
    return [(node, Finding(diagnosis.cause, "", None, locate(node, None, None, False), diagnosis))]
