"""What is known of the two models when a checkpoint is converted. Only the mapping is needed."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from parity.conversion.names import find_keys, numbers_named
from parity.conversion.tensors import Inventory, Tensor, Tensors, same_bits
from parity.errors import CheckpointError
from parity.migration.mapping import WeightMapping
from parity.migration.sources import Source, Term
from parity.migration.templates import template
from parity.wording import some

_HEADS = re.compile(r"head|groups?(_num)?$")


@dataclass(frozen=True)
class Loaded:
    """A checkpoint's tensors under the reference's names."""

    tensors: dict[str, Tensor]
    keys: dict[str, tuple[str, ...]]
    """The keys that each is made from."""
    reshaped: bool = False
    """Some are not stored as they are."""

    @classmethod
    def renaming(cls, stored: Tensors, keys: Mapping[str, str]) -> Loaded:
        return cls({n: stored[key] for n, key in keys.items()}, {n: (k,) for n, k in keys.items()})


@dataclass(frozen=True)
class Reference:
    """A torch module, which may have been built without values."""

    name: str
    weights: Inventory

    def load(self, stored: Tensors) -> Loaded:
        """A tied weight, stored under any of its names, comes under all of them."""
        loaded = self._rename(stored)
        tensors, keys, aliases = loaded.tensors, loaded.keys, self.weights.aliases
        for alias, first in aliases.items():
            if alias in tensors and first not in tensors:
                tensors[first], keys[first] = tensors[alias], keys[alias]
            elif alias in tensors and not same_bits(tensors[alias], tensors[first]):
                raise CheckpointError(
                    f"The config ties {alias} to {first}, but the checkpoint holds different "
                    "values for them. Untie them in the config (tie_word_embeddings)."
                )
            elif alias in tensors:
                keys[first] += keys[alias]
        for alias, first in aliases.items():
            if first in tensors:
                tensors[alias], keys[alias] = tensors[first], keys[first]
        return loaded

    def _rename(self, stored: Tensors) -> Loaded:
        return Loaded.renaming(stored, find_keys(stored, self.weights.under_all_names()))

    def require_shapes(self, tensors: Tensors, checkpoint: str) -> None:
        own = self.weights.under_all_names()
        if wrong := [n for n, t in tensors.items() if n in own and t.shape != own[n].shape]:
            raise CheckpointError(
                f"{checkpoint} does not fit its config: {wrong[0]} has the shape "
                f"{tensors[wrong[0]].shape}, and in {self.name} it has {own[wrong[0]].shape}. "
                f"{f'So it is with {some(wrong[1:], 3)}. ' * (len(wrong) > 1)}Give the right "
                "config with --config."
            )


@dataclass(frozen=True)
class Models:
    mapping: WeightMapping
    config: dict[str, Any] | None = None
    """The fields of the reference's config.json."""
    reference: Reference | None = None
    port: Inventory | None = None
    notes: tuple[str, ...] = field(default=())

    @property
    def patterns(self) -> list[str]:
        """The reference weights that the rules read."""
        return list(dict.fromkeys(n for rule in self.mapping.rules.values() for n in rule.names))

    def with_port(self, port: Inventory) -> Models:
        """The port itself says what MindSpore calls its parameters."""
        names = {path: port.saved_as.get(path, path) for path in port.tensors}
        paths = {saved: path for path, saved in names.items()}
        for path, saved in names.items():
            if paths[saved] != path:
                raise CheckpointError(
                    f"The port's {path} and {paths[saved]} are both named {saved!r}, so MindSpore "
                    "cannot tell them apart in a checkpoint. Give one of them another name=."
                )
        mapping = self.mapping
        if mapping.checkpoint_names(names) != names:
            saved_as = {path: Source((Term(n),)) for path, n in names.items() if n != path}
            mapping = replace(mapping, saved_as=saved_as)
        return replace(self, mapping=mapping, port=port)

    def with_likely_reference(self) -> Models:
        """With the transformers class for the config that the rules were made for, if any is."""
        if self.reference or not self.config or not self.config.get("model_type"):
            return self
        from parity.frameworks import transformers_weights

        best, most = None, 0
        for candidate in transformers_weights.candidates(self.config):
            names = candidate.weights.under_all_names()
            read = {n for rule in self.mapping.for_reference(names).values() for n in rule.names}
            fits = all(p in read or any(map(template(p).match, read)) for p in self.patterns)
            if fits and read <= names.keys() and len(read) > most:
                best, most = candidate, len(read)
        return replace(self, reference=best)

    def remarks(self) -> list[str]:
        """The notes, and a warning if the rules count other heads than the config has."""
        notes = [*self.notes, *self.mapping.notes]
        heads = numbers_named(self.config, _HEADS)
        heads |= {a + b for a in heads for b in heads}  # queries and keys that turn together
        rules = [name for name, rule in self.mapping.rules.items() if _counts(rule) - heads]
        if heads and rules:
            notes.append(
                f"The rules for {some(rules, 3)} count heads or groups that the config does not. "
                "A mapping that was found for other heads puts rows in the wrong order."
            )
        return notes


def _counts(rule: Source) -> set[int]:
    terms = [part for part in rule.parts if isinstance(part, Term)]
    steps = [rule, *rule.steps, *(step for term in terms for step in term.steps)]
    counts = [getattr(step, name, 1) for step in steps for name in ("heads", "groups")]
    return {count for count in counts if isinstance(count, int) and count > 1}
