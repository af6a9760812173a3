"""Load each case's port with the mappings of earlier cases, since finding one costs five cases."""

from __future__ import annotations

import re
from dataclasses import dataclass

from parity.errors import CheckpointError
from parity.frameworks.mindspore_side import MindSporeAdapter
from parity.frameworks.torch_side import TorchAdapter
from parity.migration.mapping import WeightMapping
from parity.migration.sources import KEEP, Source, Term
from parity.records import Array, Entry


@dataclass(frozen=True)
class _Known:
    mapping: WeightMapping
    heads: str
    """The sizes of the heads that it was found for."""


class Mappings:
    def __init__(self) -> None:
        self._known: list[_Known] = []

    def learn(self, mapping: WeightMapping, heads: str) -> None:
        """From a case that passed."""
        if (known := _Known(mapping, heads)) not in self._known:
            self._known.insert(0, known)

    def load(self, theirs: TorchAdapter, ours: MindSporeAdapter, heads: str) -> bool:
        """False, with nothing loaded, unless every weight of either side is accounted for."""
        origins = {n: entry for entry in theirs.entries for n in (entry.name, *entry.aliases)}
        waiting = {entry.name: entry for entry in ours.entries}
        arrays: dict[Entry, Array] = {}
        read: set[Entry] = set()
        for known in self._known:
            for name, source in known.mapping.for_port(list(waiting)).items():
                if source == KEEP:
                    del waiting[name]
                elif (known.heads == heads or not _counts(source)) and (
                    origins.keys() >= {*source.names}
                ):
                    try:
                        array = source.make(lambda n: theirs.to_numpy(theirs.entries[origins[n]]))
                    except CheckpointError:
                        continue
                    if array.shape == waiting[name].shape:
                        arrays[waiting.pop(name)] = array
                        read.update(origins[origin] for origin in source.names)
            if not waiting:
                break
        unread = (entry.name for entry in theirs.entries if entry.floating and entry not in read)
        if any(entry.trainable for entry in waiting.values()) or not all(
            any(known.mapping.expects_unused(name) for known in self._known) for name in unread
        ):
            return False
        ours.load(arrays.items(), ())
        return True


def _counts(source: Source) -> bool:
    """Whether the rule holds a number of heads, so that it may fit other heads and be wrong."""
    steps = [*source.steps, *(s for p in source.parts if isinstance(p, Term) for s in p.steps)]
    words = " ".join(map(str, steps))
    return source.groups != 1 or bool(re.search(r"heads|groups|rotary|reshape|interleave", words))
