"""`compare_training`: train both sides from the same weights on the same batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from parity.comparison import compare, resolve_excuses
from parity.errors import CheckpointError, ParityError, UsageError
from parity.frameworks.trainer import Trainer, Updater
from parity.gradient_comparison import compare_gradients
from parity.harness.weights import NoMappingError
from parity.judging.limits import Excuses
from parity.migration.mapping import Rules
from parity.report.sections import Block, Table
from parity.result import Result
from parity.training.batches import ALIASES, Batch
from parity.training.curves import Curve, CurveLimits, Judgement
from parity.training.declaration import check_count, check_options
from parity.training.dropout import dropout_culprits
from parity.training.losses import loss_culprit
from parity.training.optimizers import OptimizerCheck
from parity.training.outcome import TrainingCulprit, TrainingResult, culprits_of
from parity.training.pair import Pair, Progress
from parity.training.returning import there_and_back
from parity.wording import some

_REPEATS = 10
_UPDATING = ("optimizer", "clipping")
_UNTRAINED = "the models before the first step"
"""What keeps the runs from starting cannot be accepted: nothing would have been compared."""
_NUDGE = 1e-6
"""About the error of a right port's layers."""


def compare_training(
    reference: Any,
    port: Any,
    batches: Any,
    optimizers: tuple[Any, Any] | None = None,
    *,
    loss: Any = None,
    criterion: Any = None,
    validation: Any = None,
    steps: int | None = None,
    epochs: int | None = None,
    every: int | None = None,
    limit: float = CurveLimits.limit,
    early_limit: float = CurveLimits.early_limit,
    early_steps: int = CurveLimits.early_steps,
    rules: Rules | None = None,
    accept: Collection[str] = (),
    checkpoint: Callable[[int], None] | None = None,
    name: str | None = None,
    progress: Progress = lambda step: None,
    **options: Any,
) -> TrainingResult:
    """Train a torch module and its port side by side, with dropout off, and compare the runs.

    Args:
        batches: One epoch: a list of inputs, a ``DataLoader`` or a MindSpore dataset. Or one set
            of inputs, which is then trained on again and again.
        optimizers: As for `compare_optimizers`, whose checks are part of this one.
        loss: A function from a result to the loss, or one for each side. By default the model's
            own loss, or else the distance to seeded targets.
        criterion: In its place, a function of the result and the batch's labels.
        validation: Batches for the validation loss.
        steps: How long to train, or ``epochs``. By default one epoch, or 10 steps on one batch.
        every: Validate, and convert the port's weights back, after so many steps. By default
            after each epoch and at the end.
        limit: How far apart the losses of the first epoch may be.
        early_limit: The same for the first ``early_steps``, as a share of the loss.
        rules: The weight mapping, as `load_weights` returns it. By default it is found.
        accept: Causes that are reported and do not fail.
        checkpoint: Called with the step at each validation, while the models hold its weights.
        options: ``limits``, ``mapping`` and ``excuse``, for `compare`.
    """
    limits = CurveLimits(limit, early_limit, early_steps)
    for given, what in ((steps, "steps"), (epochs, "epochs"), (every, "every")):
        check_count(given, what)
    if steps and epochs:
        raise UsageError("Give steps= or epochs=, not both.")
    check_options(options, "compare_training")
    pair = Pair(reference, port, rules, loss, criterion)
    with pair.session():
        held = pair.hold(batches, steps)
        steps = steps or (len(held) * (epochs or 1) if held[1:] or epochs else _REPEATS)
        epoch = len(held) if held[1:] else steps
        checks = [] if validation is None else pair.hold(validation)
        plan = _Plan(held, checks, steps, epoch, every or epoch, limits, checkpoint, progress)
        found = _Run(pair, plan, options).result(name or type(port).__name__, optimizers, accept)
    found = replace(found, notes=[*found.notes, *pair.notes])
    return found if found.summary == _UNTRAINED else found.accepting(accept)


@dataclass(frozen=True)
class _Plan:
    batches: list[Batch]
    validation: list[Batch]
    steps: int
    epoch: int
    every: int
    limits: CurveLimits
    checkpoint: Callable[[int], None] | None
    progress: Progress


