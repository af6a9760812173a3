"""Known mistakes in dividing a model, each as what it makes of the right tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from parity.ranks.forms import Reading
from parity.ranks.shards import sections
from parity.ranks.verdict import Cause
from parity.records import Array

MISSING_ALL_REDUCE = Cause(
    "missing-all-reduce",
    "Each rank computes only its own term of this layer's result, and the terms are not added up.",
    "Pass the result through ops.AllReduce(), use what that returns, and add the bias afterwards.",
)
SUM_FOR_MEAN = Cause(
    "sum-for-mean",
    "A tensor that every rank already holds in full is added up over the ranks.",
    "Divide the sum by the number of ranks, or leave out that all-reduce.",
)
SUMMED_STATISTIC = Cause(
    "sum-for-mean",
    "The ranks' mean squares are added up, where the norm needs their mean.",
    "Divide the all-reduced statistic by the number of ranks.",
)
MEAN_FOR_SUM = Cause(
    "mean-for-sum",
    "The ranks' terms of the result are averaged, where they must be added up.",
    "Do not divide by the number of ranks after this all-reduce.",
)
REPEATED_BIAS = Cause(
    "repeated-bias",
    "Every rank adds the bias before the all-reduce, so the result holds it once for each rank.",
    "Add the bias after the all-reduce.",
)
REPEATED_RESIDUAL = Cause(
    "residual",
    "Every rank adds the residual before the all-reduce, so the sum holds it once for each rank.",
    "Add the residual after the all-reduce.",
)
GATHER_ORDER = Cause(
    "gather-order",
    "The result has the right numbers in the wrong places.",
    "ops.AllGather joins along axis 0, in rank order. Split its result there, and join the parts "
    "along the axis that was cut.",
)
FUSED_SHARD = Cause(
    "wrong-shard",
    "Its weight is several projections fused, and was cut in one piece. The code expects each "
    "rank to hold a part of every projection.",
    "Cut each projection on its own, and join the rank's parts.",
    is_of_weights=True,
)


@dataclass(frozen=True)
class Mistake:
    cause: Cause
    make: Callable[[Array, Reading, int], Array]
    """From the right tensor, its reading and the number of ranks."""


OF_SUMS = (
    Mistake(REPEATED_BIAS, lambda right, seen, ranks: right + (ranks - 1) * seen.bias),
    Mistake(MEAN_FOR_SUM, lambda right, seen, ranks: (right - seen.bias) / ranks + seen.bias),
    Mistake(MEAN_FOR_SUM, lambda right, seen, ranks: right / ranks),
    Mistake(SUM_FOR_MEAN, lambda right, seen, ranks: right * ranks),
    Mistake(SUM_FOR_MEAN, lambda right, seen, ranks: (right - seen.bias) * ranks + seen.bias),
)


def own_term(reading: Reading) -> Array:
    """A sum of which only this rank's term goes on."""
    form = reading.form
    if form.kind != "sum":
        return reading.assembled()
    return form.arrays[reading.rank] + (0 if form.biases else reading.bias)


def own_channels(reading: Reading) -> Array:
    """An input of which the other ranks' channels count for nothing."""
    form, result = reading.form, np.zeros_like(reading.whole)
    if form.kind != "part":
        return reading.assembled()
    result[(slice(None),) * form.axis + (form.places[reading.rank],)] = form.arrays[reading.rank]
    return result


def as_fused() -> Iterator[Callable[[Reading], Array]]:
    """Parts read as if each held its rank's share of two projections, or of three."""

    def placed(number: int, reading: Reading) -> Array:
        form = reading.form
        count, ranks = reading.whole.shape[form.axis], len(form.arrays)
        places = {rank: sections(count, number, rank, ranks) for rank in range(ranks)}
        fits = all(len(at) == len(form.places.get(rank, ())) for rank, at in places.items())
        return reading.assembled(places if fits else None)

    return (partial(placed, number) for number in (2, 3))
