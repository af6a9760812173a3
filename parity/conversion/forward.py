"""From the reference's checkpoint to the port's tensors."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from parity.conversion.applying import made
from parity.conversion.models import Loaded, Models
from parity.conversion.names import find_keys, has_every_layer, holes, is_old_buffer
from parity.conversion.origin import Origin, spares_among
from parity.conversion.reading import Checkpoint
from parity.conversion.sizes import plainly_fit
from parity.conversion.tensors import FLOATS, Tensor, Tensors, main_dtype
from parity.errors import CheckpointError
from parity.migration.sources import KEEP, Source
from parity.migration.spellings import hooked
from parity.migration.templates import template
from parity.wording import some


class ComputedWeightError(CheckpointError):
    """The port holds the result of a parametrization, such as weight norm."""


@dataclass(frozen=True)
class Forward:
    """What a checkpoint gives the port. No value has been read yet."""

    checkpoint: Checkpoint
    models: Models
    tensors: dict[str, Tensor]
    """By their paths in the port."""
    absent: list[str]
    """The reference weights that the rules read and the checkpoint lacks."""
    unruled: list[str]
    """The port's trainable parameters that no rule is for."""
    kept: list[str]
    """The port's other weights that get no value."""
    unplaced: list[str]
    """The keys of the reference's weights that the mapping neither reads nor calls unused."""
    origin: Origin
    sources: dict[str, Source]
    read: Tensors
    """The reference's weights that the rules read."""

    @classmethod
    def of(cls, checkpoint: Checkpoint, models: Models) -> Forward:
        models, loaded, absent = _load(checkpoint, models)
        mapping, port, reference = models.mapping, models.port, models.reference
        names = reference.weights.under_all_names() if reference else loaded.tensors
        sources = mapping.for_port(port.tensors) if port else mapping.for_reference(names)
        needed = dict.fromkeys(name for source in sources.values() for name in source.names)
        absent = list(dict.fromkeys([*absent, *(n for n in needed if n not in loaded.tensors)]))
        read = {name: loaded.tensors[name] for name in needed if name in loaded.tensors}
        if reference:
            reference.require_shapes(read, checkpoint.name)
        dtype = main_dtype(read.values())
        tensors = {
            path: made(source, read, dtype)
            for path, source in sources.items()
            if source != KEEP and all(name in read for name in source.names)
        }
        unruled = (
            [p for p in port.tensors if p not in sources and p in port.trainable] if port else []
        )
        unset = [p for p in (port.saved_as if port else sources) if sources.get(p, KEEP) == KEEP]
        used = {key for name in read for key in loaded.keys[name]}
        if reference:
            unplaced = [
                key
                for name, keys in loaded.keys.items()
                if name in reference.weights.tensors and not mapping.expects_unused(name)
                if name in reference.weights.trainable or _is_statistic(name, loaded.tensors[name])
                for key in keys
                if key not in used
            ]
        else:
            unplaced = _unexplained(checkpoint.tensors, models, used)
        left_out = {key: t for key, t in checkpoint.tensors.items() if key not in used}
        origin = Origin(
            mapping,
            models.config,
            dtype,
            {name: name if loaded.reshaped else loaded.keys[name][0] for name in read},
            list(left_out),
            spares_among(left_out),
        )
        kept = [path for path in unset if path not in unruled]
        return cls(
            checkpoint, models, tensors, absent, unruled, kept, unplaced, origin, sources, read
        )

    def require_complete(self) -> None:
        name, port = self.checkpoint.name, self.models.port
        stored = set(map(hooked, self.checkpoint.tensors))
        made_of = {key.rpartition("_")[0] for key in stored if key.endswith(("_g", "_orig"))}
        if computed := list(find_keys(made_of, self.absent)):
            raise ComputedWeightError(
                f"The port holds {some(computed)}, which torch computes from other weights of "
                f"{name}, and a conversion only moves numbers. Load the port with "
                "parity.load_weights and save it with mindspore.save_checkpoint, or remove the "
                "parametrization from the reference and save that again."
            )
        if self.absent or not self.origin.keys:
            left_out = self.origin.left_out
            others = f" No rule reads its {some(left_out, 3)}." if left_out else ""
            unsure = " If the model has no such weight, give --port, so that parity can tell."
            raise CheckpointError(
                f"{name} lacks {some(self.absent) or 'every weight'}, which the mapping reads."
                f"{others} Check that the checkpoint is complete and is this model's. "
                f"{self._how_to_keep()}{'' if self.models.reference else unsure}"
            )
        if self.unruled:
            raise CheckpointError(
                f"The mapping has no rule for the port's {some(self.unruled)}. Add them, with "
                "keep() for a weight that is to get no value."
            )
        own = port.tensors if port else {}
        if wrong := [p for p, t in self.tensors.items() if p in own and t.shape != own[p].shape]:
            raise CheckpointError(
                f"The mapping does not fit the port: {wrong[0]} has the shape "
                f"{own[wrong[0]].shape}, and its rule gives {self.tensors[wrong[0]].shape}. "
                f"{f'So it is with {some(wrong[1:], 3)}. ' * (len(wrong) > 1)}Correct the rules, "
                "or give the right config with --config."
            )
        self.require_active_rules()
        if self.unplaced:
            reference = self.models.reference
            user = f"{reference.name} uses" if reference else "the model may use"
            raise CheckpointError(
                f"No rule reads {some(self.unplaced)} of {name}, which {user}. Add rules, or give "
                "--port without --mapping to have them found. If the port is right without those "
                "weights, list them in the mapping's unused."
            )

    def require_active_rules(self) -> None:
        port = self.models.port
        paths = [*self.sources, *(port.aliases if port else ())]
        for key, rule in self.models.mapping.rules.items():
            if rule.names and all(template(key).match(path) is None for path in paths):
                cause = (
                    "the port has no weight of that name"
                    if port
                    else f"no layer is found for {', '.join(rule.names)}"
                )
                raise CheckpointError(
                    f"The rule for {key} gives no tensor: {cause}. Correct it, with the layer's "
                    "variable on both sides, or remove it."
                )

    def _how_to_keep(self) -> str:
        absent = set(self.absent)
        paths = some(p for p, source in self.sources.items() if absent & set(source.names))
        aim = f"To leave the port's {paths or 'weights'} at their initial values, "
        if not self.models.is_found:
            return f'{aim}make their rules "keep()".'
        return (
            f"{aim}repeat this with --save-mapping rules.toml, which is written in spite of this "
            'error, make their rules "keep()" there, and convert with --mapping rules.toml.'
        )

    def notes(self) -> list[str]:
        port = self.models.port
        groups = {
            "Left out, because the port has no place for them": [
                key for key in self.origin.left_out if key not in self.unplaced
            ],
            "Not in the checkpoint, so the port keeps its initial values": self.kept,
            "Buffers of the port, which load_param_into_net does not load": [
                path for path in self.tensors if port and path not in port.saved_as
            ],
        }
        sentences = [f"{words}: {some(names, 12)}." for words, names in groups.items() if names]
        return [*self.models.remarks(), *sentences]


