"""Judge an observation against its baseline."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from parity.nightly.baselines import Match
from parity.nightly.records import Errors, Snapshot, Timing
from parity.wording import some

GROWTH, SLOWDOWN = 5.0, 1.5

_OWN, _ACCUMULATED = 0, 1
_LAST_BITS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_LAST_BIT = 2.0**-23
_MOST_LAYERS = 10


@dataclass(frozen=True)
class Finding:
    kind: Literal["error", "coverage", "speed"]
    text: str
    is_regression: bool = True
    """Otherwise it is only worth a note."""


@dataclass(frozen=True)
class Verdict:
    snapshot: Snapshot
    has_baseline: bool
    findings: list[Finding] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    """Of the versions and the hardware, since the baseline."""
    growth: float | None = None
    """The largest, of any error."""

    @property
    def regressions(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_regression]


def judge(match: Match) -> Verdict:
    old, new = match.baseline, match.observation.snapshot
    if old is None:
        return Verdict(new, has_baseline=False)
    findings, growths = list(_lost(match, old)), []
    alike = new.platform.rounds_like(old.platform)
    for name in (name for name in new.results if name in old.results):
        before, now = old.results[name], new.results[name]
        own, drift = (_growths(before, now, kind, alike) for kind in (_OWN, _ACCUMULATED))
        growths += [*own.values(), *drift.values()]
        findings += _grown(name, before, now, own, drift)
        findings += _lost_layers(name, before, now)
    findings += _speeds(old, new)
    changes = new.platform.changes_since(old.platform)
    return Verdict(new, True, findings, changes, max(growths, default=None))


def _growths(old: Errors, new: Errors, kind: int, alike: bool) -> dict[str, float]:
    """Each error as a multiple of its baseline, or of what luck in rounding could have made that.

    An error of 0 means that both sides happened to add in the same order, so it counts as an error
    that is usual in this model. On another platform, small ones are partly luck too.
    """
    before = {name: e for name, pair in old.layers.items() if (e := pair[kind]) is not None}
    last_bit = _LAST_BITS.get(old.dtype, _LAST_BIT)
    inexact = [error for error in before.values() if error] or [0.0]
    usual = max(float(np.percentile(inexact, 75, method="lower")), 3 * last_bit)
    floor = last_bit if alike and kind == _OWN else 0.4 * usual
    return {
        name: error / max(before[name] or usual, floor)
        for name, pair in new.layers.items()
        if (error := pair[kind]) is not None and name in before
    }


def _grown(
    name: str, old: Errors, new: Errors, own: dict[str, float], drift: dict[str, float]
) -> Iterator[Finding]:
    """Accumulated errors are told only where no layer's own error explains them."""

    def change(layer: str, kind: int) -> str:
        before, now = old.layers[layer][kind] or 0.0, new.layers[layer][kind] or 0.0
        if not before:
            return f"grew from 0 to {now:.1e}"
        return f"grew {now / before:.0f}-fold, from {before:.1e} to {now:.1e}"

    grown = sorted((layer for layer in own if own[layer] > GROWTH), key=lambda layer: -own[layer])
    for layer in grown[:_MOST_LAYERS]:
        yield Finding("error", f"In {name}, the own error of {layer} {change(layer, _OWN)}.")
    if rest := grown[_MOST_LAYERS:]:
        yield Finding("error", f"In {name}, {len(rest)} more own errors grew: {some(rest)}.")
    if not grown and (drifted := [layer for layer in drift if drift[layer] > GROWTH]):
        first, *later = drifted
        more = f", and so did {len(later)} after it" * bool(later)
        text = f"In {name}, the accumulated error of {first} {change(first, _ACCUMULATED)}{more}."
        yield Finding("error", text)


def _lost_layers(name: str, old: Errors, new: Errors) -> Iterator[Finding]:
    lost = [layer for layer in old.layers if layer not in new.layers]
    added = [layer for layer in new.layers if layer not in old.layers]
    if lost and len(added) >= len(lost) and new.unpaired <= old.unpaired:
        text = f"In {name}, layers seem renamed. Gone: {some(lost)}. New: {some(added)}."
        yield Finding("coverage", text, is_regression=False)
    elif lost:
        yield Finding("coverage", f"In {name}, these are no longer compared: {some(lost)}.")


def _lost(match: Match, old: Snapshot) -> Iterator[Finding]:
    """Tests, results and timings. A test that is skipped counts in any selection."""
    new, skipped = match.observation.snapshot, match.observation.skipped
    reasons: dict[str, list[str]] = {}
    for test in old.tests:
        if test in skipped:
            reasons.setdefault(skipped[test], []).append(test)
    for reason, tests in reasons.items():
        yield Finding("coverage", f"Now skipped: {some(tests)}. {reason}".strip())
    if not match.whole:
        return
    tests = sorted(set(old.tests) - set(new.tests) - set(skipped))
    results = [name for name in old.results if name not in new.results]
    if tests:
        yield Finding("coverage", f"No longer run: {some(tests)}.")
    elif results and not reasons:
        yield Finding("coverage", f"No longer compared: {some(results)}.")
    if timings := [name for name in old.timings if name not in new.timings]:
        yield Finding("coverage", f"No longer timed in {old.dtype}: {some(timings)}.")


def slower(old: Snapshot, new: Snapshot) -> list[str]:
    """The timings that are worth measuring again."""
    return [
        name
        for name, timing in new.timings.items()
        if (before := old.timings.get(name)) and not before.disturbed
        if timing.ratio > SLOWDOWN * before.ratio
    ]


def _speeds(old: Snapshot, new: Snapshot) -> Iterator[Finding]:
    timed = [name for name in new.timings if name in old.timings]
    unjudged: list[str] = []
    for side, when in ((old, "when the baseline was taken"), (new, "in this run")):
        if names := [n for n in timed if side.timings[n].disturbed and n not in unjudged]:
            unjudged += names
            text = f"Not judged in {new.dtype}, as the machine was busy {when}: {some(names, 3)}."
            yield Finding("speed", text, is_regression=False)
    for name in slower(old, new):
        if name not in unjudged:
            yield _slowed(name, old.timings[name], new.timings[name], new.dtype)


def _slowed(name: str, old: Timing, new: Timing, dtype: str) -> Finding:
    text = (
        f"{name} in {dtype} takes {new.ratio:g} times torch SDPA's time ({new.ms:g} ms against "
        f"{new.sdpa_ms:g}). It took {old.ratio:g} times ({old.ms:g} ms against {old.sdpa_ms:g})."
    )
    if new.lower_quartile <= old.highest:
        return Finding("speed", f"{text} That is within the noise of the passes.", False)
    return Finding("speed", text)
