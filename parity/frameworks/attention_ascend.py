"""Ascend's fused attention kernels, called as MindSpore documents them.

All three scale by 1.0 unless told otherwise, and take True in a mask to mean hidden.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops

from parity.attention.cases import AttentionCase
from parity.attention.kernels import Attend, AttentionKernel

_SUPPORTS = {"ascend": ("float16", "bfloat16")}
_UNLIMITED = 2**31 - 1
_DEFAULT, _WHOLE_MASK, _CAUSAL, _BAND = 0, 1, 3, 4
_COMPRESSED = 2048
"""The side of the triangle that stands for a causal mask or a band of any length."""
_PRECISE = 0
"""The two inference kernels default to 1, which gives up accuracy in float16."""


def _hidden(case: AttentionCase) -> Any:
    shape = case.batch, 1, case.queries, case.length
    return ms.Tensor(np.ascontiguousarray(np.broadcast_to(~case.allowed(), shape)))


def _masking(case: AttentionCase) -> dict[str, Any]:
    """Both reaches are always given: prompt_flash_attention's next_tokens defaults to 0."""
    reach = {"pre_tokens": _UNLIMITED, "next_tokens": _UNLIMITED}
    if not case.masked:
        return {**reach, "sparse_mode": _DEFAULT}
    if case.padding or case.phase == "decode":
        return {**reach, "sparse_mode": _WHOLE_MASK, "attn_mask": _hidden(case)}
    return {
        "pre_tokens": case.window - 1 if case.window else _UNLIMITED,
        "next_tokens": 0,
        "sparse_mode": _BAND if case.window else _CAUSAL,
        "attn_mask": ms.Tensor(np.triu(np.ones((_COMPRESSED, _COMPRESSED), bool), 1)),
    }


def _inference(case: AttentionCase) -> dict[str, Any]:
    return {
        "num_heads": case.heads,
        "num_key_value_heads": case.key_heads,
        "scale_value": case.scale,
        "input_layout": "BNSD",
        "inner_precise": _PRECISE,
    }


def _flash(case: AttentionCase) -> Attend:
    settings = {"head_num": case.heads, "scalar_value": case.scale, "input_layout": "BNSD"}
    return partial(ops.flash_attention_score, **settings, **_masking(case))


def _prompt(case: AttentionCase) -> Attend:
    return partial(ops.prompt_flash_attention, **_inference(case), **_masking(case))


def _incre(case: AttentionCase) -> Attend:
    mask = _hidden(case) if case.masked else None
    call = partial(ops.incre_flash_attention, attn_mask=mask, **_inference(case))
    return lambda query, key, value: call(query, [key], [value])


def _beyond(case: AttentionCase, aligned: bool, batch: int, length: int) -> str | None:
    if aligned and case.head_size % 16:
        return "its head size must be a multiple of 16"
    limits = {"head_size": 512, "heads": 256, "batch": batch, "length": length}
    over = (name for name, most in limits.items() if getattr(case, name) > most)
    return next((f"its {name} must be at most {limits[name]}" for name in over), None)


def _prompt_refuses(case: AttentionCase) -> str | None:
    if case.heads > 64 * case.key_heads:
        return "at most 64 heads may share their keys"
    batch = 128 if case.head_size % 16 else 65536
    return _beyond(case, case.dtype == "bfloat16", batch, 20 << 20)


KERNELS = (
    AttentionKernel(
        "ascend-flash",
        _flash,
        supports=_SUPPORTS,
        refuses=lambda case: _beyond(case, True, 2048, 512 << 10),
        score_copies=0,
    ),
    AttentionKernel(
        "ascend-prompt",
        _prompt,
        supports=_SUPPORTS,
        phases=["prefill"],
        backward=False,
        refuses=_prompt_refuses,
        score_copies=0,
    ),
    AttentionKernel(
        "ascend-incre",
        _incre,
        supports=_SUPPORTS,
        phases=["decode"],
        backward=False,
        score_copies=0,
    ),
)