def _is_statistic(name: str, buffer: Tensor) -> bool:
    return buffer.dtype in FLOATS and not is_old_buffer(name, buffer)


def _unexplained(stored: Tensors, models: Models, used: Collection[str]) -> list[str]:
    """The keys that no rule reads and that may matter, as far as their names tell.

    If the rules read a model that lies under a prefix, what lies beside it is a task head.
    """
    mapping = models.mapping
    keys = find_keys(stored, [*models.patterns, *mapping.unused])
    known = {*used, *(key for name, key in keys.items() if mapping.expects_unused(name))}
    prefixes = {
        ".".join(key.split(".")[: -name.count(".") - 1])
        for name, key in keys.items()
        if key in used
    }
    inside = f"{prefixes.pop()}." if len(prefixes) == 1 and "" not in prefixes else ""
    return [
        key
        for key, tensor in stored.items()
        if key.startswith(inside) and key not in known
        if not mapping.expects_unused(key) and not is_old_buffer(key, tensor)
    ]


def _load(checkpoint: Checkpoint, models: Models) -> tuple[Models, Loaded, list[str]]:
    """Importing transformers takes seconds, so it is asked only if there is a doubt."""
    stored, patterns = checkpoint.tensors, models.patterns
    if not models.reference:
        keys = find_keys(stored, patterns)
        absent = holes(keys, patterns)
        loaded = Loaded.renaming(stored, keys)
        is_plain = (
            not absent
            and has_every_layer(keys, patterns, models.config)
            and not _unexplained(stored, models, set(keys.values()))
            and plainly_fit(loaded.tensors, models.config or {})
        )
        if not is_plain:
            models = models.with_likely_reference()
        if not models.reference:
            if not is_plain and (base := models.base_model()):
                base.require_shapes(base.load(stored).tensors, checkpoint.name)
            return models, loaded, absent
    assert models.reference
    return models, models.reference.load(stored, patterns), []
