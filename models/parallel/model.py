"""Llama on several ranks: with its matrices cut, or in stages."""

from typing import Any

from mindspore import Tensor, nn

from ..blocks import Block, FeedForward, RMSNorm, Rotary, SelfAttention, attention_bias
from ..blocks import positions_after as positions
from .layers import Gathered, RowParallel, VocabularyParallel


def block_of(config: Any, ranks: int = 1) -> Block:
    """With one rank's share of the heads and of the feed-forward's channels."""
    width, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    if config.num_key_value_heads % ranks or inner % ranks:
        raise ValueError(f"The key heads and the feed-forward cannot be cut into {ranks} parts.")
    attention = SelfAttention(
        width,
        heads // ranks,
        config.attention_dropout,
        key_heads=config.num_key_value_heads // ranks,
        head_width=width // heads,
        qkv_bias=False,
        output_bias=False,
        caches=False,
    )
    feed_forward = FeedForward(width, inner // ranks, config.hidden_act, gated=True, bias=False)
    if ranks > 1:
        attention.output = RowParallel(width, width, ranks)
        feed_forward.down = RowParallel(inner, width, ranks)
    return Block(attention, feed_forward, lambda: RMSNorm(width, config.rms_norm_eps), 0.0, True)


class Llama(nn.Cell):
    """The whole model on one process, or one stage of it: some layers, and perhaps an end."""

    def __init__(self, config: Any, layers: range | None = None) -> None:
        super().__init__()
        width, tokens, depth = config.hidden_size, config.vocab_size, config.num_hidden_layers
        layers = range(depth) if layers is None else layers
        self.embeddings = nn.Embedding(tokens, width) if layers.start == 0 else None
        self.rotary = Rotary(config, width // config.num_attention_heads)
        # Under their numbers in the whole model, the layers get their weights by name.
        self.blocks = nn.CellDict({str(number): block_of(config) for number in layers})
        self.norm = RMSNorm(width, config.rms_norm_eps) if layers.stop == depth else None
        self.head = nn.Dense(width, tokens, has_bias=False) if layers.stop == depth else None

    def construct(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """A later stage takes the hidden states in place of the ids."""
        x = input_ids if self.embeddings is None else self.embeddings(input_ids)
        bias = attention_bias(attention_mask, causal=True)
        rotation = self.rotary(positions(0, attention_mask))
        for block in self.blocks.values():
            x, _ = block(x, bias, rotation)
        return x if self.head is None or self.norm is None else self.head(self.norm(x))


def sharded(config: Any, rank: int, ranks: int) -> Llama:
    """Each weight keeps its name, and is cut along the axis on which it is shorter here."""
    model = Llama(config)
    model.embeddings = VocabularyParallel(config.vocab_size, config.hidden_size, rank, ranks)
    model.blocks = nn.CellDict({name: block_of(config, ranks) for name in model.blocks})
    model.head = Gathered(config.hidden_size, config.vocab_size, ranks)
    return model


def stage(config: Any, rank: int, ranks: int) -> Llama:
    depth = config.num_hidden_layers
    if depth < ranks:
        raise ValueError(f"{depth} layers cannot be shared among {ranks} stages.")
    return Llama(config, range(depth * rank // ranks, depth * (rank + 1) // ranks))
