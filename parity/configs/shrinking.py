"""Shrink a config to one that builds in a moment and still shows the same faults.

Fields are known by their names and values, never by the model: sizes that were equal stay equal,
also between nested configs, and sizes that differed are kept apart.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from os import PathLike
from typing import Any

from parity.configs import depths, positions, widths
from parity.configs.names import meaning
from parity.configs.reading import (
    Fields,
    config_of,
    fields_of,
    is_config,
    parts_of,
    read_config,
    require_whole_heads,
)
from parity.errors import ConfigError, summarise

_VOCABULARY = 499
_TOKEN = re.compile(r"token_(id|index|ids)$|^(pad|bos|eos|unk|mask)_index$")
_TOKEN_LISTS = ("suppress_tokens", "begin_suppress_tokens", "forced_decoder_ids", "bad_words_ids")
_EXPERTS, _CHOSEN, _EXPERT_GROUPS = 10, 2, 2


def shrink(config_or_source: Any, *, keep_heads: bool = False) -> Any:
    """A small config with the character of a transformers config, file, folder or hub name.

    It keeps the grouping of heads, a window shorter than the smoke input, rotary scaling that acts
    on that input, and the pattern of layers. The original is left as it is.

    Args:
        keep_heads: Keep the exact numbers of heads, key groups and experts, so that a weight
            mapping found on the small model holds for the full one.
    """
    config = config_or_source
    if isinstance(config, str | PathLike):
        config = read_config(config)
    if not is_config(config):
        raise ConfigError(
            "shrink takes a transformers config, a config.json, a folder or a hub name, not "
            f"{config!r:.60}."
        )
    require_whole_heads(config, f"The {type(config).__name__}")
    refusals = []
    # A class may tie its depth, lengths or vocabulary to other fields. Those cost little to keep.
    for spared in (None, depths.shorten, positions.shorten, _shrink_vocabularies):
        try:
            return _shrunk(config, keep_heads, spared)
        except ConfigError as error:
            refusals.append(error)
    raise ConfigError(
        f"This {type(config).__name__} cannot be shrunk, since its class ties sizes together: "
        f"{summarise(refusals[0].__cause__ or refusals[0])}\nWrite a small config by hand."
    ) from refusals[0]


def _shrunk(config: Any, keep_heads: bool, spared: Any) -> Any:
    fields = fields_of(config)
    levels = list(_levels(config, fields))
    widths.narrow(levels, keep_heads)
    if spared is not _shrink_vocabularies:
        _shrink_vocabularies(levels)
    for level in levels:
        for step in (depths.shorten, positions.shorten):
            if step is not spared:
                step(level)
        if not keep_heads:
            _fewer_experts(level)
        level.pop("quantization_config", None)  # seeded weights are plain floats
        for name in ("dtype", "torch_dtype"):
            if level.get(name):
                level[name] = "float32"
    small = config_of(fields, "The shrunk config", type(config))
    if attention := getattr(config, "_attn_implementation", None):
        small._attn_implementation = attention
    return small


def _levels(config: Any, fields: Fields) -> Iterator[Fields]:
    yield fields
    for name, part in parts_of(config).items():
        if isinstance(fields.get(name), dict):
            yield from _levels(part, fields[name])
    for name, value in fields.items():
        if name.endswith("_config") and name not in parts_of(config) and isinstance(value, dict):
            yield value


def _shrink_vocabularies(levels: list[Fields]) -> None:
    sizes = [
        (level, name)
        for level in levels
        for name, value in level.items()
        if "vocab_size" in meaning(name) and type(value) is int and value > _VOCABULARY
    ]
    if not sizes:
        return
    ranked = sorted({level[name] for level, name in sizes})
    for level, name in sizes:
        level[name] = min(level[name], _VOCABULARY + 2 * ranked.index(level[name]))
    moved: dict[int, int] = {}

    def move(token: Any) -> Any:
        if isinstance(token, list):
            return [move(member) for member in token]
        if type(token) is not int or token < _VOCABULARY - 100:
            return token
        return moved.setdefault(token, _VOCABULARY - 1 - len(moved) % 100)

    for level in levels:
        for name in sorted(level, key=lambda name: name in _TOKEN_LISTS):
            if _TOKEN.search(name) or name in _TOKEN_LISTS:
                level[name] = move(level[name])


def _fewer_experts(level: Fields) -> None:
    counts = {name: value for name, value in level.items() if type(value) is int}
    if not any(meaning(n) == "num_local_experts" and v > 1 for n, v in counts.items()):
        return
    most = {
        "num_local_experts": _EXPERTS,
        "num_experts_per_tok": _CHOSEN,
        "top_k_experts": _CHOSEN,
        "n_group": _EXPERT_GROUPS,
        "topk_group": _EXPERT_GROUPS - (counts.get("topk_group", 0) < counts.get("n_group", 0)),
    }
    for name, count in counts.items():
        level[name] = min(count, most.get(meaning(name), count))
