"""GPT-2. It keeps the query, key and value projections apart, which the reference fuses."""

from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from ..blocks import (
    Block,
    Cache,
    CausalLM,
    ClassificationLoss,
    FeedForward,
    SelfAttention,
    attention_bias,
    cached_length,
    positions_after,
)


def block(config: Any, index: int) -> Block:
    width = config.n_embd
    scale = (width // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
    if config.scale_attn_by_inverse_layer_idx:
        scale /= index + 1
    return Block(
        SelfAttention(width, config.n_head, config.attn_pdrop, fused=False, scale=scale),
        FeedForward(width, config.n_inner or 4 * width, config.activation_function),
        lambda: nn.LayerNorm((width,), epsilon=config.layer_norm_epsilon),
        config.resid_pdrop,
        norm_first=True,
    )


class Decoder(nn.Cell):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.n_embd)
        self.position_embeddings = nn.Embedding(config.n_positions, config.n_embd)
        self.dropout = nn.Dropout(p=config.embd_pdrop)
        self.blocks = nn.CellList([block(config, index) for index in range(config.n_layer)])
        self.norm = nn.LayerNorm((config.n_embd,), epsilon=config.layer_norm_epsilon)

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
        x = self.dropout(self.word_embeddings(input_ids) + self.position_embeddings(position_ids))
        bias = attention_bias(attention_mask, True, seen)
        cache: Cache = ()
        for index, layer in enumerate(self.blocks):
            x, present = layer(x, bias, None, None if past is None else past[index])
            cache += (present,)
        return self.norm(x), cache


class GPT2(Decoder):
    """The hidden states alone."""

    def construct(  # type: ignore[override]
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        return super().construct(input_ids, attention_mask, position_ids)[0]


class GPT2LM(CausalLM):
    def __init__(self, config: Any) -> None:
        super().__init__(Decoder(config), config.tie_word_embeddings)


class GPT2Classifier(nn.Cell):
    """It classifies by the last token that is not ``pad_token_id``, whatever the mask says."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.pad = config.pad_token_id
        self.decoder = GPT2(config)
        self.classifier = nn.Dense(config.n_embd, config.num_labels, has_bias=False)
        self.loss = ClassificationLoss(config)

    def construct(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        batch, length = input_ids.shape
        if self.pad is None and batch > 1:
            raise ValueError("Set pad_token_id in the config, or classify one sample at a time.")
        scores = self.classifier(self.decoder(input_ids, attention_mask, position_ids))
        if self.pad is None:
            logits = scores[:, -1]
        else:
            last = ops.amax(ops.arange(length) * (input_ids != self.pad).astype(ms.int64), 1)
            logits = ops.gather(scores, last, 1, batch_dims=1)
        return (logits,) if labels is None else (self.loss(logits, labels), logits)
