"""The BERT port's declaration."""

from typing import Any

import numpy as np
from transformers import BertConfig, BertModel

import parity
from parity_fixtures import FOLDER

from ..renaming import rename
from .model import Bert

NAMES = {
    r"encoder\.layer": "blocks",
    r"attention\.self": "attention",
    r"attention\.output\.dense": "attention.output",
    r"attention\.output\.LayerNorm": "attention_norm",
    r"intermediate\.dense": "feed_forward.up",
    r"output\.dense": "feed_forward.down",
    r"output\.LayerNorm": "feed_forward_norm",
    r"LayerNorm": "norm",
}


def weights(state: dict[str, Any]) -> dict[str, Any]:
    state = rename(state, NAMES)
    for name in [name for name in state if ".query." in name]:
        parts = [state.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        state[name.replace("query", "qkv")] = np.concatenate(parts)
    return state


PORT = parity.Port(
    "bert",
    reference=BertModel,
    port=Bert,
    config=BertConfig(
        vocab_size=500,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=320,
        max_position_embeddings=48,
    ),
    weights=weights,
    pretrained="google-bert/bert-base-uncased",
    limits=FOLDER / "tolerances" / "bert.toml",
)
