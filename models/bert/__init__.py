"""The BERT port's declaration."""

from transformers import BertConfig, BertModel

import parity
from parity_fixtures import FOLDER

from .model import Bert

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
    pretrained="google-bert/bert-base-uncased",
    limits=FOLDER / "tolerances" / "bert.toml",
)
