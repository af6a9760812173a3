"""Give each rank its part of the batch."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity import trees
from parity.capture.inputs import Feed
from parity.errors import ModelError, origin, summarise
from parity.ranks.declaration import DataParallel
from parity.ranks.subject import Subject
from parity.ranks.verdict import Cause
from parity.records import Array

WRONG_PART = Cause(
    "wrong-shard",
    "The ranks' parts of the batch do not make up the batch, each sample once.",
    "Pass the rank to whatever splits the data, as shard_id does to a dataset.",
)


def parts_of(subject: Subject, way: DataParallel, ranks: int) -> tuple[list[Feed], bool]:
    """The parts, and whether there are so few samples that some ranks share one."""
    feed = subject.feed
    if way.split:
        return [_split(subject, way, rank, ranks) for rank in range(ranks)], False
    arrays = [array for _, array in trees.leaves(feed.arrays(), np.ndarray) if array.ndim]
    size = len(arrays[0]) if arrays else 0

    def part(rank: int) -> Feed:
        rows = np.array_split(np.arange(max(size, ranks)), ranks)[rank] % max(size, 1)
        return feed.changed(lambda _, array: array[rows] if array.shape[:1] == (size,) else array)

    return [part(rank) for rank in range(ranks)], size < ranks


def _split(subject: Subject, way: DataParallel, rank: int, ranks: int) -> Feed:
    arguments = subject.feed.changed(lambda _, array: array.copy()).arrays()
    is_named = all(isinstance(key, str) for key in arguments)
    assert way.split
    try:
        part = way.split(arguments if is_named else tuple(arguments.values()), rank, ranks)
    except Exception as error:
        raise ModelError(f"split raised {summarise(error)}\n{origin(error)}", "inputs") from error
    return Feed.of(part, (subject.reference,))


def misled_rank(feed: Feed, parts: list[Feed]) -> int | None:
    """A rank with a wrong part: the first that repeats another's, or else the last."""
    whole, *cut = (dict(trees.leaves(each.arrays(), np.ndarray)) for each in (feed, *parts))
    shortened = [
        slot for slot in whole if any(slot in c and c[slot].shape != whole[slot].shape for c in cut)
    ]
    if shortened and all(_make_up(whole[slot], [c.get(slot) for c in cut]) for slot in shortened):
        return None
    for rank, own in enumerate(cut):
        if any(all(np.array_equal(own[s], other.get(s)) for s in own) for other in cut[:rank]):  # type: ignore[arg-type]
            return rank
    return len(cut) - 1


def _make_up(whole: Array, parts: list[Any]) -> bool:
    """Samplers repeat samples to give the ranks equally many, so none may be lost, no more."""
    for axis in range(whole.ndim):
        if all(np.ndim(part) == whole.ndim for part in parts):
            wanted, *held = (
                {sample.tobytes() for sample in np.moveaxis(array.astype(whole.dtype), axis, 0)}
                for array in (whole, *parts)
            )
            spare = sum(part.shape[axis] for part in parts) - whole.shape[axis]
            if wanted == set().union(*held) and 0 <= spare < len(parts):
                return True
    return False
