"""`compare_mixed_precision`: the port under ``amp`` against the reference under autocast."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from parity import trees
from parity.capture.inputs import Inputs
from parity.comparison import compare
from parity.errors import ModelError, UsageError
from parity.frameworks.trainer import Trainer
from parity.options import check_dtype
from parity.precision.formats import LARGEST_FLOAT16, UNITS
from parity.records import Array, pattern_of
from parity.report.sections import Block, Table
from parity.result import Result
from parity.training import scaling
from parity.training.batches import Batch
from parity.training.declaration import Level, LevelError, check_options, levels_of
from parity.training.objective import error_of
from parity.training.outcome import TrainingCulprit, TrainingResult, culprits_of
from parity.training.pair import Pair, Progress, ReferenceOverflowError
from parity.training.scaling import DYNAMIC, Gradients, Scalers
from parity.training.watching import Watch, first_wrong, plain_path
from parity.wording import numbered, some

FACTOR = 5
"""How many times autocast's error a port may have. O2 and O3 round much that autocast does not."""
_LOOSEST = 0.5
_COLUMNS = [
    "level",
    "output error",
    "limit",
    "gradient error",
    "limit",
    "loss scale",
    "lost to zero",
]


def compare_mixed_precision(
    reference: Any,
    port: Any,
    inputs: Inputs,
    levels: Level | Sequence[Level] = "auto",
    *,
    dtype: object = "float16",
    loss: Any = None,
    criterion: Any = None,
    loss_scale: Any = None,
    accept: Collection[str] = (),
    name: str | None = None,
    progress: Progress = lambda step: None,
    **options: Any,
) -> TrainingResult:
    """Compare the outputs and gradients of copies of a float32 port under each ``amp`` level.

    Args:
        levels: Of ``"O1"``, ``"O2"``, ``"O3"`` and ``"auto"``, or functions that put a cell in
            mixed precision and return it.
        loss, criterion: As for `compare_training`.
        loss_scale: A fixed scale, a MindSpore scaler, or torch's and MindSpore's scalers as a pair.
            By default a dynamic scale that starts at 65536.
        accept: Causes that are reported and do not fail.
        options: ``limits``, ``mapping`` and ``excuse``, for the comparison in float32.
    """
    from parity.frameworks import half_mindspore

    check_options(options, "compare_mixed_precision")
    chosen, half = levels_of(levels), check_dtype(dtype) or ""
    if half not in UNITS or not chosen:
        raise UsageError("Mixed precision takes at least one level, and float16 or bfloat16.")
    half_mindspore.require_matmul(half)
    pair, name = Pair(reference, port, None, loss, criterion), name or type(port).__name__
    (batch,) = pair.hold(inputs, 1)
    with pair.session():
        scalers = Scalers.of(loss_scale)
        progress("comparing in float32")
        layers = compare(reference, port, batch.feed, **options)
        if not layers.passed:
            return TrainingResult("mixed-precision", name, "float32 already", culprits_of(layers))
        check = _Check(pair, batch, half, scalers)
        culprits = list(scalers.culprits)
        for level in chosen:
            progress(f"running under {_spelt(level)}")
            known = {(culprit.path, culprit.cause) for culprit in culprits}
            culprits += [c for c in check.run(level) if (c.path, c.cause) not in known]
    summary = f"{', '.join(map(_spelt, chosen))} against autocast, in {half}"
    blocks: list[Block] = [check.errors, check.dtype_table(layers), *scalers.tables]
    notes = ["It ran in PyNative, where each layer can be watched."] * (
        pair.ours.mode != "pynative"
    )
    return TrainingResult("mixed-precision", name, summary, culprits, blocks, notes).accepting(
        accept
    )


def _spelt(level: Level) -> str:
    return getattr(level, "__name__", "custom").strip("<>") if callable(level) else level


@dataclass(frozen=True)
class _Pass:
    watch: Watch
    outputs: list[Array]
    loss: float

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.loss))


