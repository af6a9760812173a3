"""Every training check of a declared port, as the suite and ``parity train`` run them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from parity.errors import UsageError
from parity.gradient_comparison import compare_gradients
from parity.harness.cases import Case, Settings
from parity.harness.weights import NoMappingError
from parity.judging.limits import load_limits
from parity.precision.formats import UNITS
from parity.result import Result
from parity.training.batches import is_dataset
from parity.training.declaration import Level, Training, levels_of
from parity.training.mixed import compare_mixed_precision
from parity.training.outcome import TrainingResult
from parity.training.pair import HalfWeightsError, Progress, ReferenceOverflowError
from parity.training.pipelines import compare_batches
from parity.training.running import compare_training

SHORT, LONG = 3, 40
"""The steps of a port that declares none."""
CANNOT_TRAIN = (NoMappingError, HalfWeightsError, ReferenceOverflowError)
"""These say that a port cannot be compared in training, not that it is wrong."""


def gradients_of(case: Case, settings: Settings, progress: Progress = lambda step: None) -> Result:
    training, name = case.port.training, f"{case.name}-gradients"
    with case.built(settings, progress) as built:
        options = {key: built.options[key] for key in ("limits", "mapping", "excuse", "progress")}
        loss = training.loss if training else None
        return compare_gradients(*built.arguments, loss=loss, name=name, **options)


def checks_of(
    case: Case,
    settings: Settings,
    long: bool = False,
    steps: int | None = None,
    levels: Sequence[Level] = (),
    progress: Progress = lambda step: None,
) -> Iterator[TrainingResult]:
    """The data, the loss curves with the optimizers, and mixed precision.

    In half precision only the last, since weights are trained in float32. ``long`` adds steps, and
    the level ``auto`` if none is declared. Without it, a port that declares no training may be
    meant for inference, so its dropout gets a note.
    """
    from parity.frameworks import torch_side

    declared = case.port.training or Training()
    if settings.recordings:
        raise UsageError("A recording cannot be trained. Leave out --recordings.")
    half = settings.dtype if settings.dtype in UNITS else None
    with case.prepared(settings):
        progress("building the models")
        reference, port, inputs = case.build_unloaded()
        rules = case.load(reference, port, inputs)
        reference = reference.to(torch_side.find_device(settings.reference_device))
        config = getattr(reference, "config", None) if case.pretrained else case.port.config
        common: dict[str, Any] = {"accept": declared.accept, "name": case.name}
        if not (long or case.port.training):
            common["accept"] = ["dropout"]

        def made(given: Any, what: str) -> Any:
            with case.running("inputs", f"the {what} function"):
                is_function = callable(given) and not is_dataset(given)
                return given(*[config] * (config is not None)) if is_function else given

        if declared.loaders:
            progress("comparing the batches")
            loader, dataset = (made(given, "loaders") for given in declared.loaders)
            yield compare_batches(loader, dataset, port=port, **common)
        batches = inputs if declared.batches is None else made(declared.batches, "batches")
        common |= {"mapping": case.port.mapping, "excuse": case.port.excuse}
        common["limits"] = [*load_limits(case.port.limits), *settings.limits]
        common |= {"progress": progress, "criterion": declared.criterion}
        common["loss"] = None if declared.criterion else declared.loss
        if not half:
            count = steps or max(declared.steps or SHORT, LONG * long)
            yield compare_training(
                reference,
                port,
                batches,
                declared.optimizers,
                validation=made(declared.validation, "validation"),
                steps=count,
                every=declared.every or (max(count // 4, 1) if count > 10 else count),
                limit=declared.limit,
                rules=rules,
                **common,
            )
        if chosen := levels_of(levels or declared.amp) or ["auto"] * bool(half or long):
            batches = inputs if declared.batches is None else made(declared.batches, "batches")
            common |= {"dtype": half or "float16", "loss_scale": declared.loss_scale}
            yield compare_mixed_precision(reference, port, batches, chosen, **common)
