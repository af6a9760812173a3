"""From the port's checkpoint to the reference's tensors and config."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from parity.conversion.inverting import changed_fills, restored
from parity.conversion.models import Models
from parity.conversion.names import find_keys, holes
from parity.conversion.reading import Checkpoint
from parity.conversion.tensors import Tensor, main_dtype
from parity.errors import CheckpointError
from parity.migration.mapping import WeightMapping
from parity.migration.sources import Source
from parity.wording import some


@dataclass(frozen=True)
class Backward:
    """What a port's checkpoint gives the reference."""

    tensors: dict[str, Tensor]
    """Under the original's keys if those are known, and else under the reference's names."""
    config: dict[str, Any] | None
    left_out: list[str]
    notes: list[str]

    @classmethod
    def of(cls, checkpoint: Checkpoint, models: Models, dtype: str | None) -> Backward:
        origin, mapping = checkpoint.origin, models.mapping
        is_same_model = origin and origin.config == models.config
        if not is_same_model:
            models = models.with_likely_reference()
        keys = port_keys(checkpoint, mapping)
        held = {path: checkpoint.tensors[key] for path, key in keys.items()}
        sources = _sources(checkpoint, models, held)
        tensors = restored(sources, held)
        if reference := models.reference:
            reference.require_shapes(tensors, checkpoint.name)
        elif not is_same_model:
            _require_loadable(tensors, models, checkpoint.name)
        is_undoing = origin and is_same_model and origin.mapping.rules == mapping.rules
        doubts = [] if is_undoing else models.require_right_rules(sources, tensors)
        written = dtype or main_dtype(tensors.values())
        tensors = {name: tensor.to(dtype, name) for name, tensor in tensors.items()}
        if origin and origin.config == models.config and tensors.keys() == origin.keys.keys():
            lacking = [key for key in origin.left_out if key not in origin.spares]
            tensors = {origin.keys[name]: tensor for name, tensor in tensors.items()}
            for key, spare in origin.spares.items():
                tensors.setdefault(key, spare if written == origin.dtype else _cast(spare, written))
        elif reference:
            given = {reference.weights.aliases.get(name, name) for name in tensors}
            lacking = [name for name in reference.weights.tensors if name not in given]
            needed = [name for name in lacking if name in reference.weights.trainable]
            if unruled := [name for name in needed if not mapping.expects_unused(name)]:
                raise CheckpointError(
                    f"No rule gives {some(unruled)}, which {reference.name} uses, so "
                    "from_pretrained would make them up. Add rules, or give the right config with "
                    "--config. If that is meant, list them in the mapping's unused."
                )
        else:
            before = (*origin.keys, *origin.left_out) if origin else ()
            lacking = [name for name in before if name not in tensors]
        config = models.config
        is_unchanged = origin and (origin.dtype, origin.config) == (written, config)
        if config is not None and not is_unchanged:
            config = _with_dtype(config, written)
        fills = changed_fills(sources, held)
        used = {keys[path] for path, source in sources.items() if source.parts}
        left_out = [key for key in checkpoint.tensors if key not in used]
        groups = {
            "Left out, because the reference has no place for them": left_out,
            "The reference has no place for the zeros or ones that were filled in, and they have "
            "changed, so it will not compute what the port does": fills,
            "Not in the folder, because the port does not hold them": lacking,
        }
        notes = [f"{words}: {some(names, 12)}." for words, names in groups.items() if names]
        if config is None:
            notes.append(
                f"The folder has no config.json, because {checkpoint.name} keeps none. "
                "from_pretrained needs one: for a transformers model, give it with --config."
            )
        return cls(tensors, config, left_out, [*models.remarks(), *doubts, *notes])


def port_keys(checkpoint: Checkpoint, mapping: WeightMapping) -> dict[str, str]:
    """The key of each port weight that has a rule. A training wrapper may have added a prefix."""
    patterns = [*mapping.rules, *(source.names[0] for source in mapping.saved_as.values())]
    found = find_keys(checkpoint.tensors, patterns)
    paths = {mapping.path_of(saved): key for saved, key in found.items()}
    return {path: paths[path] for path in mapping.for_port(paths)}


def _sources(checkpoint: Checkpoint, models: Models, held: dict[str, Tensor]) -> dict[str, Source]:
    """The rules to undo. Raises if the checkpoint lacks a weight that is needed."""
    mapping, port, reference = models.mapping, models.port, models.reference
    sources = mapping.for_port(held)
    if port:
        wanted = mapping.for_port(port.saved_as)  # save_checkpoint writes no buffers
        if unruled := [p for p in port.tensors if p in port.trainable and p not in wanted]:
            raise CheckpointError(
                f"The mapping has no rule for the port's {some(unruled)}. Add them, with keep() "
                "for a weight that the reference has no place for."
            )
    elif reference:
        wanted = mapping.for_reference(reference.weights.under_all_names())
    elif checkpoint.origin:
        wanted = mapping.for_reference(checkpoint.origin.keys)
    else:
        patterns = [key for key, rule in mapping.rules.items() if rule.names]
        wanted = {
            path: mapping.rules.get(path) or mapping.for_port([path])[path]
            for path in holes(held, patterns)
        }
    absent = [path for path, source in wanted.items() if source.names and path not in held]
    if absent or not sources:
        raise CheckpointError(
            f"{checkpoint.name} lacks {some(absent) or 'every weight of the mapping'}. It holds "
            f"{some(checkpoint.tensors, 3)}. Check that it is complete, and that the port, the "
            "mapping and the config are this checkpoint's."
        )
    known = reference.weights.under_all_names() if reference else None
    if extra := [p for p, s in sources.items() if known and not known.keys() >= set(s.names)]:
        raise CheckpointError(
            f"{checkpoint.name} does not fit its config, which has no place for {some(extra)}. "
            "Give the right config with --config."
        )
    return sources


def _require_loadable(tensors: dict[str, Tensor], models: Models, checkpoint: str) -> None:
    """No class of the config has the rules' names, which a task model's prefix may explain."""
    if base := models.base_model():
        loaded, needed = base.load(tensors).tensors, base.weights.trainable
        base.require_shapes(loaded, checkpoint)
        if 2 * len(lacking := sorted(needed - loaded.keys())) > len(needed):
            raise CheckpointError(
                f"The config is that of a {base.name}, and the mapping gives none of its "
                f"{some(lacking, 3)}. Give this model's config with --config."
            )


def _cast(spare: Tensor, dtype: str) -> Tensor:
    try:
        narrowed = spare.to(dtype, "")
        narrowed.read()
    except CheckpointError:  # an old mask's value overflows, which is no reason to stop
        return spare
    return narrowed


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """``from_pretrained`` casts the weights to the config's dtype, or else to their own."""

    def changed(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _with_dtype(value, dtype) if name.endswith("config") else value
        return dtype if name in ("dtype", "torch_dtype") and value else value

    return {name: changed(name, value) for name, value in config.items()}
