"""Convert the port's trained weights back, and compare inference on them."""

from __future__ import annotations

from collections.abc import Callable

from parity.errors import CheckpointError
from parity.migration.reversal import Reversal
from parity.result import Result
from parity.training.outcome import TrainingCulprit, culprits_of
from parity.training.pair import Pair


def there_and_back(
    pair: Pair, step: int, compare: Callable[[], Result]
) -> tuple[float | None, list[TrainingCulprit]]:
    """The outputs' largest error, with the reference on the port's weights, and the culprits."""
    entries = {entry.name: entry for entry in pair.sources if entry.floating}
    sources = {name: pair.sources[entry] for name, entry in entries.items()}
    reversal = Reversal(sources, lambda name: pair.ours.read(entries[name]))
    culprits = [
        TrainingCulprit(
            entries[name].owners[0].path,
            "extra-parameter",
            f"The port trains numbers in {name} that the reference does not have.",
            "Remove them, as with has_bias=False, or keep them out of the optimizer.",
            step,
        )
        for name in reversal.changed_fills()
    ]
    arrays = {}
    for name, holders in reversal.holders.items():
        try:
            arrays[pair.entries[name]] = reversal.restore(name)
        except CheckpointError as error:
            if len(holders) < 2:
                raise
            evidence = str(error).partition(". Untie")[0].removesuffix(".") + "."
            fix = (
                "Let both cells hold one Parameter, as in head.weight = embeddings.embedding_table."
            )
            culprits.append(
                TrainingCulprit(entries[holders[-1]].owners[0].path, "untied", evidence, fix, step)
            )
    if culprits:
        return None, culprits
    with pair.theirs.holding(arrays):
        result = compare()
    errors = [output.measurement.error for output in result.outputs if output.measurement]
    return max(errors, default=None), culprits_of(result, step)
