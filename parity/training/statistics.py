"""Compare how one pass in training mode moves the running statistics."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from parity.records import Array, Entry, Node
from parity.training.batches import Batch
from parity.training.outcome import TrainingCulprit
from parity.training.pair import Pair


def running(pair: Pair) -> dict[Node, list[Entry]]:
    """The port's cells that hold what the reference keeps in buffers."""
    is_parameter = pair.theirs.adapter.is_parameter
    cells = defaultdict(list)
    for entry, source in pair.sources.items():
        origins = [pair.entries[name] for name in source.names]
        if entry.floating and origins and not any(map(is_parameter, origins)):
            cells[entry.owners[0]].append(entry)
    return cells


def statistics_culprits(pair: Pair, batch: Batch) -> list[TrainingCulprit]:
    """It ends at a cell that may normalise wrongly, since all later ones then see other numbers."""
    cells = running(pair)
    for entry in pair.unequal():
        pair.ours.write(pair.ours.adapter.entries[entry], pair.due(entry))
    before = {
        entry: pair.due(entry).astype(np.float64) for held in cells.values() for entry in held
    }
    pair.set_mode()
    pair.forward(batch)
    culprits = []
    for node, entries in cells.items():
        due = [(pair.due(entry) - before[entry]).ravel() for entry in entries]
        found = [(pair.ours.read(entry) - before[entry]).ravel() for entry in entries]
        size = float(np.linalg.norm(np.concatenate([before[entry].ravel() for entry in entries])))
        if not _near(np.concatenate(due), np.concatenate(found), size):
            owner = pair.entries[pair.sources[entries[0]].names[0]].owners[0]
            momentum = getattr(pair.theirs.adapter.parts[owner], "momentum", None)
            starts = [before[entry].ravel() for entry in entries]
            culprits.append(_culprit(node.path, due, found, starts, size, momentum))
            if culprits[-1].cause in ("unknown", "frozen-statistics"):
                break
    pair.reset()
    return list(map(pair.located, culprits))


def _near(due: Array, found: Array, size: float) -> bool:
    return bool(np.linalg.norm(found - due) <= 2e-4 * np.linalg.norm(due) + 3e-7 * size)


def _culprit(
    path: str,
    dues: list[Array],
    founds: list[Array],
    starts: list[Array],
    size: float,
    momentum: float | None,
) -> TrainingCulprit:
    due, found = np.concatenate(dues), np.concatenate(founds)
    if not due.any() or not found.any():
        moving, resting = ("port", "reference") if found.any() else ("reference", "port")
        return TrainingCulprit(
            path,
            "frozen-statistics",
            f"Training moves its running statistics in the {moving} and not in the {resting}.",
            "Use use_batch_statistics=False."
            if found.any()
            else "Leave use_batch_statistics at None.",
            1,
        )
    factor = float(found @ due / (due @ due))
    if _near(due * factor, found, size):
        if not momentum:
            evidence = f"Its running statistics move {factor:.3g} times as far as the reference's."
            fix = (
                "MindSpore's momentum is the share that is kept, and it has no cumulative average."
            )
            return TrainingCulprit(path, "batchnorm-momentum", evidence, fix, 1)
        return TrainingCulprit(
            path,
            "batchnorm-momentum",
            f"A batch makes up {factor * momentum:.3g} of its running statistics, and "
            f"{momentum:.3g} of the reference's.",
            f"Use momentum={1 - momentum:.6g}. In nn it is the share that is kept: 1 minus "
            "torch's.",
            1,
        )
    wrong = [i for i in range(len(dues)) if not _near(dues[i], founds[i], size)]
    if momentum and len(wrong) == 1:
        theirs, ours = (moves[wrong[0]] + momentum * starts[wrong[0]] for moves in (dues, founds))
        share = float(ours @ theirs / (theirs @ theirs))
        if 0.5 <= share < 1 and theirs.min() >= 0 and _near(theirs * share, ours, size):
            evidence = "Its running variance is the biased one; the reference's is unbiased."
            fix = "Multiply the batch's variance by n / (n - 1) before it is averaged in."
            return TrainingCulprit(path, "running-variance", evidence, fix, 1)
    error = np.linalg.norm(found - due) / np.linalg.norm(due)
    evidence = (
        f"One batch moves its running statistics otherwise than the reference's, by {error:.1e} "
        "of the move."
    )
    return TrainingCulprit(path, "unknown", evidence, step=1)
