"""What the given weights and inputs could not have shown, for a port that passes on them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from parity.capture.masks import hidden_by, is_guessed
from parity.records import Array
from parity.result import DIFFERENT_BEHAVIOUR, Output
from parity.runs.bench import Bench
from parity.wording import some

_SEED = "Use trained weights, or declare a parity.Port, which seeds them."


def blind_spots(bench: Bench, inputs: Mapping[str, Array], outputs: list[Output]) -> Iterator[str]:
    masks = {name: hidden_by(name, array) for name, array in inputs.items()}
    names = [name for name, hidden in masks.items() if hidden is not None]
    if names and not any(hidden.any() for hidden in masks.values() if hidden is not None):
        yield f"{names[0]} hides nothing, so masking was not tested. Give samples of two lengths."
    for output in outputs if (guessed := [name for name in names if is_guessed(name)]) else ():
        if output.measurement.hidden_error > DIFFERENT_BEHAVIOUR:
            yield (
                f"Output {output.name!r} differs where {guessed[0]!r} was taken to mark padding, "
                "which is not judged. If it marks something else, give it another name."
            )
            break
    matrices = (m for m in bench.links.reference if m.weight.required and m.is_matrix)
    if zeros := [mark.weight.name for mark in matrices if mark.constant == 0]:
        yield (
            f"Only zeros are in the reference's {some(zeros)}, and they hide faults in what they "
            f"multiply. {_SEED}"
        )
    vectors = [m for m in bench.links.reference if m.weight.required and not m.is_matrix]
    if len(vectors) > 2 and all(mark.constant is not None for mark in vectors):
        yield (
            "The reference's norms and biases are as they were initialised, so one cannot be told "
            f"from another. {_SEED}"
        )
