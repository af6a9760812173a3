"""Attention and its masks."""

import math

import mindspore as ms
from mindspore import Tensor, nn, ops

from .rotary import rotate

BLOCKED = -1e9
"""Added to a hidden score. It is finite: a row of -inf corrupts MindSpore's CPU softmax."""

Pair = tuple[Tensor, Tensor]
"""Keys and values, each (batch, key heads, length, head width); or rotary cosines and sines."""


def blocking(hidden: Tensor) -> Tensor:
    """From 1 for what is hidden to a finite mask, also where amp has made that float16."""
    return hidden * (-1e4 if hidden.dtype == ms.float16 else BLOCKED)


def attention_bias(
    attention_mask: Tensor, causal: bool = False, past: int = 0, window: int | None = None
) -> Tensor:
    """From a (batch, length) mask with 1 for real tokens to what is added to the scores.

    The first ``past`` tokens are cached, so they are keys but not queries. In a ``window`` a token
    sees that many, itself included.
    """
    visible = attention_mask.astype(ms.float32)[:, None, None, :]
    if causal:
        length = attention_mask.shape[1]
        behind = ops.arange(past, length)[:, None] - ops.arange(length)[None, :]
        visible = visible * (behind >= 0).astype(ms.float32)
        if window is not None:
            visible = visible * (behind < window).astype(ms.float32)
    return blocking(1.0 - visible)


class Attention(nn.Cell):
    """Multi-head attention, with one projection for query, key and value or with three.

    With fewer ``key_heads`` than ``heads``, neighbouring query heads share a key and a value.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        dropout: float,
        fused: bool = False,
        scale: float | None = None,
        key_heads: int | None = None,
        head_width: int | None = None,
        qkv_bias: bool = True,
        output_bias: bool = True,
        caches: bool = True,
    ) -> None:
        super().__init__()
        self.caches = caches
        self.heads = heads
        self.fused = fused
        self.head_width = head_width or width // heads
        self.scale = 1 / math.sqrt(self.head_width) if scale is None else scale
        queries, keys = heads * self.head_width, (key_heads or heads) * self.head_width
        self.widths = (queries, keys, keys)
        if fused:
            self.qkv = nn.Dense(width, sum(self.widths), has_bias=qkv_bias)
        else:
            self.query = nn.Dense(width, queries, has_bias=qkv_bias)
            self.key = nn.Dense(width, keys, has_bias=qkv_bias)
            self.value = nn.Dense(width, keys, has_bias=qkv_bias)
        self.dropout = nn.Dropout(p=dropout)
        self.output = nn.Dense(queries, width, has_bias=output_bias)

    def split_heads(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], x.shape[1], -1, self.head_width).transpose(0, 2, 1, 3)

    def for_each_head(self, x: Tensor) -> Tensor:
        batch, groups, length, width = x.shape
        if groups == self.heads:
            return x
        shared = ops.broadcast_to(
            x[:, :, None], (batch, groups, self.heads // groups, length, width)
        )
        return shared.reshape(batch, self.heads, length, width)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        scores = ops.matmul(query, self.for_each_head(key).swapaxes(-1, -2)) * self.scale
        scores = scores.astype(ms.float32)  # in float16 the bias would be -inf
        weights = ops.softmax(scores if bias is None else scores + bias, -1).astype(value.dtype)
        context = ops.matmul(self.dropout(weights), self.for_each_head(value))
        batch, _, length, _ = context.shape
        return self.output(context.transpose(0, 2, 1, 3).reshape(batch, length, -1))


class SelfAttention(Attention):
    """It also returns the keys and values so far, which are the next step's ``past``.

    An encoder has no next step, and gives None there with ``caches=False``.
    """

    def construct(
        self,
        x: Tensor,
        bias: Tensor | None = None,
        rotation: Pair | None = None,
        past: Pair | None = None,
    ) -> tuple[Tensor, Pair | None]:
        if self.fused:
            query, key, value = ops.split(self.qkv(x), self.widths, axis=-1)
        else:
            query, key, value = self.query(x), self.key(x), self.value(x)
        query, key, value = self.split_heads(query), self.split_heads(key), self.split_heads(value)
        if rotation is not None:
            query, key = rotate(query, rotation), rotate(key, rotation)
        if past is not None:
            key, value = ops.cat((past[0], key), 2), ops.cat((past[1], value), 2)
        return self.attend(query, key, value, bias), (key, value) if self.caches else None


class CrossAttention(Attention):
    """Attention to an encoder's output. Its keys and values, once known, stand in for that."""

    def construct(
        self, x: Tensor, bias: Tensor, memory: Tensor | None, past: Pair | None = None
    ) -> tuple[Tensor, Pair]:
        query = self.split_heads(self.query(x))
        if past is None:
            past = self.split_heads(self.key(memory)), self.split_heads(self.value(memory))
        return self.attend(query, past[0], past[1], bias), past
