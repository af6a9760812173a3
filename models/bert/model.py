"""BERT. It fuses the query, key and value projections, which the reference keeps apart."""

from typing import Any

from mindspore import Tensor, nn, ops

from ..blocks import (
    Block,
    ClassificationLoss,
    FeedForward,
    SelfAttention,
    activation_named,
    attention_bias,
    cross_entropy,
    look_up,
    output_head,
)


class Embeddings(nn.Cell):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.padding = config.pad_token_id
        self.word_embeddings = nn.Embedding(config.vocab_size, width)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, width)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, width)
        self.norm = nn.LayerNorm((width,), epsilon=config.layer_norm_eps)
        self.dropout = nn.Dropout(p=config.hidden_dropout_prob)

    def construct(self, input_ids: Tensor, token_type_ids: Tensor) -> Tensor:
        x = look_up(self.word_embeddings, input_ids, self.padding)
        x = x + self.token_type_embeddings(token_type_ids)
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
            width,
            config.num_attention_heads,
            config.attention_probs_dropout_prob,
            fused=True,
            caches=False,
        ),
        FeedForward(width, config.intermediate_size, config.hidden_act),
        lambda: nn.LayerNorm((width,), epsilon=config.layer_norm_eps),
        config.hidden_dropout_prob,
        norm_first=False,
    )


class Bert(nn.Cell):
    """It returns the hidden states, and the pooled first one unless it has no pooler."""

    def __init__(self, config: Any, pooled: bool = True) -> None:
        super().__init__()
        self.embeddings = Embeddings(config)
        self.blocks = nn.CellList([block(config) for _ in range(config.num_hidden_layers)])
        self.pooler = Pooler(config.hidden_size) if pooled else None

    def construct(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        if attention_mask is None:
            attention_mask = ops.ones_like(input_ids)
        if token_type_ids is None:
            token_type_ids = ops.zeros_like(input_ids)
        x = self.embeddings(input_ids, token_type_ids)
        bias = attention_bias(attention_mask)
        for layer in self.blocks:
            x = layer(x, bias)[0]
        return (x,) if self.pooler is None else (x, self.pooler(x))


class BertMaskedLM(nn.Cell):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.bert = Bert(config, pooled=False)
        self.dense = nn.Dense(width, width)
        self.act = activation_named(config.hidden_act)
        self.norm = nn.LayerNorm((width,), epsilon=config.layer_norm_eps)
        words = self.bert.embeddings.word_embeddings
        self.head = output_head(words, config.tie_word_embeddings, bias=True)

    def construct(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        x = self.bert(input_ids, attention_mask, token_type_ids)[0]
        logits = self.head(self.norm(self.act(self.dense(x))))
        return (logits,) if labels is None else (cross_entropy(logits, labels), logits)


class BertClassifier(nn.Cell):
    def __init__(self, config: Any) -> None:
        super().__init__()
        dropout = config.classifier_dropout
        self.bert = Bert(config)
        self.dropout = nn.Dropout(p=config.hidden_dropout_prob if dropout is None else dropout)
        self.classifier = nn.Dense(config.hidden_size, config.num_labels)
        self.loss = ClassificationLoss(config)

    def construct(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        pooled = self.bert(input_ids, attention_mask, token_type_ids)[1]
        logits = self.classifier(self.dropout(pooled))
        return (logits,) if labels is None else (self.loss(logits, labels), logits)
