"""The original translation Transformer, on ``torch.nn.Transformer``."""

import warnings

import torch
from torch import Tensor, nn

from .config import TranslationConfig


class Embeddings(nn.Module):
    def __init__(self, config: TranslationConfig) -> None:
        super().__init__()
        self.scale = config.width**0.5
        self.tokens = nn.Embedding(config.vocab_size, config.width)
        self.dropout = nn.Dropout(config.dropout)
        channels = torch.arange(config.width, dtype=torch.float64)
        positions = torch.arange(config.max_position_embeddings)[:, None]
        angles = positions / 10000 ** ((channels - channels % 2) / config.width)
        table = torch.where(channels % 2 == 0, angles.sin(), angles.cos())
        self.register_buffer("positions", table.float(), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        return self.dropout(self.tokens(ids) * self.scale + self.positions[: ids.shape[1]])


class Reference(nn.Module):
    def __init__(self, config: TranslationConfig) -> None:
        super().__init__()
        self.batch_first = config.batch_first
        self.source = Embeddings(config)
        self.target = Embeddings(config)
        with warnings.catch_warnings():  # that the fast path does not suit some of the forms
            warnings.filterwarnings("ignore", "enable_nested_tensor")
            self.transformer = nn.Transformer(**config.transformer_arguments())
        self.generator = nn.Linear(config.width, config.vocab_size)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        decoder_input_ids: Tensor,
        decoder_attention_mask: Tensor | None = None,
    ) -> Tensor:
        source, target = self.source(input_ids), self.target(decoder_input_ids)
        if not self.batch_first:
            source, target = source.transpose(0, 1), target.transpose(0, 1)
        length, padding = decoder_input_ids.shape[1], attention_mask == 0
        target_padding = None if decoder_attention_mask is None else decoder_attention_mask == 0
        x = self.transformer(
            source,
            target,
            tgt_mask=padding.new_ones(length, length).triu(1),
            src_key_padding_mask=padding,
            tgt_key_padding_mask=target_padding,
            memory_key_padding_mask=padding,
        )
        return self.generator(x if self.batch_first else x.transpose(0, 1))
