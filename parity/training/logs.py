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
        steps_per_epoch: By default what the logs' epochs say, or else the whole run.
    """
    limits = CurveLimits(limit, early_limit, early_steps)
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
    common = len(theirs.losses.keys() & ours.losses.keys())
    if not common:
        spans = (f"{min(c.losses)} to {max(c.losses)}" for c in (theirs, ours))
        raise UsageError(
            f"The logs have no step in common: they go from {' and from '.join(spans)}. Log both "
            "runs at the same steps."
        )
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
    culprits, blocks = list(_causes(judged)), judged.blocks()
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
