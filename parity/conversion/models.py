"""What is known of the two models when a checkpoint is converted. Only the mapping is needed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from parity.conversion.heads import Heads
from parity.conversion.names import find_keys
from parity.conversion.tensors import Inventory, Tensor, Tensors, same_bits
from parity.errors import CheckpointError, ParityError
from parity.migration.mapping import WeightMapping
from parity.migration.sources import Source, Term
from parity.migration.templates import template
from parity.wording import some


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

    def load(self, stored: Tensors, read: Collection[str] = ()) -> Loaded:
        """A tied weight, stored under any of its names, comes under all of them.

        Stored values that differ stay apart if the names of both are ``read``.
        """
        loaded = self._rename(stored)
        tensors, keys, aliases = loaded.tensors, loaded.keys, dict(self.weights.aliases)
        for alias, first in self.weights.aliases.items():
            if alias in tensors and first not in tensors:
                tensors[first], keys[first] = tensors[alias], keys[alias]
            elif alias in tensors and not same_bits(tensors[alias], tensors[first]):
                if alias not in read or first not in read:
                    raise CheckpointError(
                        f"The config ties {alias} to {first}, but the checkpoint holds different "
                        "values for them. Untie them in the config (tie_word_embeddings)."
                    )
                del aliases[alias]
            elif alias in tensors:
                keys[first] += keys[alias]
        for alias, first in aliases.items():
            if first in tensors:
                tensors[alias], keys[alias] = tensors[first], keys[first]
        return loaded

    def held_apart(self, stored: Tensors) -> list[str]:
        """The tied weights for which the checkpoint has values of their own."""
        tensors = self._rename(stored).tensors if self.weights.aliases else {}
        return [
            alias
            for alias, first in self.weights.aliases.items()
            if {alias, first} <= tensors.keys() and not same_bits(tensors[alias], tensors[first])
        ]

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
    trial: Callable[[], bool] | None = None
    """Runs the port with a mapping that was given. It raises if the mapping is wrong, and gives
    False if running cannot tell."""
    is_found: bool = False
    """The mapping was found for this very config."""
    find_untied: Callable[[list[str]], WeightMapping] | None = None
    """Finds the mapping again, for a reference in which these weights are not tied."""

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

    def for_checkpoint(self, stored: Tensors) -> Models:
        """``from_pretrained`` unties what a checkpoint holds apart, whatever the config says."""
        if not (self.find_untied and self.reference and self.port):
            return self
        if apart := self.reference.held_apart(stored):
            with suppress(ParityError):  # the port ties them too, which loading will report
                if not (untied := self.find_untied(apart)).is_guess:
                    return replace(self, mapping=untied).with_port(self.port)
        return self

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

    def base_model(self) -> Reference | None:
        """transformers' own for the config, for when no class has the names that the rules read."""
        if not self.config or not self.config.get("model_type"):
            return None
        from parity.frameworks import transformers_weights

        return next(transformers_weights.candidates(self.config), None)

    def require_no_guess(self) -> None:
        """Raise if parity's own search gave rules that running the port does not bear out."""
        mapping = self.mapping
        anyway = (
            "To go on as it is, give --save-mapping rules.toml to parity convert, check that file, "
            "and give it with --mapping."
        )
        if self.is_found and mapping.is_guess:
            raise CheckpointError(f"{guess_of(mapping)} {anyway}")
        if self.is_found and mapping.dropped:
            raise CheckpointError(
                f"The port has no place for {some(mapping.dropped)}, which the reference's forward "
                "pass uses, and which are no task head. Add them to the port; parity check shows "
                "where. If it is right without them, name them in excuse=parity.Excuses(weights="
                f"[...]) in its declaration. {anyway}"
            )

    def require_right_rules(self, sources: Mapping[str, Source], tensors: Tensors) -> list[str]:
        """Raise if the rules put rows in the wrong order. Returns notes on what stays in doubt.

        ``tensors`` are the reference's, whose shapes must suit the rules.
        """
        if self.is_found or (self.trial and self.trial()):
            return []
        heads = Heads.of(self.config)
        if misfits := heads.misfits(sources, {name: t.shape for name, t in tensors.items()}):
            first, words = next(iter(misfits.items()))
            counts = " and ".join(map(str, sorted(heads.counts, reverse=True)))
            remedy = (
                "If the rules are meant, mend the port, so that running it can confirm them."
                if self.trial
                else "If the rules are meant, give --port, so that running it can confirm them."
            )
            raise CheckpointError(
                f"The mapping was made for other heads, and would put the rows of "
                f"{some(misfits, 3)} in the wrong order: the rule for {first} has {words}, and the "
                f"config counts {counts}. Correct the rules, or give --port without --mapping to "
                f"have them found for this config. {remedy}"
            )
        unconfirmed = (
            "Running the port did not confirm the mapping, and found no better one. parity check "
            "names the port's fault."
        )
        return [unconfirmed] if self.trial else []

    def remarks(self) -> list[str]:
        return [*self.notes, *self.mapping.notes]


def guess_of(mapping: WeightMapping) -> str:
    """What to say of a mapping that is a guess."""
    cause = " ".join(mapping.notes[:1])
    return (
        f"The mapping is a guess, and may put weights in the wrong place. {cause} Mend the fault "
        "that parity check names, and run this again."
    )
