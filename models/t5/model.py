"""T5: an encoder and a decoder that know positions only as a learnt bias on their scores."""

import math
from functools import partial
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from numpy.typing import NDArray

from ..blocks import (
    Block,
    CrossAttention,
    FeedForward,
    Pair,
    RMSNorm,
    SelfAttention,
    attention_bias,
    cross_entropy,
    output_head,
)

Cache = tuple[tuple[Pair, Pair], ...]
"""For each decoder layer, the keys and values of the target so far and those of the source."""


def distance_buckets(count: int, furthest: int) -> NDArray[np.int64]:
    """The bucket of each distance up to ``furthest``: near ones have their own, far ones share.

    This is a table because MindSpore's ``log`` is too rough at the buckets' edges. It rounds to
    float32 where the reference does, which decides those edges.
    """
    exact = count // 2
    ratios = np.arange(exact, furthest + 1, dtype=np.float32) / np.float32(exact)
    logs = np.log(ratios, dtype=np.float64).astype(np.float32)
    shared = exact + (logs / math.log(furthest / exact) * (count - exact)).astype(np.int64)
    return np.concatenate([np.arange(exact), np.minimum(shared, count - 1)])


class PositionBias(nn.Cell):
    def __init__(self, config: Any, causal: bool) -> None:
        super().__init__()
        count = config.relative_attention_num_buckets
        self.furthest = config.relative_attention_max_distance
        behind = distance_buckets(count if causal else count // 2, self.furthest)
        ahead = np.zeros_like(behind) if causal else behind + count // 2
        self.buckets = Tensor(np.concatenate([behind[::-1], ahead[1:]]))
        self.table = nn.Embedding(count, config.num_heads)

    def construct(self, length: int, past: int = 0) -> Tensor:
        ahead = ops.arange(length)[None, :] - ops.arange(past, length)[:, None]
        index = ops.clamp(ahead, -self.furthest, self.furthest) + self.furthest
        return self.table(ops.gather(self.buckets, index, 0)).transpose(2, 0, 1)[None]


def norm(config: Any) -> RMSNorm:
    return RMSNorm(config.d_model, config.layer_norm_epsilon)


def attention(kind: type[nn.Cell], config: Any) -> nn.Cell:
    sizes = config.d_model, config.num_heads, config.dropout_rate
    return kind(*sizes, scale=1.0, head_width=config.d_kv, qkv_bias=False, output_bias=False)


class EncoderBlock(Block):
    def __init__(self, config: Any) -> None:
        sizes, dropout = (config.d_model, config.d_ff), config.dropout_rate
        super().__init__(
            attention(SelfAttention, config),
            FeedForward(*sizes, config.dense_act_fn, config.is_gated_act, False, dropout),
            partial(norm, config),
            dropout,
            norm_first=True,
        )
        # Its results pass 65504 in trained models, so the reference keeps it in float32 too.
        self.feed_forward.down.to_float(ms.float32)


class DecoderBlock(EncoderBlock):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.cross_attention_norm = norm(config)
        self.cross_attention = attention(CrossAttention, config)

    def construct(  # type: ignore[override]
        self,
        x: Tensor,
        bias: Tensor,
        memory: Tensor | None,
        memory_bias: Tensor,
        past: tuple[Pair, Pair] | None = None,
    ) -> tuple[Tensor, tuple[Pair, Pair]]:
        own, source = (None, None) if past is None else past
        attended, own = self.attention(self.attention_norm(x), bias, None, own)
        x = x + self.dropout(attended)
        normed = self.cross_attention_norm(x)
        attended, source = self.cross_attention(normed, memory_bias, memory, source)
        x = x + self.dropout(attended)
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x))), (own, source)


class Encoder(nn.Cell):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.position_bias = PositionBias(config, causal=False)
        self.blocks = nn.CellList([EncoderBlock(config) for _ in range(config.num_layers)])
        self.norm = norm(config)
        self.dropout = nn.Dropout(p=config.dropout_rate)

    def construct(self, x: Tensor, mask: Tensor) -> Tensor:
        x = self.dropout(x)
        bias = attention_bias(mask) + self.position_bias(x.shape[1])
        for layer in self.blocks:
            x = layer(x, bias)[0]
        return self.dropout(self.norm(x))


class Decoder(nn.Cell):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.position_bias = PositionBias(config, causal=True)
        self.blocks = nn.CellList([DecoderBlock(config) for _ in range(config.num_decoder_layers)])
        self.norm = norm(config)
        self.dropout = nn.Dropout(p=config.dropout_rate)

    def construct(
        self,
        x: Tensor,
        mask: Tensor | None,
        memory: Tensor | None,
        memory_mask: Tensor,
        past: Cache | None = None,
    ) -> tuple[Tensor, Cache]:
        seen = 0 if past is None else past[0][0][0].shape[2]
        length = seen + x.shape[1]
        if mask is None:
            mask = ops.ones((x.shape[0], length))
        x = self.dropout(x)
        bias = attention_bias(mask, True, seen) + self.position_bias(length, seen)
        memory_bias = attention_bias(memory_mask)
        cache: Cache = ()
        for index, layer in enumerate(self.blocks):
            x, present = layer(x, bias, memory, memory_bias, None if past is None else past[index])
            cache += (present,)
        return self.dropout(self.norm(x)), cache


class T5(nn.Cell):
    """It returns ``([loss,] logits[, cache])``. Given a cache, it skips the encoder."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.enable_tuple_broaden = True  # as in CausalLM
        # transformers 5 calls every T5 tied, and keeps the file's word under another name.
        tied = getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
        self.scale = config.d_model**-0.5 if tied else 1.0
        self.word_embeddings = nn.Embedding(config.vocab_size, config.d_model)
        self.encoder = Encoder(config)
        self.decoder = Decoder(config)
        self.head = output_head(self.word_embeddings, tied and config.tie_word_embeddings)

    def construct(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        decoder_input_ids: Tensor,
        decoder_attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        past_key_values: Cache | None = None,
        use_cache: bool = False,
    ) -> tuple[Any, ...]:
        if attention_mask is None:
            attention_mask = ops.ones_like(input_ids)
        memory = None
        if past_key_values is None:
            memory = self.encoder(self.word_embeddings(input_ids), attention_mask)
        x = self.word_embeddings(decoder_input_ids)
        x, cache = self.decoder(x, decoder_attention_mask, memory, attention_mask, past_key_values)
        logits = self.head(x * self.scale)
        result = (logits, cache) if use_cache else (logits,)
        return result if labels is None else (cross_entropy(logits, labels), *result)
