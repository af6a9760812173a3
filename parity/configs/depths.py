"""Shrinking: the number of layers."""

from __future__ import annotations

import re
from typing import Any

from parity.configs.names import meaning
from parity.configs.reading import Fields

_DEPTH = 2
_COUNT = re.compile(
    r"(^|_)(num_hidden_layers|num_layers|n_layers)$|^(num_)?(en|de)coder_layers$|_encoder_layers$"
)
_PERIOD = re.compile(
    r"layers?_(period|interval|freq|step|offset)|sparse_step|_every_n|window_pattern|first_k_dense"
    r"|attention_interval|num_dense_layers|layer_start_index|layer_index_(start|end)"
)
_INDEX = re.compile(r"(layers?|_indexes|_indices|_idxs?|layer_ids?|layer_index)$")


def shorten(level: Fields) -> None:
    """Keep the fewest first layers among which every kind of layer occurs."""
    if isinstance(level.get("depths"), list):
        level["depths"] = [min(n, _DEPTH) if type(n) is int else n for n in level["depths"]]
    counts = {n: v for n, v in level.items() if type(v) is int and _COUNT.search(meaning(n))}
    for depth in {count for count in counts.values() if count > _DEPTH}:
        lists = [n for n, v in level.items() if isinstance(v, list) and len(v) == depth]
        lists = [name for name in lists if "token" not in name]
        _start_windows_early(level, depth)
        if "out_indices" in level and level["out_indices"] == [depth]:
            level.update(out_indices=None, out_features=None)  # the default: the last layer
        needs = [_needed(name, value, depth) for name, value in level.items() if name not in counts]
        # Encoder and decoder stay unequal in depth if they were.
        floor = _DEPTH + (depth > min(counts.values()) > 1)
        kept = min(depth, max(floor, *needs))
        level.update({name: kept for name, count in counts.items() if count == depth})
        level.update({name: level[name][:kept] for name in lists})
        if level.get("max_window_layers"):
            level["max_window_layers"] = min(level["max_window_layers"], kept)
        level.pop("stage_names", None)


def _start_windows_early(level: Fields, depth: int) -> None:
    """Qwen's first ``max_window_layers`` layers have no window. One such layer is enough."""
    first, kinds = level.get("max_window_layers"), level.get("layer_types")
    if type(first) is int and 1 < first < depth:
        if not kinds:
            level["max_window_layers"] = 1
        elif len(set(kinds[:first])) == 1:
            level["max_window_layers"] = 1
            level["layer_types"] = kinds[first - 1 :] + kinds[-1:] * (first - 1)


def _needed(name: str, value: Any, depth: int) -> int:
    """How many layers it takes for this field to show all that it does."""
    if isinstance(value, list) and len(value) == depth and value != list(range(depth)):
        return 1 + max(value.index(member) for member in value)
    if isinstance(value, list) and name.endswith("_types"):  # a cycle of kinds of layer
        return len(value)
    if type(value) is int and _PERIOD.search(name):
        return value + 1 if value < depth else 0
    if name == "num_kv_shared_layers" or name == "per_layer_config":
        return depth if value else 0
    if _INDEX.search(name) and not re.search(r"token|^(num|n|max)_|ignore", name):
        if isinstance(value, list) and value != list(range(depth)):
            return max((abs(n) + 1 for n in value if type(n) is int), default=0)
        if type(value) is int and not name.endswith("layers"):
            return abs(value) + (value >= 0)
    return 0
