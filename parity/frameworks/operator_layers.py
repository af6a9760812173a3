"""Layers: products, look-ups, convolutions, pooling, norms and attention."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import mindspore as ms
import numpy as np
import torch
from mindspore import mint, nn, ops
from torch.nn import functional as F

from parity.operators.inputs import PROBES, Draw
from parity.operators.records import Operator, Remedy
from parity.records import Array


def holding(cell: Any, **weights: Any) -> Any:
    """The cell with plain tensors shadowing its parameters, which get gradients as inputs."""
    vars(cell).update(weights)
    return cell


def _linear(d: Draw) -> Sequence[Array]:
    width = d.length(768)
    return d.data(2, 5, width), d.weight(19, width, fan_in=width), d.weight(19)


def _product(d: Draw) -> Sequence[Array]:
    inner = d.length(64)
    return d.data(3, 5, inner), d.weight(3, inner, 7, fan_in=inner)


def _shared_product(d: Draw) -> Sequence[Array]:
    inner = d.length(64)
    return d.data(1, 3, 5, inner), d.weight(1, 1, inner, 5, fan_in=inner)


def _table(d: Draw) -> Sequence[Array]:
    ids = d.ids(11, 2, d.length(9))
    ids[0, 0] = 0
    return d.data(11, 16), ids


def _filters(d: Draw, per_group: int = 4) -> Sequence[Array]:
    images = d.data(2, 4, d.length(8), d.length(9))
    return images, d.weight(4, per_group, 3, 3, fan_in=9 * per_group), d.weight(4)


def _images(d: Draw) -> Sequence[Array]:
    return [d.distinct(2, 3, d.length(8), d.length(9))]


def _tokens(d: Draw) -> Sequence[Array]:
    return d.data(2, d.length(5), 96), d.weight(96), d.weight(96)


def _channels(d: Draw) -> Sequence[Array]:
    return d.data(8, 12, d.length(4), d.length(5)), d.weight(12), d.weight(12)


def _dense(x: Any, weight: Any, bias: Any) -> Any:
    return holding(nn.Dense(1, 1), weight=weight, bias=bias)(x)


def _embedding(table: Any, ids: Any) -> Any:
    return holding(nn.Embedding(*table.shape, dtype=table.dtype), embedding_table=table)(ids)


def _conv(x: Any, weight: Any, bias: Any, groups: int = 1) -> Any:
    cell = nn.Conv2d(4, 4, 3, 2, "pad", 1, group=groups, has_bias=True)
    return holding(cell, weight=weight, bias=bias)(x)


def _layer_norm(x: Any, gamma: Any, beta: Any) -> Any:
    return holding(nn.LayerNorm(gamma.shape, epsilon=1e-5), gamma=gamma, beta=beta)(x)


def _torch_layer_norm(x: Any, gamma: Any, beta: Any) -> Any:
    return F.layer_norm(x, gamma.shape, gamma, beta)


def _rms_norm(x: Any, gamma: Any, _: Any) -> Any:
    return x * ops.rsqrt(ops.square(x).mean(-1, True) + 1e-6) * gamma


def _batch_norm(x: Any, gamma: Any, beta: Any, training: bool) -> Any:
    cell = nn.BatchNorm2d(12).set_train(training)
    # The kernel takes its weights in float32 whatever the input's dtype.
    return holding(cell, gamma=gamma.astype(ms.float32), beta=beta.astype(ms.float32))(x)


def _torch_batch_norm(x: Any, gamma: Any, beta: Any, training: bool) -> Any:
    return F.batch_norm(x, torch.zeros_like(gamma), torch.ones_like(gamma), gamma, beta, training)


def _attended(d: Draw) -> Sequence[Array]:
    """Three samples, the projections, and a causal and a padding mask in which True hides."""
    length = d.length(6)
    padding = np.arange(length) >= np.array([[4], [6], [3]])
    padding[0] |= d.probe == "masked-row"
    x = d.weight(length, 3, 16) if d.probe == "masked-row" else d.data(length, 3, 16)
    causal = np.triu(np.ones((length, length), bool), 1)
    return x, d.weight(48, 16, fan_in=16), d.weight(16, 16, fan_in=16), causal, padding


def _torch_attention(x: Any, inner: Any, outer: Any, causal: Any, padding: Any) -> Any:
    settings = 16, 2, inner, None, None, None, False, 0.0, outer, None
    masks = {"attn_mask": causal, "key_padding_mask": padding}
    return F.multi_head_attention_forward(x, x, x, *settings, **masks)[0]


def _attention(x: Any, inner: Any, outer: Any, causal: Any, padding: Any) -> Any:
    cell = holding(
        nn.MultiheadAttention(16, 2, has_bias=False, dtype=x.dtype), in_proj_weight=inner
    )
    holding(cell.out_proj, weight=outer)
    return cell(x, x, x, key_padding_mask=padding, attn_mask=causal)[0]


def _mixed_attention(x: Any, inner: Any, outer: Any, causal: Any, padding: Any) -> Any:
    added = ops.masked_fill(ops.zeros(causal.shape, x.dtype), causal, -np.inf)
    return _attention(x, inner, outer, added, padding)


def _attention_with_a_key(x: Any, inner: Any, outer: Any, causal: Any, padding: Any) -> Any:
    return _attention(x, inner, outer, causal, padding & (ops.arange(padding.shape[1]) > 0))


_MODEST = [probe for probe in PROBES if probe != "huge"]
"""Huge scores leave a softmax to rounding, in torch too."""
_EXPANDED = Remedy(
    "broadcast the operands' batch axes first",
    lambda x, y: x @ y.broadcast_to(x.shape[:-2] + y.shape[-2:]),
)
_torch_conv = partial(F.conv2d, stride=2, padding=1)

OPERATORS = (
    Operator("nn.Dense", _linear, F.linear, _dense),
    Operator("mint.linear", _linear, F.linear, mint.nn.functional.linear),
    Operator("ops.matmul", _shared_product, torch.matmul, ops.matmul, [_EXPANDED]),
    Operator("Tensor.__matmul__", _shared_product, torch.matmul, lambda x, y: x @ y, [_EXPANDED]),
    Operator("ops.bmm", _product, torch.bmm, ops.bmm),
    Operator("nn.Embedding", _table, lambda table, ids: table[ids], _embedding),
    Operator(
        "mint.embedding",
        _table,
        lambda table, ids: table[ids],
        lambda table, ids: mint.nn.functional.embedding(ids, table),
        [Remedy("nn.Embedding", _embedding)],
    ),
    Operator("ops.gather", _table, lambda table, ids: table[ids], partial(ops.gather, axis=0)),
    Operator(
        "ops.gather_elements",
        _table,
        lambda table, ids: table.gather(1, ids),
        lambda table, ids: ops.gather_elements(table[:2], 1, ids),
    ),
    Operator("nn.Conv2d", _filters, _torch_conv, _conv),
    Operator(
        "nn.Conv2d(depthwise)",
        partial(_filters, per_group=1),
        partial(_torch_conv, groups=4),
        partial(_conv, groups=4),
    ),
    Operator(
        "mint.conv2d",
        _filters,
        _torch_conv,
        partial(mint.nn.functional.conv2d, stride=2, padding=1),
        [Remedy("nn.Conv2d", _conv)],
    ),
    Operator(
        "nn.MaxPool2d",
        _images,
        lambda x: F.max_pool2d(x, 3, 2, 1),
        lambda x: nn.MaxPool2d(3, 2, "pad", 1)(x),
    ),
    Operator(
        "nn.AvgPool2d",
        _images,
        lambda x: F.avg_pool2d(x, 3, 2, 1),
        lambda x: nn.AvgPool2d(3, 2, "pad", 1)(x),
    ),
    Operator(
        "nn.AdaptiveAvgPool2d",
        _images,
        lambda x: F.adaptive_avg_pool2d(x, 3),
        lambda x: nn.AdaptiveAvgPool2d(3)(x),
    ),
    Operator("nn.LayerNorm", _tokens, _torch_layer_norm, _layer_norm),
    Operator(
        "mint.layer_norm",
        _tokens,
        _torch_layer_norm,
        lambda x, gamma, beta: mint.nn.functional.layer_norm(x, gamma.shape, gamma, beta),
        [Remedy("nn.LayerNorm", _layer_norm)],
    ),
    Operator(
        "ops.rms_norm",
        _tokens,
        lambda x, gamma, _: F.rms_norm(x, gamma.shape, gamma, 1e-6),
        lambda x, gamma, _: ops.rms_norm(x, gamma, 1e-6)[0],
        [Remedy("write it out: x * rsqrt(square(x).mean(-1, True) + eps) * gamma", _rms_norm)],
        gradients=2,
    ),
    *(
        Operator(
            name,
            _channels,
            partial(_torch_batch_norm, training=training),
            partial(_batch_norm, training=training),
        )
        for name, training in (("nn.BatchNorm2d", False), ("nn.BatchNorm2d(training)", True))
    ),
    Operator(
        "nn.GroupNorm",
        _channels,
        lambda x, gamma, beta: F.group_norm(x, 2, gamma, beta),
        lambda x, gamma, beta: holding(nn.GroupNorm(2, 12), gamma=gamma, beta=beta)(x),
    ),
    Operator(
        "nn.MultiheadAttention",
        _attended,
        _torch_attention,
        _attention,
        [Remedy("leave one key unmasked in every sample", _attention_with_a_key)],
        probes=[*_MODEST, "masked-row"],
    ),
    Operator(
        "nn.MultiheadAttention(mixed-masks)",
        _attended,
        _torch_attention,
        _mixed_attention,
        [Remedy("give attn_mask and key_padding_mask one type", _attention)],
        probes=["ordinary"],
    ),
)
