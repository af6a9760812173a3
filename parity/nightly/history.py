"""A few figures of each earlier night, and their trend."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from parity.errors import UsageError
from parity.nightly import storage
from parity.nightly.records import Errors, Night, Platform
from parity.nightly.regressions import GROWTH, Verdict
from parity.report.sections import Block, Chart, Passage, Section, Series, Table

HISTORY_FILE = "history.json"
MOST_NIGHTS = 60
"""For each device."""

_MOST_SERIES = 6


@dataclass(frozen=True)
class Digest:
    created: str
    device: str
    platform: Platform
    passed: bool
    regressions: int
    growth: dict[str, float]
    """By stage."""
    layers: dict[str, int]
    """How many were compared, by stage."""
    errors: dict[str, dict[str, float]]
    """The largest accumulated one, by stage and result."""
    ratios: dict[str, float]


@dataclass(frozen=True)
class History:
    nights: list[Digest] = field(default_factory=list)


def digest_of(night: Night, verdicts: Sequence[Verdict], passed: bool) -> Digest:
    growth: dict[str, float] = {}
    layers: dict[str, int] = defaultdict(int)
    errors: dict[str, dict[str, float]] = defaultdict(dict)
    ratios: dict[str, float] = {}
    for verdict in verdicts:
        seen, stage = verdict.snapshot, verdict.snapshot.stage
        if verdict.growth is not None:
            growth[stage] = max(growth.get(stage, 0), round(verdict.growth, 2))
        for name, result in seen.results.items():
            layers[stage] += len(result.layers)
            errors[stage][name] = _largest(result)
        for name, timing in seen.timings.items():
            if not timing.disturbed:
                ratios[f"{name} {seen.dtype}"] = timing.ratio
    count = sum(len(verdict.regressions) for verdict in verdicts)
    figures = growth, dict(layers), dict(errors), ratios
    return Digest(night.created, night.device, night.platform, passed, count, *figures)


def _largest(result: Errors) -> float:
    return max((accumulated or 0.0 for _, accumulated in result.layers.values()), default=0.0)


def extend(path: Path, tonight: Digest) -> Section:
    """Add the night to the file, and show the trend. A damaged file costs only the trend."""
    nights: list[Digest] = []
    remarks: list[Block] = []
    if path.exists():
        aside = path.with_suffix(".unreadable")
        try:
            nights = storage.load(path, History, "a history", "").nights
        except UsageError as error:
            path.replace(aside)
            remarks.append(Passage(f"{error} It was moved to {aside}, and a new one begun."))
    own = [*(night for night in nights if night.device == tonight.device), tonight][-MOST_NIGHTS:]
    others = [night for night in nights if night.device != tonight.device]
    storage.save(path, History(others + own), "the history")
    if not own[1:]:
        return Section("trend", "", True, f"This is the first run on {tonight.device}.", remarks)
    good = sum(night.passed for night in own)
    headline = f"{good} of the last {len(own)} runs on {tonight.device} passed."
    return Section("trend", "", True, headline, _trend(own))


def _trend(nights: Sequence[Digest]) -> list[Block]:
    changes = [
        night.platform.changes_since(nights[max(place - 1, 0)].platform)
        for place, night in enumerate(nights)
    ]
    marks = [
        (float(number), ", ".join(change.split()[0] for change in changed))
        for number, changed in enumerate(changes, 1)
        if changed
    ]

    def chart(title: str, unit: str, pick: Callable[[Digest], Mapping[str, float]]) -> Chart:
        series = _series([pick(night) for night in nights])
        if len(series) > _MOST_SERIES:
            title += f": the {_MOST_SERIES} of {len(series)} that moved most"
        return Chart(title, "run", unit, series[:_MOST_SERIES], log_y=True, marks=marks)

    def errors_in(stage: str) -> Chart:
        title = f"Largest accumulated error in {stage}"
        return chart(title, "relative error", lambda night: night.errors.get(stage, {}))

    growth = chart("Largest growth of an error", "times its baseline", lambda night: night.growth)
    if growth.series:
        growth.series.append(Series("limit", [1, len(nights)], [GROWTH, GROWTH], is_limit=True))
    charts = [
        growth,
        *map(errors_in, nights[-1].errors),
        chart("Layers compared", "layers", lambda night: night.layers),
        chart("Attention kernels", "times torch SDPA's time", lambda night: night.ratios),
    ]
    rows = [
        [str(n), at.created, "passed" if at.passed else "FAILED", str(at.regressions), ", ".join(c)]
        for n, (at, c) in enumerate(zip(nights, changes, strict=True), 1)
    ][::-1]
    columns = ["Run", "Time", "Verdict", "Regressions", "Changed since the run before"]
    flagged = [place for place, night in enumerate(reversed(nights)) if not night.passed]
    return [*(chart for chart in charts if chart.series), Table("Runs", columns, rows, flagged)]


def _series(nights: Sequence[Mapping[str, float]]) -> list[Series]:
    """One for each of the last night's figures. Those that moved most come first."""
    series = []
    for name in nights[-1]:
        points = {n: night[name] for n, night in enumerate(nights, 1) if night.get(name, 0) > 0}
        if points:
            series.append(Series(name, list(points), list(points.values())))
    return sorted(series, key=lambda line: (-math.log(max(line.y) / min(line.y)), -line.y[-1]))
