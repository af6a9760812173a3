"""Say what each side does to its gradients before the optimizer gets them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from parity.records import Array
from parity.training.outcome import TrainingCulprit
from parity.training.samples import Samples

_WORDS = {
    "none": "leaves the gradients as they are",
    "factor": "multiplies the gradients by {:.4g}",
    "global": "clips the norm of all gradients together to {:.4g}",
    "value": "clips each number to ±{:.4g}",
    "tensor": "clips each gradient's own norm to {:.4g}",
}
_FIXES = {
    "none": "Leave out the clipping.",
    "global": (
        "Use gradients = ops.clip_by_global_norm(gradients, {:.4g}), after any loss scale is "
        "undone."
    ),
    "value": "Use gradients = ops.clip_by_value(gradients, -{0:.4g}, {0:.4g}).",
    "tensor": "Apply ops.clip_by_norm(gradient, {:.4g}) to each gradient.",
}


@dataclass(frozen=True)
class Clipping:
    kind: str
    bound: float = 0.0
    factor: float = 1.0
    """What the gradients are multiplied by besides."""

    def __str__(self) -> str:
        words = [_WORDS[self.kind].format(self.bound)] * (self.kind != "none" or self.factor == 1)
        return " and ".join([*[_WORDS["factor"].format(self.factor)] * (self.factor != 1), *words])


def alike(due: Array, found: Array) -> bool:
    return bool(np.allclose(found, due, 1e-3, 1e-30))


def clipping_of(samples: Samples, received: Array, side: str) -> Clipping | None:
    """The way of clipping that gives these gradients, if one does."""
    given = samples.gradients.astype(np.float64)
    tensors = np.unique([link.entries[side].name for link in samples.links], return_inverse=True)
    owners = tensors[1][samples.owners]
    sizes = {
        "global": lambda rows: np.linalg.norm(rows, axis=1, keepdims=True),
        "value": np.abs,
        "tensor": lambda rows: np.sqrt([np.bincount(owners, row**2) for row in rows])[:, owners],
    }
    factor = float(np.median(received[0][given[0] != 0] / given[0][given[0] != 0]))
    for scale in (1.0, factor):
        if alike(given * scale, received):
            return Clipping("none", factor=scale)
        for kind, size in sizes.items():
            bound = float(size(received).max())  # type: ignore[operator]
            shrink = bound / np.maximum(size(given * scale), bound or 1)  # type: ignore[operator]
            if alike(given * scale * shrink, received):
                return Clipping(kind, bound, scale)
    return None


def clipping_culprit(due: Clipping | None, found: Clipping | None) -> TrainingCulprit:
    if due is None or found is None:
        evidence = "From the same gradients, the two sides hand their optimizers different ones."
        return TrainingCulprit("clipping", "unknown", evidence, step=1)
    evidence = f"The port {found}; the reference {due}."
    if not np.isclose(due.factor, found.factor, 1e-3):
        fix = (
            "Undo the loss scale exactly once: with loss_scale= of an optimizer in nn, or with the "
            "scaler's unscale()."
        )
        return TrainingCulprit("loss scale", "loss-scale", evidence, fix, 1)
    return TrainingCulprit("clipping", "clipping", evidence, _FIXES[due.kind].format(due.bound), 1)
