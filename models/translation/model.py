"""The original translation Transformer, on ``mindspore.nn.Transformer``.

Every mask is a float one. MindSpore turns a boolean mask into -inf, and a row of -inf corrupts
other samples in its CPU softmax. Beside a float mask, it adds a boolean one as 1 and hides nothing.
"""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from ..blocks import BLOCKED
from .config import TranslationConfig


def additive(visible: Tensor, dtype: Any = ms.float32) -> Tensor:
    """Float16 ends at 65504, and attention adds two masks."""
    return (1.0 - visible.astype(dtype)) * (-1e4 if dtype == ms.float16 else BLOCKED)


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
        x = self.words(ids) * self.scale
        return self.dropout(x + self.waves[: ids.shape[1]].astype(x.dtype))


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
        source = self.relaid(self.source_embeddings(input_ids))
        dtype, positions = source.dtype, ops.arange(decoder_input_ids.shape[1])
        padding = additive(attention_mask, dtype)
        target_padding = (
            None if decoder_attention_mask is None else additive(decoder_attention_mask, dtype)
        )
        x = self.transformer(
            source,
            self.relaid(self.target_embeddings(decoder_input_ids)),
            tgt_mask=additive(positions[None, :] <= positions[:, None], dtype),
            src_key_padding_mask=padding,
            tgt_key_padding_mask=target_padding,
            memory_key_padding_mask=padding,
        )
        return self.head(self.relaid(x))
