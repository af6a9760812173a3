"""What the given weights and inputs could not have shown, for a port that passes on them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from parity.capture.masks import hidden_by
from parity.records import Array
from parity.runs.bench import Bench


def blind_spots(bench: Bench, inputs: Mapping[str, Array]) -> Iterator[str]:
    masks = {name: hidden_by(name, array) for name, array in inputs.items()}
    names = [name for name, hidden in masks.items() if hidden is not None]
    if names and not any(hidden.any() for hidden in masks.values() if hidden is not None):
        yield f"{names[0]} hides nothing, so masking was not tested. Give samples of two lengths."
    vectors = [m for m in bench.links.reference if m.weight.required and not m.is_matrix]
    if len(vectors) > 2 and all(mark.constant is not None for mark in vectors):
        yield (
            "The reference's norms and biases are as they were initialised, so one cannot be told "
            "from another. Use trained weights, or declare a parity.Port, which seeds them."
        )
