"""The original translation Transformer, on ``mindspore.nn.Transformer``.

Every mask is a float one. MindSpore turns a boolean mask into -inf, and a row of -inf corrupts
other samples in its CPU softmax. Beside a float mask, it adds a boolean one as 1 and hides nothing.
"""

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from ..blocks import BLOCKED
from .config import TranslationConfig


def additive(visible: Tensor) -> Tensor:
    return (1.0 - visible.astype(ms.float32)) * BLOCKED


class Embeddings(nn.Cell):
    def __init__(self, config: TranslationConfig) -> None:
        super().__init__()
        self.scale = config.width**0.5
        self.words = nn.Embedding(config.vocab_size, config.width)
        self.dropout = nn.Dropout(p=config.dropout)
        frequencies = 10000.0 ** (-np.arange(0, config.width, 2) / config.width)
        angles = np.outer(np.arange(config.max_position_embeddings), frequencies)
        waves = np.stack([np.sin(angles), np.cos(angles)], -1).reshape(len(angles), -1)
        self.waves = Tensor(waves[:, : config.width], ms.float32)

    def construct(self, ids: Tensor) -> Tensor:
        return self.dropout(self.words(ids) * self.scale + self.waves[: ids.shape[1]])


class Translation(nn.Cell):
    def __init__(self, config: TranslationConfig) -> None:
        super().__init__()
        self.batch_first = config.batch_first
        self.source_embeddings = Embeddings(config)
        self.target_embeddings = Embeddings(config)
        self.transformer = nn.Transformer(**config.transformer_arguments())
        self.head = nn.Dense(config.width, config.vocab_size)

    def relaid(self, x: Tensor) -> Tensor:
        """To the layout inside, or back."""
        return x if self.batch_first else x.swapaxes(0, 1)

    def construct(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        decoder_input_ids: Tensor,
        decoder_attention_mask: Tensor | None = None,
    ) -> Tensor:
        positions, padding = ops.arange(decoder_input_ids.shape[1]), additive(attention_mask)
        target_padding = (
            None if decoder_attention_mask is None else additive(decoder_attention_mask)
        )
        x = self.transformer(
            self.relaid(self.source_embeddings(input_ids)),
            self.relaid(self.target_embeddings(decoder_input_ids)),
            tgt_mask=additive(positions[None, :] <= positions[:, None]),
            src_key_padding_mask=padding,
            tgt_key_padding_mask=target_padding,
            memory_key_padding_mask=padding,
        )
        return self.head(self.relaid(x))
