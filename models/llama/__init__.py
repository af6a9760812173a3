"""The Llama port's declaration."""

from transformers import LlamaConfig, LlamaForCausalLM

import parity

from .model import Llama

PORT = parity.Port(
    "llama",
    reference=LlamaForCausalLM,
    port=Llama,
    config=LlamaConfig(
        vocab_size=500,
        hidden_size=96,
        intermediate_size=224,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        max_position_embeddings=64,
        rope_scaling={
            "rope_type": "llama3",
            "factor": 4.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 16,
        },
        tie_word_embeddings=True,
    ),
    inputs=parity.Text(padding_side="left", labels=True),
    pretrained="HuggingFaceTB/SmolLM2-135M-Instruct",
)
