"""Attention in MindSpore's ordinary operators, which every device has."""

from __future__ import annotations

from functools import partial
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.nn.utils import no_init_parameters

from parity.attention.cases import AttentionCase
from parity.attention.kernels import Attend, AttentionKernel
from parity.frameworks.attention_blocked import BlockedAttention, bias_of
from parity.frameworks.mindspore_side import dtype_named
from parity.options import DTYPES

_SUPPORTS = {"cpu": DTYPES[:2], "gpu": DTYPES[:2], "ascend": DTYPES}


def _attention(query: Any, key: Any, value: Any, bias: Any, scale: float) -> Any:
    batch, heads, queries, size = query.shape
    # The heads of one group become more rows, so that no key is repeated.
    grouped = (query * scale).reshape(batch, key.shape[1], -1, size)
    scores = ops.bmm(grouped, key.swapaxes(-1, -2))  # matmul's gradient fails on one key
    if bias is not None:
        scores = (scores.reshape(batch, heads, queries, -1) + bias).reshape(scores.shape)
    return ops.bmm(ops.softmax(scores, -1), value).reshape(query.shape)


def _plain(case: AttentionCase, compiled: bool = False) -> Attend:
    bias = bias_of(case.allowed(), case.dtype) if case.masked else None
    function, scale = ms.jit(_attention) if compiled else _attention, case.scale
    return lambda query, key, value: function(query, key, value, bias, scale)


def _multihead(case: AttentionCase) -> Attend:
    """The layer cannot leave its projections out, so they are the identity."""
    width, dtype = case.heads * case.head_size, dtype_named(case.dtype)
    with no_init_parameters():
        layer = nn.MultiheadAttention(width, case.heads, has_bias=False, dtype=dtype)
    for weight in (layer.in_proj_weight, layer.out_proj.weight):
        stacked = np.tile(np.eye(width, dtype=np.float32), (weight.shape[0] // width, 1))
        weight.set_data(ms.Tensor(stacked).astype(dtype))
        weight.requires_grad = False
    # One mask only: the layer adds two of different types wrongly, and joining a causal one with
    # left padding leaves empty rows, which corrupt the CPU's softmax.
    hidden, masks = ~case.allowed()[:, 0], {}
    if case.padding and hidden.shape[1] == 1:
        masks["key_padding_mask"] = ms.Tensor(hidden[:, 0])
    elif case.masked:
        masks["attn_mask"] = ms.Tensor(hidden.repeat(case.heads, 0) if case.padding else hidden[0])
    return lambda query, key, value: layer(query, key, value, need_weights=False, **masks)[0]


KERNELS = (
    AttentionKernel("mindspore-eager", _plain, supports=_SUPPORTS),
    AttentionKernel("mindspore-compiled", partial(_plain, compiled=True), supports=_SUPPORTS),
    AttentionKernel(
        "mindspore-multihead",
        _multihead,
        supports=_SUPPORTS,
        refuses=lambda case: "it has no grouped keys" if case.key_heads != case.heads else None,
        layout="SBH",
    ),
    AttentionKernel("mindspore-blocked", BlockedAttention, supports=_SUPPORTS, score_copies=0),
)
