"""What a converted checkpoint keeps inside itself for the way back."""

from __future__ import annotations

import base64
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from parity.conversion.tensors import DTYPES, Tensor, Tensors, carrier
from parity.errors import CheckpointError, UsageError, summarise
from parity.migration.mapping import DIFFERS, WeightMapping
from parity.records import Shape, pattern_of

KEY = "parity"
"""Its name in a safetensors file's metadata."""
VERSION = 1

_SPARE_BYTES = 12_000_000


@dataclass(frozen=True)
class Origin:
    mapping: WeightMapping
    config: dict[str, Any] | None
    dtype: str
    """That of most of the original's weights."""
    keys: dict[str, str]
    """Each reference weight that was converted, and what the original calls it."""
    left_out: list[str]
    spares: dict[str, Tensor] = field(default_factory=dict)
    """Those left out that are small enough to be kept here."""

    def __str__(self) -> str:
        mapping = self.mapping
        tables = {"weights": mapping.rules, "saved_as": mapping.saved_as}
        plain = {key: {k: v.to_plain() for k, v in rules.items()} for key, rules in tables.items()}
        kept = {
            **plain,
            "unused": mapping.unused,
            "notes": mapping.notes,
            "guess": mapping.is_guess,
        }
        spares = {key: _packed(tensor) for key, tensor in self.spares.items()}
        return json.dumps({"version": VERSION, **vars(self), "mapping": kept, "spares": spares})

    @classmethod
    def parse(cls, text: str, path: Path) -> Origin:
        try:
            fields = json.loads(text)
            if (version := fields.pop("version")) != VERSION:
                raise CheckpointError(
                    f"{path} was converted with format version {version!r}, and this parity reads "
                    f"version {VERSION}. Upgrade parity."
                )
            kept = fields.pop("mapping")
            rules, saved_as = (WeightMapping.of(kept[key]).rules for key in ("weights", "saved_as"))
            notes = tuple(kept["notes"])
            is_guess = kept.get("guess", any(note.startswith(DIFFERS) for note in notes))
            mapping = WeightMapping(rules, tuple(kept["unused"]), saved_as, notes, is_guess)
            spares = {key: _unpacked(*packed) for key, packed in fields.pop("spares").items()}
            return cls(mapping, **fields, spares=spares)
        except (ValueError, KeyError, TypeError, AttributeError, UsageError) as error:
            raise CheckpointError(
                f"{path} is corrupt: the mapping and config inside it cannot be read: "
                f"{summarise(error)}\nCopy it again."
            ) from None


def spares_among(left_out: Tensors) -> dict[str, Tensor]:
    """As many whole modules as fit, such as a task head or the counters of batch norms."""
    modules: dict[str, dict[str, Tensor]] = {}
    for key, tensor in left_out.items():
        if tensor.dtype in DTYPES:
            modules.setdefault(pattern_of(key.rpartition(".")[0]), {})[key] = tensor
    sizes = {name: sum(t.nbytes for t in tensors.values()) for name, tensors in modules.items()}
    spares, room = {}, _SPARE_BYTES
    for name in sorted(sizes, key=sizes.__getitem__):
        if (room := room - sizes[name]) >= 0:
            spares.update(modules[name])
    return spares


def _packed(tensor: Tensor) -> tuple[str, Shape, str]:
    return tensor.dtype, tensor.shape, base64.b64encode(tensor.read().tobytes()).decode()


def _unpacked(dtype: str, shape: list[int], text: str) -> Tensor:
    array = np.frombuffer(base64.b64decode(text, validate=True), carrier(dtype)).reshape(shape)
    return Tensor(dtype, array.shape, array.view)
