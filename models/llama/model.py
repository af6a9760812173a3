"""Llama: RMSNorm, rotary positions, grouped keys and a gated feed-forward."""

from collections.abc import Sequence
from typing import Any

from mindspore import Tensor, nn, ops

from ..blocks import (
    Block,
    Cache,
    CausalLM,
    FeedForward,
    RMSNorm,
    Rotary,
    SelfAttention,
    attention_bias,
    cached_length,
    look_up,
    positions_after,
)


class Decoder(nn.Cell):
    """Its relatives differ in their biases, and in each layer's window, where None is no limit."""

    def __init__(
        self,
        config: Any,
        windows: Sequence[int | None] | None = None,
        qkv_bias: bool = False,
        output_bias: bool = False,
        feed_forward_bias: bool = False,
    ) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_attention_heads
        head_width = getattr(config, "head_dim", None) or width // heads

        def norm() -> RMSNorm:
            return RMSNorm(width, config.rms_norm_eps)

        def block() -> Block:
            attention = SelfAttention(
                width,
                heads,
                config.attention_dropout,
                key_heads=config.num_key_value_heads,
                head_width=head_width,
                qkv_bias=qkv_bias,
                output_bias=output_bias,
            )
            inner, act = config.intermediate_size, config.hidden_act
            feed_forward = FeedForward(width, inner, act, gated=True, bias=feed_forward_bias)
            return Block(attention, feed_forward, norm, dropout=0.0, norm_first=True)

        self.padding = config.pad_token_id
        self.word_embeddings = nn.Embedding(config.vocab_size, width)
        self.rotary = Rotary(config, head_width)
        self.blocks = nn.CellList([block() for _ in range(config.num_hidden_layers)])
        self.norm = norm()
        windows = windows or [None] * len(self.blocks)
        self.windows = tuple(dict.fromkeys(windows))  # layers with one window share a mask
        self.window_of = tuple(map(self.windows.index, windows))

    def construct(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past: Cache | None = None,
    ) -> tuple[Tensor, Cache]:
        seen = cached_length(past)
        if attention_mask is None:
            attention_mask = ops.ones((input_ids.shape[0], seen + input_ids.shape[1]))
        if position_ids is None:
            position_ids = positions_after(seen, input_ids)
        x = look_up(self.word_embeddings, input_ids, self.padding)
        rotation = self.rotary(position_ids)
        biases = [attention_bias(attention_mask, True, seen, window) for window in self.windows]
        cache: Cache = ()
        for index, layer in enumerate(self.blocks):
            bias = biases[self.window_of[index]]
            x, present = layer(x, bias, rotation, None if past is None else past[index])
            cache += (present,)
        return self.norm(x), cache


class Llama(CausalLM):
    def __init__(self, config: Any) -> None:
        bias = config.attention_bias
        decoder = Decoder(
            config, qkv_bias=bias, output_bias=bias, feed_forward_bias=config.mlp_bias
        )
        super().__init__(decoder, config.tie_word_embeddings)
