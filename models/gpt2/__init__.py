"""The GPT-2 port's declaration."""

from transformers import GPT2Config, GPT2Model

import parity

from .model import GPT2

PORT = parity.Port(
    "gpt2",
    reference=GPT2Model,
    port=GPT2,
    config=GPT2Config(
        vocab_size=500,
        n_embd=128,
        n_layer=2,
        n_head=4,
        n_positions=48,
        bos_token_id=0,
        eos_token_id=0,
    ),
    inputs=parity.Text(padding_side="left"),
    pretrained="openai-community/gpt2",
)
