"""`load_weights`: find the mapping, and copy the reference's weights into the port."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from parity.capture.inputs import Feed, Inputs
from parity.comparison import require_models
from parity.configs.reading import is_config
from parity.conversion.heads import Heads
from parity.errors import CheckpointError, UsageError, WeightWarning, suggest
from parity.matching.settling import Finding
from parity.memory import collector_paused
from parity.migration.mapping import Rules, WeightMapping
from parity.migration.sources import KEEP, Source
from parity.migration.templates import template
from parity.records import Array, Entry
from parity.wording import sentences, some

if TYPE_CHECKING:
    from parity.frameworks.mindspore_side import MindSporeAdapter
    from parity.frameworks.torch_side import TorchAdapter

_HALF_OVERFLOW = 65520


def load_weights(
    reference: Any, port: Any, inputs: Inputs | None = None, rules: Rules | None = None
) -> WeightMapping:
    """Copy the weights of a torch module into its MindSpore port, and return the mapping.

    Args:
        reference: The torch module, holding its weights.
        port: The MindSpore cell.
        inputs: As for `compare`. Not needed if the rules cover every weight.
        rules: A saved mapping, its path, or a dict of the rules to force. The rest is found.

    Raises:
        ParityError: Some weight cannot be settled. The port is then unchanged.

    Warns:
        WeightWarning: One side has weights that the other lacks, such as a task head.
    """
    transfer = Transfer(reference, port, inputs, rules)
    transfer.load()
    for surprise in transfer.surprises:
        warnings.warn(surprise, WeightWarning, stacklevel=2)
    return transfer.mapping


class Transfer:
    """The mapping between two models. Neither changes before `load`."""

    @collector_paused()
    def __init__(
        self,
        reference: Any,
        port: Any,
        inputs: Inputs | None,
        rules: Rules | None,
        keep_names: bool = False,
    ) -> None:
        from parity.frameworks.mindspore_side import MindSporeAdapter

        require_models(reference, port)
        self._ours = ours = MindSporeAdapter(port)
        given = WeightMapping.of(rules)
        theirs, forced, found = _best_attempt(reference, ours, inputs, given, keep_names)
        self._theirs = theirs
        self._sources = found.sources
        read = {name for source in found.sources.values() for name in source.names}
        unused = [e.name for e in theirs.entries if e.floating and e.name not in read]
        mapping = WeightMapping.summarising(
            {entry.name: source for entry, source in found.sources.items()},
            [entry.name for entry in theirs.entries],
            unused,
            {e.name: name for e in ours.entries if (name := ours.checkpoint_name(e)) != e.name},
            [*found.notes, *found.surprises],
        )
        dropped = tuple(name for name in found.dropped if not given.expects_unused(name))
        self.mapping = replace(mapping, is_guess=found.is_guess, dropped=dropped)
        lacking = [e for e, s in found.sources.items() if e.trainable and not s.names]
        lacking = [entry for entry in lacking if entry not in forced]
        self.missing = [entry.name for entry in lacking if found.sources[entry] == KEEP]
        """The port's trainable weights that get no value, and that no rule keeps."""
        filled = [entry.name for entry in lacking if found.sources[entry] != KEEP]
        news = {
            "The reference has nothing for {}, which keep their initial values.": self.missing,
            "The reference has nothing for {}, which were set to 0 or 1 to have no effect.": filled,
            "The port has no place for {}.": [n for n in unused if not given.expects_unused(n)],
        }
        advice = "If that is intended, excuse them in compare()."
        self.surprises = found.surprises + [f"{text} {advice}" for text in sentences(news)]

    def load(self) -> None:
        theirs = self._theirs
        _require_values(theirs)
        tensors = {entry.name: tensor for entry, tensor in theirs.entries.items()}

        def make(source: Source) -> Array:
            return source.make(lambda name: theirs.to_numpy(tensors[name]))

        sources = {entry: source for entry, source in self._sources.items() if source != KEEP}
        for entry in [entry for entry in sources if entry.dtype == "float16"]:
            values = make(sources[entry])
            if (peak := np.abs(values).max(where=np.isfinite(values), initial=0)) >= _HALF_OVERFLOW:
                raise CheckpointError(
                    f"{entry.name} is float16, and its values reach {peak:.3g}, which would become "
                    "infinite. Nothing was loaded. Give that weight float32 or bfloat16."
                )
        self._ours.load(((e, make(source)) for e, source in sources.items()), theirs.memory())


class _Attempt(NamedTuple):
    theirs: TorchAdapter
    forced: dict[Entry, Source]
    found: Finding


