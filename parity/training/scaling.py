"""Gradients in half precision: how far off they are, and at which loss scale."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parity.records import Array
from parity.report.sections import Table
from parity.training.declaration import is_positive, two
from parity.training.outcome import TrainingCulprit

Gradients = Mapping[str, Array]
DYNAMIC = {"scale": 65536.0, "backoff": 0.5}


@dataclass(frozen=True)
class Scalers:
    ours: dict[str, float]
    theirs: dict[str, float] | None = None
    culprits: list[TrainingCulprit] = field(default_factory=list)

    @classmethod
    def of(cls, given: Any) -> Scalers:
        from parity.frameworks import mixing_mindspore, trainer_torch

        theirs, ours = (
            two(given, "loss_scale") if isinstance(given, tuple | list) else (None, given)
        )
        due = None if theirs is None else trainer_torch.scaler_settings(theirs)
        if ours is None or is_positive(ours):
            return cls(DYNAMIC if ours is None else {"scale": float(ours)}, due)
        settings, culprits = mixing_mindspore.scaler_settings(ours), []
        if not np.isclose(factor := mixing_mindspore.round_trip(ours), 1):
            evidence = (
                f"After the scaler's scale() and unscale(), gradients are {factor:.4g} times as "
                "large."
            )
            culprits.append(
                TrainingCulprit("loss scale", "loss-scale", evidence, "Divide by the same scale.")
            )
        if "backoff" in settings and not mixing_mindspore.sees_overflow():
            evidence = "amp.all_finite does not tell overflowed gradients from finite ones here."
            fix = "On Ascend, set MS_ASCEND_CHECK_OVERFLOW_MODE=INFNAN_MODE."
            culprits.append(TrainingCulprit("loss scale", "kernel", evidence, fix))
        return cls(settings, due, culprits)

    @property
    def tables(self) -> list[Table]:
        if self.theirs is None:
            return []
        sides = self.theirs, self.ours
        rows = [
            [name, *(f"{s[name]:g}" if name in s else "-" for s in sides)]
            for name in {**sides[0], **sides[1]}
        ]
        return [Table("Loss scalers", ["", "reference", "port"], rows)]


def are_finite(gradients: Gradients) -> bool:
    return all(np.isfinite(array).all() for array in gradients.values())


def settled(
    at: Callable[[float], Gradients], settings: Mapping[str, float]
) -> tuple[float, Gradients]:
    """The scale to which a scaler backs off, and the gradients there. A fixed one stays."""
    scale, backoff = settings["scale"], settings.get("backoff", 1)
    while not are_finite(gradients := at(scale)) and backoff < 1 < scale:
        scale = max(scale * min(backoff, 0.5), 1)
    return scale, gradients


def worst_error(due: Gradients, found: Gradients) -> tuple[float, str]:
    """Relative to each gradient's size, or to a typical one's for one that is zero in theory."""
    sizes = {name: _rms(array) for name, array in due.items()}
    floor = 0.1 * float(np.median([size for size in sizes.values() if size] or [1]))
    with np.errstate(all="ignore"):
        errors = {
            name: _rms(found[name] - due[name]) / max(sizes[name], floor)
            for name in due.keys() & found.keys()
        }
    return max(
        ((np.inf if np.isnan(error) else error, name) for name, error in errors.items()),
        default=(0.0, ""),
    )


def vanished(due: Gradients, found: Gradients) -> float:
    """The share of the nonzero numbers that have become zero."""
    lost = sum(
        int(((due[name] != 0) & (found[name] == 0)).sum()) for name in due.keys() & found.keys()
    )
    return lost / max(sum(np.count_nonzero(array) for array in due.values()), 1)


def _rms(array: Array) -> float:
    return float(np.sqrt(np.mean(np.square(array, dtype=np.float64))))
