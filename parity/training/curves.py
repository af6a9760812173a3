"""Judge two loss curves, wherever they were made."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from parity.records import Array
from parity.report.sections import Block, Chart, Series, Table
from parity.training.declaration import check_count, check_limit

_SWING = 1.5
_LEAST_SWINGS = 8
_POINTS = 600


@dataclass(frozen=True)
class CurveLimits:
    limit: float = 0.05
    """How far apart the losses of the first epoch may be."""
    early_limit: float = 2e-4
    """The same for the first steps, as a share of the reference's largest loss there."""
    early_steps: int = 5

    def __post_init__(self) -> None:
        check_limit(self.limit, "limit")
        check_limit(self.early_limit, "early_limit")
        check_count(self.early_steps, "early_steps", 0)


@dataclass
class Curve:
    losses: dict[int, float] = field(default_factory=dict)
    """By step."""
    validation: dict[int, float] = field(default_factory=dict)
    rates: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Rule:
    name: str
    found: str
    limit: str
    broken_at: int | None = None
    complaint: str = ""


def shared(theirs: Mapping[int, float], ours: Mapping[int, float]) -> tuple[Array, Array, Array]:
    """The steps that both have, and each side's values there."""
    steps = sorted(theirs.keys() & ours.keys())
    return np.array(steps, int), *(
        np.array([side[s] for s in steps], float) for side in (theirs, ours)
    )  # type: ignore[return-value]


