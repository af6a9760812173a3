"""Shrinking: heads, head sizes and widths."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from parity.configs.names import meaning, spelling, value_of
from parity.configs.reading import Fields
from parity.configs.rotary import tables_of

_HEADS = 4
_HEAD_SIZES = (16, 24, 32, 20, 40, 48, 64)
_MANY_HEADS = 32
_PLAIN_WIDTH = 64
_EXPERT_WIDTH = 56
_NARROW = 32
"""A width up to this one is left as it is."""

_HEAD_COUNT = re.compile(r"(^|_)(heads|n_head)$")
_HEAD_SIZE = re.compile(r"head_(dim|size)$|d_head$|^(rotary_dim|query_pre_attn_scalar)$")
_WIDTH = re.compile(
    r"(hidden|intermediate|embed|embedding|ffn|proj|projection|output|inner|model)_(size|dim)"
    r"|(_|^)(dim|dims|d_model|d_embed|width|lora_rank|linear_units|dim_feedforward)$"
    r"|feedforward_dim|hidden_dimension|_fc_size$|^(true|intra)_.*size$"
)
_NOT_WIDTH = re.compile(r"input_dim$|feature_dim$|image_|patch_|action|state_dim|_max_|^max_")


@dataclass
class _Plan:
    """How one config's main attention shrinks. Its other sizes follow."""

    hidden: tuple[int, int]
    heads: tuple[int, int]
    groups: tuple[int, int]
    head_size: tuple[int, int]


def narrow(levels: list[Fields], keep_heads: bool) -> None:
    """Shrink the widths of a config and of those nested in it, which feed one another."""
    known: dict[int, int] = {}
    plans = [_plan(level, keep_heads, known) for level in levels]
    fallback = min((Fraction(new, old) for old, new in known.items()), default=Fraction(1))
    for level, plan in zip(levels, plans, strict=True):
        if _is_staged(level):
            _narrow_stages(level, alone=len(levels) == 1)
            continue
        ratio = Fraction(*reversed(plan.hidden)) if plan else fallback
        before = dict(level)
        inner = {0: plan.hidden[1] if plan else 0}  # the experts' widths, which feed nothing else
        for name, value in before.items():
            if is_width(name):
                own = _expert_ratio(before, ratio) if "intermediate" in meaning(name) else ratio
                apart = own != ratio
                level[name] = _width(value, None if apart else plan, own, inner if apart else known)
        if plan:
            _apply(plan, level, before, keep_heads)


