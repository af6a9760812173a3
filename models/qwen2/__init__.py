"""The Qwen2 port's declaration."""

from transformers import Qwen2Config, Qwen2ForCausalLM

import parity

from .model import Qwen2

PORT = parity.Port(
    "qwen2",
    reference=Qwen2ForCausalLM,
    port=Qwen2,
    config=Qwen2Config(
        vocab_size=500,
        hidden_size=96,
        intermediate_size=224,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        max_position_embeddings=64,
        rope_scaling={"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
        use_sliding_window=True,
        sliding_window=7,
        max_window_layers=1,
    ),
    inputs=parity.Text(padding_side="left", labels=True),
)
