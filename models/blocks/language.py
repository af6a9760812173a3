"""What language models share: the lookup, the head, the next-token loss and the cache."""

from typing import Any

from mindspore import Tensor, nn, ops

from .attention import Pair
from .losses import cross_entropy

Cache = tuple[Pair, ...]
"""Each layer's keys and values."""


def cached_length(cache: Cache | None) -> int:
    return 0 if cache is None else cache[0][0].shape[2]


def positions_after(past: int, input_ids: Tensor) -> Tensor:
    return ops.arange(past, past + input_ids.shape[1])[None]


def look_up(embeddings: nn.Embedding, ids: Tensor, padding: int | None) -> Tensor:
    """The padding row gets no gradient, as in torch. MindSpore's ``padding_idx`` lets it learn."""
    x = embeddings(ids)
    if padding is None:
        return x
    return ops.where((ids == padding % embeddings.vocab_size)[..., None], ops.stop_gradient(x), x)


def output_head(embeddings: nn.Embedding, tied: bool, bias: bool = False) -> nn.Dense:
    """From hidden states to a logit for each token. A tied head holds the embeddings' table."""
    head = nn.Dense(embeddings.embedding_size, embeddings.vocab_size, has_bias=bias)
    if tied:
        head.weight = embeddings.embedding_table
    return head


class CausalLM(nn.Cell):
    """A decoder with its head. It returns ``([loss,] logits[, cache])``.

    The decoder has ``word_embeddings``. It takes the ids, mask, positions and cache, and returns
    the hidden states and the new cache.
    """

    def __init__(self, decoder: nn.Cell, tied: bool) -> None:
        super().__init__()
        # Without it, a compiled graph takes the cache for a constant, and is rebuilt for each one.
        self.enable_tuple_broaden = True
        self.decoder = decoder
        self.head = output_head(decoder.word_embeddings, tied)

    def construct(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        past_key_values: Cache | None = None,
        use_cache: bool = False,
    ) -> tuple[Any, ...]:
        x, cache = self.decoder(input_ids, attention_mask, position_ids, past_key_values)
        logits = self.head(x)
        result = (logits, cache) if use_cache else (logits,)
        if labels is None:
            return result
        return (cross_entropy(logits[:, :-1], labels[:, 1:]), *result)
