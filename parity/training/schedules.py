"""Follow both sides' learning rates, and say how they differ."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from parity.frameworks.trainer import Trainer, Updater
from parity.records import Array
from parity.report.sections import Chart, Series
from parity.training.outcome import TrainingCulprit

_LEAST, _MOST = 200, 10_000
_ENDS = ("T_max", "total_steps", "num_training_steps")
_EVENTS = ("total_iters", "step_size", "milestones", "_milestones", "T_0")
_PHASES = ("num_warmup_steps", "warmup_steps", "decay_steps")
_POINTS = 400


def horizon(theirs: Updater, ours: Updater) -> tuple[int, bool]:
    """How many steps the schedules are meant for, as far as they tell; and whether that is cut."""
    scheduler = theirs.recipe.scheduler
    before = max(getattr(scheduler, "_milestones", None) or [0])
    ends = [end + before for end in _numbers(scheduler, _ENDS)]
    schedules = (scheduler, ours.recipe.scheduler, getattr(ours.optimizer, "learning_rate", None))
    if not ends and type(schedules[2]).__name__ in ("CosineDecayLR", "PolynomialDecayLR"):
        ends = list(_numbers(schedules[2], ("decay_steps",)))
    events = [
        3 * event for schedule in schedules for event in _numbers(schedule, _EVENTS + _PHASES)
    ]
    steps = ours.length or max(ends, default=0) or max([_LEAST, *events])
    steps -= 0 if ours.length or not ends else getattr(scheduler, "last_epoch", 0)
    return min(max(steps, 1), _MOST), steps > _MOST


def _numbers(schedule: Any, names: tuple[str, ...]) -> Iterator[int]:
    """In a schedule, in those that it chains, and in the keywords of its functions."""
    held = dict(getattr(schedule, "keywords", None) or getattr(schedule, "__dict__", {}))
    for found in (held.get(name) for name in names):
        numbers = found if isinstance(found, list | tuple | dict) else [found]
        yield from (number for number in numbers if isinstance(number, int))
    for inner in (*held.get("_schedulers", ()), *held.get("lr_lambdas", ())):
        yield from _numbers(inner, names)


def follow(trainer: Trainer, updater: Updater, steps: int) -> Array:
    """The rates, with a row a step and a column a group."""

    def work() -> list[list[float]]:
        rows = [updater.rates()]
        if updater.recipe.scheduler is None and not getattr(updater.optimizer, "dynamic_lr", False):
            return rows * steps
        while len(rows) < steps:
            updater.skip()
            rows.append(updater.rates())
        return rows

    return np.array(trainer.adapter.perform(work, what="its schedule"))


def until_spent(rates: Array) -> int:
    """The steps up to the one at which the rates have come down to zero."""
    is_live = rates.max(1) > 0
    spent = np.flatnonzero(~is_live & (is_live.cumsum() > 0))
    return int(spent[0]) + 1 if len(spent) else len(rates)


def _apart(due: Array, found: Array) -> Array:
    """A scheduler of MindSpore's multiplies its last rate in float32, so its error grows."""
    is_told = np.isfinite(due)
    largest = np.abs(due).max(where=is_told, initial=0)
    slack = (1e-4 + 1e-7 * np.arange(len(due))) * np.abs(due) + 1e-6 * largest
    return np.flatnonzero(is_told & ~(np.abs(found - due) <= slack))


def schedule_culprit(due: Array, found: Array, where: str = "") -> TrainingCulprit | None:
    """``where`` names the parameters, if these are not the rates of all."""
    if not len(apart := _apart(due, found)):
        return None
    first = int(apart[0])
    seen = (
        f"At step {first + 1} the port's rate{where} is {found[first]:.6g}; the reference's is "
        f"{due[first]:.6g}."
    )

    def culprit(cause: str, evidence: str, fix: str) -> TrainingCulprit:
        return TrainingCulprit("schedule", cause, f"{evidence} {seen}".strip(), fix, first + 1)

    factor = float(found @ due / (due @ due)) if due.any() else 0.0
    if factor and np.isfinite(factor) and not len(_apart(due * factor, found)):
        return culprit(
            "learning-rate",
            f"The rate is {factor:.4g} times the reference's throughout.",
            "Give it the reference's rate: learning_rate= in nn, lr= elsewhere, and 'lr' in a "
            "group.",
        )
    if np.ptp(found) == 0:
        return culprit(
            "schedule",
            "The port's rate never changes.",
            "Give the optimizer the schedule, or call the scheduler's step() after each update.",
        )
    for shift in (1, -1, 2, -2, 3, -3):
        late, early = slice(abs(shift), None), slice(None, -abs(shift))
        theirs, ours = (due[late], found[early]) if shift > 0 else (due[early], found[late])
        if len(theirs) > 2 and np.ptp(theirs) > 0 and not len(_apart(theirs, ours)):
            way = (
                f"{abs(shift)} step{'s' * (abs(shift) > 1)} {'ahead of' if shift > 0 else 'behind'}"
            )
            return culprit(
                "schedule-offset",
                f"The port's schedule runs {way} the reference's.",
                "The first update takes the rate of step 0: count a list of rates from 0, and call "
                "the scheduler's step() once after each update and never before the first.",
            )
    for pace in range(2, min(len(due) // 2, 2000)):
        if first <= pace and not len(_apart(due[np.arange(len(due)) // pace], found)):
            return culprit(
                "schedule",
                f"The port's schedule moves once in {pace} steps, and the reference's at each.",
                "Step it after each update, not after each epoch.",
            )
    return culprit(
        "schedule",
        "",
        "Use the scheduler of the same name and arguments in experimental.optim.lr_scheduler, or "
        "give an optimizer of nn the reference's rates as a list.",
    )


def rate_chart(due: Array, found: Array, culprit: TrainingCulprit | None) -> Chart:
    chosen = np.unique(np.linspace(0, len(due) - 1, _POINTS).astype(int))
    series = [
        Series(side, (chosen + 1.0).tolist(), rates[chosen].tolist())
        for side, rates in (("reference", due), ("port", found))
    ]
    marks = [(float(culprit.step), "they part")] if culprit and culprit.step else []
    return Chart("Learning rate", "step", "rate", series, marks=marks)
