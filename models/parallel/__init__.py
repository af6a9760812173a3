"""An example to copy: a port that declares how it runs on several ranks."""

from transformers import LlamaConfig, LlamaForCausalLM

import parity
from parity.ranks.declaration import Pipeline, TensorParallel

from .model import Llama, sharded, stage

PORT = parity.Port(
    "parallel-llama",
    reference=LlamaForCausalLM,
    port=Llama,
    config=LlamaConfig(
        vocab_size=240,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
        max_position_embeddings=64,
    ),
    inputs=parity.Text(padding_side="left"),
    model_types=(),
    decoder=False,
    fuzz=False,
    parallel=[TensorParallel(sharded), Pipeline(stage)],
)
