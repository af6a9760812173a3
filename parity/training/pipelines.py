"""`compare_batches`: a torch ``DataLoader`` against a ``mindspore.dataset`` pipeline."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from parity.errors import UsageError, suggest
from parity.report.sections import Table
from parity.training.batch_faults import Batches, batching_culprit, value_culprits
from parity.training.batches import ALIASES, BatchAdapter, array_of, each_batch, is_dataset
from parity.training.declaration import check_count
from parity.training.outcome import TrainingCulprit, TrainingResult


def compare_batches(
    loader: Any,
    dataset: Any,
    *,
    adapter: BatchAdapter | None = None,
    port: Any = None,
    batches: int = 500,
    accept: Collection[str] = (),
    name: str = "batches",
) -> TrainingResult:
    """Compare one epoch of the reference's batches with the port's, batch by batch.

    Args:
        loader: A torch ``DataLoader``, or any iterable of batches.
        dataset: A batched ``mindspore.dataset`` pipeline, or any iterable of batches.
        adapter: The fields that matter, in the order in which the port takes them.
        port: The cell. Without an adapter, its ``construct`` tells that order.
        batches: The most to compare.
        accept: Causes that are reported and do not fail.
    """
    from parity.frameworks import torch_side

    check_count(batches, "batches")
    if is_dataset(loader) and not is_dataset(dataset):
        raise UsageError("Give the reference's DataLoader first, and the MindSpore dataset second.")
    with torch_side.seeded(0):
        raw = [
            [_arrays(batch) for batch in islice(each_batch(given, what), batches)]
            for given, what in (
                (loader, "The reference's batches"),
                (dataset, "The port's batches"),
            )
        ]
    if not raw[0]:
        raise UsageError("The reference's loader gives no batch, so there is nothing to compare.")
    if not raw[1]:
        culprit = TrainingCulprit("batches", "batch-count", "The port's pipeline gives no batch.")
        return TrainingResult("data", name, "0 batches", [culprit])
    theirs, ours = _named(raw, adapter)
    if not theirs[0]:
        raise UsageError(
            f"The reference's batches have none of the fields to compare, only {list(raw[0][0])}. "
            "Name them in the adapter's fields= or renames=."
        )
    fields, count = [field for field in theirs[0] if field in ours[0]], len(theirs)
    has_wide_labels = "labels" in ours[0] and ours[0]["labels"].dtype == np.int64
    culprits = list(_field_culprits(theirs[0], ours[0], adapter, port))
    rows = [[field, _form(theirs, field), _form(ours, field)] for field in {**theirs[0], **ours[0]}]
    if fields:
        theirs, ours = (
            [{f: batch[f] for f in fields} for batch in side] for side in (theirs, ours)
        )
        if batching := batching_culprit(theirs, ours):
            culprits.append(batching)
        if batching and batching.cause == "batch-size":
            theirs, ours = _samples(theirs, ours) if "batch-size" in accept else ([], [])
        culprits += value_culprits(theirs, ours) if theirs else []
    flagged = [place for place, row in enumerate(rows) if row[0] in {c.path for c in culprits}]
    table = Table("Fields", ["field", "reference", "port"], rows, flagged)
    notes = [f"Only the first {batches} batches were compared."] * (len(raw[0]) == batches)
    if has_wide_labels:
        notes.append("The port's labels are int64, which nn.CrossEntropyLoss refuses.")
    summary = f"{count} batch{'es' * (count > 1)} of {', '.join(fields) or 'no common field'}"
    return TrainingResult("data", name, summary, culprits, [table], notes).accepting(accept)


def _samples(*sides: Batches) -> list[Batches]:
    """In batches of one, so that batches of other sizes can still be compared."""
    return [
        [
            {field: array[row : row + 1] for field, array in batch.items()}
            for batch in side
            for row in range(len(next(iter(batch.values()))))
        ]
        for side in sides
    ]


def _arrays(batch: Any) -> dict[Any, Any]:
    members = batch if isinstance(batch, tuple | list) else [batch]
    items = batch.items() if isinstance(batch, Mapping) else enumerate(members)
    return {name: np.atleast_1d(array_of(name, values)) for name, values in items}


def _named(raw: list[list[dict[Any, Any]]], adapter: BatchAdapter | None) -> list[Batches]:
    """With an adapter, the reference's other fields are left out."""
    sides = []
    for side, other in zip(raw, raw[::-1], strict=True):
        if any(batch.keys() != side[0].keys() for batch in side):
            raise UsageError(f"Not every batch has the fields {list(side[0])}. Give all the same.")
        spelt = _spelt(side[0], other[0], adapter)
        if adapter and side is raw[0]:
            spelt = {name: new for name, new in spelt.items() if new in adapter.fields}
        sides.append([{new: batch[name] for name, new in spelt.items()} for batch in side])
    return sides


