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

    def culprit(name: str, cause: str, evidence: str, fix: str) -> TrainingCulprit:
        path = entries[name].owners[0].path
        return pair.located(TrainingCulprit(path, cause, evidence, fix, step), is_as_built=True)

    arrays, untied = {}, []
    for name, holders in reversal.holders.items():
        try:
            arrays[pair.entries[name]] = reversal.restore(name)
        except CheckpointError as error:
            if "but they differ" not in str(error):
                pair.notes[:] = dict.fromkeys([*pair.notes, f"The weights cannot go back. {error}"])
                return None, []
            evidence = f"{' and '.join(holders)} stand for {name}, and training has parted them."
            fix = (
                "Let the cells hold one Parameter, as in head.weight = embeddings.embedding_table."
            )
            untied.append(culprit(holders[-1], "untied", evidence, fix))
    if untied:
        return None, untied
    with pair.theirs.holding(arrays):
        result = compare()
    worst = max((output.measurement.error for output in result.outputs), default=None)
    if not (filled := reversal.changed_fills()):
        return worst, culprits_of(result, step)
    if result.outputs and all(output.passed for output in result.outputs):
        return worst, []  # such as a key bias, which has no effect
    fix = "Remove them, as with has_bias=False, or keep them out of the optimizer."
    evidence = "The port trains numbers in {} that the reference does not have."
    return worst, [culprit(name, "extra-parameter", evidence.format(name), fix) for name in filled]
