"""Find the source of each of a port's weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from parity.capture.inputs import Feed
from parity.capture.masks import Padding
from parity.frameworks.stand_ins import running_dtype
from parity.matching.blocks import is_tidier, out_of_order
from parity.matching.checks import Checker
from parity.matching.course import Course
from parity.matching.experts import Experts
from parity.matching.leftovers import skipped_layers
from parity.matching.names import are_namesakes, in_torch
from parity.matching.probes import probe_weights, varied
from parity.matching.ranking import Ranking
from parity.matching.search import search
from parity.matching.settling import Finding, settle
from parity.matching.tracing import survey
from parity.migration.sources import Source
from parity.records import Entry

if TYPE_CHECKING:
    from parity.frameworks.mindspore_side import MindSporeAdapter
    from parity.frameworks.torch_side import TorchAdapter


def find_sources(
    reference: TorchAdapter,
    port: MindSporeAdapter,
    feed: Feed,
    forced: dict[Entry, Source],
    keep_names: bool,
) -> Finding:
    """Leaves both models as they were. ``keep_names``: see `namesakes`."""
    channels = {length for entry in reference.entries for length in entry.shape}
    padding = Padding(feed.named_arrays(reference), channels)
    with reference.holding(probe_weights(reference)) as probed:
        experts = Experts(port.entries, probed.entries, forced)
        surveyed = survey(probed, feed, padding, experts.theirs)
        if surveyed.is_idle or surveyed.serial:
            feed = varied(feed, surveyed.tables) if surveyed.is_idle else feed
            experts = Experts(port.entries, probed.entries, forced, surveyed.serial)
            surveyed = survey(probed, feed, padding, experts.theirs)
        probes = {entry.name: probed.to_numpy(tensor) for entry, tensor in probed.entries.items()}
    ours, theirs = experts.ours.entries, experts.theirs.entries
    forced = {entry: rule for entry, rule in forced.items() if entry not in experts.ours.places}
    twins = namesakes(ours, theirs)
    pinned = twins if keep_names else {}
    ranking = Ranking(surveyed, experts, pinned)
    port.dtype = port.dtype and running_dtype(port, port.dtype)
    checker = Checker(surveyed, port)
    walk = search(Course(port, feed, probes, forced, ranking, checker, experts))
    if walk.loader.progress.doubts and out_of_order(walk.sources(), surveyed):
        strict = Ranking(surveyed, experts, pinned, in_order=True)
        again = search(Course(port, feed, probes, forced, strict, checker, experts))
        if not again.error and is_tidier(again.sources(), walk.sources(), surveyed):
            walk, ranking = again, strict
    sources = walk.sources() | forced
    skipped = skipped_layers(ours, theirs, sources)
    if any(sources.get(entry, source) != source for entry, source in skipped.items()):
        walk = search(Course(port, feed, probes, skipped | forced, ranking, checker, experts))
    found = settle(ours, theirs, surveyed, walk, forced, skipped, twins)
    sources = {e: experts.spread(e, found.sources[experts.ours.sample(e)]) for e in port.entries}
    return replace(found, sources=sources)


def namesakes(ours: Collection[Entry], theirs: Collection[Entry]) -> dict[Entry, str]:
    """Each port weight's twin, if the port has kept all of the reference's names.

    Such a port is meant to be loaded by name. If it works only with two weights exchanged, its code
    has exchanged them.
    """
    endings = defaultdict(list)
    for entry in theirs:
        for name in (entry.name, *entry.aliases):
            endings[tuple(in_torch(name).split(".")[-2:])].append((name, entry))
    twins = {}
    for entry in ours:
        alike = endings[tuple(in_torch(entry.name).split(".")[-2:])]
        gaps = {
            other: abs(len(in_torch(name)) - len(in_torch(entry.name)))
            for name, other in alike
            if other.size == entry.size and are_namesakes(entry.name, name)
        }
        if gaps:
            twins[entry] = min(gaps, key=gaps.__getitem__).name
    all_ours = all(entry in twins for entry in ours if entry.trainable)
    all_theirs = {entry.name for entry in theirs if entry.trainable} <= set(twins.values())
    return twins if all_ours or (all_theirs and any(entry.trainable for entry in theirs)) else {}
