"""Hold the user's batches, and `BatchAdapter`, which gives them one form."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from parity.capture.inputs import Feed
from parity.errors import ModelError, ParityError, UsageError, origin, suggest, summarise
from parity.frameworks.adapter import Adapter
from parity.records import Array

MOST_BATCHES = 20_000
TEXT_FIELDS = ("input_ids", "attention_mask", "token_type_ids", "labels")
ALIASES = {
    "input_mask": "attention_mask",
    "segment_ids": "token_type_ids",
    "token_type_id": "token_type_ids",
    **dict.fromkeys(("label", "label_ids", "target", "targets"), "labels"),
}


@dataclass(frozen=True)
class BatchAdapter:
    """Gives any batch these fields, in this order, as int32 and float32 arrays."""

    fields: Sequence[str] = TEXT_FIELDS
    renames: Mapping[str, str] = field(default_factory=dict)
    """A pipeline's names to the fields', beyond usual ones such as ``segment_ids``."""
    fill: Mapping[str, float] = field(default_factory=dict)
    """For a field that a batch may lack, its value throughout, in the shape of the first field."""

    def __post_init__(self) -> None:
        if isinstance(self.fields, str) or not 0 < len(self.fields) == len(set(self.fields)):
            raise UsageError(f"fields must be a list of different names, not {self.fields!r:.60}.")
        for name in {*self.renames.values(), *self.fill} - set(self.fields):
            raise UsageError(f"{name!r} is not among the fields.{suggest(name, self.fields)}")

    def name_of(self, given: str) -> str:
        if given in self.renames or given in self.fields:
            return self.renames.get(given, given)
        return ALIASES.get(given, given)

    def __call__(self, batch: Any) -> dict[str, Array]:
        """Members without names are taken in order. Fields that were not asked for are dropped."""
        if not isinstance(batch, Mapping):
            if not isinstance(batch, tuple | list) or len(batch) != len(self.fields):
                raise UsageError(
                    f"A batch must be a mapping, or a tuple of {', '.join(self.fields)}; this is "
                    f"{batch!r:.60}."
                )
            batch = dict(zip(self.fields, batch, strict=True))
        held = {self.name_of(name): values for name, values in batch.items()}
        arrays: dict[str, Array] = {}
        for name in self.fields:
            if name in held:
                arrays[name] = _narrowed(name, array_of(name, held[name]))
            elif name in self.fill and arrays:
                arrays[name] = _narrowed(
                    name, np.full(arrays[self.fields[0]].shape, self.fill[name])
                )
            else:
                raise UsageError(
                    f"The batch has no {name}, only {', '.join(map(str, batch))}. Add it to the "
                    "pipeline, or to the adapter's renames= or fill=, or leave it out of fields=."
                )
        return arrays

    def for_torch(self, batch: Any) -> dict[str, Any]:
        """Tensors by name, with int64 for whole numbers."""
        from parity.frameworks import pipelines_torch

        return {name: pipelines_torch.tensor_of(array) for name, array in self(batch).items()}

    def for_mindspore(self, batch: Any) -> dict[str, Any]:
        """Tensors by name. Their ``values()`` suit a ``construct`` that takes them in order."""
        from parity.frameworks import pipelines_mindspore

        return {name: pipelines_mindspore.tensor_of(array) for name, array in self(batch).items()}

    def dataset(self, batches: Iterable[Any]) -> Any:
        """A ``mindspore.dataset`` pipeline of these batches, with the fields as its columns."""
        from parity.frameworks import pipelines_mindspore

        def rows() -> Iterator[tuple[Array, ...]]:
            return (tuple(self(batch).values()) for batch in each_batch(batches))

        return pipelines_mindspore.dataset_of(rows, list(self.fields))


def array_of(name: object, values: Any) -> Array:
    if hasattr(values, "asnumpy"):
        from parity.frameworks.mindspore_side import to_numpy

        return to_numpy(values).copy()
    if hasattr(values, "detach"):
        from parity.frameworks import torch_side

        return torch_side.to_numpy(values).copy()
    if isinstance(values, list) and values and hasattr(values[0], "detach"):
        return np.stack([array_of(name, column) for column in values], -1)  # torch's own collating
    try:
        return np.array(values)
    except ValueError:
        raise UsageError(f"The rows of the field {name} differ in length. Pad them.") from None


def _narrowed(name: str, array: Array) -> Array:
    if array.dtype.kind not in "biuf":
        raise UsageError(f"The field {name} holds {array.dtype}, not numbers. Tokenize it first.")
    is_whole = array.dtype.kind in "iu" or name in TEXT_FIELDS[:3]
    narrow = array.astype(np.int32 if is_whole else np.float32 if array.dtype != bool else bool)
    if is_whole and not np.array_equal(narrow, array):
        raise UsageError(f"The field {name} holds numbers that int32 cannot. Check the pipeline.")
    return narrow


def is_dataset(given: Any) -> bool:
    return hasattr(given, "create_dict_iterator")


def each_batch(given: Any, what: str = "The batches") -> Iterator[Any]:
    """One epoch. A MindSpore dataset gives its columns by name, in their order."""
    if not is_dataset(given) and (isinstance(given, str) or not _is_iterable(given)):
        raise UsageError(
            f"{what} must be a DataLoader, a mindspore.dataset pipeline or a list of batches, not "
            f"{given!r:.40}."
        )
    try:
        if is_dataset(given):
            names = given.get_col_names()
            for row in given.create_tuple_iterator(num_epochs=1, output_numpy=True):
                yield dict(zip(names, row, strict=True))
        else:
            yield from given
    except ParityError:
        raise
    except Exception as error:
        raise ModelError(
            f"{what} raised {summarise(error)}\n{origin(error)}Fix that code."
        ) from error


def _is_iterable(given: Any) -> bool:
    return not isinstance(given, Mapping) and (
        isinstance(given, Iterable) or hasattr(given, "__getitem__")
    )


@dataclass(eq=False)
class Batch:
    feed: Feed
    labels: Array | None = None
    """Held back from the models, for a criterion."""


def hold(
    given: Any, adapters: Sequence[Adapter], has_criterion: bool, most: int | None = None
) -> list[Batch]:
    """One set of inputs, or up to ``most`` batches of an epoch."""
    tensors = (np.ndarray, *(adapter.tensor_type for adapter in adapters))
    is_one = isinstance(given, (Mapping, tuple, Feed, *tensors)) or (
        isinstance(given, list) and any(isinstance(member, tensors) for member in given)
    )
    raw = [given] if is_one else list(islice(each_batch(given), most or MOST_BATCHES + 1))
    if not raw or (most is None and len(raw) > MOST_BATCHES):
        found = f"over {MOST_BATCHES:,} batches. Give steps=" if raw else "no batch. Give some"
        raise UsageError(f"The epoch has {found}.")
    if is_dataset(given):
        signature = adapters[0].signature()
        known = {*(signature.parameters if signature else ()), "labels"}
        named = [{n if n in known else ALIASES.get(n, n): a for n, a in b.items()} for b in raw]
        raw = named if named[0].keys() & (known - {"labels"}) else [tuple(b.values()) for b in raw]
    return [_held(batch, adapters, has_criterion) for batch in raw]


def _held(batch: Any, adapters: Sequence[Adapter], has_criterion: bool) -> Batch:
    if not has_criterion:
        return Batch(Feed.of(batch, adapters))
    if isinstance(batch, Mapping):
        for name in (name for name in batch if ALIASES.get(name, name) == "labels"):
            inputs = {key: values for key, values in batch.items() if key != name}
            return Batch(Feed.of(inputs, adapters), array_of(name, batch[name]))
    elif isinstance(batch, tuple | list) and len(batch) > 1:
        return Batch(Feed.of(batch[:-1], adapters), array_of("labels", batch[-1]))
    raise UsageError(
        "A criterion needs labels: a field named labels, or the last member of a tuple. For a loss "
        "of the result alone, give loss=."
    )