def _best_attempt(
    reference: Any,
    ours: MindSporeAdapter,
    inputs: Inputs | None,
    given: WeightMapping,
    keep_names: bool,
) -> _Attempt:
    """Where torch computes a weight, the port holds either what it is made of or the result."""
    from parity.frameworks.parametrized import folded, foldings
    from parity.frameworks.torch_side import TorchAdapter

    read = {n for source in given.for_port(_by_name(ours.entries)).values() for n in source.names}
    attempts, errors = [], []
    for weights in foldings(reference, (entry.size for entry in ours.entries), read):
        try:
            with folded(weights):
                theirs = TorchAdapter(reference)
                forced = _forced(given, theirs, ours)
                if inputs is None:
                    return _Attempt(theirs, forced, _by_rules(theirs, ours, forced))
                found = _find(theirs, ours, inputs, forced, keep_names)
        except CheckpointError as error:
            errors.append(error)
            continue
        attempts.append(_Attempt(theirs, forced, found))
        if found.agrees:
            return attempts[-1]
    if not attempts:
        raise errors[0]
    return attempts[0]


def _by_rules(theirs: TorchAdapter, ours: MindSporeAdapter, forced: dict[Entry, Source]) -> Finding:
    unruled = [entry for entry in ours.entries if entry not in forced]
    if any(entry.trainable for entry in unruled):
        raise UsageError(
            f"No rule covers {some(entry.name for entry in unruled)}. Give load_weights inputs "
            "that both models take, so that it can find the rest by running them."
        )
    _require_same_heads(theirs, forced)
    return Finding({entry: forced.get(entry, KEEP) for entry in ours.entries})


def _find(
    theirs: TorchAdapter,
    ours: MindSporeAdapter,
    inputs: Inputs,
    forced: dict[Entry, Source],
    keep_names: bool,
) -> Finding:
    """Rules hold even if they are wrong. The user then hears which ones would be right."""
    from parity.matching.finding import find_sources

    _require_values(theirs)
    feed = Feed.of(inputs, (theirs, ours))
    found = find_sources(theirs, ours, feed, forced, keep_names)
    if found.agrees or not forced:
        return found
    with suppress(CheckpointError):
        if (free := find_sources(theirs, ours, feed, {}, keep_names)).agrees:
            wrong = [entry for entry, source in forced.items() if free.sources[entry] != source]
            if wrong:
                surprise = (
                    f"The rules for {some(entry.name for entry in wrong)} are wrong for this port. "
                    f"It agrees with the reference if {wrong[0].name} is {free.sources[wrong[0]]}."
                )
                return replace(found, surprises=[surprise])
    return found


def _require_same_heads(theirs: TorchAdapter, forced: dict[Entry, Source]) -> None:
    """Without inputs, only the config can show that a mapping was made for another model."""
    config = getattr(theirs.model, "config", None)
    heads = Heads.of(config.to_dict() if config is not None and is_config(config) else {})
    sources = {entry.name: source for entry, source in forced.items()}
    for name, words in heads.misfits(sources, {e.name: e.shape for e in theirs.entries}).items():
        raise CheckpointError(
            f"The rule for {name} has {words}, which does not suit the heads in the reference's "
            "config. Find the mapping again for this model. If the rule is meant, give inputs, so "
            "that running the port can confirm it."
        )


def _require_values(reference: TorchAdapter) -> None:
    if reference.device == "meta":
        raise UsageError("The reference is on torch's meta device and holds no weights. Load it.")


def _forced(
    given: WeightMapping, theirs: TorchAdapter, ours: MindSporeAdapter
) -> dict[Entry, Source]:
    """The rules, checked against both models. A tied weight goes by its first name."""
    targets, origins = _by_name(ours.entries), _by_name(theirs.entries)
    for key in given.rules:
        if key not in targets and not any(map(template(key).match, targets)):
            raise UsageError(
                f"The rule for {key} matches no weight of the port.{suggest(key, targets)} A rule "
                "has the port's name on the left."
            )
    shapes = {name: entry.shape for name, entry in origins.items()}
    forced: dict[Entry, Source] = {}
    for target, source in given.for_port(targets).items():
        for name in set(source.names) - origins.keys():
            raise CheckpointError(
                f"The rule for {target} needs {name}, which the reference does not have."
                f"{suggest(name, origins)} Correct the rule."
            )
        entry = targets[target]
        if source != KEEP and (shape := source.shape(shapes)) != entry.shape:
            raise CheckpointError(
                f"{target} has the shape {entry.shape}, and its rule, {source}, gives {shape}. "
                "Correct the rule or the port's sizes."
            )
        source = source.renamed(lambda name: origins[name].name)
        if forced.setdefault(entry, source) != source:
            raise UsageError(
                f"{target} is tied to {entry.name}, and their rules differ. Remove one of them."
            )
    return forced


def _by_name(entries: Collection[Entry]) -> Mapping[str, Entry]:
    return {name: entry for entry in entries for name in (entry.name, *entry.aliases)}
