"""The GPT-2 port's declaration."""

from typing import Any

import numpy as np
from transformers import GPT2Config, GPT2Model

import parity

from ..renaming import rename
from .model import GPT2

NAMES = {
    r"^wte": "word_embeddings",
    r"^wpe": "position_embeddings",
    r"^h\.": "blocks.",
    r"ln_1": "attention_norm",
    r"attn\.c_proj": "attention.output",
    r"ln_2": "feed_forward_norm",
    r"mlp\.c_fc": "feed_forward.up",
    r"mlp\.c_proj": "feed_forward.down",
    r"ln_f": "norm",
}


def weights(state: dict[str, Any]) -> dict[str, Any]:
    # The reference's Conv1D keeps its matrix as (in, out), and Dense as (out, in).
    state = rename({name: w.T if ".c_" in name else w for name, w in state.items()}, NAMES)
    for name in [name for name in state if "attn.c_attn" in name]:
        for part, w in zip(("query", "key", "value"), np.split(state.pop(name), 3), strict=True):
            state[name.replace("attn.c_attn", f"attention.{part}")] = w
    return state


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
    weights=weights,
    inputs=parity.Text(padding_side="left"),
    pretrained="openai-community/gpt2",
)