class Judgement:
    def __init__(
        self, theirs: Curve, ours: Curve, limits: CurveLimits, epoch: int | None, slack: float = 0.0
    ) -> None:
        """``epoch``: the first epoch's last step. ``slack``: what rounding is known to add."""
        self.steps, self.due, self.found = shared(theirs.losses, ours.losses)
        self._validation = shared(theirs.validation, ours.validation)
        self._limits, self._epoch = limits, epoch or int(self.steps[-1])
        self.gaps = _gaps(self.due, self.found)
        first = np.abs(self.due[: limits.early_steps or 1])
        size = first.max(where=np.isfinite(first), initial=0)
        self.tight = float(limits.early_limit * size + 1e-6 + slack)
        self._loose = max(limits.limit, self.tight)
        self.rules = list(self._rules())
        self.broken = [rule for rule in self.rules if rule.broken_at is not None]

    @property
    def parted_at(self) -> int | None:
        """The step since which the losses have been apart, when the first rule is broken."""
        if not self.broken:
            return None
        step = min(rule.broken_at or 0 for rule in self.broken)
        place = min(int(np.searchsorted(self.steps, step)), len(self.steps) - 1)
        if self.gaps[place] <= self.tight:
            return step
        return int(self.steps[np.flatnonzero(self.gaps[:place] <= self.tight).max(initial=-1) + 1])

    @property
    def complaints(self) -> str:
        """Two rules that the same step breaks speak of it once."""
        sentences = (part for rule in self.broken for part in re.split(r"(?<=\.) ", rule.complaint))
        return " ".join(dict.fromkeys(sentences))

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.gaps).all())

    @property
    def summary(self) -> str:
        due, steps = self.due, f"{len(self.due)} step{'s' * (len(self.due) > 1)}"
        return f"{steps}, loss {due[0]:.4g} to {due[-1]:.4g}, largest gap {self.gaps.max():.1e}"

    def _rules(self) -> Iterator[Rule]:
        steps, gaps = self.steps, self.gaps
        for place in np.flatnonzero(~np.isfinite(gaps))[:1]:
            yield Rule(
                "finite losses", f"{self.found[place]:g}", "", int(steps[place]), self._seen(place)
            )
            steps, gaps = steps[:place], gaps[:place]
        early = steps <= self._limits.early_steps - (self.steps[0] == 0)
        for name, chosen, limit in (
            (f"first {early.sum()} steps", early, self.tight),
            ("first epoch", steps <= self._epoch, self._loose),
        ):
            if chosen.any():
                over = np.flatnonzero(chosen & (gaps > limit))
                rule = Rule(f"gap in the {name}", f"{gaps[chosen].max():.1e}", f"{limit:.2g}")
                for place in over[:1]:
                    complaint = f"{self._seen(place)} In the {name} they may be {limit:.2g} apart."
                    rule = replace(rule, broken_at=int(steps[place]), complaint=complaint)
                yield rule
        if len(steps) > _LEAST_SWINGS:
            yield self._swing(len(steps))
        at, due, found = self._validation
        if len(at):
            yield self._growth("validation gap", at, _gaps(due, found))
        is_late = len(steps) and steps[-1] > self._epoch
        if is_late and (len(at) < 3 or at[-1] < steps[2 * len(steps) // 3]):
            parts = np.array_split(np.arange(len(steps)), min(9, len(steps)))
            signed = np.subtract(self.found, self.due, np.zeros_like(self.due), where=self.gaps > 0)
            means = np.array([abs(signed[part].mean()) for part in parts])
            yield self._growth("gap after the first epoch", steps[[p[-1] for p in parts]], means)

    def _seen(self, place: int) -> str:
        return (
            f"At step {self.steps[place]} the port's loss is {self.found[place]:.7g} and the "
            f"reference's {self.due[place]:.7g}."
        )

    def _swing(self, count: int) -> Rule:
        """Over the whole run and over its last half, where a falling loss no longer hides it."""
        bends = [np.diff(losses[:count], 2) for losses in (self.due, self.found)]
        spans = [0, *[len(bends[0]) // 2] * (count > 4 * _LEAST_SWINGS)]
        floor = max(self.tight, self._limits.limit / 10)
        ratio, start = max((_rms(bends[1][s:]) / max(_rms(bends[0][s:]), floor), s) for s in spans)
        rule = Rule("swing, against the reference's", f"{ratio:.2f}", f"{_SWING}")
        if ratio <= _SWING:
            return rule
        theirs, ours = (np.abs(each[start:]) for each in bends)
        place = start + 2 + int(np.argmax(ours > _SWING * np.maximum(theirs, floor)))
        complaint = f"The port's curve swings {ratio:.2g} times as much as the reference's."
        return replace(rule, broken_at=int(self.steps[place]), complaint=complaint)

    def _growth(self, name: str, steps: Array, gaps: Array) -> Rule:
        """It fails if it grows in each third to 40% of the limit, or ends at twice the limit."""
        floor, most = 0.4 * self._loose, 2 * self._loose
        first, middle, last = (part.mean() for part in np.array_split(np.repeat(gaps, 3), 3))
        early = (steps <= self._epoch) & (gaps > self._loose)
        grows = len(gaps) > 2 and last > floor and last > 1.2 * middle > 1.44 * first
        found, limit = f"{gaps[0]:.1e} to {gaps[-1]:.1e}", f"{floor:.2g} if it grows"
        for step in steps[~np.isfinite(gaps)][:1]:
            return Rule(name, found, limit, int(step), f"The {name} is not finite at step {step}.")
        if not (grows or last > most or early.any()):
            return Rule(name, found, limit)
        how = "keeps growing, from" if grows else "goes from"
        complaint = (
            f"The {name} {how} {gaps[0]:.2g} at step {steps[0]} to {gaps[-1]:.2g} at step "
            f"{steps[-1]}."
        )
        return Rule(name, found, limit, int(steps[np.argmax(gaps > floor)]), complaint)

    def blocks(self) -> list[Block]:
        rows = [[rule.name, rule.found, rule.limit] for rule in self.rules]
        flagged = [place for place, rule in enumerate(self.rules) if rule.broken_at is not None]
        marks = [] if self.parted_at is None else [(float(self.parted_at), "they part")]
        at, due, found = self._validation
        losses = [
            _series("reference", self.steps, self.due),
            _series("port", self.steps, self.found),
        ]
        gaps = [_series("training", self.steps, np.maximum(self.gaps, 1e-9))]
        if len(at):
            losses += [
                _series("reference, validation", at, due),
                _series("port, validation", at, found),
            ]
            gaps.append(_series("validation", at, np.maximum(_gaps(due, found), 1e-9)))
        first = self.steps[self.steps <= self._epoch]
        limits = np.where(first <= self._limits.early_steps, self.tight, self._loose)
        if len(first):
            gaps.append(_series("limit", first, limits, is_limit=True))
        return [
            Table("Loss curves", ["", "found", "limit"], rows, flagged),
            Chart("Loss", "step", "loss", losses, marks=marks),
            Chart("Gap between the losses", "step", "gap", gaps, log_y=True, marks=marks),
        ]


def _gaps(due: Array, found: Array) -> Array:
    """Infinite where only one side is finite."""
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(np.abs(found - due), nan=np.inf, posinf=np.inf)
    return np.where(np.isfinite(due) | np.isfinite(found), gaps, 0.0)


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(np.nan_to_num(values, posinf=0, neginf=0)))))


def _series(name: str, steps: Array, values: Array, is_limit: bool = False) -> Series:
    spread = np.linspace(0, len(steps) - 1, _POINTS).astype(int)
    chosen = np.unique([*range(min(20, len(steps))), *spread, np.argmax(values)])
    chosen = chosen[np.isfinite(values[chosen])]
    return Series(name, steps[chosen].astype(float).tolist(), values[chosen].tolist(), is_limit)
