"""From the reference's checkpoint to the port's tensors."""

from __future__ import annotations

from dataclasses import dataclass

from parity.conversion.applying import made
from parity.conversion.models import Loaded, Models
from parity.conversion.names import find_keys, has_every_layer, holes
from parity.conversion.origin import Origin, spares_among
from parity.conversion.reading import Checkpoint
from parity.conversion.tensors import Tensor, main_dtype
from parity.errors import CheckpointError
from parity.migration.sources import KEEP
from parity.wording import some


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
    """The keys of the reference's parameters that the mapping neither reads nor calls unused."""
    origin: Origin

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
        unplaced = [
            key
            for name, keys in loaded.keys.items()
            if reference and name in reference.weights.trainable
            for key in keys
            if key not in used and not mapping.expects_unused(name)
        ]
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
        return cls(checkpoint, models, tensors, absent, unruled, kept, unplaced, origin)

    def require_complete(self) -> None:
        name, port = self.checkpoint.name, self.models.port
        if self.absent or not self.origin.keys:
            left_out = self.origin.left_out
            others = f" No rule reads its {some(left_out, 3)}." if left_out else ""
            unsure = " If the model has no such weight, give --port, so that parity can tell."
            raise CheckpointError(
                f"{name} lacks {some(self.absent) or 'every weight'}, which the mapping reads."
                f"{others} Check that the checkpoint is complete and is this model's, or give the "
                f"port's weight the rule keep().{'' if self.models.reference else unsure}"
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

    def notes(self) -> list[str]:
        port = self.models.port
        groups = {
            "Left out, though the reference uses them, because no rule reads them": self.unplaced,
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


def _load(checkpoint: Checkpoint, models: Models) -> tuple[Models, Loaded, list[str]]:
    """Importing transformers takes seconds, so it is asked only if the names leave a doubt."""
    stored, patterns = checkpoint.tensors, models.patterns
    if not models.reference:
        keys = find_keys(stored, patterns)
        absent = holes(keys, patterns)
        if absent or not has_every_layer(keys, patterns, models.config):
            models = models.with_likely_reference()
        if not models.reference:
            return models, Loaded.renaming(stored, keys), absent
    assert models.reference
    return models, models.reference.load(stored), []
