"""BERT. It fuses the query, key and value projections, which the reference keeps apart."""

from typing import Any

from mindspore import Tensor, nn, ops

from ..blocks import Block, FeedForward, SelfAttention, attention_bias


class Embeddings(nn.Cell):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.word_embeddings = nn.Embedding(config.vocab_size, width)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, width)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, width)
        self.norm = nn.LayerNorm((width,), epsilon=config.layer_norm_eps)
        self.dropout = nn.Dropout(p=config.hidden_dropout_prob)

    def construct(self, input_ids: Tensor, token_type_ids: Tensor) -> Tensor:
        x = self.word_embeddings(input_ids) + self.token_type_embeddings(token_type_ids)
        x = x + self.position_embeddings(ops.arange(input_ids.shape[1])[None])
        return self.dropout(self.norm(x))


class Pooler(nn.Cell):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense = nn.Dense(width, width)
        self.act = nn.Tanh()

    def construct(self, x: Tensor) -> Tensor:
        return self.act(self.dense(x[:, 0]))


def block(config: Any) -> Block:
    width = config.hidden_size
    return Block(
        SelfAttention(
            width, config.num_attention_heads, config.attention_probs_dropout_prob, fused=True
        ),
        FeedForward(width, config.intermediate_size, config.hidden_act),
        lambda: nn.LayerNorm((width,), epsilon=config.layer_norm_eps),
        config.hidden_dropout_prob,
        norm_first=False,
    )


class Bert(nn.Cell):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.embeddings = Embeddings(config)
        self.blocks = nn.CellList([block(config) for _ in range(config.num_hidden_layers)])
        self.pooler = Pooler(config.hidden_size)

    def construct(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if attention_mask is None:
            attention_mask = ops.ones_like(input_ids)
        if token_type_ids is None:
            token_type_ids = ops.zeros_like(input_ids)
        x = self.embeddings(input_ids, token_type_ids)
        bias = attention_bias(attention_mask)
        for layer in self.blocks:
            x, _ = layer(x, bias)
        return x, self.pooler(x)
