"""The Mistral port's declaration."""

from transformers import MistralConfig, MistralForCausalLM

import parity

from .model import Mistral

PORT = parity.Port(
    "mistral",
    reference=MistralForCausalLM,
    port=Mistral,
    config=MistralConfig(
        vocab_size=500,
        hidden_size=96,
        intermediate_size=224,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        max_position_embeddings=64,
        head_dim=24,
        sliding_window=7,
    ),
    inputs=parity.Text(padding_side="left", labels=True),
)
