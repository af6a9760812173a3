"""Known mistakes in averaging gradients, each as the gradient that it gives a rank."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from parity.precision.formats import rounded
from parity.ranks.verdict import Cause
from parity.records import Array

_AVERAGE = (
    "Pass every gradient through nn.DistributedGradReducer(parameters, mean=True), and give the "
    "optimizer what that returns."
)
MISSING_ALL_REDUCE = Cause(
    "missing-all-reduce",
    "Each rank steps on the gradient of its own part of the batch, so their weights drift apart.",
    _AVERAGE,
)
ONE_RANK = Cause(
    "missing-all-reduce",
    "The ranks step on one rank's gradient, and the others' are lost.",
    _AVERAGE,
)
SUM_FOR_MEAN = Cause(
    "sum-for-mean",
    "The ranks' gradients are added up and not averaged, so the step grows with their number.",
    "Give nn.DistributedGradReducer mean=True, or set gradients_mean=True in the auto-parallel "
    "context. Both default to a sum.",
)
NO_UPDATE = Cause(
    "no-update",
    "The step leaves its weights as they were.",
    "Give the optimizer the gradient of every trainable parameter.",
)
GRADIENT_ORDER = Cause(
    "gradient-order",
    "It is updated with the averaged gradient of another parameter.",
    "Return the gradients in the order of the optimizer's parameters.",
)
UNKNOWN = Cause("unknown", "Its update is not that of the mean of the ranks' gradients.")


def mistakes(
    applied: Array, own: Sequence[Array], rank: int, means: Mapping[str, Array], name: str
) -> Iterator[tuple[Cause, Array]]:
    """``own``: each rank's gradient of the parameter. ``applied``: the one that this rank used."""
    ranks, mean = len(own), means[name]
    yield MISSING_ALL_REDUCE, own[rank]
    yield MISSING_ALL_REDUCE, own[rank] / ranks
    yield SUM_FOR_MEAN, mean * ranks
    yield NO_UPDATE, np.zeros_like(mean)
    yield from ((ONE_RANK, other) for other in own)
    for dtype in ("float16", "bfloat16"):
        cause = Cause(
            "precision",
            f"The gradients are rounded to {dtype} on their way between the ranks.",
            "Reduce them in float32 or, if that is meant, give those layers a wider own limit.",
        )
        for before, after in ((1, ranks), (ranks, 1)):
            total = sum(rounded(gradient / before, dtype) for gradient in own)
            yield cause, rounded(np.asarray(total, np.float32), dtype) / after
    with np.errstate(all="ignore"):
        divisor = ranks * np.sum(mean * mean, dtype=float) / np.sum(applied * mean, dtype=float)
    for degree in (round(divisor), 1 / max(round(1 / divisor), 1)) if 0 < divisor < 1e6 else ():
        if degree:
            how = f"divided by {degree:g}" if degree >= 1 else f"multiplied by {1 / degree:g}"
            evidence = f"The sum of the gradients of {ranks} ranks is {how}."
            fix = "Reduce once, and divide once, by get_group_size()."
            yield Cause("wrong-degree", evidence, fix), mean * (ranks / degree)
    yield from ((GRADIENT_ORDER, other) for other in means.values() if other.shape == mean.shape)