class _Check:
    def __init__(self, pair: Pair, batch: Batch, dtype: str, scalers: Scalers) -> None:
        self._pair, self._batch, self._dtype, self._scalers = pair, batch, dtype, scalers
        self._padding = pair.objective.padding(batch)
        self.errors = Table("Errors against float32", _COLUMNS, [])
        theirs = pair.theirs
        pair.set_mode("evaluation")
        results = pair.forward(batch)
        pair.objective.meet(results[0], results[1], pair.ours.adapter)
        full, due = self._forward(theirs), self._gradients(theirs, 1)
        with theirs.autocast(dtype):
            half = self._forward(theirs)
            scale, found = scaling.settled(partial(self._gradients, theirs), DYNAMIC)
        noise = self._error(full, half), scaling.worst_error(due, found)[0]
        if not np.isfinite(noise).all():
            raise ReferenceOverflowError(
                f"The reference itself overflows under autocast in {dtype}, so it sets no limit. "
                "Use bfloat16."
            )
        self._limits = [min(FACTOR * max(error, UNITS[dtype]), _LOOSEST) for error in noise]
        lost = f"{scaling.vanished(due, found):.1%}"
        self.errors.rows.append(
            ["autocast", f"{noise[0]:.1e}", "", f"{noise[1]:.1e}", "", f"{scale:g}", lost]
        )
        self._autocast = half.watch.dtypes
        self._dtypes: list[tuple[str, dict[str, str]]] = []
        with self._mixed("O0") as ours:
            self._full, self._due = self._forward(ours, keeps=True), self._gradients(ours, 1)

    @contextmanager
    def _mixed(self, level: Level, in_float32: str | None = None) -> Iterator[Trainer]:
        from parity.frameworks.mindspore_side import MindSporeAdapter
        from parity.frameworks.mixing_mindspore import mixed
        from parity.frameworks.trainer_mindspore import MindSporeTrainer

        with mixed(self._pair.port, level, self._dtype, in_float32) as cell:
            adapter = MindSporeAdapter(cell)
            with adapter.uncompiled(), adapter.held(0):
                yield MindSporeTrainer(adapter)

    def _forward(self, side: Trainer, keeps: bool = False, like: _Pass | None = None) -> _Pass:
        adapter, objective = side.adapter, self._pair.objective
        watch = Watch(adapter, keeps)
        result = adapter.run(self._batch.feed.for_model(adapter), watch)
        shapes = {slot: tuple(t.shape) for slot, t in trees.leaves(result, adapter.tensor_type)}
        for output, due in zip(objective.outputs, like.outputs if like else (), strict=False):
            if (shape := shapes.get(output.slots["port"], "nothing")) != due.shape:
                raise LevelError(f"the output {output.name} becomes {shape}, from {due.shape}.")
        loss = adapter.perform(partial(objective.of(side, self._batch), result), what="its loss")
        outputs = objective.read(side, result)
        return _Pass(watch, outputs, adapter.to_numpy(loss).item())

    def _gradients(self, side: Trainer, scale: float) -> Gradients:
        weights, loss = side.trainable(), self._pair.objective.of(side, self._batch)
        if not weights:
            return {}
        arguments = self._batch.feed.for_model(side.adapter)
        _, gradients = side.gradients(arguments, loss, list(weights.values()), scale)
        return {
            plain_path(name): side.adapter.to_numpy(gradient) / np.float32(scale)
            for name, gradient in zip(weights, gradients, strict=True)
            if gradient is not None
        }

    def _counterparts(self, ours: Trainer, scale: float) -> Gradients:
        """The gradients under their names in float32. A level may wrap the port in another cell."""
        due, found = self._due, self._gradients(ours, scale)
        shapes = [[array.shape for array in side.values()] for side in (due, found)]
        if due.keys() != found.keys() and shapes[0] == shapes[1]:
            return dict(zip(due, found.values(), strict=True))
        if lost := [name for name, array in due.items() if name not in found and array.any()]:
            raise LevelError(f"it then has no gradient for {some(lost)}.")
        return found

    def _error(self, full: _Pass, half: _Pass) -> float:
        pairs = zip(full.outputs, half.outputs, strict=True)
        error = max((error_of(due, found, self._padding) for due, found in pairs), default=0.0)
        return error if half.is_finite else np.inf

    def run(self, level: Level) -> list[TrainingCulprit]:
        outputs, gradients = (f"{limit:.1e}" for limit in self._limits)
        row = [_spelt(level), "-", outputs, "-", gradients, "-", "-"]
        try:
            with self._mixed(level) as ours:
                half = self._forward(ours, keeps=True, like=self._full)
                self._dtypes.append((row[0], half.watch.dtypes))
                row[1] = f"{(error := self._error(self._full, half)):.1e}"
                culprit = self._backward(ours, row) if error <= self._limits[0] else None
            if error > self._limits[0]:
                culprit = self._forward_culprit(level, half, error)
        except LevelError as refusal:
            fix = "O1 rewrites the port's source, and cannot read all Python. Use the level auto."
            evidence = f"MindSpore cannot apply {row[0]} to the port: {refusal}"
            culprit = TrainingCulprit("", "amp-level", evidence, fix if level == "O1" else "")
        except ModelError as failure:
            evidence = f"It runs in float32, and not under {row[0]}. {str(failure).splitlines()[0]}"
            fix = (
                "Cast its tensors to one dtype with astype(x.dtype), or give it "
                "to_float(mindspore.float32)."
            )
            path = plain_path(failure.path or "")
            culprit = self._pair.located(TrainingCulprit(path, "amp-level", evidence, fix))
        self.errors.flagged.extend([len(self.errors.rows)] * bool(culprit))
        self.errors.rows.append(row)
        return [culprit] if culprit else []

    def _forward_culprit(self, level: Level, half: _Pass, error: float) -> TrainingCulprit:
        limit, spelt = self._limits[0], _spelt(level)
        wrong = first_wrong(
            self._full.watch, half.watch, self._padding, limit if np.isfinite(error) else None
        )
        if wrong is None:
            cause = "precision" if np.isfinite(error) else "overflow"
            evidence = (
                f"Under {spelt} every layer is right, and the loss is {half.loss:.6g} where "
                f"float32 gives {self._full.loss:.6g}."
            )
            return TrainingCulprit(
                "loss", cause, evidence, "Cast the outputs to float32 before the loss."
            )
        (passing, due), path = wrong, wrong[0].maker
        peak = np.abs(due).max(where=np.isfinite(due), initial=0)
        if np.isfinite(passing.values).all():
            off = error_of(due, passing.values, self._padding)
            cause, evidence = (
                "precision",
                f"Under {spelt} it is the first to be off, by {off:.1e}; the limit is {limit:.1e}.",
            )
        else:
            cause, evidence = (
                "overflow",
                f"Under {spelt} it is the first to give inf or NaN; in float32 its values reach "
                f"{peak:.3g}.",
            )
        fix = (
            f"Keep its large numbers in float32, or within ±{LARGEST_FLOAT16:g}: a mask of -1e4 "
            "blocks as well as one of -1e9."
        )
        try:
            with self._mixed(level, path) as ours:
                if path and self._error(self._full, self._forward(ours)) <= limit:
                    fix = (
                        "Call to_float(mindspore.float32) on it after amp is applied. The "
                        "outputs then agree."
                    )
                elif cause == "precision" or peak < LARGEST_FLOAT16:
                    fix = (
                        "Compute it in float32, with astype or to_float(mindspore.float32), and "
                        "compare again."
                    )
        except ModelError:  # its neighbours take no float32
            pass
        return self._pair.located(TrainingCulprit(path, cause, evidence, fix))

    def _backward(self, ours: Trainer, row: list[str]) -> TrainingCulprit | None:
        at, limit, settings = partial(self._counterparts, ours), self._limits[1], self._scalers.ours
        scale, found = scaling.settled(at, settings)
        error, worst = scaling.worst_error(self._due, found)
        lost = scaling.vanished(self._due, found)
        row[3], row[5], row[6] = f"{error:.1e}", f"{scale:g}", f"{lost:.1%}"
        if error <= limit:
            return None
        best, better = (scale, found) if settings is DYNAMIC else scaling.settled(at, DYNAMIC)
        if scaling.worst_error(self._due, better)[0] <= limit:
            cause, seen = (
                "underflow",
                f"{lost:.0%} of the gradients' numbers become zero, and that of {worst} is off by "
                f"{error:.1e}",
            )
            if not scaling.are_finite(found):
                cause, seen = "overflow", "the gradients overflow, so that no step is made"
            return TrainingCulprit(
                "loss scale",
                cause,
                f"Under {row[0]}, at a loss scale of {scale:g}, {seen}. At {best:g} they agree.",
                f"Use amp.DynamicLossScaler({best:g}, 2, 2000), and skip a step unless "
                "amp.all_finite(gradients).",
            )
        cause = "precision" if scaling.are_finite(better) else "overflow"
        evidence = (
            f"Under {row[0]} the outputs agree, and the gradient of {worst} is off by "
            f"{error:.1e}; the limit is {limit:.1e}. No loss scale helps."
        )
        fix = "Compute this cell, or what follows it, in float32."
        return self._pair.located(TrainingCulprit(worst.rpartition(".")[0], cause, evidence, fix))

    def dtype_table(self, layers: Result) -> Table:
        """The paired layers whose results have another dtype than under autocast."""
        alike: dict[tuple[str, ...], list[str]] = {}
        for layer in layers.layers:
            due = self._autocast.get(layer.reference_path) if layer.reference_paths else None
            found = [dtypes.get(layer.path, "-") for _, dtypes in self._dtypes]
            if due and not layer.call and set(found) - {due, "-"}:
                alike.setdefault((pattern_of(layer.path), layer.type, due, *found), []).append(
                    layer.path
                )
        columns = ["layer", "type", "autocast", *(level for level, _ in self._dtypes)]
        rows = [[numbered(paths), *key[1:]] for key, paths in alike.items()]
        return Table("Layers whose results have another dtype than under autocast", columns, rows)