def _plan(level: Fields, keep_heads: bool, known: dict[int, int]) -> _Plan | None:
    hidden = value_of(level, "hidden_size")
    if type(hidden) is not int or hidden < 1 or _is_staged(level):
        return None
    counts = [value_of(level, "num_attention_heads")]
    counts += [level.get(f"{side}_attention_heads") for side in ("encoder", "decoder")]
    heads = next((count for count in counts if type(count) is int and count > 0), None)
    if heads is None:
        small = known.setdefault(hidden, min(hidden, _PLAIN_WIDTH))
        return _Plan((hidden, small), (0, 0), (0, 0), (hidden, small))
    groups = value_of(level, "num_key_value_heads")
    groups = groups if type(groups) is int else heads
    size = value_of(level, "head_dim")
    size = size if type(size) is int and size > 0 else max(hidden // heads, 1)
    few, few_groups = (heads, groups) if keep_heads else _fewer_heads(heads, groups)
    taken = {few, few_groups} | {new // few for old, new in known.items() if old != hidden}
    sizes = (8, *_HEAD_SIZES) if few > _MANY_HEADS else _HEAD_SIZES
    small_size = next((n for n in sizes if n not in taken and _suits(level, n, size)), size)
    if heads * size == hidden:
        shared = known.get(hidden, 0)
        if shared and shared % (4 * few) == 0 and _suits(level, shared // few, size):
            small_size = shared // few
        small = few * small_size
    else:
        exact = Fraction(hidden * small_size, heads * size)
        each = math.floor(exact / 2) if hidden < heads * size else math.ceil(exact / 2)
        small = known.get(hidden) or min(hidden, few * 2 * max(each, 2))
    known.setdefault(hidden, small)
    return _Plan((hidden, small), (heads, few), (groups, few_groups), (size, small_size))


def _fewer_heads(heads: int, groups: int) -> tuple[int, int]:
    if groups in (1, heads):
        return min(heads, _HEADS), min(groups, _HEADS)
    sharing = heads // groups
    few_groups = min(groups, 3 if sharing == 2 else 2)
    return sharing * few_groups, few_groups


def _expert_ratio(level: Fields, ratio: Fraction) -> Fraction:
    """Experts are many, so their inner widths shrink further, and in step."""
    experts = value_of(level, "num_local_experts")
    inner = [
        v for n, v in level.items() if "intermediate" in meaning(n) and type(v) is int and v > 0
    ]
    if type(experts) is not int or experts < 2 or not inner:
        return ratio
    return min(ratio, Fraction(_EXPERT_WIDTH, min(inner)))


def _suits(level: Fields, new: int, old: int) -> bool:
    """Whether every part of a head, such as the share that rotates, keeps an even size."""
    tables = [level, *tables_of(level)]
    sections = [part for table in tables for part in table.get("mrope_section") or ()]
    if new > old or any(part * new % old for part in sections):
        return False
    shares = [value_of(table, "partial_rotary_factor") for table in tables]
    shares += [v / old for name, v in level.items() if name == "rotary_dim" and type(v) is int]
    rotated = [new * share for share in shares if isinstance(share, float) and 0 < share < 1]
    return all(int(count) >= 4 and int(count) % 2 == 0 for count in rotated)


def _apply(plan: _Plan, level: Fields, before: Fields, keep_heads: bool) -> None:
    hidden, small = plan.hidden
    for name, value in before.items():
        if type(value) is not int or value < 1:
            continue
        if _is_head_size(name):
            scaled = Fraction(value * plan.head_size[1], plan.head_size[0])
            level[name] = min(value, max(2, 2 * round(scaled / 2)))
            if value == plan.head_size[0]:
                level[name] = plan.head_size[1]
        elif _HEAD_COUNT.search(meaning(name)) and not keep_heads:
            level[name] = _head_count(name, value, plan)
        elif value == hidden and name.endswith("_groups"):  # a depthwise convolution
            level[name] = small
    for table in (level, *tables_of(level)):
        if section := table.get("mrope_section"):
            old, new = plan.head_size
            table["mrope_section"] = [part * new // old for part in section]
    # State-space layers cut a multiple of the hidden size into heads of their own.
    count = next((n for n in ("mamba_n_heads", "n_mamba_heads") if before.get(n)), None)
    size = next((n for n in ("mamba_d_head", "mamba_headdim") if type(before.get(n)) is int), None)
    if count and size:
        inner = before[count] * before[size] * small // hidden
        level[count] = math.gcd(inner, before[count] if keep_heads else min(before[count], 8))
        level[size] = inner // level[count]
        if "mamba_d_ssm" in level:
            level["mamba_d_ssm"] = level["mamba_d_ssm"] and inner
    for name in ("n_groups", "mamba_n_groups"):
        heads = level.get(count or "mamba_num_heads") or level.get("num_heads")
        if type(level.get(name)) is int and heads:
            level[name] = math.gcd(level[name], heads)


def _head_count(name: str, count: int, plan: _Plan) -> int:
    if re.search(r"key_value|kv_", meaning(name)) and count == plan.groups[0]:
        return plan.groups[1]
    if count == plan.heads[0]:
        return plan.heads[1]
    scaled = Fraction(count * plan.heads[1], plan.heads[0] or 1)
    if scaled and scaled.denominator == 1:
        return int(scaled)
    return math.gcd(count, plan.heads[1] or _HEADS)


def _width(value: Any, plan: _Plan | None, ratio: Fraction, known: dict[int, int]) -> Any:
    if isinstance(value, list):
        return [_width(member, plan, ratio, known) for member in value]
    if type(value) is not int:
        return value
    if plan and value == plan.hidden[0]:
        return plan.hidden[1]
    exact = value * ratio
    if plan and value % plan.hidden[0] == 0 and exact % plan.hidden[1] == 0:
        known.setdefault(value, int(exact))
    if value <= _NARROW or ratio == 1:
        return known.get(value, value)
    if value not in known:
        taken = set(known.values())
        if plan:  # the sizes of fused matrices, which a width must not be mistaken for
            query, key = (count[1] * plan.head_size[1] for count in (plan.heads, plan.groups))
            taken |= {query, key, 2 * key, query + 2 * key, *(n * plan.hidden[1] for n in (2, 3))}
        new = max(8 * round(exact / 8), 24)
        while new in taken:
            new += 8
        known[value] = min(new, value)
    return known[value]


def _is_staged(level: Fields) -> bool:
    """Whether it has stages of growing width, as ResNet and Swin do."""
    heads = value_of(level, "num_attention_heads")
    lists = (heads, level.get("hidden_sizes"), level.get("depths"), level.get("embed_dim"))
    return type(heads) is not int and any(isinstance(value, list) for value in lists)


def _narrow_stages(level: Fields, alone: bool) -> None:
    """Divide every width by one number. A backbone keeps them: its neck expects its widths."""
    names = [
        n for n in ("hidden_sizes", "embed_dim", "embedding_size", "hidden_size") if level.get(n)
    ]
    sizes = [size for name in names for size in _as_list(level[name])]
    heads = _as_list(level.get(spelling(level, "num_attention_heads") or "") or 1)
    unit = 4 * heads[0] * level.get("groups_width", 1) * level.get("num_groups", 1)
    fitting = (d for d in (8, 4, 2) if all(size % (d * unit) == 0 for size in sizes))
    divisor = next(fitting, 1) if alone else 1
    for name in names:
        divided = [size // divisor for size in _as_list(level[name])]
        level[name] = divided if isinstance(level[name], list) else divided[0]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_head_size(name: str) -> bool:
    return bool(_HEAD_SIZE.search(meaning(name)))


def is_width(name: str) -> bool:
    return bool(
        _WIDTH.search(meaning(name)) and not _NOT_WIDTH.search(name) and not _is_head_size(name)
    )