class _Run:
    def __init__(self, pair: Pair, plan: _Plan, options: dict[str, Any]) -> None:
        self._pair, self._plan, self._options = pair, plan, options
        self._curves = Curve(), Curve()
        self._returns: list[list[str]] = []
        self._returned: list[TrainingCulprit] = []

    def result(self, name: str, optimizers: Any, accept: Collection[str]) -> TrainingResult:
        pair, plan = self._pair, self._plan
        if culprits := self._obstacles():
            return TrainingResult("training", name, _UNTRAINED, culprits)
        plan.progress("comparing the optimizers")
        check = OptimizerCheck(pair, optimizers, plan.steps)
        updates = check.run(name, None, plan.steps).accepting(accept)
        self._updaters = check.updaters
        self._train()
        judged = Judgement(*self._curves, plan.limits, plan.epoch)
        pair.reset()
        culprits = list(updates.culprits)
        is_frozen = any(culprit.cause == "frozen-statistics" for culprit in culprits)
        if judged.gaps[0] > judged.tight and not is_frozen:
            # A wrong forward pass moves the running statistics after it, in no known way.
            own = [c for c in culprits if c.cause != "unknown" or c.path in _UPDATING]
            culprits = [*self._first_step(judged), *own]
        elif judged.is_finite or not culprits:
            culprits += self._returned
        if judged.broken and not culprits:
            judged, culprits = self._later_steps(judged)
        if judged.gaps[0] <= judged.tight:
            culprits += self._dropouts({(c.path, c.cause) for c in culprits})
        notes = list(updates.notes)
        if judged.broken and all(culprit.path != "loss" for culprit in culprits):
            notes.append(judged.complaints)
        adapter = pair.ours.adapter
        mode = (
            "compiled, with the loss in PyNative" if pair.ours.mode == "graph" else pair.ours.mode
        )
        notes.append(f"Trained on {pair.objective.description}; {adapter.device}, float32, {mode}.")
        blocks = [*judged.blocks(), *self._return_table(), *updates.blocks]
        return TrainingResult(
            "training",
            name,
            judged.summary,
            culprits,
            blocks,
            notes,
            judged.parted_at,
            updates.matching,
        )

    def _compare(self, batch: Batch) -> Result:
        return compare(self._pair.reference, self._pair.port, batch.feed, **self._options)

    def _dropouts(self, known: Collection[tuple[str, str]]) -> list[TrainingCulprit]:
        pair, excuse = self._pair, self._options.get("excuse") or Excuses()
        excused = resolve_excuses(excuse, pair.theirs.adapter.tensors, pair.ours.adapter).dropout
        found = dropout_culprits(pair, self._plan.batches[0])
        return [c for c in found if c.path not in excused and (c.path, c.cause) not in known]

    def _obstacles(self) -> list[TrainingCulprit]:
        """What keeps the two runs from starting alike."""
        pair, batch = self._pair, self._plan.batches[0]
        try:
            unequal = pair.unequal()
            reason = (
                f"The port does not hold the reference's {some(e.name for e in unequal)}."
                if unequal
                else ""
            )
        except CheckpointError as error:
            reason = str(error)
        if reason:
            if culprits := culprits_of(self._compare(batch)):
                return culprits
            raise NoMappingError(
                f"The layers agree, but no mapping was found that gives the port its weights. "
                f"{reason} Load them with load_weights, or give rules=."
            )
        random = pair.settle_mode(batch)
        if "reference" in random:
            raise UsageError(
                "The reference is random even in evaluation mode, so no two runs of it agree. Set "
                "its dropout rates to 0."
            )
        if random:
            evidence = "Two passes of the port differ although its dropout cells are off."
            fix = "ops.dropout drops by default: give it training=self.training."
            return culprits_of(self._compare(batch)) or [
                pair.located(TrainingCulprit("", "dropout", evidence, fix))
            ]
        return []

    def _step(self, side: Trainer, updater: Updater, step: int) -> float:
        batch = self._plan.batches[(step - 1) % len(self._plan.batches)]
        arguments, objective = (
            batch.feed.for_model(side.adapter),
            self._pair.objective.of(side, batch),
        )
        loss, gradients = side.gradients(
            arguments, objective, updater.parameters, updater.recipe.loss_scale
        )
        side.adapter.perform(lambda: updater.update(updater.clip(gradients)), what=updater.name)
        return loss

    def _train(self) -> None:
        pair, plan = self._pair, self._plan
        pair.set_mode()
        last = min(plan.steps, self._updaters[1].length or plan.steps)
        for step in range(1, last + 1):
            for side, updater, curve in zip(pair.sides, self._updaters, self._curves, strict=True):
                curve.losses[step] = self._step(side, updater, step)
            due, found = (curve.losses[step] for curve in self._curves)
            if not math.isfinite(due):
                raise UsageError(
                    f"The reference's own loss is {due} at step {step}, so there is nothing to "
                    "compare with. Check that batch's labels, or lower the learning rate."
                )
            if not math.isfinite(found):
                return
            if step % plan.every == 0 or step == last:
                plan.progress(
                    f"step {step} of {plan.steps}: loss {due:.4f}, and {found:.4f} in the port"
                )
                self._pause(step)

    def _pause(self, step: int) -> None:
        pair, plan = self._pair, self._plan
        pair.set_mode("evaluation")
        if plan.validation:
            means = np.mean(
                [self._losses(batch, pair.forward(batch)) for batch in plan.validation], 0
            )
            for curve, mean in zip(self._curves, means, strict=True):
                curve.validation[step] = float(mean)
        if not self._returned:
            batch = (plan.validation or plan.batches)[0]
            error, self._returned = there_and_back(pair, step, partial(self._compare, batch))
            verdict = "differs" if self._returned else "not run" if error is None else "agrees"
            self._returns.append([str(step), "-" if error is None else f"{error:.1e}", verdict])
        if plan.checkpoint:
            plan.checkpoint(step)
        pair.set_mode()

    def _losses(self, batch: Batch, results: list[Any]) -> list[float]:
        losses = []
        for side, result in zip(self._pair.sides, results, strict=True):
            work = partial(self._pair.objective.of(side, batch), result)
            losses.append(side.adapter.to_numpy(side.adapter.perform(work, what="its loss")).item())
        return losses

    def _return_table(self) -> list[Block]:
        title, columns = "The port's weights, back in the reference", ["step", "error", "inference"]
        flagged = [len(self._returns) - 1] * bool(self._returned)
        return [Table(title, columns, self._returns, flagged)] if self._returns else []

    def _first_step(self, judged: Judgement) -> list[TrainingCulprit]:
        """No update has been made yet, so the fault is in the forward pass or the loss."""
        pair, batch = self._pair, self._plan.batches[0]
        pair.set_mode()
        due, found = (
            [
                array
                for output, array in zip(
                    pair.objective.outputs, pair.objective.read(*each), strict=True
                )
                if not output.is_loss
            ]
            for each in zip(pair.sides, pair.forward(batch), strict=True)
        )
        pair.reset()
        agree = pair.objective.agree(due, found, batch)
        named = batch.feed.named_arrays(pair.theirs.adapter).items()
        labels = next((a for name, a in named if ALIASES.get(name, name) == "labels"), batch.labels)
        if agree and (culprit := loss_culprit(judged.due[0], judged.found[0], due, labels)):
            return [culprit]
        if culprits := culprits_of(self._compare(batch), 1):
            return culprits
        if not agree:
            evidence = "The outputs agree in evaluation mode, and differ in training mode."
            fix = "Compare the code that reads self.training with the reference's."
            return [pair.located(TrainingCulprit("", "training-mode", evidence, fix, 1))]
        return [
            TrainingCulprit(
                "loss",
                "unknown",
                f"The outputs agree and the losses do not. {judged.complaints}",
                step=1,
            )
        ]

    def _later_steps(self, judged: Judgement) -> tuple[Judgement, list[TrainingCulprit]]:
        """The first losses and the optimizers agree, which leaves the gradients, or chance."""
        pair, plan = self._pair, self._plan
        plan.progress("looking for the cause")
        if culprits := self._gradient_culprits():
            return judged, culprits
        if not judged.is_finite:
            return judged, [
                TrainingCulprit("loss", "non-finite", judged.complaints, step=judged.parted_at)
            ]
        last = min(2 * max(rule.broken_at or 0 for rule in judged.broken) + 5, len(judged.due))
        drift = np.abs(self._nudged(last) - judged.due[:last])
        drift = np.nan_to_num(drift, nan=np.inf, posinf=np.inf)
        if 0 < (slack := 3 * float(drift[: plan.limits.early_steps].max(initial=0))) < np.inf:
            judged = Judgement(
                *self._curves,
                plan.limits,
                plan.epoch,
                min(slack, max(plan.limits.limit - judged.tight, 0)),
            )
        itself = (
            f"With its weights changed by {_NUDGE:g} of their size, the reference parts from "
            "itself by"
        )
        if not judged.broken:
            pair.notes.append(
                f"{itself} {slack / 3:.1e} in the first steps, so their limit is wider."
            )
            return judged, []
        if 3 * drift.max() > judged.gaps[:last].max() > judged.tight:
            evidence = (
                f"{judged.complaints} {itself} {drift.max():.2g}, so this run cannot judge a port."
            )
            fix = "Train at a lower learning rate, or for fewer steps."
            return judged, [TrainingCulprit("loss", "unstable", evidence, fix, judged.parted_at)]
        return judged, [
            TrainingCulprit("loss", "unknown", judged.complaints, step=judged.parted_at)
        ]

    def _gradient_culprits(self) -> list[TrainingCulprit]:
        pair, batch = self._pair, self._plan.batches[0]
        given = pair.objective.of(pair.theirs, batch), pair.objective.of(pair.ours, batch)
        feed: Any = batch.feed
        try:
            loss = given if pair.objective.given or pair.objective.own else None
            return culprits_of(
                compare_gradients(pair.reference, pair.port, feed, loss=loss, **self._options),
                2,
            )
        except ParityError as error:
            pair.notes.append(f"The gradients could not be compared: {error}")
            return []
        finally:
            pair.reset()

    def _nudged(self, steps: int) -> Any:
        """The reference's losses from weights that differ by rounding alone."""
        theirs, updater, rng = self._pair.theirs, self._updaters[0], np.random.default_rng(0)
        for tensor in updater.parameters:
            values = theirs.adapter.to_numpy(tensor)
            theirs.write(
                tensor, values * (1 + _NUDGE * rng.standard_normal(values.shape, np.float32))
            )
        self._pair.set_mode()
        losses = [self._step(theirs, updater, step) for step in range(1, steps + 1)]
        self._pair.reset()
        return np.array(losses)
