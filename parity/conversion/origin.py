"""What a converted checkpoint keeps inside itself for the way back."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parity.errors import CheckpointError, UsageError
from parity.migration.mapping import WeightMapping

KEY = "parity"
"""Its name in a safetensors file's metadata."""
VERSION = 1


@dataclass(frozen=True)
class Origin:
    mapping: WeightMapping
    config: dict[str, Any] | None
    dtype: str
    """That of most of the original's weights."""
    keys: dict[str, str]
    """Each reference weight that was converted, and what the original calls it."""
    left_out: list[str]

    def __str__(self) -> str:
        mapping = self.mapping
        tables = {"weights": mapping.rules, "saved_as": mapping.saved_as}
        plain = {key: {k: v.to_plain() for k, v in rules.items()} for key, rules in tables.items()}
        kept = {**plain, "unused": mapping.unused, "notes": mapping.notes}
        return json.dumps({"version": VERSION, **vars(self), "mapping": kept})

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
            mapping = WeightMapping(rules, tuple(kept["unused"]), saved_as, tuple(kept["notes"]))
            return cls(mapping, **fields)
        except (ValueError, KeyError, TypeError, AttributeError, UsageError) as error:
            raise CheckpointError(
                f"{path} is corrupt: the mapping and config inside it cannot be read ({error!r}). "
                "Copy it again."
            ) from None
