"""The axes of a config. Fields are known by their names and values, never by the model."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from parity.configs import effects
from parity.configs.names import group, meanings
from parity.fuzzing.configs import Form
from parity.fuzzing.space import Axis, Space, distinct

ACTIVATIONS = ("relu", "gelu", "gelu_new", "silu")
EPSILONS = (1e-2, 1e-5, 1e-12)
ROPE_SCALINGS: tuple[dict[str, Any] | None, ...] = (
    None,
    {"rope_type": "linear", "factor": 2.5},
    {"rope_type": "dynamic", "factor": 3.0},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 7,
    },
)

# Over fewer channels, a norm is mostly rounding.
_WIDTHS = (8, 9, 12, 15, 16, 24, 32, 36, 40, 48, 64)
_SIZES = {
    "num_attention_heads": (1, 2, 3, 4, 6, 8),
    "num_key_value_heads": (1, 2, 3, 4, 6, 8),
    "hidden_size": _WIDTHS,
    "head_dim": (4, 5, 6, 8, 12, 16),
    "num_hidden_layers": (1, 2, 3, 4),
    "intermediate_size": (10, 17, 28, 56),
    "vocab_size": (11, 37, 101),
    "type_vocab_size": (1, 2, 3),
    "max_position_embeddings": (9, 16, 33, 70, 260),
    "max_window_layers": (0, 1, 2, 3),
    "num_labels": (1, 2, 3, 7),
    "num_channels": (1, 2, 3, 4),
    "patch_size": (2, 3, 4, 5, 8),
    "image_size": (4, 5, 6, 7, 8, 9, 12, 15, 16, 21),
    "window_size": (2, 3, 4, 5, 7),
    "num_local_experts": (2, 3, 4),
    "num_experts_per_tok": (1, 2, 3),
    "relative_attention_num_buckets": (4, 6, 8, 11, 32),
    "relative_attention_max_distance": (5, 9, 20, 128),
}
_CHOICES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ACTIVATIONS,
    "feed_forward_proj": ("relu", "gelu", "gated-gelu", "gated-silu"),
    "layer_norm_eps": EPSILONS,
    "rope_theta": (100.0, 10000.0, 500000.0),
    "partial_rotary_factor": (0.5, 1.0),
    "rope_scaling": ROPE_SCALINGS,
}
_STAGED = {
    "depths": "stage_depths",
    "num_hidden_layers": "stage_depths",
    "num_attention_heads": "stage_heads",
    "hidden_sizes": "stage_widths",
}
"""What a list with a number for each stage means."""
_WINDOWS = (1, 2, 3, 4, 5, 8, 13, 24)
_SENSES = {
    r"(^|_)(en|de)coder_layers$": "num_hidden_layers",
    r"^(en|de)coder_(attention_)?heads$|^nhead$": "num_attention_heads",
    r"^(en|de)coder_ffn_dim$|^(inner|ffn|moe_intermediate_size)$": "intermediate_size",
    r"^(kv_|key_)?groups$|^key_heads$": "num_key_value_heads",
    r"^(max_len|max_length|block_size|max_target_positions)$": "max_position_embeddings",
    r"_eps(ilon)?$": "layer_norm_eps",
    r"^attention_chunk_size$": "sliding_window",
}
_ROLES = re.compile(
    r"^(is_(encoder_)?decoder|is_causal|add_cross_attention|tie_encoder_decoder|use_bfloat16"
    r"|tf_legacy_loss|training|debug|verbose)$|^(_|output_|return_)|init|drop|jitter|^(lr|seed)$"
)
"""Fields that make it another model, or that are no part of its forward pass."""
_TOKEN = re.compile(r"(token|pad|bos|eos|unk|mask|padding)_(id|idx|index)s?$")
_GREATEST_HEAD = 32


def add_config_axes(space: Space, form: Form) -> None:
    for prefix, level in form.levels().items():
        senses = _senses(level)
        order = {sense: place for place, sense in enumerate(_SIZES)}
        for name in sorted(senses, key=lambda name: order.get(senses[name], len(order))):
            if axis := _axis(prefix + name, level, name, senses[name]):
                space.add(axis)
        _add_rules(space, prefix, level, senses)


def _senses(level: Form) -> dict[str, str]:
    senses = meanings([name for name in level.fields if name in level.settable])
    for name, sense in senses.items():
        is_generation = level.is_transformers and group(name) == "generation"
        if sense not in (*_SIZES, *_CHOICES) and not is_generation:
            senses[name] = next(
                (s for words, s in _SENSES.items() if re.search(words, name)), sense
            )
        value = level.fields[name]
        if isinstance(value, list | tuple) and {*map(type, value)} == {int} and min(value) > 0:
            senses[name] = _STAGED.get(senses[name], senses[name])
    return senses


def _staged(sense: str, declared: list[int]) -> list[list[int]]:
    """The number of stages stays, since many other lists have an entry for each."""
    stages = range(len(declared))
    if sense == "stage_depths":
        return [[1 for _ in stages], [(3, 1, 2)[stage % 3] for stage in stages]]
    if sense == "stage_heads":
        return [[1 for _ in stages], [declared[0] for _ in stages]]
    return [[width // 2 if width % 2 == 0 and width >= 16 else width for width in declared]]


def _axis(path: str, level: Form, name: str, sense: str) -> Axis | None:
    value = level.fields[name]
    if sense == "sliding_window" and (value is None or type(value) is int):
        sizes = sorted({*_WINDOWS, value or 1})
        return Axis(path, value, distinct([value if not value else None, *sizes]), sense, True)
    if sense in _SIZES and type(value) is int and value >= min(_SIZES[sense][0], 1):
        return _size(path, level, value, sense)
    if sense in _STAGED.values():
        return Axis.choice(path, list(value), _staged(sense, value), sense)
    if sense in ("intermediate_size", "head_dim") and value is None:
        return Axis(path, None, [None, *_SIZES[sense]], sense, True)
    if sense in _CHOICES and _suits(level, sense, value):
        return Axis.choice(path, value, _CHOICES[sense], sense)
    if _ROLES.search(name) or (effects.harmless(name) and sense != "max_position_embeddings"):
        return None
    if type(value) is bool:
        return Axis.choice(path, value, [not value], sense)
    if type(value) is float and value > 0:
        return Axis.choice(path, value, [value / 2], sense)
    return None


def _size(path: str, level: Form, value: int, sense: str) -> Axis:
    axis = Axis.size(path, value, _SIZES[sense], sense)
    if sense == "vocab_size":
        tokens = [v for name, v in level.fields.items() if _TOKEN.search(name)]
        flat = [t for given in tokens for t in (given if isinstance(given, list) else [given])]
        last = max((token for token in flat if type(token) is int), default=0)
        return replace(axis, options=[n for n in axis.options if n > last or n == value])
    if sense == "image_size":  # a model with stages may take nothing smaller than its own
        axis = Axis.size(path, value, (*_SIZES[sense], value + 1, value + 2), sense)
        oblong = [[8, 13], [12, 8], [value, value + 5]] * level.is_transformers
        return replace(axis, options=[*axis.options, *oblong])
    return axis


def _suits(level: Form, sense: str, value: Any) -> bool:
    if sense == "rope_scaling":
        return level.is_transformers and "rope_theta" in level.fields
    return isinstance(value, str if isinstance(_CHOICES[sense][0], str) else int | float)


def _add_rules(space: Space, prefix: str, level: Form, senses: dict[str, str]) -> None:
    def named(sense: str) -> list[str]:
        paths = (prefix + name for name in senses if senses[name] == sense)
        return [path for path in paths if path in space.axes]

    def first(sense: str) -> str | None:
        return next(iter(named(sense)), None)

    rotates = any(re.search(r"rope|rotary|^theta$", name) for name in level.fields)
    unit = 4 if "partial_rotary_factor" in senses.values() else 2 if rotates else 1
    width, head = first("hidden_size"), first("head_dim")
    for heads in named("num_attention_heads"):
        space.require(lambda h, g: h % g == 0, heads, first("num_key_value_heads"))
        space.require(lambda w, h: w % h == 0, width, heads)
        if width and not (head and space.axes[head].declared):
            most = max(_GREATEST_HEAD, space.axes[width].declared // space.axes[heads].declared)
            least = 4 if rotates else 2
            space.require(lambda w, h, a=least, b=most: a <= w // h <= b, width, heads)
            space.require(lambda w, h: w // h % unit == 0, width, heads)
    space.require(lambda w, heads: w % heads[0] == 0, width, first("stage_heads"))
    space.require(lambda size: not size or size % unit == 0, head)
    space.require(lambda n, k: k <= n, first("num_local_experts"), first("num_experts_per_tok"))
    space.require(_has_few_patches, first("image_size"), first("patch_size"))
    space.require(
        lambda buckets, distance: distance > buckets // 2,
        first("relative_attention_num_buckets"),
        first("relative_attention_max_distance"),
    )


def _has_few_patches(image: Any, patch: Any) -> bool:
    sides, steps = ([n] if isinstance(n, int) else n for n in (image, patch))
    return bool(max(steps) <= min(sides) and max(sides) <= 16 * min(steps))