def _spelt(
    batch: Mapping[Any, Any], other: Mapping[Any, Any], adapter: BatchAdapter | None
) -> dict[Any, str]:
    """Members without names take the adapter's, or else the other side's."""
    if 0 not in batch:
        if adapter:
            return {name: adapter.name_of(name) for name in batch}
        return {n: n if n in other or 0 in other else ALIASES.get(n, n) for n in batch}
    names = list(adapter.fields) if adapter else [name for name in other if isinstance(name, str)]
    if len(names) != len(batch) and names == list(other):  # their places no longer tell
        twins = {
            n: place for place in batch for n in names if np.array_equal(batch[place], other[n])
        }
        rest = iter(name for name in names if name not in twins)
        known = {place: name for name, place in twins.items()}
        return {place: known.get(place) or next(rest, f"member {place}") for place in batch}
    return {place: names[place] if place < len(names) else f"member {place}" for place in batch}


def _field_culprits(
    theirs: Mapping[str, Any], ours: Mapping[str, Any], adapter: BatchAdapter | None, port: Any
) -> Iterator[TrainingCulprit]:
    extra = [
        field for field in ours if field not in theirs and not (adapter and field in adapter.fill)
    ]
    missing = [field for field in theirs if field not in ours]
    for field in missing:
        evidence = f"The port's batches have no {field}.{suggest(field, extra)}"
        fix = f"Add {field!r} to the pipeline's columns."
        for twin in [e for e in extra if np.array_equal(ours[e], theirs[field])][:1]:
            evidence, fix = (
                f"The port's batches call {field} {twin}.",
                f"Use dataset.rename({twin!r}, {field!r}).",
            )
            extra.remove(twin)
        yield TrainingCulprit(field, "missing-field", evidence, fix, 1)
    for field in extra:
        evidence = (
            f"Only the port's batches have {field}, and a pipeline's columns are passed on in "
            "order."
        )
        yield TrainingCulprit(
            field, "extra-field", evidence, f"Use dataset.project({list(theirs)}).", 1
        )
    taken = list(inspect.signature(port.construct).parameters) if port is not None else []
    order = [field for field in (adapter.fields if adapter else taken) if field in ours]
    found = [field for field in ours if field in order]
    for first in [due for due, field in zip(order, found, strict=True) if due != field][:1]:
        evidence = (
            f"The pipeline's columns are {', '.join(found)}, and the port takes {', '.join(order)}."
        )
        yield TrainingCulprit(first, "field-order", evidence, f"Use dataset.project({order}).", 1)
    for field in (field for field in theirs if field in ours):
        due, held = theirs[field].dtype, ours[field].dtype
        is_mask = due.kind in "biu" and "mask" in field
        if not is_mask and ((due.kind == "f") != (held.kind == "f") or held == np.float64 != due):
            wanted = "float32" if due.kind == "f" else "int32"
            fix = f"Map transforms.TypeCast(mindspore.{wanted}) over it."
            yield TrainingCulprit(
                field, "dtype", f"It is {held}; the reference's is {due}.", fix, 1
            )


def _form(batches: Batches, field: str) -> str:
    if field not in batches[0]:
        return "-"
    shapes = [batch[field].shape for batch in batches]
    spans = [(min(lengths), max(lengths)) for lengths in zip(*shapes, strict=False)]
    axes = (f"{low}" if low == high else f"{low}-{high}" for low, high in spans)
    return f"{batches[0][field].dtype} ({', '.join(axes)})"
