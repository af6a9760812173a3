"""The translation Transformer's declaration. Its reference is no transformers model."""

from typing import Any

import numpy as np

import parity

from .config import TranslationConfig
from .model import Translation


def build_reference(config: TranslationConfig) -> Any:
    """torch is imported only here, so that a recording can be replayed without it."""
    from .reference import Reference

    return Reference(config)


def inputs(config: TranslationConfig) -> dict[str, Any]:
    """The targets are padded on the left, where the causal mask does not hide it anyway."""
    rng = np.random.default_rng(0)
    return {
        "input_ids": rng.integers(0, config.vocab_size, (3, 19)),
        "attention_mask": (np.arange(19) < np.array([[19], [13], [6]])).astype(np.int64),
        "decoder_input_ids": rng.integers(0, config.vocab_size, (3, 11)),
        "decoder_attention_mask": (np.arange(11) >= np.array([[0], [4], [2]])).astype(np.int64),
    }


PORT = parity.Port(
    "translation",
    reference=build_reference,
    port=Translation,
    config=TranslationConfig(
        vocab_size=500,
        width=96,
        heads=4,
        encoder_layers=2,
        decoder_layers=2,
        inner=224,
        max_position_embeddings=64,
    ),
    inputs=inputs,
)
