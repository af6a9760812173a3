"""The folder of baselines: which one an observation answers to, and accepting new ones."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from parity.errors import UsageError
from parity.nightly import storage
from parity.nightly.records import Night, Observation, Snapshot
from parity.nightly.stages import TIMING

Baselines = Mapping[Path, Snapshot]
"""By their place in the folder."""


@dataclass(frozen=True)
class Match:
    observation: Observation
    baseline: Snapshot | None
    whole: bool
    """All that the baseline holds was due, so whatever is missing is lost."""


def place_of(snapshot: Snapshot) -> Path:
    """Ratios of times hold on one kind of hardware only, so each has its own."""
    name = f"{snapshot.device}-{snapshot.dtype}-{snapshot.mode}.json"
    if snapshot.stage == TIMING.name:
        return Path("_attention", _folder(snapshot.platform.hardware), name)
    return Path(_folder(snapshot.case) if snapshot.case else "_device", name)


def _folder(name: str) -> str:
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:60]
    return plain if plain == name else f"{plain}.{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def read_baselines(folder: Path) -> Baselines:
    if folder.is_file():
        raise UsageError(f"{folder} is a file. Give the folder that holds the baselines.")
    found = {}
    for path in sorted(folder.rglob("[!.]*.json")):
        remedy = "Restore it, or delete it and accept a new one."
        baseline = storage.load(path, Snapshot, "a baseline", remedy)
        if path != folder / (place := place_of(baseline)):
            raise UsageError(f"{path} holds the baseline that belongs at {place}. {remedy}")
        found[place] = baseline
    return found


def matches(night: Night, baselines: Baselines) -> Iterator[Match]:
    """Each observation, and an empty one for each baseline that was due and has none."""
    for stage in night.stages:
        seen = {place_of(each.snapshot): each for each in stage.observations}
        absent = {
            place: Observation(
                replace(baseline, platform=night.platform, tests=[], results={}, timings={})
            )
            for place, baseline in baselines.items()
            if place not in seen
            and (baseline.stage, baseline.device) == (stage.stage, night.device)
            if stage.stage != TIMING.name or baseline.platform.hardware == night.platform.hardware
        }
        for place, observation in {**seen, **absent}.items():
            baseline = baselines.get(place)
            was_asked_for = baseline is not None and (
                baseline.port in night.ports or baseline.selection == stage.selection
            )
            whole = stage.complete and was_asked_for and not observation.failed
            if whole or place in seen:
                yield Match(observation, baseline, whole)


def accept(night: Night, folder: Path) -> Iterator[tuple[str, Path]]:
    """Make what passed the baseline, and say what became of each file."""
    for match in matches(night, read_baselines(folder)):
        old, new = match.baseline, _accepted(match)
        path = folder / place_of(new)
        if not (new.tests or new.results or new.timings):
            if old:
                path.unlink()
                with suppress(OSError):  # it holds others
                    path.parent.rmdir()
                yield "removed", path
        elif old and storage.text_of(old) == storage.text_of(new):
            yield "unchanged", path
        else:
            storage.save(path, new, "the baseline")
            yield "changed" if old else "added", path


def _accepted(match: Match) -> Snapshot:
    """What the run did not reach, failed on or could not time calmly keeps its baseline."""
    old, new = match.baseline, match.observation.snapshot
    if old is None:
        return new
    calm = {name: timing for name, timing in old.timings.items() if not timing.disturbed}
    timings = {name: calm.get(name, t) if t.disturbed else t for name, t in new.timings.items()}
    new = replace(new, timings=timings)
    if match.whole:  # a baseline of all ports stays due in a run of all ports
        return replace(new, selection=new.selection if old.selection else [])
    if not (new.tests or new.results or new.timings or match.observation.skipped):
        return old
    return replace(
        new,
        selection=old.selection,
        tests=sorted({*old.tests, *new.tests} - set(match.observation.skipped)),
        results=dict(sorted({**old.results, **new.results}.items())),
        timings=dict(sorted({**old.timings, **new.timings}.items())),
    )
