"""GPT-2. It keeps the query, key and value projections apart, which the reference fuses."""

from typing import Any

from mindspore import Tensor, nn, ops

from ..blocks import Block, FeedForward, SelfAttention, attention_bias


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


class GPT2(nn.Cell):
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
    ) -> Tensor:
        if attention_mask is None:
            attention_mask = ops.ones_like(input_ids)
        if position_ids is None:
            position_ids = ops.arange(input_ids.shape[1])[None]
        x = self.dropout(self.word_embeddings(input_ids) + self.position_embeddings(position_ids))
        bias = attention_bias(attention_mask, causal=True)
        for layer in self.blocks:
            x = layer(x, bias)
        return self.norm(x)
