"""Shrinking: lengths, so that windows and rotary scaling act on the 19 tokens of a smoke run."""

from __future__ import annotations

import re
from typing import Any

from parity.configs.names import meaning, spelling, value_of
from parity.configs.reading import Fields
from parity.configs.rotary import tables_of, type_of

SMOKE_LENGTH = 19

_POSITIONS = 58
_OUTGROWN = 12
"""A context that the smoke input exceeds, for scaling that starts only beyond it."""
_BANDED = 46
"""A context that leaves frequencies in each band of Llama 3's and YaRN's scaling."""
_ORIGINAL = "original_max_position_embeddings"
_LENGTH = re.compile(r"^(max_position_embeddings|max_(source|target)_positions|n_ctx)$")
_WINDOW = re.compile(r"^(sliding_window|attention_chunk_size)$")
_EVEN_WINDOW = re.compile(
    r"^(local_attention|attention_window|window_size|local_radius|(mamba_)?chunk_size)$"
)
_RELATIVE = {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 17}


def shorten(level: Fields) -> None:
    length = value_of(level, "max_position_embeddings")
    length = length if type(length) is int and length > 0 else None
    for name, value in level.items():
        if type(value) is int and _LENGTH.search(meaning(name)):
            level[name] = min(value, _POSITIONS)
    for table in tables_of(level):
        _shorten_scaling(level, table, length)
    for name, value in level.items():
        if _WINDOW.search(meaning(name)):
            idle = type(value) is int and length and value >= length > SMOKE_LENGTH
            level[name] = value_of(level, "max_position_embeddings") if idle else _window(value, 7)
        elif _EVEN_WINDOW.search(name) and "vocab_size" in level:
            level[name] = _window(value, 8)
    if all(type(level.get(name)) is int for name in _RELATIVE):
        level.update({name: min(level[name], most) for name, most in _RELATIVE.items()})


def _window(value: Any, short: int) -> Any:
    if isinstance(value, list):
        return [_window(member, short) for member in value]
    return short if type(value) is int and value > _OUTGROWN else value


def _shorten_scaling(level: Fields, table: Fields, length: int | None) -> None:
    kind, name = type_of(table), spelling(level, "max_position_embeddings")
    if not length or not name:
        return
    if kind == "dynamic":
        level[name] = min(length, _OUTGROWN)
    elif original := level.get(_ORIGINAL) or table.get(_ORIGINAL):
        short = min(original, _OUTGROWN if "long_factor" in table else _BANDED)
        level[name] = max(length * short // original, min(length, SMOKE_LENGTH + 1))
        for holder in (level, table):
            if holder.get(_ORIGINAL):
                holder[_ORIGINAL] = short
    if "long_factor" in table:
        size = value_of(level, "head_dim") or (
            value_of(level, "hidden_size") // value_of(level, "num_attention_heads")
        )
        share = table.get("partial_rotary_factor") or level.get("partial_rotary_factor") or 1
        count = int(size * share) // 2
        for key in ("long_factor", "short_factor"):
            table[key] = [table[key][i * len(table[key]) // count] for i in range(count)]
