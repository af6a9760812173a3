"""`compare_loss_logs`: judge two runs that were made elsewhere."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from parity.errors import UsageError
from parity.report.sections import Block
from parity.training.curves import Curve, CurveLimits, Judgement, shared
from parity.training.declaration import check_count
from parity.training.log_files import read_log
from parity.training.outcome import TrainingCulprit, TrainingResult
from parity.training.schedules import rate_chart, schedule_culprit


def compare_loss_logs(
    reference: str | os.PathLike[str],
    port: str | os.PathLike[str],
    *,
    column: str | None = None,
    steps: int | None = None,
    steps_per_epoch: int | None = None,
    limit: float = CurveLimits.limit,
    early_limit: float = CurveLimits.early_limit,
    early_steps: int = CurveLimits.early_steps,
    name: str | None = None,
) -> TrainingResult:
    """Judge the logs of two runs from the same weights on the same batches, as `compare_training`.

    Args:
        reference: A file of CSV or JSON Lines, a ``trainer_state.json``, or what MindSpore's
            ``LossMonitor`` printed.
        column: The name of the loss, if it is not a usual one.
        steps: Judge only so many. By default a log that ends before the other fails.
        steps_per_epoch: By default what the logs' epochs say, or else the whole run.
    """
    limits = CurveLimits(limit, early_limit, early_steps)
    check_count(steps, "steps")
    check_count(steps_per_epoch, "steps_per_epoch")
    logs = read_log(reference, column), read_log(port, column)
    notes = [note for log in logs for note in log.notes]
    lost = logs[1].blanks & logs[0].curve.losses.keys()
    logs[1].curve.losses.update(dict.fromkeys(lost, np.nan))
    notes += [f"{port} has an empty loss at {len(lost)} steps, which is taken for NaN."] * bool(
        lost
    )
    for log, path in zip(logs, (reference, port), strict=True):
        if {0, 1} <= log.curve.losses.keys():
            log.curve, log.epoch = _later(log.curve), None if log.epoch is None else log.epoch + 1
            notes.append(f"{path} counts its steps from 0, so each is taken as one later.")
    theirs, ours = (log.curve for log in logs)
    ended = list(_ended(theirs, ours, steps))
    if steps:
        theirs, ours = _until(theirs, steps), _until(ours, steps)
        notes.append(f"Only the steps up to {steps} were asked for.")
    if not theirs.losses or not ours.losses:
        raise UsageError(f"A log has no loss up to step {steps}. Ask for more steps.")
    common = _common(theirs, ours)
    if common < max(len(theirs.losses), len(ours.losses)):
        notes.append(
            f"Only the {common} steps that both have were judged, of the reference's "
            f"{len(theirs.losses)} and the port's {len(ours.losses)}."
        )
    decimals = min(log.decimals for log in logs)
    rounding = min(10.0**-decimals, limit) if decimals else 0.0
    epoch = steps_per_epoch or logs[0].epoch or logs[1].epoch
    judged = Judgement(theirs, ours, limits, epoch, rounding)
    if not np.isfinite(judged.due).any():
        raise UsageError(f"{reference} has no finite loss, so there is nothing to compare with.")
    if not np.isfinite(judged.due[-1]) and not judged.broken:
        raise UsageError(
            f"{reference} has no finite loss after step "
            f"{judged.steps[np.isfinite(judged.due)][-1]}, so that run died too. To judge the "
            "steps up to there, give --steps or steps=."
        )
    culprits, blocks = list(_causes(judged)) or list(_unshared(theirs, ours)), judged.blocks()
    if not {culprit.cause for culprit in culprits} & {"non-finite", "log-offset"}:
        culprits += ended
    if rates := _rates(theirs, ours):
        blocks.append(rates[1])
        if rates[0] and judged.broken:
            notes.append(f"The logged learning rates differ too. {rates[0].evidence}")
    name = name or Path(port).name
    return TrainingResult(
        "loss-logs", name, judged.summary, culprits, blocks, notes, judged.parted_at
    )


def _later(curve: Curve) -> Curve:
    return Curve(*({s + 1: v for s, v in held.items()} for held in vars(curve).values()))


def _until(curve: Curve, last: int) -> Curve:
    return Curve(*({s: v for s, v in held.items() if s <= last} for held in vars(curve).values()))


def _common(theirs: Curve, ours: Curve) -> int:
    """How many steps both have. They must reach into the later half of what both logs cover."""
    steps = theirs.losses.keys() & ours.losses.keys()
    if not steps or 2 * max(steps) < min(max(theirs.losses), max(ours.losses)):
        spans = (f"{min(c.losses)} to {max(c.losses)}" for c in (theirs, ours))
        after = f" after step {max(steps)}" if steps else ""
        raise UsageError(
            f"The logs have no step in common{after}: they go from {' and from '.join(spans)}. "
            "Log both runs at the same steps."
        )
    return len(steps)


def _ended(theirs: Curve, ours: Curve, steps: int | None) -> Iterator[TrainingCulprit]:
    """A log has ended early if, at its own pace, it would have had another entry."""
    end = steps or max(*theirs.losses, *ours.losses)
    for side, curve in (("port", ours), ("reference", theirs)):
        before, last = [0, *sorted(curve.losses)][-2:]
        if last + max(last - before, 1) <= end:
            whole = f"{end} were asked for" if steps else f"the other goes on to step {end}"
            evidence = f"The {side}'s log ends at step {last}, and {whole}."
            fix = f"Find out why that run stopped. If it was meant to, give --steps {last}."
            yield TrainingCulprit("loss", "log-ends", evidence, fix, last + 1)


def _unshared(theirs: Curve, ours: Curve) -> Iterator[TrainingCulprit]:
    """A loss that is not finite needs no counterpart to be wrong."""
    alone = sorted(ours.losses.keys() - theirs.losses.keys())
    for step in [step for step in alone if not np.isfinite(ours.losses[step])][:1]:
        evidence = f"At step {step} the port's loss is {ours.losses[step]}."
        yield TrainingCulprit("loss", "non-finite", evidence, step=step)


def _rates(theirs: Curve, ours: Curve) -> tuple[TrainingCulprit | None, Block] | None:
    steps, due, found = shared(theirs.rates, ours.rates)
    if len(steps) < 2 or steps[0] != 1 or steps[-1] != len(steps):
        return None
    culprit = schedule_culprit(due, found)
    return culprit, rate_chart(due, found, culprit)


def _causes(judged: Judgement) -> Iterator[TrainingCulprit]:
    if not judged.broken:
        return
    due, found, cause, more, fix = judged.due, judged.found, "unknown", "", ""
    if judged.gaps[0] > judged.tight and judged.steps[0] <= 1:
        more = " They differ before any update: in the weights, the batches, dropout or the loss."
    if not judged.is_finite:
        cause = "non-finite"
    elif len(due) > 3 and np.isfinite(due).all() and judged.gaps.max() > judged.tight:
        factor = float(found @ due / (due @ due)) if due.any() else 1.0
        if (
            np.abs(found - factor * due).max() <= judged.tight * max(factor, 1)
            and abs(factor - 1) > 0.01
        ):
            cause, more = (
                "loss-factor",
                f" The port's loss is {factor:.4g} times the reference's throughout.",
            )
            fix = "Check the reduction, and that the logged loss is not scaled or accumulated."
        for word, late, early in (("later", found, due), ("earlier", due, found)):
            if np.abs(late[1:] - early[:-1]).max() <= judged.tight:
                cause, more = "log-offset", f" The port logs the same losses one entry {word}."
                fix = "Number the steps of both logs alike."
    yield TrainingCulprit("loss", cause, judged.complaints + more, fix, judged.parted_at)
