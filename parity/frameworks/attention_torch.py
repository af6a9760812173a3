"""torch's attention kernels, and the float64 result that every kernel is held to."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from parity.attention.cases import AttentionCase
from parity.attention.kernels import BASELINE, Attend, AttentionKernel
from parity.frameworks import torch_side
from parity.options import DTYPES
from parity.records import Array

_ROWS = 256
_HALVES = ("float16", "bfloat16")


def reference(
    case: AttentionCase, arrays: Sequence[Array], dtype: str = "float64", device: Any = "cpu"
) -> list[Array]:
    """The output and any gradients, a few rows of one head at a time."""
    placed = partial(torch.tensor, dtype=getattr(torch, dtype), device=device)
    query, key, value, *upstream = map(placed, arrays)
    output = torch.empty_like(query).double()
    gradients = [torch.zeros_like(tensor).double() for tensor in (query, key, value) if upstream]
    with torch_side.one_thread(), torch.set_grad_enabled(case.backward):
        for start in range(0, case.queries, _ROWS):
            rows = slice(start, start + _ROWS)
            allowed = case.allowed(rows)
            for sample in range(case.batch):
                seen = allowed[sample % len(allowed), 0]
                first, last = np.flatnonzero(seen.any(0))[[0, -1]].tolist()
                span = slice(first, last + 1)
                bias = placed(np.where(seen[:, span], 0, -np.inf))
                for head in range(case.heads):
                    own = sample, head, rows
                    shared = sample, head * case.key_heads // case.heads, span
                    parts = query[own], key[shared], value[shared]
                    q, k, v = (part.requires_grad_(case.backward) for part in parts)
                    result = torch.addmm(bias, q, k.T, alpha=case.scale).softmax(-1) @ v
                    output[own] = result.detach()
                    found = torch.autograd.grad(result, parts, upstream[0][own]) if upstream else ()
                    for total, at, part in zip(
                        gradients, (own, shared, shared), found, strict=False
                    ):
                        total[at] += part
    return list(map(torch_side.to_numpy, (output, *gradients)))


def _bias(case: AttentionCase) -> Any:
    hidden = torch.tensor(~case.allowed())
    zeros = torch.zeros(hidden.shape, dtype=getattr(torch, case.dtype))
    return zeros.masked_fill(hidden, -torch.inf)


def _eager(case: AttentionCase) -> Attend:
    bias, groups = _bias(case) if case.masked else None, case.heads // case.key_heads

    def attend(query: Any, key: Any, value: Any) -> Any:
        if groups > 1:
            key, value = (tensor.repeat_interleave(groups, 1) for tensor in (key, value))
        scores = (query * case.scale) @ key.transpose(-1, -2)
        return (scores if bias is None else scores + bias).softmax(-1) @ value

    return attend


def _sdpa(back_end: Any, case: AttentionCase) -> Attend:
    # is_causal aligns the triangle at the top left, so a decoded token would see one key.
    is_causal = case.masked and not (case.padding or case.window)
    call = partial(
        scaled_dot_product_attention,
        attn_mask=_bias(case) if case.masked and not is_causal else None,
        is_causal=is_causal,
        enable_gqa=case.key_heads != case.heads,
    )

    def attend(query: Any, key: Any, value: Any) -> Any:
        with sdpa_kernel(back_end):
            return call(query, key, value)

    return call if back_end is None else attend


def _back_end(name: str, back_end: Any, score_copies: int = 0, **supports: Any) -> AttentionKernel:
    build = partial(_sdpa, back_end)
    return AttentionKernel(name, build, "torch", supports, score_copies=score_copies)


KERNELS = (
    _back_end(BASELINE, None, cpu=DTYPES, gpu=DTYPES, ascend=DTYPES),
    _back_end("torch-sdpa-math", SDPBackend.MATH, 3, cpu=DTYPES, gpu=DTYPES),
    _back_end("torch-sdpa-flash", SDPBackend.FLASH_ATTENTION, cpu=DTYPES, gpu=_HALVES),
    _back_end("torch-sdpa-efficient", SDPBackend.EFFICIENT_ATTENTION, gpu=DTYPES),
    _back_end("torch-sdpa-cudnn", SDPBackend.CUDNN_ATTENTION, gpu=_HALVES),
    AttentionKernel("torch-eager", _eager, "torch", score_copies=3),
)
